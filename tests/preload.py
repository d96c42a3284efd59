"""The slow imports, done once in the process that test ranks are forked from."""

import argparse
import contextlib
import functools
import gc
import inspect
import os

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asks for devices without starting CUDA, which forbids a fork

import torch

if not torch.cuda.is_available():
    with contextlib.suppress(ImportError):
        import megatron.training.training
        import transformers.models.qwen3_vl.modeling_qwen3_vl  # noqa: F401
        from transformers import AutoConfig, AutoTokenizer, Qwen2Tokenizer  # noqa: F401

        import megatron_dhp.data.media.reader
        import megatron_dhp.finetune.training  # noqa: F401

        inspect.getsource = functools.cache(inspect.getsource)  # Megatron's parser reads its help from its source
        megatron.training.arguments.add_megatron_arguments(argparse.ArgumentParser())


gc.freeze()  # else every rank walks, and so copies, all that was imported
