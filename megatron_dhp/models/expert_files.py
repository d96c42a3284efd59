"""The ways in which checkpoints' files hold a layer's experts. Transformers' model always has them stacked."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto

import torch
from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def is_stack(name: str) -> bool:
    return name.endswith(tuple(f".experts.{stack}" for stack in _STACKS))


class ExpertLayout(Enum):
    STACKED = auto()  # [experts, outputs, inputs], as in Qwen3.5
    TRANSPOSED = auto()  # [experts, inputs, outputs], as in Qwen3-VL
    APART = auto()  # a matrix for each product of each expert, as in Qwen3

    @classmethod
    def of(cls, stored: Shapes, wanted: Shapes) -> "ExpertLayout":
        """A stack of square matrices would fit either way, but a layer's two stacks are never both square."""
        found = [(stored[name], shape) for name, shape in wanted.items() if is_stack(name) and name in stored]
        if any(has != shape and has == (shape[0], shape[2], shape[1]) for has, shape in found):
            return cls.TRANSPOSED
        return cls.STACKED if found else cls.APART

    def stored_shapes(self, name: str, shape: tuple[int, ...]) -> Shapes:
        """The tensors that files hold for this one of the model's."""
        stored = self.stored(name, torch.empty(shape, device="meta"))
        return {part: tuple(tensor.shape) for part, tensor in stored.items()}

    def stored(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if self is ExpertLayout.STACKED or not is_stack(name):
            return {name: tensor}
        if self is ExpertLayout.TRANSPOSED:
            return {name: tensor.mT.contiguous()}
        parts = [part for expert in range(len(tensor)) for part in names_apart(name, expert)]
        return dict(zip(parts, tensor.flatten(0, 1).chunk(len(parts)), strict=True))


def names_apart(stack: str, expert: int) -> Sequence[str]:
    """The matrices that make one expert's slice of a stack, one below the other."""
    layer, _, kind = stack.rpartition(".")
    return [f"{layer}.{expert}.{product}.weight" for product in _STACKS[kind]]
