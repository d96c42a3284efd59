from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch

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
    def write(family="qwen3_vl", tied=True):
        return write_tiny_model(tmp_path_factory.mktemp(family), family, weights=True, tied_embeddings=tied)

    return write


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
