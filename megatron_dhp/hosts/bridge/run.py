"""A run of Megatron-Bridge's loop: its groups, and the models that it may train."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.bridge.models.gemma.gemma3_provider import Gemma3SelfAttention
from megatron.bridge.models.qwen_vl.modeling_qwen35.hybrid_model import Qwen35VLHybridModel
from megatron.bridge.models.qwen_vl.modelling_qwen3_vl.attention import Qwen3VLSelfAttention
from megatron.bridge.models.qwen_vl.modelling_qwen3_vl.model import Qwen3VLModel
from megatron.bridge.training.config import ConfigContainer
from megatron.core.models.gpt import GPTModel
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.utils import get_model_config, unwrap_model

from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.engine.communicators import Communicators
from megatron_dhp.engine.model import ForwardStep, HostModel, ModelChunk, language_model_of, model_shape
from megatron_dhp.errors import DHPError
from megatron_dhp.hosts.bridge import qwen3_vl
from megatron_dhp.hosts.run import TrainingRun
from megatron_dhp.mcore.attention import DHPAttention
from megatron_dhp.mcore.delta_net import GatedDeltaNet
from megatron_dhp.mcore.latent import is_stock_latent_attention
from megatron_dhp.mcore.layers import blocks_of, layers_of
from megatron_dhp.mcore.patching import temporarily


class BridgeRun(TrainingRun):
    def __init__(self, config: DHPConfig, container: ConfigContainer, groups: ProcessGroupCollection) -> None:
        timeout = timedelta(minutes=container.dist.distributed_timeout_minutes)
        communicators = Communicators(groups.dp_cp, cpu=config.cpu, timeout=timeout)
        super().__init__(config, communicators, container.model.seq_length, container.checkpoint.save)
        self.container, self.groups = container, groups

    def prepare_model(
        self, chunks: list[ModelChunk], forward_step: ForwardStep, optimizer: MegatronOptimizer | None
    ) -> HostModel:
        model, config = unwrap_model(chunks[0]), get_model_config(chunks[0])
        describe = partial(HostModel, chunks=chunks, forward_step=forward_step, optimizer=optimizer)
        if not isinstance(model, Qwen3VLModel):
            return describe(shape=model_shape(config, model.vocab_size))
        settings = self.container.model  # a builder's model keeps only the transformer's part of it
        trainable, vision = (
            not getattr(settings, "freeze_language_model", False),
            qwen3_vl.vision_shape(model, settings),
        )
        return describe(
            shape=model_shape(config, model.language_model.vocab_size, trainable=trainable, vision=vision),
            example_frame=partial(qwen3_vl.example_frame, model),
            tower_is_tensor_parallel=True,
        )


def check_model(chunk: ModelChunk) -> None:
    """Refuses a model with a forward of its own, as many of Bridge's have. One that read positions would go wrong."""
    model = unwrap_model(chunk)
    if type(model) not in (GPTModel, HybridModel, Qwen3VLModel, Qwen35VLHybridModel):
        raise DHPError(
            f"DHP trains Bridge's GPT and hybrid models, Qwen3-VL and Qwen3.5, and this is a {type(model).__name__}, "
            "whose forward knows nothing of planned groups: set dhp.enabled=false."
        )
    if type(model) is GPTModel and model.position_embedding_type == "mrope":
        raise DHPError("a GPT model with mrope takes its positions by the static group: set dhp.enabled=false.")
    if type(model) is Qwen3VLModel and model.config.mtp_num_layers:
        raise DHPError("Qwen3-VL's multi-token prediction shifts tokens by its own rule: set model.mtp_num_layers=0.")
    for layer in (layer for block in blocks_of(language_model_of(chunk)) for layer in layers_of(block)):
        attention = getattr(layer, "self_attention", layer)
        if type(attention) in (GatedDeltaNet, IdentityOp):  # the latter in a hybrid's MLP layers
            continue
        core = getattr(attention, "core_attention", attention)
        is_plain = type(attention) in (SelfAttention, Gemma3SelfAttention, Qwen3VLSelfAttention)
        if not (is_plain or is_stock_latent_attention(attention)) or not isinstance(core, DHPAttention):
            raise DHPError(
                f"layer {layer.layer_number} has {type(attention).__name__} over {type(core).__name__}, and DHP "
                "stands in only for Megatron's stock causal attention and gated delta net: set dhp.enabled=false."
            )


def add_hierarchy(
    original: Callable[..., ProcessGroupCollection], model_config: TransformerConfig, *args: object, **kwargs: object
) -> ProcessGroupCollection:
    """Adds the groups that Megatron makes of hierarchical sizes, which Bridge's decentralized groups refuse."""
    if (sizes := model_config.hierarchical_context_parallel_sizes) is None:
        return original(model_config, *args, **kwargs)
    with temporarily(model_config, hierarchical_context_parallel_sizes=None):
        groups = original(model_config, *args, **kwargs)
    members: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(members, tuple(dist.get_process_group_ranks(groups.cp)))
    grids = torch.tensor(sorted(set(members)), device="cpu").unflatten(1, (-1, sizes[0]))  # [group, ring, a2a]
    levels = (grids.flatten(0, 1), grids.transpose(1, 2).flatten(0, 1))
    groups.hcp = [dist.new_subgroups_by_enumeration(level.tolist())[0] for level in levels]
    return groups
