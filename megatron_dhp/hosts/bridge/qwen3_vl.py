"""Bridge's Qwen3-VL, and the Qwen3.5 that is built on it, on a planned micro-batch.

Its own forward encodes every frame on every rank and then cuts the pack by the static group. Here the pack is already
cut, each frame is encoded once, and the model's own tower and language model do the rest.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from megatron.bridge.models.qwen_vl.modelling_qwen3_vl.model import Qwen3VLModel
from megatron.bridge.models.qwen_vl.modelling_qwen3_vl.transformer_block import Qwen3VLVisionTransformerBlock
from megatron.core import tensor_parallel
from torch import Tensor, nn

from megatron_dhp.batch.sample import Frame
from megatron_dhp.engine.model import ExampleFrame
from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.device_batch import DeviceBatch
from megatron_dhp.mcore.features import place_features
from megatron_dhp.mcore.patching import bind
from megatron_dhp.planner import VisionShape
from megatron_dhp.runtime.device import upload

_TYPICAL_PATCHES_PER_FRAME = 1024  # for the cost estimate only: a loader's frames are not known beforehand


def vision_shape(model: Qwen3VLModel, settings: object) -> VisionShape:
    """The tower's dimensions, alike on every stage."""
    config, vision = model.config, model.vision_transformer_config
    recompute = getattr(settings, "vision_recompute_granularity", "inherit")
    return VisionShape(
        layers=vision.depth,
        hidden=vision.hidden_size,
        ffn_hidden=vision.intermediate_size,
        patch_width=_patch_width(model),
        patches_per_frame=_TYPICAL_PATCHES_PER_FRAME,
        trainable=not getattr(settings, "freeze_vision_model", False),
        recompute=(config.recompute_granularity if recompute == "inherit" else recompute) == "full",
    )


def example_frame(model: Qwen3VLModel) -> ExampleFrame:
    merge = model.vision_transformer_config.spatial_merge_size
    cells = max(1, math.isqrt(_TYPICAL_PATCHES_PER_FRAME) // merge)
    frame = Frame(0, cells**2, (cells * merge) ** 2, (1, cells * merge, cells * merge))
    patches = torch.randn(frame.patches, _patch_width(model), generator=torch.Generator().manual_seed(0))
    return ExampleFrame(frame, patches.to(model.config.params_dtype))


def forward(
    batch: DeviceBatch, original: Callable[..., Tensor], model: Qwen3VLModel, *args: object, **kwargs: object
) -> Tensor:
    given = bind(original, (model, *args), kwargs).arguments
    tokens = given["input_ids"]
    if tokens is None or tokens.shape != batch.tokens.shape:
        raise DHPError(
            "the forward step padded or cut a planned micro-batch, which is already this rank's share: pass its "
            "tokens and labels on unchanged, or use Bridge's vlm_step or qwen3_vl_step."
        )
    hidden = is_vision = deepstack = None
    if model.pre_process:
        hidden, is_vision, deepstack = _embed(model, tokens, batch)
    model.language_model.rotary_pos_emb.is_thd_format = True  # an angle for each row, cut by no group
    return model.language_model(
        input_ids=tokens,
        position_ids=batch.position_ids.expand(3, -1)[:, None],
        attention_mask=None,
        decoder_input=hidden,
        labels=given["labels"],
        loss_mask=given["loss_mask"],
        packed_seq_params=replace(batch.pack, positions=torch.arange(tokens.numel(), device=tokens.device)),
        runtime_gather_output=given["runtime_gather_output"],
        visual_pos_masks=is_vision,
        deepstack_visual_embeds=deepstack,
    )


def recompute_tower(
    batch: DeviceBatch,
    original: Callable[..., object],
    block: Qwen3VLVisionTransformerBlock,
    *args: object,
    **kwargs: object,
) -> tuple[Tensor, list[Tensor]]:
    """Recomputes the tower's layers alone, and runs the deepstack mergers between them.

    Bridge returns deepstack features from its checkpoints in a list, where autograd loses them and their gradients.
    """
    given, config = bind(original, (block, *args), kwargs).arguments, block.config
    passed = {name: given[name] for name in ("attention_mask", "rotary_pos_emb", "packed_seq_params")}
    hidden, deepstack = given["hidden_states"], []
    for number, layer in enumerate(block.layers):
        if not hidden.requires_grad and any(parameter.requires_grad for parameter in layer.parameters()):
            hidden = hidden.detach().requires_grad_()  # or a checkpoint would skip adapters behind frozen layers
        run = partial(_run_layer, layer, passed)
        recomputed = config.recompute_method == "uniform" or number < config.recompute_num_layers
        hidden = tensor_parallel.checkpoint(run, False, hidden) if recomputed else run(hidden)
        if number in block.deepstack_visual_indexes:
            merger = block.deepstack_merger_list[block.deepstack_visual_indexes.index(number)]
            deepstack.append(merger(hidden.clone()))  # under verl, the next layer's backward frees its input
    return hidden, deepstack


def _run_layer(layer: nn.Module, passed: dict[str, object], hidden: Tensor) -> Tensor:
    return layer(hidden, **passed)[0]


def _embed(
    model: Qwen3VLModel, tokens: Tensor, batch: DeviceBatch
) -> tuple[Tensor, Tensor | None, list[Tensor] | None]:
    """The decoder's input [rows, 1, hidden], the mask of vision rows, and those rows' deepstack features."""
    features, route, tp = _encode(model, batch), batch.route, model.pg_collection.tp
    hidden = model.language_model.embedding(input_ids=tokens, position_ids=None)
    if route is None:
        levels = hidden + features.sum().to(hidden.dtype)  # zero; it ties a blank frame into backward
    else:
        features = place_features(features, route, batch.group).to(hidden.dtype)
        hidden = torch.where(upload(route.is_vision, hidden.device)[:, None, None], features[:, :1], hidden)
        levels = torch.cat([hidden, features[:, 1:]], dim=1)
    if model.config.sequence_parallel:
        levels = tensor_parallel.scatter_to_sequence_parallel_region(levels, group=tp)
    if route is None:
        return levels, None, None
    is_vision = np.split(route.is_vision, tp.size())[tp.rank()] if model.config.sequence_parallel else route.is_vision
    deepstack = levels[upload(np.flatnonzero(is_vision), hidden.device), 1:].unbind(1)
    return levels[:, :1].contiguous(), upload(is_vision, hidden.device)[None], list(deepstack) or None


def _encode(model: Qwen3VLModel, batch: DeviceBatch) -> Tensor:
    """[tokens, 1 + deepstack levels, hidden] for the frames of this rank, which its whole TP group encodes together."""
    tower, vision, device = model.vision_model, model.vision_transformer_config, batch.tokens.device
    trainable = any(parameter.requires_grad for parameter in tower.parameters())
    grids, first = [], 0
    for stack, _ in batch.pixels:  # frames of one size are as one video: the tower attends within each
        grids.append((len(stack), *batch.frames[first].shape[1:]))
        first += len(stack)
    if grids:
        patches = torch.cat([stack.flatten(0, 1).to(device, non_blocking=True) for stack, _ in batch.pixels])
    elif trainable and batch.uses_all_parameters and model.training:
        # Overlapped reduction waits for a gradient of every parameter.
        grids = [(1, vision.spatial_merge_size, vision.spatial_merge_size)]
        patches = torch.zeros(vision.spatial_merge_size**2, _patch_width(model), device=device)
    else:
        shape = (0, 1 + len(getattr(vision, "deepstack_visual_indexes", ())), model.config.hidden_size)
        return torch.zeros(shape, dtype=model.config.params_dtype, device=device, requires_grad=trainable)
    main, deepstack = tower(hidden_states=patches, grid_thw=torch.tensor(grids, device=device))
    features = torch.stack([main, *deepstack], dim=1).to(model.config.params_dtype)
    return features if batch.pixels else features[:0]


def _patch_width(model: Qwen3VLModel) -> int:
    vision = model.vision_transformer_config
    return vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
