"""The kinds of layers that the planner reads from Megatron's configs."""

import pytest
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from megatron_dhp.engine.model import model_shape, with_hybrid_pattern

SIZES = {"num_layers": 4, "hidden_size": 32, "num_attention_heads": 4}
SPARSE = {"num_moe_experts": 4, "moe_ffn_hidden_size": 8, "add_bias_linear": False}
DELTAS = {f"linear_{size}": 4 for size in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}


@pytest.mark.parametrize(
    ("settings", "mixers", "mlps"),
    [
        ({}, "", ""),
        (SPARSE, "", ""),
        (SPARSE | {"moe_layer_freq": 2}, "", "E-E-"),
        (DELTAS | {"linear_attention_freq": 4}, "GGG*", ""),
        ({"window_size": (7, 0), "window_attn_skip_freq": 2}, "W*W*", ""),
        ({"window_size": (-1, 0)}, "", ""),
    ],
)
def test_layers_of_a_config(settings, mixers, mlps):
    shape = model_shape(TransformerConfig(**SIZES | settings), 64)
    assert (shape.mixers, shape.mlps, shape.window) == (mixers, mlps, 8 * ("W" in mixers))


def test_a_hybrid_has_the_weights_of_the_same_blocks_in_a_gpt_model():
    blocks = TransformerConfig(**SIZES | SPARSE | DELTAS, linear_attention_freq=2, moe_layer_freq=[0, 1, 1, 1])
    halves = TransformerConfig(**SIZES | SPARSE | DELTAS | {"num_layers": 8})
    hybrid = with_hybrid_pattern(model_shape(halves, 64), halves, "G-*E|GE*E")
    assert (hybrid.mixers, hybrid.mlps) == ("G.*.G.*.", ".-.E.E.E")
    assert hybrid.prediction_kind == ("*", "E")
    assert 2 * hybrid.layer_weights == model_shape(blocks, 64).layer_weights


def test_latent_attention_has_keys_of_full_width_for_every_head():
    shape = model_shape(MLATransformerConfig(**SIZES, qk_head_dim=16, qk_pos_emb_head_dim=8, num_query_groups=1), 64)
    assert (shape.kv_heads, shape.head_dim) == (4, 24)
