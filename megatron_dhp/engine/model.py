"""A host's built model, as the engine needs to know it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import torch
from megatron.core import pipeline_parallel
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.utils import get_attr_wrapped_model, get_model_config
from torch import Tensor

from megatron_dhp.batch.packing import RankPosition
from megatron_dhp.batch.sample import Frame
from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.windows import layer_window
from megatron_dhp.planner import ModelShape, VisionShape
from megatron_dhp.planner.shapes import ABSENT, DELTA, DENSE, EXPERTS, FULL, WINDOWED, DeltaShape, LatentShape

ModelChunk: TypeAlias = MegatronModule  # one virtual pipeline stage of a model, inside the host's wrappers
# From (an iterator of batches, a chunk of the model) to its output and the loss function for that output.
ForwardStep: TypeAlias = Callable[..., tuple[Tensor, Callable[..., Any] | None]]
Reports = list[dict[str, Tensor]]  # what the loss function reported for each micro-batch, on the last stage
Schedule = Callable[..., Reports]  # one of Megatron's forward-backward functions
_ACTIVATION_FUSIONS = ("bias_swiglu_fusion", "bias_activation_fusion", "use_te_activation_func", "use_fused_swiglu")


class ExampleFrame(NamedTuple):
    """A frame of the data's typical size, and pixels for it as the encoder takes them. Calibration times it."""

    frame: Frame
    pixels: Tensor


@dataclass(frozen=True, kw_only=True)
class HostModel:
    chunks: list[ModelChunk]
    forward_step: ForwardStep
    optimizer: MegatronOptimizer | None  # so that the state which it holds already counts once
    shape: ModelShape
    example_frame: Callable[[], ExampleFrame | None] = lambda: None
    tower_is_tensor_parallel: bool = False  # or else each TP rank encodes other frames
    promised_bytes: float = 0.0  # what the optimizers of other models have yet to take

    @property
    def config(self) -> TransformerConfig:
        return get_model_config(self.chunks[0])

    @property
    def ddp_config(self) -> DistributedDataParallelConfig | None:
        return getattr(self.chunks[0], "ddp_config", None)

    @property
    def groups(self) -> ProcessGroupCollection:
        return language_model_of(self.chunks[0]).pg_collection

    def position(self, pool_rank: int) -> RankPosition:
        tp, first_stage = self.groups.tp, self.groups.pp.rank() == 0
        if self.tower_is_tensor_parallel:
            return RankPosition(pool_rank, first_stage=first_stage)
        return RankPosition(pool_rank, tp.rank(), tp.size(), first_stage)

    def schedule(self) -> Schedule:
        """Megatron's schedule on the model's own groups, since a host may keep none in `parallel_state`."""
        config, groups, choose = self.config, self.groups, pipeline_parallel.get_forward_backward_func
        while hasattr(choose, "dhp_hook"):  # ours would hand back a schedule that draws the host's data
            choose = choose.__wrapped__
        schedule = choose(pp_size=groups.pp.size(), vp_size=config.virtual_pipeline_model_parallel_size)
        between_stages = P2PCommunicator(pp_group=groups.pp, config=config) if groups.pp.size() > 1 else None
        return partial(schedule, pg_collection=groups, p2p_communicator=between_stages)


@runtime_checkable
class ShapedModel(Protocol):
    """A language model that is more than its `TransformerConfig` says, as one with a tower or frozen parts is."""

    planning_shape: ModelShape


@runtime_checkable
class Tower(Protocol):
    def typical_frame(self, patches: int) -> Frame: ...


def describe_model(
    chunks: list[ModelChunk], forward_step: ForwardStep, optimizer: MegatronOptimizer | None
) -> HostModel:
    """For a model of Megatron's own layers, or of a family's."""
    first = language_model_of(chunks[0])
    is_shaped = isinstance(first, ShapedModel)
    shape = first.planning_shape if is_shaped else model_shape(get_model_config(chunks[0]), first.vocab_size)
    example = partial(_example_frame, chunks[0], shape)
    return HostModel(chunks=chunks, forward_step=forward_step, optimizer=optimizer, shape=shape, example_frame=example)


def _example_frame(chunk: ModelChunk, shape: ModelShape) -> ExampleFrame | None:
    tower = next((module for module in chunk.modules() if isinstance(module, Tower)), None)
    if tower is None or shape.vision is None:
        return None
    frame, chance = tower.typical_frame(shape.vision.patches_per_frame), torch.Generator().manual_seed(0)
    return ExampleFrame(frame, torch.randint(256, (*frame.shape, 3), generator=chance, dtype=torch.uint8))


def language_model_of(chunk: ModelChunk) -> GPTModel:
    """The `GPTModel` or `HybridModel` inside the host's wrappers, or inside a multimodal model."""
    model = get_attr_wrapped_model(chunk, "set_input_tensor", return_model_obj=True)
    if isinstance(plain := getattr(model, "module", model), GPTModel):
        return plain  # the usual case, which a forward step meets
    # Bridge's multimodal models pass for their language model, and may lie within a wrapper for 16 bits.
    inner = (getattr(module, "language_model", None) for module in model.modules())
    for candidate in itertools.chain(inner, model.modules()):
        if hasattr(getattr(candidate, "decoder", None), "layers"):
            return candidate
    raise DHPError(
        f"{type(model).__name__} has no transformer decoder: DHP trains models built on GPTModel or HybridModel."
    )


def model_shape(
    config: TransformerConfig, vocab: int, *, trainable: bool = True, vision: VisionShape | None = None
) -> ModelShape:
    experts = getattr(config, "num_moe_experts", None)
    shape = ModelShape(
        layers=config.num_layers,
        hidden=config.hidden_size,
        ffn_hidden=config.ffn_hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_query_groups,
        head_dim=config.kv_channels,
        vocab=vocab,
        bytes_per_value=config.params_dtype.itemsize,
        gated_mlp=config.gated_linear_unit,
        moe_top_k=config.moe_router_topk if experts else 0,
        moe_ffn_hidden=(config.moe_ffn_hidden_size or 0) if experts else 0,
        tensor_parallel=config.tensor_model_parallel_size,
        recompute=config.recompute_granularity == "full",
        fused_activation=any(getattr(config, name, False) for name in _ACTIVATION_FUSIONS),
        trainable=trainable,
        vision=vision,
        gated_attention=bool(getattr(config, "attention_output_gate", False)),
        shared_ffn_hidden=(getattr(config, "moe_shared_expert_intermediate_size", 0) or 0) if experts else 0,
        prediction_layers=getattr(config, "mtp_num_layers", 0) or 0,
    )
    if getattr(config, "multi_latent_attention", False):
        latent = LatentShape(
            query_rank=config.q_lora_rank or 0,
            kv_rank=config.kv_lora_rank,
            rotary_dim=config.qk_pos_emb_head_dim,
            value_dim=config.v_head_dim,
        )
        shape = replace(shape, latent=latent, kv_heads=shape.heads, head_dim=config.qk_head_dim + latent.rotary_dim)
    layers, linear = range(shape.layers), getattr(config, "linear_attention_freq", None) or []
    if isinstance(linear, int):  # every so many layers attend
        linear = [(layer + 1) % linear for layer in layers]
    if isinstance(sparse := getattr(config, "moe_layer_freq", 1), int):
        sparse = [layer % sparse == 0 for layer in layers]
    # A hybrid's config may hold lists of another length: its pattern decides.
    mixers = "".join(DELTA if layer < len(linear) and linear[layer] else FULL for layer in layers)
    mlps = "".join(EXPERTS if experts and (layer >= len(sparse) or sparse[layer]) else DENSE for layer in layers)
    return _with_layers(shape, config, mixers, mlps)


def with_hybrid_pattern(shape: ModelShape, config: TransformerConfig, pattern: str) -> ModelShape:
    """The shape of a `HybridModel`, each of whose layers is a mixer or an MLP. An unknown one counts as attention."""
    symbols = pattern.partition("/")[0].replace("|", "")
    mixers = "".join(ABSENT if each in (DENSE, EXPERTS) else DELTA if each == DELTA else FULL for each in symbols)
    mlps = "".join(each if each in (DENSE, EXPERTS) else ABSENT for each in symbols)
    return _with_layers(shape, config, mixers, mlps)


def _with_layers(shape: ModelShape, config: TransformerConfig, mixers: str, mlps: str) -> ModelShape:
    """`mixers` does not tell yet which of the layers that attend have a window."""
    windows = [layer_window(config, number) if each == FULL else None for number, each in enumerate(mixers, 1)]
    mixers = "".join(WINDOWED if window else each for each, window in zip(mixers, windows, strict=True))
    delta = None
    if DELTA in mixers:
        delta = DeltaShape(
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
        )
    return replace(
        shape,
        mixers=mixers if mixers.strip(FULL) else "",
        mlps=mlps if mlps.strip(EXPERTS if shape.moe_top_k else DENSE) else "",
        window=max(window or 0 for window in windows),
        delta=delta,
    )
