"""Reads a problem file, or its two halves: the shared model file and one site's own file."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, cast

from pydantic import Field

from megatron_dhp.config.values import Amount, Count, Positive, Wanted, Whole, brief, convert, field_kinds, wanted
from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath, load_json, load_yaml, locate
from megatron_dhp.pipeline.model_layers import read_model_layers
from megatron_dhp.pipeline.problem import (
    MAX_LAYERS,
    MAX_SITES,
    Layer,
    PipelineJob,
    PipelineProblem,
    PrePartition,
    Site,
    SiteName,
)

_FORMAT_VERSION = 1
_DEEPEST_KEY = 4  # the problem, its sites, a site, its link


@dataclass(frozen=True, kw_only=True)
class _LayerEntry:
    seconds: Amount
    output_bytes: Amount
    parameter_bytes: Amount
    memory_bytes: Amount | None = None
    count: Count = 1


@dataclass(frozen=True, kw_only=True)
class _PrePartitionEntry:
    overlap: Whole
    shares: list[Positive] | None = None


@dataclass(frozen=True, kw_only=True)
class _ProblemFile:
    """The top level of a problem file or a model file. Layers and sites have two forms each, and are read later."""

    version: Count = _FORMAT_VERSION
    micro_batches: Count
    layers: Annotated[object, Wanted("a list, or a model like {config: config.json, device: h100, tokens: 8192}")]
    sites: Annotated[
        list[object], Field(min_length=1, max_length=MAX_SITES), Wanted(f"a list of 1 to {MAX_SITES} sites")
    ]
    stages: Count | None = None
    replicas: Count | None = None
    min_first_stage_layers: Count | None = None
    pre_partition: _PrePartitionEntry | None = None


def load_problem(path: FilePath, **overrides: object) -> PipelineProblem:
    """A problem from a YAML or JSON file. `overrides` replace its top-level keys."""
    document = _load(path)
    if isinstance(document, dict):
        document.update(overrides)
    return _Reader(document, path).problem()


def parse_problem(document: Mapping[str, object]) -> PipelineProblem:
    """A problem from what its file would hold. Paths are relative to the working directory."""
    return _Reader(document, "<input>").problem()


def load_job(path: FilePath) -> PipelineJob:
    """The shared model file: a problem file whose `sites` are only names."""
    return _Reader(_load(path), path).shared_job()


def load_site(path: FilePath, job: PipelineJob) -> Site:
    """One site's own file."""
    document = _without_nulls(_load(path))
    site = convert(Site, document, "the site", path)
    if site.name not in job.site_names:
        raise DHPError(
            f"{locate(document, 'name')}: name is {site.name!r}: give one of the model file's sites, "
            f"{', '.join(job.site_names)}"
        )
    if site.name != job.site_names[-1]:
        _require_link(site, f"{path}: the site")
    return site


class _Reader:
    """Makes a job or a whole problem of a file's document, and says where in it a fault lies."""

    def __init__(self, document: object, path: FilePath) -> None:
        self._document, self._path = _without_nulls(document), path
        self._file = convert(_ProblemFile, self._document, "the problem", path)
        if self._file.version != _FORMAT_VERSION:
            raise self._error("version", f"this release reads version {_FORMAT_VERSION}, so upgrade megatron-dhp")

    def problem(self) -> PipelineProblem:
        entries = self._file.sites
        sites = convert(tuple[Site, ...], entries, "sites", self._place("sites"))
        for index, site in enumerate(sites[:-1]):
            _require_link(site, f"{locate(entries[index]) or self._path}: sites[{index}]")
        job = self._job([site.name for site in sites], [site.gpus * site.speed for site in sites])
        return PipelineProblem(job=job, sites=sites)

    def shared_job(self) -> PipelineJob:
        names = [entry.get("name") if isinstance(entry, dict) else entry for entry in self._file.sites]
        return self._job(convert(list[SiteName], names, "sites", self._place("sites")), None)

    def _job(self, names: Sequence[str], compute: Sequence[float] | None) -> PipelineJob:
        for name, count in Counter(names).items():
            if count > 1:
                raise DHPError(f"{self._place('sites')}: two sites are named {name!r}; give each its own name")
        layers, first_stage_layers = self._layers()
        return PipelineJob(
            layers=tuple(layers),
            micro_batches=self._file.micro_batches,
            site_names=tuple(names),
            stages=self._file.stages,
            replicas=self._file.replicas,
            min_first_stage_layers=self._file.min_first_stage_layers or first_stage_layers,
            pre_partition=self._pre_partition(len(names), compute),
        )

    def _layers(self) -> tuple[list[Layer], int]:
        """The layers, and how many of them the first stage must hold."""
        source, place = self._file.layers, self._place("layers")
        if isinstance(source, dict):
            return read_model_layers(source, place, Path(self._path).parent)
        if not isinstance(source, list | tuple) or not source:
            raise self._error("layers", f"give {wanted(field_kinds(_ProblemFile)['layers'])}")
        entries = convert(list[_LayerEntry], source, "layers", place)
        if sum(entry.count for entry in entries) > MAX_LAYERS:
            raise DHPError(f"{place}: the model has more than {MAX_LAYERS} layers; merge some")
        layers: list[Layer] = []
        for entry in entries:
            layer = Layer(
                seconds=entry.seconds,
                output_bytes=entry.output_bytes,
                parameter_bytes=entry.parameter_bytes,
                memory_bytes=entry.parameter_bytes if entry.memory_bytes is None else entry.memory_bytes,
            )
            layers += [layer] * entry.count
        return layers, 1

    def _pre_partition(self, sites: int, compute: Sequence[float] | None) -> PrePartition | None:
        if (entry := self._file.pre_partition) is None:
            return None
        shares = compute if entry.shares is None else entry.shares
        if shares is None or len(shares) != sites:
            raise self._error("pre_partition", f"give shares, a list of {sites} numbers above 0, one for each site")
        return PrePartition(overlap=entry.overlap, shares=tuple(shares))

    def _place(self, key: str) -> str:
        return locate(self._document, key) or str(self._path)

    def _error(self, key: str, remedy: str) -> DHPError:
        return DHPError(f"{self._place(key)}: {key} is {brief(cast(dict[str, object], self._document)[key])}: {remedy}")


def _load(path: FilePath) -> object:
    # YAML reads most JSON, but not JSON indented with tabs.
    return load_json(path) if Path(path).suffix.lower() == ".json" else load_yaml(path)


def _without_nulls(value: object, depth: int = _DEEPEST_KEY) -> object:
    """A copy in which keys that are null are absent, so that they take their defaults."""
    if depth and isinstance(value, list):
        return [_without_nulls(item, depth - 1) for item in value]
    if depth and isinstance(value, dict):
        kept = copy.copy(value)  # with its lines
        kept.clear()
        kept.update({key: _without_nulls(item, depth - 1) for key, item in value.items() if item is not None})
        return kept
    return value


def _require_link(site: Site, name: str) -> None:
    if site.link_to_next is None:
        raise DHPError(f"{name} lacks link_to_next: give every site but the last one, like {{bytes_per_second: 1e9}}")
