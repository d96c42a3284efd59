"""The two files that sites send each other, and the checks that a received one must pass."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath, atomic_write, load_json
from megatron_dhp.pipeline.costs import Floats
from megatron_dhp.pipeline.problem import Job
from megatron_dhp.pipeline.search import Cut

VERSION = 1
_SUMMARY, _CUT = "megatron-dhp pipeline summary", "megatron-dhp pipeline cut"


@dataclass(frozen=True, kw_only=True)
class CutMessage:
    """Tells a site where its part ends."""

    answers: str  # the digest of the summary that the cut was chosen from
    cut: Cut
    total_stages: int
    bottleneck_seconds: float
    later_stages: tuple[tuple[str, int], ...]  # site and layer count; only with equal replicas, for Megatron's layout


def summary_digest(summary: Floats) -> str:
    return _digest(_rows(summary))


def write_summary(path: FilePath, job: Job, sender: str, receiver: str, summary: Floats) -> None:
    _write(path, _SUMMARY, job, sender, receiver, {"seconds": _rows(summary)})


def read_summary(path: FilePath, job: Job, sender: str, receiver: str) -> Floats:
    rows = _read(path, _SUMMARY, job, sender, receiver).get("seconds")
    layers = len(job.layers)
    _require(isinstance(rows, list) and 0 < len(rows) <= layers, path, "seconds")
    summary = np.full((layers + 1, layers + 1), np.inf)
    for stages, row in enumerate(rows or (), 1):
        _require(isinstance(row, list) and len(row) == layers + 1 - stages, path, "seconds")
        _require(all(value is None or _is_seconds(value) for value in row), path, "seconds")
        summary[stages, stages:] = [np.inf if value is None else value for value in row]
    return summary


def write_cut(path: FilePath, job: Job, sender: str, receiver: str, message: CutMessage) -> None:
    body = {
        "answers": message.answers,
        "stages": message.cut.stages,
        "layers": message.cut.layers,
        "total_stages": message.total_stages,
        "bottleneck_seconds": message.bottleneck_seconds,
        "later_stages": message.later_stages,
    }
    _write(path, _CUT, job, sender, receiver, body)


def read_cut(path: FilePath, job: Job, sender: str, receiver: str) -> CutMessage:
    body = _read(path, _CUT, job, sender, receiver)
    for key in ("stages", "layers", "total_stages"):
        _require(_is_count(body.get(key), job), path, key)
    _require(body["stages"] <= body["total_stages"], path, "total_stages")
    _require(_is_seconds(body.get("bottleneck_seconds")), path, "bottleneck_seconds")
    _require(_is_rest_of_layout(body, job), path, "later_stages")
    return CutMessage(
        answers=str(body.get("answers")),
        cut=Cut(body["stages"], body["layers"]),
        total_stages=body["total_stages"],
        bottleneck_seconds=body["bottleneck_seconds"],
        later_stages=tuple((site, layers) for site, layers in body["later_stages"]),
    )


def _rows(summary: Floats) -> list[list[float | None]]:
    """Row `s - 1` lists `s` stages holding `s`, `s + 1`, ... layers. Empty rows at the end are left out."""
    most = np.flatnonzero(np.isfinite(summary).any(axis=1)).max(initial=0)
    return [[None if value == np.inf else value for value in summary[s, s:].tolist()] for s in range(1, most + 1)]


def _job_digest(job: Job) -> str:
    # Spelled out, so that a new field of Job does not by itself make stored messages foreign.
    layers = [[each.seconds, each.output_bytes, each.parameter_bytes, each.memory_bytes] for each in job.layers]
    ranges = job.pre_partition and [job.pre_partition.overlap, job.pre_partition.shares]
    rules = [job.stages, job.replicas, job.min_first_stage_layers, ranges]
    return _digest([layers, job.micro_batches, job.site_names, rules])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _write(path: FilePath, kind: str, job: Job, sender: str, receiver: str, body: dict[str, Any]) -> None:
    message = {"version": VERSION, "kind": kind, "model": _job_digest(job), "from": sender, "to": receiver, **body}
    with atomic_write(path) as stream:
        stream.write(json.dumps(message | {"checksum": _digest(message)}, separators=(",", ":")) + "\n")


def _read(path: FilePath, kind: str, job: Job, sender: str, receiver: str) -> dict[str, Any]:
    message = load_json(path)
    if not isinstance(message, dict) or message.get("kind") not in (_SUMMARY, _CUT):
        raise DHPError(f"{path} is not a pipeline message; ask {sender!r} for its {kind}")
    if message.get("version") != VERSION:
        raise DHPError(
            f"{path} has message version {message.get('version')!r}, and this release reads version {VERSION}; "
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
    return message


def _is_seconds(value: Any) -> bool:
    return type(value) is float and 0 <= value < np.inf


def _is_count(value: Any, job: Job) -> bool:
    return type(value) is int and 1 <= value <= len(job.layers)


def _is_rest_of_layout(body: dict[str, Any], job: Job) -> bool:
    later = body.get("later_stages")
    if job.replicas is None or not isinstance(later, list):
        return later == []
    return (
        len(later) == body["total_stages"] - body["stages"]
        and all(isinstance(stage, list) and len(stage) == 2 for stage in later)
        and all(site in job.site_names and _is_count(layers, job) for site, layers in later)
        and sum(layers for _, layers in later) == len(job.layers) - body["layers"]
    )


def _require(condition: bool, path: FilePath, key: str) -> None:
    if not condition:
        raise DHPError(f"{path} is corrupt: {key} does not fit the model; have its sender make it again")
