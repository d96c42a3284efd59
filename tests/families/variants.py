"""Tiny checkpoints under other configs, and with their files laid out as published ones are."""

import json

import torch
from safetensors.torch import save_file

from megatron_dhp.demo import tiny
from tests.finetune.reference import load_model


def write_variant(folder, model_type, changes):
    """`changes` go into the language model's config."""
    tiny.write_tiny_model(folder, model_type)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    tiny._write_weights(folder, "text_config" in config, 0, {"A_log": (-5, 0)})
    return folder


def with_experts_stored(folder, layout):
    """Qwen3.5 also gets tensors for multi-token prediction, of which transformers knows nothing."""
    model, tensors = load_model(folder), {}
    for name, tensor in model.state_dict().items():
        experts, _, kind = name.rpartition(".")
        if not experts.endswith(".experts") or layout == "stacked":
            tensors[name] = tensor
        elif layout == "transposed":
            tensors[name] = tensor.transpose(1, 2)
        else:
            products = ("gate_proj", "up_proj") if kind == "gate_up_proj" else ("down_proj",)
            for number, matrix in enumerate(tensor):
                parts = zip(products, matrix.chunk(len(products)), strict=True)
                tensors |= {f"{experts}.{number}.{product}.weight": part for product, part in parts}
    if model.config.model_type.startswith("qwen3_5"):
        tensors |= {
            "mtp.fc.weight": torch.ones(64, 128),
            "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.eye(24, 64),
        }
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(tensors, folder / "rewritten", {"format": "pt"})
    (folder / "rewritten").replace(folder / "model.safetensors")
    return folder
