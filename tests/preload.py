"""What is slow and alike for all test ranks, done once in the process that they are forked from."""

import argparse
import contextlib
import functools
import gc
import importlib
import os

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asks for devices without starting CUDA, which forbids a fork

MODULES = (
    "pytest",
    "megatron.training.training",
    "megatron.core.models.multimodal.llava_model",
    "megatron.core.tokenizers.text.text_tokenizer",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.qwen2.tokenization_qwen2",
    "transformers.models.qwen3_vl.modeling_qwen3_vl",
    "megatron_dhp.data.media.reader",
    "megatron_dhp.finetune.training",
)


def remember_megatrons_help():
    """Its parser reads the help of its flags from its source, every time that it is built."""
    from megatron.training.argument_utils import ArgumentGroupFactory
    from megatron.training.arguments import add_megatron_arguments

    read, known = ArgumentGroupFactory._get_field_docstrings, {}

    @functools.wraps(read)
    def recall(factory, config):
        if config not in known:
            known[config] = read(factory, config)
        return dict(known[config])

    ArgumentGroupFactory._get_field_docstrings = recall
    add_megatron_arguments(argparse.ArgumentParser())


def build_validators():
    from megatron_dhp import DHPConfig, DHPError, planner
    from megatron_dhp.config.values import convert, field_kinds
    from megatron_dhp.data.settings import DataSettings

    for record in (DHPConfig, DataSettings, planner.ModelShape, planner.CostModel, planner.Problem):
        for name, kind in field_kinds(record).items():
            with contextlib.suppress(DHPError):
                convert(kind, None, name)


def preload():
    if importlib.import_module("torch").cuda.is_available():
        return
    for module in MODULES:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    with contextlib.suppress(ImportError):
        build_validators()
        remember_megatrons_help()
        importlib.import_module("PIL.Image").init()


gc.disable()
preload()
gc.freeze()  # else every rank walks, and so copies, all that was imported
gc.enable()
