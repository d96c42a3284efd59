"""Costs measured on one device for one model, as a file that later runs read."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from typing_extensions import Self

from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath, atomic_write, load_json
from megatron_dhp.planner.checks import fields_from_json, finite_number, whole_number
from megatron_dhp.planner.cost import CostModel
from megatron_dhp.planner.shapes import ModelShape, VisionShape

VERSION = 1
KIND = "megatron-dhp cost profile"
_SECTIONS = ("layout", "memory", "quality")
_BYTES = ("capacity_bytes", "room_bytes")


@dataclass(frozen=True, kw_only=True)
class Profile:
    shape: ModelShape
    cost: CostModel  # forward plus backward through the whole model
    device: str
    layout: Mapping[str, Any] = field(default_factory=dict)
    memory: Mapping[str, Any] = field(default_factory=dict)  # empty where memory sets no limit, as on a CPU
    quality: Mapping[str, Any] = field(default_factory=dict)  # how well the fit predicted, and on what

    def __post_init__(self) -> None:
        if not isinstance(self.device, str):
            raise DHPError(f"device is {self.device!r}; give the device's name")
        for name in _SECTIONS:
            if not isinstance(getattr(self, name), Mapping):
                raise DHPError(f"{name} is {getattr(self, name)!r}; give an object of keys and values")
        if "max_tokens_per_rank" in self.memory:
            counts = {name: finite_number(f"memory.{name}", self.memory.get(name), positive=True) for name in _BYTES}
            budget = whole_number("memory.max_tokens_per_rank", self.memory["max_tokens_per_rank"])
            checked = {"max_tokens_per_rank": budget, **{name: int(count) for name, count in counts.items()}}
            object.__setattr__(self, "memory", {**self.memory, **checked})
        for name in self.quality.keys() & {"error", "worst_error", "noise"}:
            finite_number(f"quality.{name}", self.quality[name])
        if not isinstance(self.quality.get("estimated", []), list):
            raise DHPError(f"quality.estimated is {self.quality['estimated']!r}; give a list of names")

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

    def _identity(self) -> dict[str, Any]:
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
        if (version := document.pop("version", None)) != VERSION:
            raise DHPError(
                f"{path} has profile version {version!r}, and this release reads version {VERSION}; "
                "upgrade megatron-dhp or calibrate again"
            )
        try:
            fields = fields_from_json(cls, "the profile", {name: {} for name in _SECTIONS} | document)
            fields.update(shape=_shape(fields["shape"]), cost=CostModel.from_json(fields["cost"]))
            return cls(**fields)
        except DHPError as error:
            raise DHPError(f"{path}: {error}") from None

    def save(self, path: FilePath) -> None:
        with atomic_write(path) as stream:
            stream.write(json.dumps({"version": VERSION, "kind": KIND, **dataclasses.asdict(self)}, indent=2) + "\n")


def check_destination(path: str) -> None:
    """Before the minutes that calibration takes."""
    target = Path(path)
    if target.is_dir():
        raise DHPError(f"the profile's place {path} is a folder: name a file.")
    if target.is_file() and target.stat().st_size and not _is_profile(path):
        raise DHPError(f"{path} is not a cost profile, and calibration would overwrite it: name another file.")
    folder = next(parent for parent in target.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise DHPError(f"the profile {path} cannot be written in {folder}: name another file.")


def _is_profile(path: FilePath) -> bool:
    try:
        document = load_json(path)
    except DHPError:
        return False
    return isinstance(document, dict) and document.get("kind") == KIND


def _shape(document: Any) -> ModelShape:
    fields = _typed_fields(ModelShape, "shape", document)
    if fields.get("vision") is not None:
        fields["vision"] = VisionShape(**_typed_fields(VisionShape, "shape.vision", fields["vision"]))
    return ModelShape(**fields)


def _typed_fields(kind: Any, place: str, document: Any) -> dict[str, Any]:
    fields = fields_from_json(kind, place, document)
    for each in dataclasses.fields(kind):
        value = fields.get(each.name, each.default)
        if each.type in (int, bool) and (type(value) is not each.type or value < 0):
            wanted = "a whole number" if each.type is int else "true or false"
            raise DHPError(f"{place}.{each.name} is {value!r}; give {wanted}")
    return fields
