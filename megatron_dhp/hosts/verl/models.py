"""The models that Megatron-Bridge builds for verl: which of them run on planned micro-batches, and how."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion.param_mapping import AutoMapping
from megatron.bridge.models.model_provider import ModelProviderMixin
from megatron.bridge.models.qwen_vl.modelling_qwen3_vl.attention import Qwen3VLSelfAttention
from megatron.bridge.models.qwen_vl.modelling_qwen3_vl.model import Qwen3VLModel
from megatron.bridge.models.qwen_vl.modelling_qwen3_vl.rope import get_rope_index
from megatron.bridge.models.qwen_vl.modelling_qwen3_vl.transformer_block import Qwen3VLTransformerBlock
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.attention import SelfAttention
from megatron.core.utils import unwrap_model
from torch import Tensor

from megatron_dhp.api import Sample
from megatron_dhp.batch.sample import Frame
from megatron_dhp.engine.model import ModelChunk, language_model_of, model_shape
from megatron_dhp.errors import DHPError
from megatron_dhp.hosts.bridge import qwen3_vl
from megatron_dhp.mcore.attention import DHPAttention
from megatron_dhp.mcore.device_batch import DeviceBatch, running_batch
from megatron_dhp.mcore.patching import Hook, Patches, bind

_STOCK = "use model_engine=megatron"
_KINDS = {"pixel_values": "image", "pixel_values_videos": "video"}


def _when_planned(replacement: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    batch = running_batch()
    return original(*args, **kwargs) if batch is None else replacement(batch, original, *args, **kwargs)


def _recompute_decoder(
    batch: DeviceBatch, original: Callable[..., Tensor], block: Qwen3VLTransformerBlock, *args: object, **kwargs: object
) -> Tensor:
    """Recomputes the layers alone. Bridge hands each the deepstack features, which verl frees after the first use."""
    given, config = bind(original, (block, *args), kwargs).arguments, block.config
    hidden, features = given["hidden_states"], given["deepstack_visual_embeds"] or ()
    if not features:
        return original(block, *args, **kwargs)

    def run(layer: torch.nn.Module, hidden: Tensor) -> Tensor:
        return layer(hidden, rotary_pos_emb=given["rotary_pos_emb"], packed_seq_params=given["packed_seq_params"])[0]

    hidden = hidden if hidden.requires_grad else hidden.detach().requires_grad_()  # for adapters behind frozen layers
    for number, layer in enumerate(block.layers):
        is_kept = config.recompute_method == "block" and number >= config.recompute_num_layers
        hidden = run(layer, hidden) if is_kept else tensor_parallel.checkpoint(partial(run, layer), False, hidden)
        if number < len(features):
            hidden = block._deepstack_process(hidden.clone(), given["visual_pos_masks"], features[number])
    return hidden


_HOOKS = (
    Hook(
        f"{Qwen3VLModel.__module__}:Qwen3VLModel.forward",
        partial(_when_planned, qwen3_vl.forward),
        "it cuts by the static group",
    ),
    Hook(
        f"{qwen3_vl.__name__}:Qwen3VLVisionTransformerBlock._checkpointed_forward",
        partial(_when_planned, qwen3_vl.recompute_tower),
        "its deepstack mergers would get no gradient",
    ),
    Hook(
        f"{Qwen3VLTransformerBlock.__module__}:Qwen3VLTransformerBlock._checkpointed_forward",
        partial(_when_planned, _recompute_decoder),
        "it would read freed memory",
        ("hidden_states", "rotary_pos_emb", "packed_seq_params", "visual_pos_masks", "deepstack_visual_embeds"),
    ),
)


def prepare_bridge() -> None:
    Patches("Megatron-Bridge").apply(_HOOKS)
    AutoMapping.register_module_type(DHPAttention.__name__, "column")  # for the weights of attention sinks


@contextlib.contextmanager
def reachable_value_head(provider: ModelProviderMixin, bridge: AutoBridge) -> Iterator[None]:
    """For building a critic. verl puts its head on the outer model, where a vision-language model never calls it."""
    provide, load, patches = provider.provide_distributed_model, bridge.load_hf_weights, Patches("Megatron-Bridge")

    def provide_with_head(**options: object) -> list[ModelChunk]:
        provider.register_pre_wrap_hook(_move_value_head)  # after those that verl has just added
        return provide(**options)

    def load_without_head(*args: object, allowed_mismatched_params: list[str]) -> object:
        return load(*args, allowed_mismatched_params=[*allowed_mismatched_params, "language_model.output_layer.weight"])

    patches.set(provider, "provide_distributed_model", provide_with_head)
    patches.set(bridge, "load_hf_weights", load_without_head)
    try:
        yield
    finally:
        patches.undo()


def _move_value_head(models: list[ModelChunk]) -> None:
    for model in models:
        if isinstance(model, Qwen3VLModel) and hasattr(model, "output_layer"):
            model.language_model.output_layer = model.output_layer
            del model.output_layer


def check_model(chunk: ModelChunk) -> None:
    """A forward or an attention of another kind might read a row's position from the static group."""
    model = unwrap_model(chunk)
    if type(model) is not Qwen3VLModel and (type(model) is not GPTModel or model.position_embedding_type == "mrope"):
        raise DHPError(f"DHP's engine runs GPT models and Qwen3-VL, and this is a {type(model).__name__}: {_STOCK}.")
    for layer in language_model_of(chunk).decoder.layers:
        if (kind := type(layer.self_attention)) not in (SelfAttention, Qwen3VLSelfAttention):
            raise DHPError(
                f"layer {layer.layer_number} has {kind.__name__}, which DHP's engine does not run: {_STOCK}."
            )


def plan_options(chunk: ModelChunk) -> dict[str, Any]:
    """What `Job.plan` cannot see of the model by itself."""
    model = unwrap_model(chunk)
    if not isinstance(model, Qwen3VLModel):
        return {}
    tower = qwen3_vl.vision_shape(model, model.config)
    shape = model_shape(model.config, model.language_model.vocab_size, vision=tower)
    return {"shape": shape, "position_axes": 3, "tower_is_tensor_parallel": True, "forward": _forward_qwen}


def _forward_qwen(chunk: ModelChunk, batch: Mapping[str, Any], labels: Tensor | None) -> Tensor:
    return chunk(batch["tokens"], labels=labels, loss_mask=batch["loss_mask"])


def add_media(chunk: ModelChunk, sample: Sample, inputs: Mapping[str, Any]) -> Sample:
    """The sample with the frames of its `multi_modal_inputs`, and with the positions that Bridge would give it."""
    model, tokens = unwrap_model(chunk), torch.as_tensor(sample.tokens).cpu()
    present = {key: kind for key, kind in _KINDS.items() if inputs.get(key) is not None}
    if not present:
        return sample
    if not isinstance(model, Qwen3VLModel):
        raise DHPError(f"{sample.name} has {next(iter(present))}, but the model has no vision tower: use text data.")
    config, found = model.config, list[tuple[Frame, Tensor]]()
    grids = {f"{kind}_grid_thw": inputs[f"{kind}_grid_thw"].cpu() for kind in present.values()}
    for key, kind in present.items():
        shapes = [(1, h, w) for t, h, w in grids[f"{kind}_grid_thw"].tolist() for _ in range(t)]
        patches = [h * w for _, h, w in shapes]
        counts = [count // config.spatial_merge_size**2 for count in patches]
        places = (tokens == getattr(config, f"{kind}_token_id")).nonzero()[:, 0]
        if len(places) != sum(counts) or len(inputs[key]) != sum(patches):
            raise DHPError(
                f"{sample.name} has {len(places)} {kind} tokens and {len(inputs[key])} patches, where its grids need "
                f"{sum(counts)} and {sum(patches)}: truncate no prompt, and keep the {kind} token out of responses."
            )
        pixels = inputs[key].cpu().to(config.params_dtype).split(patches)
        for rows, shape, values in zip(places.split(counts), shapes, pixels, strict=True):
            if rows[-1] - rows[0] != len(rows) - 1:
                raise DHPError(f"{sample.name} has other tokens within a frame's {kind} tokens: keep those together.")
            found.append((Frame(int(rows[0]), len(rows), len(values), shape), values))
    found.sort(key=lambda pair: pair[0].start)
    markers = (config.image_token_id, config.video_token_id, config.vision_start_token_id)
    positions = get_rope_index(config.spatial_merge_size, *markers, tokens[None], **grids)[0][:, 0]
    return replace(sample, positions=positions, frames=[pair[0] for pair in found], pixels=[pair[1] for pair in found])
