"""Bridge's Qwen3-VL on a planned micro-batch.

Its own forward encodes every frame on every rank and then cuts the pack by the static group. Here the pack is already
cut, each frame is encoded once, and the model's own tower and language model do the rest.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core import tensor_parallel
from torch import Tensor

from megatron_dhp.batch.sample import Frame
from megatron_dhp.errors import DHPError
from megatron_dhp.hosts.bridge.state import running
from megatron_dhp.mcore.features import place_features
from megatron_dhp.mcore.patching import bind
from megatron_dhp.planner import VisionShape
from megatron_dhp.runtime.device import upload

_TYPICAL_PATCHES_PER_FRAME = 1024  # for the cost estimate only: a loader's frames are not known beforehand


def adopt(chunks: Sequence[Any], ddp_config: Any) -> VisionShape:
    """Prepare the model's chunks for `forward`, and describe the tower alike on every stage."""
    for chunk in chunks:
        chunk.typical_frame, chunk.patch_dtype = partial(_typical_frame, chunk), chunk.config.params_dtype
        chunk.dhp_always_encode = ddp_config is not None and (
            ddp_config.overlap_grad_reduce or ddp_config.overlap_param_gather
        )
        for layer in chunk.decoder.layers:
            layer.self_attention.register_forward_pre_hook(_as_packed_rows, with_kwargs=True)
    config, vision = chunks[0].config, chunks[0].vision_transformer_config
    return VisionShape(
        layers=vision.depth,
        hidden=vision.hidden_size,
        ffn_hidden=vision.intermediate_size,
        patch_width=_patch_width(vision),
        patches_per_frame=_TYPICAL_PATCHES_PER_FRAME,
        trainable=not getattr(config, "freeze_vision_model", False),
        recompute=config.recompute_granularity == "full",
    )


def forward(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if (batch := running.batch()) is None:
        return original(model, *args, **kwargs)
    given = bind(original, (model, *args), kwargs).arguments
    tokens = given["input_ids"]
    if tokens is None or tokens.shape != batch["tokens"].shape:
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
        position_ids=batch["position_ids"].expand(3, -1)[:, None],
        attention_mask=None,
        decoder_input=hidden,
        labels=given["labels"],
        loss_mask=given["loss_mask"],
        packed_seq_params=replace(
            batch["packed_seq_params"], positions=torch.arange(tokens.numel(), device=tokens.device)
        ),
        runtime_gather_output=given["runtime_gather_output"],
        visual_pos_masks=is_vision,
        deepstack_visual_embeds=deepstack,
    )


def recompute_tower(original: Callable[..., Any], block: Any, *args: Any, **kwargs: Any) -> Any:
    """Bridge returns deepstack features from its checkpoints in a list, where autograd loses them and their gradients.

    Here only the layers are recomputed, and the deepstack mergers run between them.
    """
    if running.batch() is None:
        return original(block, *args, **kwargs)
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
            deepstack.append(block.deepstack_merger_list[block.deepstack_visual_indexes.index(number)](hidden))
    return hidden, deepstack


def _run_layer(layer: Any, passed: dict[str, Any], hidden: Tensor) -> Tensor:
    return layer(hidden, **passed)[0]


def _embed(model: Any, tokens: Tensor, batch: dict[str, Any]) -> tuple[Tensor, Tensor | None, list[Tensor] | None]:
    """The decoder's input [rows, 1, hidden], the mask of vision rows, and those rows' deepstack features."""
    features, route, tp = _encode(model, batch), batch["route"], model.pg_collection.tp
    hidden = model.language_model.embedding(input_ids=tokens, position_ids=None)
    if route is None:
        levels = hidden + features.sum().to(hidden.dtype)  # zero; it ties a blank frame into backward
    else:
        features = place_features(features, route, batch["packed_seq_params"].cp_group).to(hidden.dtype)
        hidden = torch.where(upload(route.is_vision, hidden.device)[:, None, None], features[:, :1], hidden)
        levels = torch.cat([hidden, features[:, 1:]], dim=1)
    if model.config.sequence_parallel:
        levels = tensor_parallel.scatter_to_sequence_parallel_region(levels, group=tp)
    if route is None:
        return levels, None, None
    is_vision = np.split(route.is_vision, tp.size())[tp.rank()] if model.config.sequence_parallel else route.is_vision
    deepstack = levels[upload(np.flatnonzero(is_vision), hidden.device), 1:].unbind(1)
    return levels[:, :1].contiguous(), upload(is_vision, hidden.device)[None], list(deepstack) or None


def _encode(model: Any, batch: dict[str, Any]) -> Tensor:
    """[tokens, 1 + deepstack levels, hidden] for the frames of this rank, which its whole TP group encodes together."""
    tower, vision, device = model.vision_model, model.vision_transformer_config, batch["tokens"].device
    trainable = any(parameter.requires_grad for parameter in tower.parameters())
    grids, first = [], 0
    for stack, _ in batch["pixels"]:  # frames of one size are as one video: the tower attends within each
        grids.append((len(stack), *batch["frames"][first].shape[1:]))
        first += len(stack)
    if grids:
        patches = torch.cat([stack.flatten(0, 1).to(device, non_blocking=True) for stack, _ in batch["pixels"]])
    elif trainable and model.dhp_always_encode and model.training:
        # Overlapped reduction waits for a gradient of every parameter.
        grids = [(1, vision.spatial_merge_size, vision.spatial_merge_size)]
        patches = torch.zeros(vision.spatial_merge_size**2, _patch_width(vision), device=device)
    else:
        shape = (0, 1 + len(vision.deepstack_visual_indexes), model.config.hidden_size)
        return torch.zeros(shape, dtype=model.config.params_dtype, device=device, requires_grad=trainable)
    main, deepstack = tower(hidden_states=patches, grid_thw=torch.tensor(grids, device=device))
    features = torch.stack([main, *deepstack], dim=1).to(model.config.params_dtype)
    return features if batch["pixels"] else features[:0]


def _typical_frame(model: Any, patches: int) -> Frame:
    """For calibration."""
    merge = model.vision_transformer_config.spatial_merge_size
    cells = max(1, math.isqrt(patches) // merge)
    return Frame(0, cells**2, (cells * merge) ** 2, (1, cells * merge, cells * merge))


def _patch_width(vision: Any) -> int:
    return vision.in_channels * vision.temporal_patch_size * vision.patch_size**2


def _as_packed_rows(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Bridge's attention takes the batch axis off every pack, and puts it back only in this format."""
    params = kwargs.get("packed_seq_params")
    return params and (args, {**kwargs, "packed_seq_params": replace(params, qkv_format="thd")})
