"""A Hugging Face checkpoint as Megatron's model, without Megatron-LM's arguments."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.tensor_parallel import set_defaults_if_not_set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch.nn import functional

from megatron_dhp.config.rules import transformer_engine_version
from megatron_dhp.data.processors import load_processor
from megatron_dhp.engine.communicators import Communicators
from megatron_dhp.engine.model import ModelChunk, model_shape
from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath
from megatron_dhp.models.description import ModelDescription
from megatron_dhp.models.sources import StoredWeights
from megatron_dhp.models.tower import Tuning
from megatron_dhp.models.vlm import VisionLanguageModel
from megatron_dhp.models.weights import fill_parameters, require_known_tensors
from megatron_dhp.planner.models import frame_patches, vision_shape

_WORDS_UNIT = 128  # of a TP rank's share of the vocabulary


def load_chunks(
    job: Communicators,
    hf_model: FilePath,
    dtype: torch.dtype | None,
    tuning: Tuning,
    distributed_optimizer: bool,
    settings: Mapping[str, object],
) -> list[ModelChunk]:
    """A model that trains comes in Megatron's `DistributedDataParallel`. Every rank calls it."""
    dtype = dtype or (torch.float32 if job.device.type == "cpu" else torch.bfloat16)
    description, stored = job.together(lambda: _open(hf_model))
    config = job.together(lambda: _config(description, dtype, job.device, settings))
    normalize = job.together(lambda: load_processor(hf_model).normalize)
    words = description.text.vocab_size
    words += -words % (_WORDS_UNIT * config.tensor_model_parallel_size)
    encoder = description.encoder
    vision = vision_shape(encoder, frame_patches(encoder), trainable=not tuning.freeze_encoder) if encoder else None
    shape = model_shape(config, words, trainable=not tuning.freeze_language, vision=vision)
    models = [
        VisionLanguageModel(
            config,
            description,
            normalize,
            padded_vocab_size=words,
            tuning=tuning,
            planning_shape=shape,
            vp_stage=stage,
            pre_process=parallel_state.is_pipeline_first_stage(stage is None, stage),
            post_process=parallel_state.is_pipeline_last_stage(stage is None, stage),
        )
        for stage in range(config.virtual_pipeline_model_parallel_size or 0) or [None]
    ]
    chunks = job.together(lambda: [_filled(model, stored, job.device) for model in models])
    if tuning.freeze_language:
        return chunks
    sharing = {"use_distributed_optimizer": distributed_optimizer, "grad_reduce_in_fp32": not config.fp16}
    return [DistributedDataParallel(config, DistributedDataParallelConfig(**sharing), chunk) for chunk in chunks]


def _filled(model: VisionLanguageModel, stored: StoredWeights, device: torch.device) -> ModelChunk:
    fill_parameters(model, stored)
    for parameter in model.to(device).parameters():
        set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    return model if model.config.params_dtype == torch.float32 else Float16Module(model.config, model)


def _open(hf_model: FilePath) -> tuple[ModelDescription, StoredWeights]:
    description = ModelDescription.load(hf_model)
    require_known_tensors(description)
    stored = StoredWeights(description)
    if description.tied and stored.has_own_head():
        description = description.with_tied_embeddings(False)
    return description, stored


def _config(
    description: ModelDescription, dtype: torch.dtype, device: torch.device, settings: Mapping[str, object]
) -> TransformerConfig:
    known, arguments = {each.name for each in fields(TransformerConfig)}, description.megatron_arguments()
    tp = parallel_state.get_tensor_model_parallel_world_size()
    fixed: dict[str, Any] = {name: value for name, value in arguments.items() if name in known} | {
        "num_moe_experts": arguments["num_experts"],
        "gated_linear_unit": True,
        "activation_func": functional.silu,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "perform_initialization": False,
        "calculate_per_token_loss": True,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
        "virtual_pipeline_model_parallel_size": parallel_state.get_virtual_pipeline_model_parallel_world_size(),
        "context_parallel_size": parallel_state.get_context_parallel_world_size(),
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size(),
        "expert_tensor_parallel_size": parallel_state.get_expert_tensor_parallel_world_size(),
    }
    if clash := sorted(fixed.keys() & settings.keys()):
        raise DHPError(
            f"{clash[0]} follows from {description.checkpoint.name}, the dtype or the job's groups: drop it."
        )
    has_engine = device.type != "cpu" and transformer_engine_version() is not None
    interleaves = fixed["virtual_pipeline_model_parallel_size"] is not None
    defaults = {
        "overlap_p2p_comm": interleaves,
        "batch_p2p_comm": not interleaves,
        "transformer_impl": "transformer_engine" if has_engine else "local",
        "moe_grouped_gemm": has_engine,
        "moe_token_dispatcher_type": "alltoall",
        "use_cpu_initialization": device.type == "cpu",
        "sequence_parallel": tp > 1,
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
    }
    try:
        return TransformerConfig(**defaults | fixed | dict(settings))
    except (AssertionError, TypeError, ValueError) as error:
        raise DHPError(f"Megatron refuses the settings for {description.checkpoint.name}: {error}") from error
