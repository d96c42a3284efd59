"""What the registry makes of a config.json that is out of bounds, and the loader of weights that do not fit it."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_dhp.demo.tiny import write_tiny_model
from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import open_checkpoint
from megatron_dhp.models.description import ModelDescription
from megatron_dhp.models.sources import StoredWeights
from megatron_dhp.registry import BRIDGE, PRETRAIN_VLM, encoder_of, family_of, hosts_of


def change(folder, path, value):
    config = section = json.loads((folder / "config.json").read_text())
    *parents, key = path.split(".")
    for parent in parents:
        section = section[parent]
    section[key] = value
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("model_type", "path", "value", "message"),
    [
        ("llama", "num_hidden_layers", 10**9, "the limit is 1,024"),
        ("llama", "vocab_size", 10**400, "the limit is 16,777,216"),
        ("llama", "num_labels", 10**9, "the limit is 65,536"),
        ("llama", "hidden_size", float("nan"), "the limit is 131,072"),
        ("llama", "max_position_embeddings", 1e308, "the limit is 2,147,483,648"),
        ("llama", "num_hidden_layers", 0, "a whole number above 0"),
        ("llama", "head_dim", "16", "a whole number above 0"),
        ("llama", "num_key_value_heads", 3, "does not divide num_attention_heads 8"),
        ("llama", "rms_norm_eps", -1e-6, "a number above 0"),
        ("llama", "rope_parameters.rope_theta", float("inf"), "a number above 0"),
        ("qwen3", "rope_parameters.factor", 0, "a number above 0"),
        ("qwen3", "is_causal", False, "only True can be trained"),
        ("qwen3", "quantization_config", {"quant_method": "fp8"}, "is quantized"),
        ("qwen3_vl", "text_config.intermediate_size", 2**40, "the limit is 1,048,576"),
        ("qwen3_vl", "vision_config.depth", 10**6, "the limit is 1,024"),
        ("qwen3_vl", "vision_config.num_heads", 5, "does not divide hidden_size 32"),
        ("qwen3_vl", "vision_config.deepstack_visual_indexes", 2, "a list of layers from 0 to 2"),
        ("qwen3_vl", "vision_config.deepstack_visual_indexes", [1, 3], "a list of layers from 0 to 2"),
        ("qwen3_moe", "num_experts_per_tok", 5, "with 2 to 4"),
        ("qwen3_moe", "num_experts_per_tok", 1, "with 2 to 4"),
        ("qwen3_moe", "router_aux_loss_coef", -1, "a number above 0"),
        ("qwen3_vl_moe", "text_config.attention_bias", True, "only False can be trained"),
        ("qwen3_5", "text_config.layer_types", ["sliding_attention"] * 4, "list only linear_attention and"),
        ("qwen3_5", "text_config.linear_num_key_heads", 3, "does not divide linear_num_value_heads 8"),
        ("qwen3_5_text", "rope_parameters.partial_rotary_factor", 0.1, "a whole number of pairs"),
        ("qwen2_5_vl", "text_config.rope_parameters.mrope_section", [4, 4, 4], "add up to 8"),
        ("qwen2_5_vl", "text_config.rope_parameters.rope_type", "dynamic", "can be trained"),
        ("qwen2_5_vl", "vision_config.window_size", 14, "28 pixels or more"),
        ("qwen2_5_vl", "vision_config.fullatt_block_indexes", "7", "a list of whole numbers"),
        ("qwen2_5_vl", "vision_config.tokens_per_second", 0, "a number above 0"),
        ("internvl", "vision_config.image_size", [112, 10**7], "the limit is 65,536"),
        ("internvl", "downsample_ratio", 1e-320, "a fraction such as 0.5"),
        ("smolvlm", "scale_factor", 10**5, "the limit is 64"),
    ],
    ids=lambda value: f"{value!s:.40}",
)
def test_a_value_that_no_model_has_is_refused_by_name(model_type, path, value, message, tmp_path):
    change(write_tiny_model(tmp_path, model_type), path, value)
    with pytest.raises(DHPError) as refusal:
        family_of(open_checkpoint(tmp_path))
    assert all(part in str(refusal.value) for part in (str(tmp_path), path, message))


@pytest.mark.parametrize("model_type", ["gpt_oss", "gemma3_text"])
def test_windowed_models_are_left_to_the_hosts_that_build_their_windows(model_type, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "sliding_window": 128}))
    checkpoint = open_checkpoint(str(tmp_path))
    assert BRIDGE in hosts_of(checkpoint) and PRETRAIN_VLM not in hosts_of(checkpoint)
    with pytest.raises(DHPError, match="no family trains"):
        family_of(checkpoint)


def test_the_limits_leave_room_for_the_largest_published_models(tmp_path):
    text = {"num_hidden_layers": 126, "hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128}
    text |= {"model_type": "llama", "vocab_size": 262208, "max_position_embeddings": 10485760, "rope_theta": 5e9}
    vision = {"num_hidden_layers": 45, "hidden_size": 3200, "num_attention_heads": 25, "image_size": 1540}
    config = {"model_type": "idefics3", "text_config": text, "vision_config": vision}
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint = open_checkpoint(tmp_path)
    assert family_of(checkpoint).name == "smolvlm" and encoder_of(checkpoint).layers == 45


def test_a_config_that_transformers_cannot_build_gets_one_error(tmp_path):
    change(write_tiny_model(tmp_path, "llama"), "pad_token_id", 10**6)
    with pytest.raises(DHPError, match=r"transformers cannot .*config\.json"):
        ModelDescription.load(tmp_path).empty_model()


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, "no tensor layers.3.mlp.up_proj.weight"),
        (torch.ones(3), r"shape \(3,\)"),
        (torch.ones(128, 64, dtype=torch.float8_e4m3fn), "quantized to F8_E4M3"),
    ],
)
def test_weights_that_do_not_fit_are_named_before_any_is_read(tensor, message, checkpoint, tmp_path):
    description = ModelDescription.load(write_tiny_model(tmp_path, "llama"))
    with pytest.raises(DHPError, match="--random-init"):
        StoredWeights(description)
    tensors = load_file(checkpoint("llama", False) / "model.safetensors") | {
        "model.layers.3.mlp.up_proj.weight": tensor
    }
    save_file({name: value for name, value in tensors.items() if value is not None}, tmp_path / "model.safetensors")
    with pytest.raises(DHPError, match=message):
        StoredWeights(description)


def test_an_output_matrix_that_differs_in_its_last_row_is_its_own(checkpoint, tmp_path):
    change(write_tiny_model(tmp_path, "llama", tied_embeddings=True), "vocab_size", 5000)
    tensors, words = load_file(checkpoint("llama", False) / "model.safetensors"), torch.ones(5000, 64)
    for last, own in ((1, False), (2, True)):
        tensors |= {"model.embed_tokens.weight": words, "lm_head.weight": torch.cat([words[1:], last * words[:1]])}
        save_file(tensors, tmp_path / "model.safetensors")
        assert StoredWeights(ModelDescription.load(tmp_path)).has_own_head() == own
