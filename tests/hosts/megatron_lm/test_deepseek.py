"""Multi-latent attention and multi-token prediction in an unmodified script.

The oracle is the same script on one rank without the plugin, with the whole step as one pack.
"""

from pathlib import Path

import pytest

from tests.delta_nets import stand_in_for_fla
from tests.hosts.megatron_lm import jobs, pretrain_gpt
from tests.latent_attention import stand_in_for_the_engines_attention
from tests.recomputing import AUTO, vary_recompute

DEEPSEEK, HYBRID = (Path(__file__).with_name(f"pretrain_{name}.py") for name in ("deepseek", "hybrid"))
# A large weight, so that the gradient's norm shows a fault in the predictions' part of it.
PREDICTING = "--mtp-loss-scaling-factor 2 --train-iters 3 --optimizer sgd --sgd-momentum 0 --lr 0.3 --no-load-optim"
LATENT = """
    --multi-latent-attention --qk-layernorm --q-lora-rank 12 --kv-lora-rank 8 --qk-head-dim 8 --qk-pos-emb-head-dim 4
    --v-head-dim 6 --rope-type yarn --rotary-scaling-factor 4 --mscale 1.3 --mscale-all-dim 0.7 --num-layers 2
    --untie-embeddings-and-output-weights
"""


def record_logs():
    """An observer: by step, what Megatron logs of each depth."""
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    logged, track = {}, MTPLossLoggingHelper.track_mtp_metrics

    class Writer:
        def add_scalar(self, name, value, step):
            if "cumulative" not in name:
                logged[name, step] = float(value)

    MTPLossLoggingHelper.track_mtp_metrics = lambda scale, step, *args, **kwargs: track(scale, step, Writer())
    return logged


def plain_latent():
    stand_in_for_the_engines_attention()
    return record_logs()


def plain_hybrid():
    stand_in_for_fla()
    return record_logs()


def planned():
    vary_recompute()
    return record_logs()


def planned_with_a_hook_on_the_logits():
    from megatron.core.models.gpt import GPTModel

    def build(model, *args, **kwargs):
        initialise(model, *args, **kwargs)
        model.output_layer.register_forward_hook(lambda *args: None)

    initialise, GPTModel.__init__ = GPTModel.__init__, build
    return planned()


def change_the_mask():
    forward_step = pretrain_gpt.forward_step

    def step(batches, model):
        batch = next(batches)
        batch["loss_mask"][0, 3] = 0
        return forward_step(iter([batch]), model)

    pretrain_gpt.main.__defaults__ = (*pretrain_gpt.main.__defaults__[:2], step, None)


@pytest.fixture
def compare(documents, tmp_path, monkeypatch):
    def run(script, oracle, model, step, ranks, layout, observer=planned):
        if "--multi-latent-attention" in model:  # Megatron refuses the two together
            monkeypatch.setattr(jobs, "COMMON", jobs.COMMON.replace("--group-query-attention --num-query-groups 2", ""))
        flags = f"{PREDICTING} {model} --data-path {documents} --global-batch-size {step}"
        # A balance loss is defined at a micro-batch size of 1. Those samples have one length, so no weight changes.
        saving = (
            f"--micro-batch-size {1 if '--moe-aux-loss-coeff' in model else step} --save {tmp_path} --save-interval 1"
        )
        expected = jobs.baseline(f"{flags} {saving}", script=script, observer=oracle)
        flags += f" {jobs.from_step(tmp_path, 1)} {AUTO} {layout}"
        found = jobs.train(ranks, flags, tmp_path / "log", script=script, observer=observer)
        jobs.assert_same_steps(found, expected, [2, 3])
        logged = {key: value for key, value in expected.seen[0].items() if key[1] > 1}
        assert ("mtp_2 loss", 3) in logged and found.seen[-1] == pytest.approx(logged, rel=1e-4)
        assert ("on supervised rows only" in found.output) == (observer is planned)
        return found

    return run


def test_latent_attention_and_two_depths_of_prediction_in_a_pipeline(compare):
    model = f"{LATENT} --mtp-num-layers 2 --dataloader-inter-document-masking --eod-mask-loss"
    layout = "--pipeline-model-parallel-size 2 --dhp-max-tokens-per-rank 24"
    assert {1, 3} <= compare(DEEPSEEK, plain_latent, model, 3, 6, layout).degrees()


def test_latent_attention_under_tensor_parallelism(compare):
    """Megatron's own gradient norm is 0.7% off here."""
    layout = "--tensor-model-parallel-size 2 --sequence-parallel --dhp-max-tokens-per-rank 96"
    compare(DEEPSEEK, plain_latent, f"{LATENT} --mtp-num-layers 2", 2, 2, layout)


def test_a_hybrids_repeated_prediction_with_experts_under_sequence_parallelism(compare):
    model = """
        --hybrid-layer-pattern G-*E/*E/*E --mtp-use-repeated-layer --num-experts 4 --moe-router-topk 2
        --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.3 --moe-z-loss-coeff 0.1
        --qk-layernorm --linear-num-key-heads 2 --linear-num-value-heads 4 --linear-key-head-dim 8
        --linear-value-head-dim 8 --norm-epsilon 1e-2
    """
    layout = """
        --tensor-model-parallel-size 2 --sequence-parallel --expert-model-parallel-size 2 --overlap-grad-reduce
        --dhp-max-tokens-per-rank 70
    """
    assert 2 in compare(HYBRID, plain_hybrid, model, 2, 4, layout).degrees()


def test_prediction_with_logits_for_every_row(compare):
    model = "--num-layers 1 --mtp-num-layers 2 --mtp-ce-loss-weight 0.5 --dataloader-inter-document-masking"
    compare(DEEPSEEK, record_logs, model, 2, 1, "--dhp-max-tokens-per-rank 96", planned_with_a_hook_on_the_logits)


def test_prediction_refuses_a_mask_that_the_steps_counts_do_not_know(documents):
    flags = f"{PREDICTING} --num-layers 1 --mtp-num-layers 1 --data-path {documents} --global-batch-size 1"
    (outcome,) = jobs.attempt(1, f"{flags} --dhp --dhp-cpu", script=DEEPSEEK, observer=change_the_mask)
    assert outcome.error and "make any change to the mask in the dataset" in outcome.output
