"""Costs measured on one device for one model, as a file that later runs read."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from typing_extensions import Self, TypedDict

from megatron_dhp.config.values import Amount, Between, Count, Positive, check_fields, convert
from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath, load_json
from megatron_dhp.outputs import check_output, json_kind, write_output
from megatron_dhp.planner.cost import CostModel
from megatron_dhp.planner.shapes import ModelShape

VERSION = 1
KIND = "megatron-dhp cost profile"
_PROFILE_FILE = json_kind("a cost profile", lambda document: document.get("kind") == KIND)
_Bytes = Annotated[int, Between(1, 2**60)]
_QUALITY_KINDS = {"error": Amount, "worst_error": Amount, "noise": Amount, "slowdown": Positive, "estimated": list[str]}


class _MeasuredMemory(TypedDict):
    max_tokens_per_rank: Count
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
        # A key that only a later release records cannot speak against an older profile.
        differing = [key for key in stored if key in wanted and stored[key] != wanted[key]]
        if differing:
            lines = [f"  - {key} is {wanted[key]} here, and {stored[key]} in the profile" for key in differing]
            raise DHPError(
                "\n".join([f"the profile {path} was measured for another model, layout or device:", *lines])
                + "\nMeasure this run with --dhp-calibrate or `megatron-dhp calibrate`, or drop --dhp-profile."
            )

    def _identity(self) -> dict[str, object]:
        shape = dataclasses.asdict(self.shape)
        vision = shape.pop("vision") or {}
        return {
            "the device": self.device,
            **{f"the model's {key}": value for key, value in shape.items()},
            "the vision encoder": "present" if vision else "absent",
            # The size of a frame belongs to the data.
            **{f"the vision encoder's {key}": value for key, value in vision.items() if key != "patches_per_frame"},
            **json.loads(json.dumps(dict(self.layout))),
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
        return convert(cls, document, "the profile", path)

    def save(self, path: FilePath) -> None:
        with write_output(path, _PROFILE_FILE) as stream:
            stream.write(json.dumps({"version": VERSION, "kind": KIND, **dataclasses.asdict(self)}, indent=2) + "\n")


def check_destination(path: FilePath) -> None:
    """Raises unless a profile may be saved there. Call it before the minutes that calibration takes."""
    check_output(path, _PROFILE_FILE)
