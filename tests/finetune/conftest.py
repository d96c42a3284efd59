import json
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_dhp.demo.clips import write_demo_data
from megatron_dhp.demo.tiny import write_tiny_model
from tests.finetune import spies
from tests.finetune.reference import train_reference


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    return write_demo_data(tmp_path_factory.mktemp("clips"), samples=32)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny Hugging Face checkpoint with weights."""

    @cache
    def write(family="qwen3_vl", tied=True, odd_layers=False):
        folder = write_tiny_model(tmp_path_factory.mktemp(family), family, weights=True, tied_embeddings=tied)
        if odd_layers:
            add_layer(folder)
        return folder

    return write


def add_layer(folder):
    """A last layer for the language model, with the first one's weights in reverse."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    last = config["text_config"]["num_hidden_layers"]
    config["text_config"]["num_hidden_layers"] += 1
    for name in [name for name in tensors if ".layers.0." in name]:
        tensors[name.replace(".layers.0.", f".layers.{last}.")] = tensors[name].flip(0)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture(scope="session")
def oracle(tmp_path_factory, manifest):
    """The reference's steps for a checkpoint, and a spy that compares first gradients with its own."""

    @cache
    def run(folder, data=manifest, **options):
        steps = train_reference(folder, data, **options)
        file = tmp_path_factory.mktemp("gradients") / "first.pt"
        torch.save(steps[0]["gradients"], file)
        return SimpleNamespace(steps=steps, spy=partial(spies.first_gradients, file), names=set(steps[0]["gradients"]))

    return run
