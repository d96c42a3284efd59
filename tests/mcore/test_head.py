"""The output layer on supervised rows, against Megatron's own on all rows."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_dhp.errors import DHPError
from tests import ranks
from tests.mcore.small_models import HIDDEN, VOCAB, build, forward, gradients, join, micro_batch

ROWS = 56  # three chunks and a half
MASKS = {
    "none": np.zeros(ROWS),
    "in one TP share": np.arange(ROWS) >= ROWS - 3,
    "weighted": np.random.default_rng(0).choice([0, 0.3, 1, 2], ROWS),
    "all": np.ones(ROWS),
}
LOSSES = {
    "masked sum": lambda losses, mask: (losses * mask).sum(),
    "scaled": lambda losses, mask: (losses * mask).sum() * 0.37,
    "not linear": lambda losses, mask: (losses.square() * mask).sum(),
    "narrowed": lambda losses, mask: (losses * mask)[:, ::2].sum(),
}


def with_head(model):
    from megatron_dhp.mcore.head import use_supervised_head
    from megatron_dhp.mcore.patching import Patches

    use_supervised_head([model], Patches("Megatron"))
    return model


def assert_like_megatron(pool, tolerance=1e-4, **settings):
    stock, model = build(**settings), with_head(build(**settings))
    for name, mask in MASKS.items():
        for loss in LOSSES.values():  # in turn, so that each meets what the head learnt from another
            batch = micro_batch(pool, model, mask)
            found, expected = forward(model, batch), forward(stock, batch) * (batch.loss_mask != 0)
            torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, msg=name)
            found, expected = (
                gradients(model, loss(found, batch.loss_mask)),
                gradients(stock, loss(expected, batch.loss_mask)),
            )
            for key, value in expected.items():
                assert (found[key] - value).float().norm() <= tolerance * value.float().norm(), (name, key)


class Products(TorchDispatchMode):
    """The rows of every product that makes or reads logits, and the most logits that one tensor held."""

    rows = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm_):
            sizes = (*args[-2].shape, args[-1].shape[1])
            self.rows += np.prod(sizes) // (VOCAB * HIDDEN) * (VOCAB in sizes)
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCAB,):
            self.largest = max(self.largest, result.numel() // VOCAB)
        return result


def assert_three_products_a_supervised_row(pool):
    model = with_head(build())
    for scale, warm_up in ((1, 0), (1024, 2)):
        for mask in (*[MASKS["all"]] * warm_up, *MASKS.values()):
            batch, warm_up = micro_batch(pool, model, mask), warm_up - 1
            with Products() as products:
                (scale * (forward(model, batch) * batch.loss_mask).sum()).backward()
            assert warm_up >= 0 or products.rows == 3 * np.count_nonzero(mask)
            assert products.largest <= HIDDEN
    with Products() as products, torch.no_grad():
        forward(model, batch)
    assert products.rows == ROWS


def assert_a_scripts_masks_count(pool):
    stock, model, ones = build(), with_head(build()), torch.ones(1, ROWS)
    for widen, options in (
        (lambda batch: batch.loss_mask.fill_(1), {}),
        (lambda batch: batch.by_key.update(loss_mask=ones), {}),
        (lambda batch: None, {"loss_mask": ones}),
    ):
        batch = micro_batch(pool, model, MASKS["in one TP share"])
        widen(batch)
        found, expected = forward(model, batch, **options), forward(stock, batch)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(
            gradients(model, found.sum()), gradients(stock, expected.sum()), atol=1e-3, rtol=1e-4
        )
    for mask in (MASKS["none"], MASKS["weighted"]):
        with pytest.raises(DHPError, match="gives weight to tokens whose loss_mask is 0"):
            forward(model, micro_batch(pool, model, mask)).sum().backward()


def assert_other_heads_are_left_alone(pool):
    from megatron.core.models.gpt import GPTModel

    from megatron_dhp.mcore.head import why_full_logits

    class Smoothed(GPTModel):
        def compute_language_model_loss(self, labels, logits):
            return super().compute_language_model_loss(labels, logits / 2)

    model = with_head(build())
    batch = micro_batch(pool, model, MASKS["weighted"])
    assert why_full_logits(model) is None and "its loss" in why_full_logits(build(kind=Smoothed))
    assert torch.equal(forward(model, batch, labels=None), forward(build(), batch, labels=None))
    model.output_layer.register_forward_hook(lambda layer, args, output: (output[0] / 2, None))
    assert torch.equal(forward(model, batch), forward(build(kind=Smoothed), batch))


def assert_a_scripts_changes_to_the_hidden_states_count(pool):
    from megatron_dhp.mcore.head import why_full_logits

    model, stock = with_head(build()), build()
    for each in (model, stock):
        each.output_layer.register_forward_pre_hook(lambda layer, args: (args[0] / 2,))
    batch = micro_batch(pool, model, MASKS["all"])
    torch.testing.assert_close(forward(model, batch), forward(stock, batch))
    model = build()
    model._postprocess = lambda **given: 2 * type(model)._postprocess(model, **given)
    assert "replaced _postprocess" in why_full_logits(model)


def assert_losses_and_logits_add_up_under_fused_accumulation(pool):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.tensor_parallel import layers

    def accumulate(inputs, of_outputs, total):  # Apex's kernel
        total.add_(of_outputs.flatten(0, -2).T @ inputs.flatten(0, -2))

    def gradient(model, overlap):
        model.output_layer.gradient_accumulation_fusion = True
        settings = DistributedDataParallelConfig(overlap_grad_reduce=overlap)
        replica = DistributedDataParallel(model.config, settings, model)
        batch = micro_batch(pool, model, MASKS["weighted"])
        batch.uses_all_parameters = overlap
        with replica.no_sync():
            for also_logits in (False, True, False):
                loss = (forward(model, batch) * batch.loss_mask).sum()
                (loss + forward(model, batch, labels=None).square().mean() if also_logits else loss).backward()
        return (model.embedding.word_embeddings if tied else model.output_layer).weight.main_grad

    kernels = SimpleNamespace(wgrad_gemm_accum_fp32=accumulate)
    with mock.patch.object(layers, "fused_weight_gradient_mlp_cuda", kernels, create=True):
        for tied, overlap in ((False, False), (False, True), (True, False), (True, True)):
            found, expected = gradient(with_head(build(tied=tied)), overlap), gradient(build(tied=tied), overlap)
            assert (found - expected).norm() <= 1e-4 * expected.norm(), (tied, overlap)


def cases():
    pool = join(tp=2)
    assert_like_megatron(pool)
    assert_like_megatron(pool, sequence_parallel=True, tied=True)
    pool = join()
    assert_losses_and_logits_add_up_under_fused_accumulation(pool)
    if pool.rank == 0:
        assert_like_megatron(pool, use_mup=True, mup_base_hidden_size=8)
        assert_like_megatron(pool, 0.03, params_dtype=torch.bfloat16)
    else:
        assert_three_products_a_supervised_row(pool)
        assert_a_scripts_masks_count(pool)
        assert_other_heads_are_left_alone(pool)
        assert_a_scripts_changes_to_the_hidden_states_count(pool)


def test_losses_and_gradients_are_megatrons_for_less_work():
    ranks.run(cases, 2)
