"""Costs measured on one device for one model, as a file that later runs read."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, cast

from typing_extensions import NotRequired, Self, TypedDict

from megatron_dhp.config.values import Amount, Between, Count, Positive, check_fields, convert
from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath, load_json
from megatron_dhp.outputs import check_output, json_kind, write_output
from megatron_dhp.planner.cost import CostModel
from megatron_dhp.planner.memory import lowered_budget, state_bytes
from megatron_dhp.planner.shapes import ModelShape

VERSION = 1
KIND = "megatron-dhp cost profile"
_PROFILE_FILE = json_kind("a cost profile", lambda document: document.get("kind") == KIND)
_Bytes = Annotated[int, Between(1, 2**60)]
_Parameters = Annotated[int, Between(0, 2**60)]
_QUALITY_KINDS = {"error": Amount, "worst_error": Amount, "noise": Amount, "slowdown": Positive, "estimated": list[str]}

# These follow from the layout or from the other dimensions, or belong to the data.
_NO_IDENTITY = (
    *("full_logits", "fused_layers", "fused_activation", "spared_layers"),
    *("patches_per_frame", "patches_per_token", "tiled", "deepstack_levels"),
    *("mlps", "gated_attention", "shared_ffn_hidden"),  # older profiles lack them, and the count of parameters tells
)
_BY_STAGE = "_by_stage"


class _MeasuredMemory(TypedDict):
    max_tokens_per_rank: Count
    recomputed_tokens_per_rank: NotRequired[Count]  # only where the memory of recompute was measured
    capacity_bytes: _Bytes
    room_bytes: _Bytes


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What calibration measured, and on which model, device and layout."""

    shape: ModelShape
    cost: CostModel  # forward plus backward through the whole model
    device: str
    layout: Mapping[str, object] = field(default_factory=dict)
    memory: Mapping[str, _Bytes] = field(default_factory=dict)  # empty where memory sets no limit, as on a CPU
    quality: Mapping[str, Any] = field(default_factory=dict)  # how well the fit predicted, and on what

    def __post_init__(self) -> None:
        check_fields(self)
        for key in filter(lambda key: key.endswith(_BY_STAGE), self.layout):
            convert(list[_Parameters], self.layout[key], f"layout.{key}")
        if "max_tokens_per_rank" in self.memory:
            convert(_MeasuredMemory, self.memory, "memory")
        checked: dict[str, object] = {
            key: convert(_QUALITY_KINDS.get(key, object), value, f"quality.{key}")
            for key, value in self.quality.items()
        }
        object.__setattr__(self, "quality", checked)

    def check_matches(self, run: "Profile", path: FilePath) -> None:
        """Raises unless it was measured for the model, layout and device of `run`."""
        stored, wanted = self._identity(), run._identity()
        if run.shape.full_logits:  # one that was measured with all logits is safe without them, but not the reverse
            stored["keeping all logits"], wanted["keeping all logits"] = self.shape.full_logits, True
        # A key that only a later release records cannot speak against an older profile.
        differing = [key for key in stored if key in wanted and stored[key] != wanted[key]]
        if differing:
            lines = [f"  - {key} is {wanted[key]} here, and {stored[key]} in the profile" for key in differing]
            raise DHPError(
                "\n".join([f"the profile {path} was measured for another model, layout or device:", *lines])
                + "\nMeasure this run with --dhp-calibrate or `megatron-dhp calibrate`, or drop --dhp-profile."
            )

    def for_split_of(self, run: "Profile") -> "Profile":
        """With a budget that holds where `run` deals the same layers to the pipeline's stages in another way."""
        then, now = (cast(list[int], each.layout.get("parameters_by_stage", [])) for each in (self, run))
        if then == now or len(then) != len(now) or "max_tokens_per_rank" not in self.memory:
            return self
        stages = list(zip(then, now, strict=True))
        budget = int(self.memory["max_tokens_per_rank"] * min(old / new for old, new in stages if new))
        lost = state_bytes(max(new - old for old, new in stages), run.shape.bytes_per_value)
        if not (budget := lowered_budget(budget, self.memory["room_bytes"], lost)):
            raise DHPError(
                f"the profile was measured with {then} parameters on the pipeline's stages, and says too little of "
                f"memory for this run's {now}: calibrate again, or give the same split of layers."
            )
        return dataclasses.replace(self, memory={**self.memory, "max_tokens_per_rank": budget})

    def _identity(self) -> dict[str, object]:
        shape, layout = dataclasses.asdict(self.shape), json.loads(json.dumps(dict(self.layout)))
        vision = shape.pop("vision") or {}
        totals = {f"the sum of {key}": sum(layout.pop(key)) for key in list(layout) if key.endswith(_BY_STAGE)}
        return {
            "the device": self.device,
            **{f"the model's {key}": value for key, value in shape.items() if key not in _NO_IDENTITY},
            "the vision encoder": "present" if vision else "absent",
            **{f"the vision encoder's {key}": value for key, value in vision.items() if key not in _NO_IDENTITY},
            **layout,
            **totals,
        }

    @classmethod
    def load(cls, path: FilePath) -> Self:
        document = load_json(path)
        if not isinstance(document, dict) or document.pop("kind", None) != KIND:
            raise DHPError(f'{path} is not a cost profile: it lacks "kind": "{KIND}"; give a file made by calibration')
        if (version := convert(Count, document.pop("version", None), "version", path)) != VERSION:
            raise DHPError(
                f"{path} has profile version {version}, and this release reads version {VERSION}; "
                "upgrade megatron-dhp or calibrate again"
            )
        if isinstance(shape := document.get("shape"), dict):
            shape.setdefault("full_logits", True)  # a profile that does not say was measured with them
        return convert(cls, document, "the profile", path)

    def save(self, path: FilePath) -> None:
        with write_output(path, _PROFILE_FILE) as stream:
            stream.write(json.dumps({"version": VERSION, "kind": KIND, **dataclasses.asdict(self)}, indent=2) + "\n")


def check_destination(path: FilePath) -> None:
    """Raises unless a profile may be saved there. Call it before the minutes that calibration takes."""
    check_output(path, _PROFILE_FILE)
