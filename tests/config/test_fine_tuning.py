"""The rules on a fine-tune's own flags, through `check`, which has the same as training."""

import pytest

from megatron_dhp.cli import main


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epochs 0", "--epochs is 0"),
        ("--epochs nan", "--epochs is nan"),
        ("--epochs 2 --train-iters 5", "also sets the run's length"),
        ("--epochs 2 --lr-warmup-samples 5", "counts in steps"),
        ("--encoder-lr 1e-6 --freeze-encoder", "--freeze-encoder is on"),
        ("--projector-lr 1e-6 --lora-rank 8", "add --lora-train-projector"),
        ("--keep-checkpoints 2", "nothing is saved"),
        ("--keep-checkpoints 0 --save run", "--keep-checkpoints is 0"),
        ("--export-hf out --save out/run", "must stay empty"),
        ("--export-hf out --ckpt-format torch", "cannot read"),
        ("--dpo-beta 0.1", "--objective is not dpo"),
        ("--objective dpo --hidden-dropout 0.1", "difference from the reference"),
        ("--objective dpo --moe-input-jitter-eps 0.1", "difference from the reference"),
        ("--objective dpo --moe-aux-loss-coeff 0.01", "counts by tokens"),
    ],
)
def test_refusals(flags, message, capsys):
    assert main(["check", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        "--dhp-config qwen3-vl-2b --epochs 0.5",
        "--dhp-config qwen3-vl-2b --dhp-config vlm.epochs=2 --dhp-config vlm.export_hf=run/hf --save run",
        "--dhp-config vlm.epochs=2 --train-iters 5",
        "--dhp-config qwen3-vl-30b-a3b --dhp-config vlm.objective=dpo --dhp-config vlm.dpo_beta=0.5",
    ],
)
def test_a_later_length_takes_the_place_of_a_recipes(flags):
    assert main(["check", *flags.split()]) == 0
