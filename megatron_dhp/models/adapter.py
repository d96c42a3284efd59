"""Which of transformers' modules get LoRA adapters, and what a run's note says of them. It needs no Megatron."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from megatron_dhp.config.lora import ALL_LINEAR, LoRASettings
from megatron_dhp.config.values import Count, Positive, Switch, brief, suggest
from megatron_dhp.errors import DHPError
from megatron_dhp.models.description import ModelDescription

ADAPTERS = "adapters"  # in the model and its checkpoints, the matrices are adapters.<plain name of the module>.A and .B
_ROUTING = re.compile(r"\.(experts|gate|shared_expert_gate)(\.|$)")
_IN_EXPERTS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj")


@dataclass(frozen=True, kw_only=True)
class LoRA:
    """All that a checkpoint of adapters leaves unsaid."""

    rank: Count
    alpha: Positive
    modules: tuple[str, ...]  # plain names
    train_encoder: Switch = False
    train_projector: Switch = False
    base: str | None = None  # the fingerprint of the frozen weights

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def weights(self, description: ModelDescription) -> int:
        return self.rank * sum(sum(description.shapes[f"{module}.weight"]) for module in self.modules)

    def summary(self, description: ModelDescription) -> str:
        frozen = "all else, the routed experts too," if description.sparse_layers else "all else"
        size = f"{self.weights(description):,} weights in {len(self.modules)} adapters"
        return f"{size} ({self.flags()}); {frozen} is frozen"

    def flags(self) -> str:
        """The settings, as a user would give them."""
        kinds = " ".join(dict.fromkeys(_kind(module) for module in self.modules))
        parts = {"encoder": self.train_encoder, "projector": self.train_projector}
        trained = "".join(f" --lora-train-{part}" for part, is_trained in parts.items() if is_trained)
        return f"--lora-rank {self.rank} --lora-alpha {self.alpha:g} --lora-targets {kinds}{trained}"


def choose_adapters(settings: LoRASettings, description: ModelDescription, base: str | None = None) -> LoRA | None:
    """As in peft, a target is a module's name or the end of it. Only the language model's layers are searched."""
    if settings.rank is None:
        return None
    layers = f"{description.decoder_prefix}layers."
    modules = dict(description.empty_model().named_modules())
    products = [
        key
        for key, module in modules.items()
        if isinstance(module, nn.Linear) and description.plain_name(key).startswith(layers) and not _ROUTING.search(key)
    ]
    chosen: set[str] = set()
    for target in settings.target_names:
        everything = target.lower() in (ALL_LINEAR, "all")  # the second is LLaMA-Factory's word
        if not (found := products if everything else _named(target, products)):
            raise _no_match(target, products, modules, description)
        chosen.update(found)
    return LoRA(
        rank=settings.rank,
        alpha=settings.alpha or 2.0 * settings.rank,
        modules=tuple(description.plain_name(key) for key in products if key in chosen),
        train_encoder=settings.train_encoder,
        train_projector=settings.train_projector,
        base=base,
    )


def _kind(module: str) -> str:
    return module.rpartition(".")[2]


def _named(target: str, keys: Collection[str]) -> list[str]:
    return [key for key in keys if f".{key}".endswith(f".{target}")]


def _no_match(target: str, products: list[str], others: Collection[str], description: ModelDescription) -> DHPError:
    kinds = list(dict.fromkeys(map(_kind, products)))
    remedy = f"choose from {', '.join(kinds)}, or give {ALL_LINEAR}"
    found = _named(target, others)
    in_experts = _kind(target) in _IN_EXPERTS and _named("experts", others)
    if in_experts or any(map(_ROUTING.search, found)):
        reason = "which belongs to the routed experts or their gates, and those take no adapters"
    elif found:
        reason = f"which is {found[0]}, and only the products in the language model's layers take adapters"
    else:
        reason, remedy = f"which matches no module of {description.checkpoint.name}", suggest(target, kinds, "names")
    return DHPError(f"--lora-targets names {brief(target)}, {reason}: {remedy}")
