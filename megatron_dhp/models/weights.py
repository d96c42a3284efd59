"""Makes Megatron's parameters of transformers' tensors, and those of these again, by the table in `weight_rules`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from megatron_dhp.errors import DHPError
from megatron_dhp.models.description import HEAD, ModelDescription
from megatron_dhp.models.weight_rules import RULES, Cut, Rule, needed_tensors

if TYPE_CHECKING:
    from megatron_dhp.models.vlm import VisionLanguageModel

_TOWER = "tower."
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
_EXPERT = re.compile(r"(mlp\.experts\.)(\d+)\.(.+)")
_LOCAL_EXPERT = (  # in Megatron's own experts, and in Transformer Engine's grouped ones
    re.compile(r"mlp\.experts\.local_experts\.(?P<number>\d+)\.(?P<tensor>.+)"),
    re.compile(r"mlp\.experts\.(?P<tensor>\w+\.weight)(?P<number>\d+)"),
)


class Read(Protocol):
    def __call__(self, name: str, shape: tuple[int, ...], expert: int | None = None, /) -> Tensor:
        """The tensor of this plain name, which must have this shape; or of a stack of experts, one."""


@dataclass(frozen=True)
class Source:
    """Of which of transformers' tensors a parameter is made, and how."""

    names: tuple[str, ...]  # plain
    rule: Rule
    description: ModelDescription
    expert: int | None = None  # its place in those tensors, which are then stacks

    @property
    def cut(self) -> Cut:
        return self.rule.cut

    @property
    def heights(self) -> list[int]:
        """The rows of each tensor, or of one expert's slice."""
        return [self.description.shapes[name][self.expert is not None] for name in self.names]

    def rows(self, rank: int = 0, ranks: int = 1) -> Tensor:
        """The rows that a TP rank holds, in its order, as numbers in the tensors laid one after another."""
        sections = self.rule.arrangement(torch.arange(sum(self.heights)).split(self.heights), self.description)
        return torch.cat([rows.chunk(ranks)[rank] if self.cut is Cut.ROWS else rows for rows in sections])

    def shard(self, parts: Sequence[Tensor], rank: int, ranks: int) -> Tensor:
        """A TP rank's parameter. One that is cut by words is not for here: its padding is Megatron's choice."""
        if self.cut is Cut.ROWS:
            return torch.cat(list(parts))[self.rows(rank, ranks)]
        return parts[0].chunk(ranks, dim=1)[rank] if self.cut is Cut.COLUMNS else parts[0]

    def split(self, whole: Tensor) -> dict[str, Tensor]:
        """Transformers' tensors from the parameter uncut, or from all experts' in a stack."""
        if self.cut is Cut.WORDS:
            return {self.names[0]: whole[: self.description.text.vocab_size]}
        if len(self.names) == 1:
            return {self.names[0]: whole}
        return dict(zip(self.names, whole[self.rows().argsort()].split(self.heights), strict=True))


def source_of(name: str, description: ModelDescription) -> Source:
    """For a parameter as `named_parameters` or a checkpoint names it."""
    prefix = description.decoder_prefix
    if name.startswith(_TOWER):
        rule = Rule((name.removeprefix(_TOWER),))
        return Source(rule.parts, rule, description)
    outside_layers = {
        "embedding.word_embeddings.weight": Rule((description.embedding,), Cut.WORDS),
        "decoder.final_layernorm.weight": Rule((f"{prefix}norm.weight",)),
        "output_layer.weight": Rule((description.embedding if description.tied else HEAD,), Cut.WORDS),
    }
    if name in outside_layers:
        return Source(outside_layers[name].parts, outside_layers[name], description)
    if layer := _LAYER.fullmatch(name):
        expert = _EXPERT.fullmatch(layer[2])
        if found := RULES.get(expert[1] + expert[3] if expert else layer[2]):
            names = tuple(f"{prefix}layers.{layer[1]}.{part}" for part in found.parts)
            if all(part in description.shapes for part in names):
                return Source(names, found, description, int(expert[2]) if expert else None)
    raise DHPError(
        f"the parameter {name} has no counterpart in {description.checkpoint.name}: drop the flag that adds it, or "
        "give as --hf-model the model that this run started from."
    )


def require_known_tensors(description: ModelDescription) -> None:
    """Refuse a language model that has tensors which our decoder would leave out, or lacks some that it needs."""
    prefix, layers = description.decoder_prefix, range(description.text.num_hidden_layers)
    needed = {"embed_tokens.weight", "norm.weight"} | {
        f"layers.{n}.{part}"
        for n in layers
        for part in needed_tensors(delta_net=n in description.delta_layers, experts=n in description.sparse_layers)
    }
    known = {HEAD} | needed | {f"layers.{n}.{part}" for n in layers for rule in RULES.values() for part in rule.parts}
    found = {name.removeprefix(prefix) for name in description.shapes if name.startswith(prefix)}
    if unlike := sorted({re.sub(r"^layers\.\d+\.", "", name) for name in (found - known) | (needed - found)}):
        raise DHPError(
            f"the language model of {description.checkpoint.name} differs from Llama's and Qwen's in the tensors "
            f"{', '.join(unlike)}, so the family {description.family.name} cannot train it: use another checkpoint."
        )


def whole_name(name: str, model: "VisionLanguageModel") -> str:
    """A rank's name for a parameter, with layers and experts numbered over the whole model."""
    if (found := _LAYER.fullmatch(name)) is None:
        return name
    layer, rest = model.decoder.layers[int(found[1])], found[2]
    for spelling in _LOCAL_EXPERT:
        if expert := spelling.fullmatch(rest):
            rest = f"mlp.experts.{layer.mlp.local_expert_indices[int(expert['number'])]}.{expert['tensor']}"
    return f"decoder.layers.{layer.layer_number - 1}.{rest}"


def named_parameters(model: "VisionLanguageModel") -> Iterator[tuple[str, Tensor]]:
    """This rank's parameters, by their whole names."""
    for name, parameter in model.named_parameters():
        yield whole_name(name, model), parameter


@torch.no_grad()
def fill_parameters(model: "VisionLanguageModel", read: Read, *, with_tower: bool = True) -> None:
    """Set this rank's shard of every parameter. Only one parameter's tensors, or one expert's, are read at a time."""
    description, groups = model.description, model.pg_collection
    for name, parameter in named_parameters(model):
        if name.startswith(_TOWER) and not with_tower:
            continue
        source = source_of(name, description)
        parts = [read(part, description.shapes[part], source.expert) for part in source.names]
        tp = groups.tp if source.expert is None else groups.expt_tp
        if source.cut is Cut.WORDS:
            words = parts[0][tp.rank() * len(parameter) :][: len(parameter)]
            parameter.zero_()[: len(words)] = words
        else:
            parameter.copy_(source.shard(parts, tp.rank(), tp.size()))


def split_parameter(name: str, whole: Tensor, description: ModelDescription) -> dict[str, Tensor]:
    """Transformers' tensors from a parameter as a distributed checkpoint holds it, uncut by TP."""
    source = source_of(name, description)
    if len(source.names) > 1 and len(whole) != sum(source.heights):
        raise DHPError(
            f"{name} has {len(whole)} rows in the checkpoint, but {sum(source.heights)} in "
            f"{description.checkpoint.name}: give as --hf-model the model that this run started from."
        )
    return source.split(whole)
