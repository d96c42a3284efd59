"""Gives a pipeline stage its LoRA adapters."""

import zlib
from collections.abc import Collection, Sequence
from functools import partial

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron.core.transformer.utils import ensure_metadata_has_dp_cp_group, make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.lora import Adaptation, Adapter, require_gradient_behind
from megatron_dhp.models.adapter import ADAPTERS, LoRA
from megatron_dhp.models.vlm import VisionLanguageModel
from megatron_dhp.models.weight_rules import Cut
from megatron_dhp.models.weights import Read, Source, fill_parameters, named_parameters, source_of


def add_adapters(model: VisionLanguageModel, lora: LoRA, seed: int) -> None:
    """For a model that has its weights, and whose language model is frozen."""
    _require_adapters_on_every_stage(model, lora)
    shapes, tp = model.description.shapes, model.pg_collection.tp
    adaptation = Adaptation(model.config, tp, lora.scale)
    owners = {parameter: module for module in model.modules() for parameter in module.parameters(recurse=False)}
    wanted = {f"{module}.weight": module for module in lora.modules}
    adapters = nn.Module()
    for name, weight in named_parameters(model):
        source = source_of(name, model.description)
        own = {part: _new_adapter(part, shapes[part], lora.rank, seed) for part in source.names if part in wanted}
        for part, adapter in own.items():
            _place(adapters, wanted[part], adapter.to(weight.device, weight.dtype))
        if own and source.cut is Cut.COLUMNS:
            adaptation.adapt_rows(owners[weight], *own.values())
        elif own:
            adaptation.adapt_columns(owners[weight], list(own.values()), _rows_of_rank(source, own, tp))
    model.add_module(ADAPTERS, adapters)
    model.sharded_state_dict = partial(_trained_state, model)
    model.register_load_state_dict_post_hook(lambda model, keys: keys.missing_keys.clear())  # the frozen weights
    if model.pre_process:
        require_gradient_behind(model.embedding)


@torch.no_grad()
def reset_to_base(model: VisionLanguageModel, read: Read) -> None:
    """Gives a stage the weights that `read` has, and makes its adapters, if it has any, add nothing."""
    adapters = model._modules.pop(ADAPTERS, None)
    fill_parameters(model, read)
    if adapters is not None:
        model.add_module(ADAPTERS, adapters)
        for adapter in adapters.modules():
            if isinstance(adapter, Adapter):
                adapter.B.zero_()


def _new_adapter(name: str, shape: Sequence[int], rank: int, seed: int) -> Adapter:
    """A is drawn from peft's distribution, with a seed of its own, so it is the same under every parallel layout."""
    outputs, inputs = shape
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} adapter of {name}".encode()))
    return Adapter((2 * torch.rand(rank, inputs, generator=generator) - 1) / inputs**0.5, outputs)


def _place(tree: nn.Module, path: str, adapter: Adapter) -> None:
    *folders, last = path.split(".")
    for folder in folders:
        if not hasattr(tree, folder):
            tree.add_module(folder, nn.Module())
        tree = getattr(tree, folder)
    tree.add_module(last, adapter)


def _rows_of_rank(source: Source, adapted: Collection[str], tp: dist.ProcessGroup) -> Tensor:
    """For each row of this rank's weight, its number among the rows of the adapted parts, or -1."""
    parts = zip(source.names, source.heights, strict=True)
    is_adapted = torch.cat([torch.full((height,), name in adapted) for name, height in parts])
    return (is_adapted.cumsum(0) * is_adapted - 1)[source.rows(tp.rank(), tp.size())]


def _trained_state(
    model: VisionLanguageModel, prefix: str = "", sharded_offsets: object = (), metadata: dict | None = None
) -> ShardedStateDict:
    """A checkpoint leaves the frozen weights out. All that is trained is whole on every TP rank."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    pool = ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"]
    return make_sharded_tensors_for_checkpoint(trained, prefix, tp_group=model.pg_collection.tp, dp_cp_group=pool)


def _require_adapters_on_every_stage(model: VisionLanguageModel, lora: LoRA) -> None:
    """Megatron cannot checkpoint a job in which only some stages have an optimizer."""
    layers = f"{model.description.decoder_prefix}layers."
    adapted = {int(module.removeprefix(layers).partition(".")[0]) for module in lora.modules}
    for stage in range(model.config.pipeline_model_parallel_size):
        first = get_transformer_layer_offset(model.config, model.vp_stage, stage)
        count = get_num_layers_to_build(model.config, model.vp_stage, stage)
        if adapted.isdisjoint(range(first, first + count)):
            raise DHPError(
                f"--lora-targets names nothing in the {count} layers from layer {first} on, which are a pipeline "
                "stage: name modules that every stage has, or use fewer stages."
            )
