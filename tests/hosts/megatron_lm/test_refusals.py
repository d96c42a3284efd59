"""What would train wrongly must fail, on every rank and with its remedy."""

import sys
from pathlib import Path

import pytest

from megatron_dhp.config.unsupported import UNSUPPORTED, UNSUPPORTED_IN_SCRIPTS
from tests import ranks
from tests.hosts.megatron_lm import pretrain_gpt
from tests.hosts.megatron_lm.jobs import COMMON, SFT

FLAGS = f"{COMMON} {SFT} --num-layers 1 --train-iters 1 --global-batch-size 2 --dhp --dhp-cpu"


def two_values():
    def step(data_iterator, model):
        output, loss = pretrain_gpt.forward_step(data_iterator, model)
        return output, lambda losses: loss(losses)[::2]

    return {"step": step}


def cut_again():
    def step(data_iterator, model):
        batch = next(data_iterator)
        return model(batch["tokens"][:, ::2], batch["position_ids"][:, ::2], None), None

    return {"step": step}


def own_attention():
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    def spec(*args, **kwargs):
        layer = stock(*args, **kwargs)
        layer.submodules.self_attention.submodules.core_attention = Sparse
        return layer

    class Sparse(DotProductAttention):
        pass

    stock, pretrain_gpt.get_gpt_layer_local_spec = pretrain_gpt.get_gpt_layer_local_spec, spec
    return {}


def exempted():
    import megatron_dhp

    sys.argv += ["--context-parallel-size", "2"]
    return {"model": megatron_dhp.stock_attention()(pretrain_gpt.model_provider)}


def schedule_replaced():
    from megatron.training import training

    training.get_forward_backward_func = lambda **unused: lambda **call: []
    return {}


def loader_raises():
    import torch.distributed as dist

    fetch = pretrain_gpt.SFTDataset.__getitem__
    pretrain_gpt.SFTDataset.__getitem__ = lambda *args: 1 / 0 if dist.get_rank() == 1 else fetch(*args)
    return {}


def llava():
    from megatron.core.models.multimodal.llava_model import LLaVAModel

    return {"model": lambda **unused: LLaVAModel()}


def job(fault):
    import megatron_dhp

    sys.argv = ["script.py", *FLAGS.split()]
    megatron_dhp.install()
    pretrain_gpt.main(**fault())


@pytest.mark.parametrize(
    ("fault", "count", "message"),
    [
        (two_values, 2, "the loss summed over this rank's tokens, their count"),
        (cut_again, 1, "already cut for context parallelism"),
        (own_attention, 1, "layer 1 has Sparse where DHP's attention belongs"),
        (exempted, 2, "layer 1 keeps DotProductAttention as its attention"),
        (schedule_replaced, 1, "a step ran without a plan"),
        (loader_raises, 2, "loading on rank 1: Traceback"),
        (llava, 1, "-m megatron_dhp.pretrain_vlm"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_fault_ends_every_rank(fault, count, message):
    ranks.skip_training_if_quick()
    for outcome in ranks.launch(job, count, fault, timeout=90, grace=20):
        assert message in outcome.error.rpartition("DHPError: ")[2], outcome.error


def refused_flags(cases):
    from megatron.training import arguments

    import megatron_dhp
    from megatron_dhp.mcore import cpu

    megatron_dhp.install()
    cpu.enable()
    for flags, message in cases:
        sys.argv = ["script.py", *f"{COMMON} --train-iters 1 --dhp {flags}".split()]
        with pytest.raises(megatron_dhp.DHPError, match=message):
            arguments.validate_args(arguments.parse_args())


def test_flags_are_refused_before_any_group_exists():
    cases = [
        ("--reset-attention-mask --transformer-impl local --bf16", "ignore that mask"),
        ("--num-experts 2 --moe-router-load-balancing-type sinkhorn", "'sinkhorn', which cannot be used with --dhp"),
        ("--num-experts 2 --moe-token-dispatcher-type flex", "use alltoall"),
        ("--mtp-num-layers 1 --reset-attention-mask", "multi-token prediction ignores that mask"),
        ("--use-torch-fsdp2", "FSDP"),
        ("--fp8-format hybrid", "scaling factors"),
        ("--hybrid-layer-pattern M*M*", "mix tokens outside attention"),
        ("--inprocess-restart", "not rebuilt"),
    ]
    ranks.run(refused_flags, 1, cases)


def install_into_another_megatron():
    from megatron.training import training

    import megatron_dhp

    step = training.train_step
    del training.dummy_train_step
    training.train = lambda network: None
    with pytest.raises(megatron_dhp.DHPError) as refusal:
        megatron_dhp.install()
    assert training.train_step is step, "a failed install left a hook behind"
    return str(refusal.value)


def test_an_unknown_megatron_is_told_what_it_lacks():
    (message,) = ranks.run(install_into_another_megatron, 1)
    assert "megatron.training.training:dummy_train_step" in message
    assert "the parameter model of megatron.training.training:train " in message


def test_the_table_of_features_names_every_refused_flag():
    table = (Path(__file__).parents[3] / "docs" / "features.md").read_text()
    refused = "".join(line for line in table.splitlines() if "| Refused |" in line)
    assert [f.flag for f in (*UNSUPPORTED, *UNSUPPORTED_IN_SCRIPTS) if f"`{f.flag}`" not in refused] == []
