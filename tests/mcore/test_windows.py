"""A layer's window and sinks against Megatron's own attention, and the probe of them."""

from types import SimpleNamespace

import pytest
import torch

from tests import ranks
from tests.mcore.small_models import join


def cases():
    pool = join()

    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.enums import AttnMaskType

    from megatron_dhp import DHPError
    from megatron_dhp.engine.probe import probe_attention
    from megatron_dhp.mcore.attention import DHPAttention, planned_pack
    from megatron_dhp.runtime.kernels import select_kernel
    from megatron_dhp.runtime.layout import PackLayout

    kernel = select_kernel(device=pool.device, dtype=torch.float32, head_dim=8, windows=True)
    pack = planned_pack(PackLayout([11], 1, 0), pool.view([0]), kernel)
    problem = SimpleNamespace(kv_heads=2, allowed_shapes=list)
    sizes = dict(num_layers=3, hidden_size=16, num_attention_heads=2, attention_dropout=0, init_method_std=1.0)
    for softmax, skipped in ("vanilla", None), ("off-by-one", [1, 0, 1]), ("learnable", 2):
        config = TransformerConfig(**sizes, window_size=(3, 0), window_attn_skip_freq=skipped, softmax_type=softmax)
        for number in (1, 2, 3):
            stock, ours = (
                torch.manual_seed(number) and kind(config, number, AttnMaskType.causal, "self")
                for kind in (DotProductAttention, DHPAttention)
            )
            torch.testing.assert_close(ours.state_dict(), stock.state_dict())
            qkv = torch.randn(3, 11, 1, 2, 8).unbind()
            torch.testing.assert_close(ours(*qkv, packed_seq_params=pack), stock(*qkv, None))
            assert probe_attention([ours], config, problem, pool, kernel) is None

    # Under Transformer Engine, learnable sinks are stored beside an extra state.
    stored = ours.sharded_state_dict("core.", metadata={"dp_cp_group": torch.distributed.group.WORLD})
    assert set(stored) == {"core.softmax_offset", "core._extra_state"}
    ours.load_state_dict({name.removeprefix("core."): entry.data for name, entry in stored.items()}, strict=True)

    kernel.forward = lambda q, k, v, block, scale, attend=kernel.forward: attend(
        q, k, v, type(block)(block.q_lengths, block.k_lengths, causal=True, device=block.device), scale
    )
    assert "probe failed in layer 3" in str(probe_attention([ours], config, problem, pool, kernel))
    config.window_attn_skip_freq = [1, 0]
    with pytest.raises(DHPError, match="says nothing of layer 3"):
        DHPAttention(config, 3)


def test_layers_equal_megatrons_and_the_probe_notices_an_ignored_window():
    ranks.run(cases, 1)
