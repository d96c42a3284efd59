"""Read a problem file, or its two halves: the shared model file and one site's own file."""

import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath, load_json, load_yaml
from megatron_dhp.pipeline.fields import Fields, as_number
from megatron_dhp.pipeline.model_layers import MODEL_KEYS, read_model_layers
from megatron_dhp.pipeline.problem import MAX_LAYERS, Job, Layer, Link, PrePartition, Problem, Site

_JOB_KEYS = (
    *("version", "micro_batches", "layers", "sites"),
    *("stages", "replicas", "min_first_stage_layers", "pre_partition"),
)
_LAYER_KEYS = ("seconds", "output_bytes", "parameter_bytes", "memory_bytes", "count")
_SITE_KEYS = ("name", "gpus", "speed", "bytes_per_second", "memory_bytes", "link_to_next")


def load_problem(path: FilePath, **overrides: Any) -> Problem:
    """A problem from a YAML or JSON file. `overrides` replace its top-level keys."""
    document = _load(path)
    if isinstance(document, dict):
        document.update(overrides)
    return _problem(_job_fields(document, str(path)), Path(path).parent)


def parse_problem(document: Mapping[str, Any]) -> Problem:
    """A problem from what its file would hold. Paths are relative to the working directory."""
    return _problem(_job_fields(document, "<input>"), Path())


def load_job(path: FilePath) -> Job:
    """The shared model file: a problem file whose `sites` are only names."""
    fields = _job_fields(_load(path), str(path))
    names = [_name(site.get("name") if isinstance(site, dict) else site) for site in fields.items("sites")]
    if None in names:
        raise fields.error("sites", "give the sites' names in the order of the chain, like [north, south]")
    return _job(fields, [name for name in names if name], None, Path(path).parent)


def load_site(path: FilePath, job: Job) -> Site:
    fields = Fields(_load(path), _SITE_KEYS, "the site", str(path))
    name = _name(fields.value("name"))
    if name not in job.site_names:
        raise fields.error("name", f"give one of the model file's sites: {', '.join(job.site_names)}")
    return _site(fields, is_last=name == job.site_names[-1])


def _load(path: FilePath) -> Any:
    # YAML reads most JSON, but not JSON indented with tabs.
    return load_json(path) if Path(path).suffix.lower() == ".json" else load_yaml(path)


def _job_fields(document: Any, place: str) -> Fields:
    fields = Fields(document, _JOB_KEYS, "the problem", place)
    if fields.count("version", 1) != 1:
        raise fields.error("version", "this release reads version 1, so upgrade megatron-dhp")
    return fields


def _problem(fields: Fields, folder: Path) -> Problem:
    entries = fields.items("sites")
    sites = [
        _site(Fields(entry, _SITE_KEYS, f"sites[{index}]", fields.place("sites")), is_last=index == len(entries) - 1)
        for index, entry in enumerate(entries)
    ]
    job = _job(fields, [site.name for site in sites], [site.gpus * site.speed for site in sites], folder)
    return Problem(job=job, sites=tuple(sites))


def _job(fields: Fields, names: Sequence[str], compute: Sequence[float] | None, folder: Path) -> Job:
    for name in names:
        if names.count(name) > 1:
            raise DHPError(f"{fields.place('sites')}: two sites are named {name!r}; give each its own name")
    layers, first_stage_layers = _layers(fields, folder)
    return Job(
        layers=tuple(layers),
        micro_batches=fields.count("micro_batches"),
        site_names=tuple(names),
        stages=fields.count("stages") if fields.has("stages") else None,
        replicas=fields.count("replicas") if fields.has("replicas") else None,
        min_first_stage_layers=fields.count("min_first_stage_layers", first_stage_layers),
        pre_partition=_pre_partition(fields, len(names), compute) if fields.has("pre_partition") else None,
    )


def _layers(fields: Fields, folder: Path) -> tuple[list[Layer], int]:
    """The layers, and how many of them the first stage must hold."""
    source, place = fields.value("layers"), fields.place("layers")
    if isinstance(source, dict):
        return read_model_layers(Fields(source, MODEL_KEYS, "layers", place), folder)
    if not isinstance(source, list):
        raise fields.error("layers", "give a list, or a model like {config: config.json, device: h100, tokens: 8192}")
    layers: list[Layer] = []
    for index, entry in enumerate(fields.items("layers")):
        own = Fields(entry, _LAYER_KEYS, f"layers[{index}]", place)
        layer = Layer(
            seconds=own.number("seconds"),
            output_bytes=own.number("output_bytes"),
            parameter_bytes=own.number("parameter_bytes"),
            memory_bytes=own.number("memory_bytes", own.number("parameter_bytes")),
        )
        count = own.count("count", 1)
        if len(layers) + count > MAX_LAYERS:
            raise DHPError(f"{own.place('count')}: the model has more than {MAX_LAYERS} layers; merge some")
        layers += [layer] * count
    return layers, 1


def _pre_partition(fields: Fields, sites: int, compute: Sequence[float] | None) -> PrePartition:
    own = Fields(fields.value("pre_partition"), ("overlap", "shares"), "pre_partition", fields.place("pre_partition"))
    given = own.value("shares", compute)
    shares = [as_number(share, positive=True) for share in given] if isinstance(given, list) else []
    if len(shares) != sites or None in shares:
        raise own.error("shares", f"give a list of {sites} numbers above 0, one for each site")
    return PrePartition(overlap=own.count("overlap", least=0), shares=tuple(share for share in shares if share))


def _site(fields: Fields, *, is_last: bool) -> Site:
    name = _name(fields.value("name"))
    if name is None:
        raise fields.error("name", "give a line of text, in quotes if it reads as yes or no")
    link = None
    if fields.has("link_to_next") or not is_last:
        keys = ("bytes_per_second", "latency_seconds")
        own = Fields(fields.value("link_to_next"), keys, "link_to_next", fields.place("link_to_next"))
        link = Link(
            bytes_per_second=own.number("bytes_per_second", positive=True),
            latency_seconds=own.number("latency_seconds", 0.0),
        )
    return Site(
        name=name,
        gpus=fields.count("gpus"),
        speed=fields.number("speed", 1.0, positive=True),
        bytes_per_second=fields.number("bytes_per_second", positive=True),
        memory_bytes=fields.number("memory_bytes", positive=True) if fields.has("memory_bytes") else None,
        link_to_next=link,
    )


def _name(value: Any) -> str | None:
    name = " ".join(str(value).split()) if type(value) in (str, int) else ""
    if not name or any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        return None
    return unicodedata.normalize("NFC", name)  # sites type each other's names on different systems
