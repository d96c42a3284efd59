"""The two files that sites send each other, and the checks that a received one must pass."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, TypeAlias, TypeVar

import numpy as np
from pydantic import Field

from megatron_dhp.config.values import Count, Wanted, brief, convert
from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath, load_json
from megatron_dhp.outputs import OutputKind, json_kind, write_output
from megatron_dhp.pipeline.costs import Floats
from megatron_dhp.pipeline.problem import PipelineJob
from megatron_dhp.pipeline.search import Cut

_Body = TypeVar("_Body")

VERSION = 1
SUMMARY, CUT = "megatron-dhp pipeline summary", "megatron-dhp pipeline cut"
_ENVELOPE = ("version", "kind", "model", "from", "to")
_Seconds: TypeAlias = Annotated[float, Field(ge=0, strict=True), Wanted("a time in seconds")]


@dataclass(frozen=True, kw_only=True)
class CutMessage:
    """Tells a site where its part ends."""

    answers: str  # the digest of the summary that the cut was chosen from
    stages: Count  # up to that end
    layers: Count
    total_stages: Count
    bottleneck_seconds: _Seconds
    later_stages: tuple[tuple[str, Count], ...]  # site and layer count; only with equal replicas, for Megatron's layout

    @property
    def cut(self) -> Cut:
        return Cut(self.stages, self.layers)


@dataclass(frozen=True)
class _SummaryMessage:
    seconds: list[list[_Seconds | None]]  # see `_rows`


def output_kind(kind: str) -> OutputKind:
    """The files that hold a message of this kind, `SUMMARY` or `CUT`."""
    return json_kind(f"a {kind}", lambda document: document.get("kind") == kind)


def summary_digest(summary: Floats) -> str:
    return _digest(_rows(summary))


def write_summary(path: FilePath, job: PipelineJob, sender: str, receiver: str, summary: Floats) -> None:
    _write(path, SUMMARY, job, sender, receiver, {"seconds": _rows(summary)})


def read_summary(path: FilePath, job: PipelineJob, sender: str, receiver: str) -> Floats:
    rows = _read(path, SUMMARY, _SummaryMessage, job, sender, receiver).seconds
    layers = len(job.layers)
    _require(0 < len(rows) <= layers, path, "seconds")
    summary = np.full((layers + 1, layers + 1), np.inf)
    for stages, row in enumerate(rows, 1):
        _require(len(row) == layers + 1 - stages, path, "seconds")
        summary[stages, stages:] = [np.inf if value is None else value for value in row]
    return summary


def write_cut(path: FilePath, job: PipelineJob, sender: str, receiver: str, message: CutMessage) -> None:
    _write(path, CUT, job, sender, receiver, asdict(message))


def read_cut(path: FilePath, job: PipelineJob, sender: str, receiver: str) -> CutMessage:
    message = _read(path, CUT, CutMessage, job, sender, receiver)
    _require(message.layers <= len(job.layers), path, "layers")
    _require(message.stages <= message.total_stages <= len(job.layers), path, "total_stages")
    _require(_is_rest_of_layout(message, job), path, "later_stages")
    return message


def _rows(summary: Floats) -> list[list[float | None]]:
    """Row `s - 1` lists `s` stages holding `s`, `s + 1`, ... layers. Empty rows at the end are left out."""
    most = np.flatnonzero(np.isfinite(summary).any(axis=1)).max(initial=0)
    return [[None if value == np.inf else value for value in summary[s, s:].tolist()] for s in range(1, most + 1)]


def _job_digest(job: PipelineJob) -> str:
    # Spelled out, so that a new field of PipelineJob does not by itself make stored messages foreign.
    layers = [[each.seconds, each.output_bytes, each.parameter_bytes, each.memory_bytes] for each in job.layers]
    ranges = job.pre_partition and [job.pre_partition.overlap, job.pre_partition.shares]
    rules = [job.stages, job.replicas, job.min_first_stage_layers, ranges]
    return _digest([layers, job.micro_batches, job.site_names, rules])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _write(path: FilePath, kind: str, job: PipelineJob, sender: str, receiver: str, body: Mapping[str, object]) -> None:
    message = {"version": VERSION, "kind": kind, "model": _job_digest(job), "from": sender, "to": receiver, **body}
    with write_output(path, output_kind(kind)) as stream:
        stream.write(json.dumps(message | {"checksum": _digest(message)}, separators=(",", ":")) + "\n")


def _read(path: FilePath, kind: str, body: type[_Body], job: PipelineJob, sender: str, receiver: str) -> _Body:
    message = load_json(path)
    if not isinstance(message, dict) or message.get("kind") not in (SUMMARY, CUT):
        raise DHPError(f"{path} is not a pipeline message; ask {sender!r} for its {kind}")
    if message.get("version") != VERSION:
        raise DHPError(
            f"{path} has message version {brief(message.get('version'))}, and this release reads version {VERSION}; "
            "upgrade megatron-dhp"
        )
    if message.pop("checksum", None) != _digest(message):
        raise DHPError(f"{path} is corrupt: its checksum does not match; ask {sender!r} to send it again")
    if message.get("model") != _job_digest(job):
        raise DHPError(f"{path} was made for another model or other settings; all sites must use the same model file")
    if (message["kind"], message.get("from"), message.get("to")) != (kind, sender, receiver):
        raise DHPError(
            f"{path} is out of order: it is a {message['kind'].split()[-1]} from {message.get('from')!r} to "
            f"{message.get('to')!r}, and this step needs the {kind.split()[-1]} from {sender!r} to {receiver!r}"
        )
    return convert(
        body, {key: message[key] for key in message if key not in _ENVELOPE}, "the message", f"{path} is corrupt"
    )


def _is_rest_of_layout(message: CutMessage, job: PipelineJob) -> bool:
    later = message.later_stages
    if job.replicas is None:
        return not later
    return (
        len(later) == message.total_stages - message.stages
        and all(site in job.site_names for site, _ in later)
        and sum(layers for _, layers in later) == len(job.layers) - message.layers
    )


def _require(condition: bool, path: FilePath, key: str) -> None:
    if not condition:
        raise DHPError(f"{path} is corrupt: {key} does not fit the model; have its sender make it again")
