"""A running model's weights as transformers' tensors, on every rank and one at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_dhp.models.description import HEAD
from megatron_dhp.models.vlm import VisionLanguageModel
from megatron_dhp.models.weight_rules import Cut
from megatron_dhp.models.weights import Source, named_parameters, source_of


@torch.no_grad()
def whole_tensors(
    chunks: Sequence[VisionLanguageModel], gather: Callable[[Any], list[Any]], device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """By their keys in transformers' state dict. `gather` gives every rank's value."""
    description, groups = chunks[0].description, chunks[0].pg_collection
    own = {name: parameter for chunk in chunks for name, parameter in named_parameters(chunk)}
    if description.tied:  # the last stage has a copy
        own.pop("output_layer.weight", None)
    share = {name: (groups.tp if source_of(name, description).expert is None else groups.expt_tp) for name in own}
    holders = defaultdict[str, dict[int, tuple[int, torch.Size, torch.dtype]]](dict)
    for rank, held in enumerate(gather([(name, share[name].rank(), p.shape, p.dtype) for name, p in own.items()])):
        for name, tp_rank, shape, dtype in held:
            holders[name].setdefault(tp_rank, (rank, shape, dtype))

    def fetch(name: str, rank: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        shard = (
            own[name].detach().clone() if rank == dist.get_rank() else torch.empty(shape, dtype=dtype, device=device)
        )
        dist.broadcast(shard, rank)
        return shard

    keys = {description.plain_name(key): key for key in description.empty_model().state_dict()}
    sources, experts = {name: source_of(name, description) for name in holders}, dict[str, list[Tensor]]()
    for name, source in sorted(sources.items(), key=lambda item: (item[1].names, item[1].expert)):
        shards = [fetch(name, *holder) for _, holder in sorted(holders[name].items())]
        for plain, tensor in _joined(source, shards).items():
            if source.expert is not None:
                experts.setdefault(plain, []).append(tensor)
                if len(experts[plain]) < description.shapes[plain][0]:
                    continue
                tensor = torch.stack(experts.pop(plain))
            yield keys[plain], tensor
            if description.tied and plain == description.embedding:
                yield keys[HEAD], tensor


def _joined(source: Source, shards: Sequence[Tensor]) -> dict[str, Tensor]:
    """Transformers' tensors from the shards of all TP ranks."""
    if source.cut is Cut.ROWS:
        rows = torch.cat([source.rows(rank, len(shards)) for rank in range(len(shards))])
        return dict(zip(source.names, torch.cat(list(shards))[rows.argsort()].split(source.heights), strict=True))
    if source.cut is Cut.WORDS:
        return source.split(torch.cat(list(shards)))
    return {source.names[0]: torch.cat(list(shards), dim=1) if source.cut is Cut.COLUMNS else shards[0]}
