"""The flags that describe data, a model and a cluster, and the jobs that they make."""

import argparse
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from megatron_dhp import registry
from megatron_dhp.config.values import LARGEST_COUNT
from megatron_dhp.data.settings import DataSettings, add_data_arguments
from megatron_dhp.errors import DHPError
from megatron_dhp.planner import DEVICES, SizeTable
from megatron_dhp.planner.models import TOKENS_PER_FRAME, Model, frame_patches, load_model, vision_shape
from megatron_dhp.planner.profile import Profile
from megatron_dhp.tools.jobs import Job
from megatron_dhp.tools.peers import largest_samples
from megatron_dhp.tools.simulate.cluster import Cluster
from megatron_dhp.tools.simulate.lengths import (
    Lengths,
    TableSampling,
    limit_lengths,
    load_lengths,
    longest_like,
    typical_patches,
)
from megatron_dhp.tools.simulate.sides import Choices, Sides, build_sides

MAX_DRAWN = 10**7  # samples in all simulated steps
MAX_STEPS = 10**4
_RATES = (1e-3, 1e6)  # of GB/s and of frames a second


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """A job to simulate: its model, its cluster, its samples, and the ways to set it up."""

    model: Model
    cluster: Cluster
    sides: Sides
    sizes: SizeTable
    inputs: list[Lengths]  # whose sizes those are
    batch_size: int
    answers_per_prompt: int
    notes: list[str]
    hosts: tuple[str, ...]  # those that can train the model
    refusal: str  # why there are none

    @property
    def pairs(self) -> bool:
        return all(each.pairs for each in self.inputs)

    def draw_steps(self, count: int, seed: int) -> list[SizeTable]:
        return [self.sizes[np.asarray(samples)] for samples in self.draw_samples(count, seed)]

    def draw_samples(self, count: int, seed: int) -> np.ndarray:
        """[steps, samples]. They are drawn with replacement, so each input's share follows its number of samples."""
        if count > MAX_STEPS or count * self.batch_size > MAX_DRAWN:
            raise DHPError(
                f"--steps {count} of --global-batch-size {self.batch_size} is over the limit of {MAX_STEPS:,} steps "
                f"or {MAX_DRAWN:,} samples in all; lower one of them"
            )
        chance, prompts = np.random.default_rng(seed), self.batch_size // self.answers_per_prompt
        if self.pairs:
            return (2 * chance.integers(len(self.sizes) // 2, size=(count, prompts, 1)) + [0, 1]).reshape(count, -1)
        return chance.integers(len(self.sizes), size=(count, prompts)).repeat(self.answers_per_prompt, axis=1)


def count(text: str) -> int:
    """A whole number above 0, which may be written as 2e5 or, in units of 1,024, as 8k."""
    value = float(text[:-1]) * 1024 if text.lower().endswith("k") else float(text)
    if not 1 <= value <= LARGEST_COUNT or not value.is_integer():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {LARGEST_COUNT}")
    return int(value)


def counts(text: str) -> tuple[int, ...]:
    return tuple(map(count, text.replace(",", " ").split()))


def rate(text: str) -> float:
    if not _RATES[0] <= float(text) <= _RATES[1]:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from {_RATES[0]:g} to {_RATES[1]:,.0f}")
    return float(text)


def add_scenario_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", nargs="+", metavar="DATA", help="a manifest, a size index, or a table of tokens or durations"
    )
    model = parser.add_argument_group("model").add_argument
    model(
        "--model",
        default="qwen3-vl-8b",
        help=f"a config.json, its folder, or {', '.join(registry.presets())} (default: %(default)s)",
    )
    model("--recompute", action="store_true", help="both sides recompute every layer whole, in the encoder too")
    model(
        "--dhp-recompute",
        type=str.lower,
        choices=("auto", "off"),
        help="auto: each side recomputes what suits it; off: neither does (default: auto, unless a budget is given)",
    )
    model("--freeze-encoder", action="store_true", help="do not train the vision encoder")
    model("--lora-rank", type=count, metavar="N", help="both sides train only adapters of this rank, as in training")
    model("--profile", metavar="FILE", help="measured costs, in place of the device table's")

    cluster = parser.add_argument_group("cluster").add_argument
    cluster("--device", type=str.lower, choices=DEVICES, default="h100", help="(default: h100)")
    cluster("--world-size", "--gpus", type=count, default=64, metavar="N", help="devices in all (default: 64)")
    cluster("--devices-per-node", "--gpus-per-node", type=count, default=8, metavar="N", help="(default: 8)")
    cluster("--within-node", type=rate, metavar="GB/S", help="a device's link speed (default: the table's)")
    cluster("--between-nodes", type=rate, metavar="GB/S", help="a device's share of the network (default: the table's)")

    job = parser.add_argument_group("job").add_argument
    job("--global-batch-size", type=count, default=512, metavar="N", help="samples in a step (default: 512)")
    job(
        "--answers-per-prompt",
        type=count,
        default=1,
        metavar="N",
        help="as in RL, each sample that is drawn comes N times, with answers that differ (default: 1)",
    )
    job("--max-tokens-per-rank", type=count, metavar="N", help="in one micro-batch (default: from the device's memory)")
    job("--max-tokens", type=count, metavar="N", help="longer samples are over-long (default: what the pool holds)")
    job("--tp", "--tensor-model-parallel-size", type=count, metavar="N", help="(default: each side's best)")
    job("--pp", "--pipeline-model-parallel-size", type=count, default=1, metavar="N", help="pipeline stages")
    job("--stage-layers", type=counts, default=(), metavar="N,N,...", help="of each stage (default: each side's best)")
    job("--ep", "--expert-model-parallel-size", type=count, default=1, metavar="N", help="expert parallelism")
    job("--virtual-stages", type=count, default=1, metavar="N", help="model chunks on each pipeline stage")
    job(
        "--overlap-grad-reduce",
        action="store_true",
        help="as in training: all ranks run the first and last micro-batch",
    )

    table = parser.add_argument_group("tables", "The --video and --image flags and --long-samples apply too.")
    table.add_argument(
        "--tokens-per-frame", type=count, metavar="N", help="in place of the sizes that training would give"
    )
    table.add_argument("--source-fps", type=rate, metavar="FPS", help="the rate at which a frames column was counted")
    add_data_arguments(parser)


def load_scenario(arguments: argparse.Namespace) -> Scenario:
    model = _model(arguments)
    cluster = Cluster(
        device=arguments.device,
        devices=arguments.world_size,
        devices_per_node=arguments.devices_per_node,
        pipeline_stages=arguments.pp,
        virtual_stages=arguments.virtual_stages,
        expert_parallel=arguments.ep,
        overlaps_data_parallel=arguments.overlap_grad_reduce,
    )
    profile = _profile(arguments, model) if arguments.profile else None
    choices = Choices(
        tensor_parallel=arguments.tp,
        recompute=_recompute(arguments),
        stage_layers=arguments.stage_layers,
        max_tokens_per_rank=arguments.max_tokens_per_rank,
        within_node=arguments.within_node,
        between_nodes=arguments.between_nodes,
    )
    choices.check(model, cluster)
    inputs = [_lengths(path, model, arguments) for path in arguments.data]
    if (answers := arguments.answers_per_prompt) > 1 and any(each.pairs for each in inputs):
        raise DHPError(f"--answers-per-prompt is {answers}, but the data has pairs, with two answers each; drop it")
    if arguments.global_batch_size % answers:
        raise DHPError(
            f"--global-batch-size {arguments.global_batch_size} counts answers; make it a multiple of "
            f"--answers-per-prompt {answers}"
        )
    model = _with_frames_of(model, inputs)
    sizes = SizeTable.joined([each.sizes for each in inputs])
    sides = build_sides(model, cluster, choices, sizes, profile)
    # Samples that are cut to fit must fit both sides, or there would be nothing to compare.
    limiting = sides.megatron if arguments.long_samples in ("thin", "skip") and sides.megatron else sides.dhp
    inputs = _within(limiting, inputs, largest_samples(sizes), arguments.long_samples)

    sizes = SizeTable.joined([each.sizes for each in inputs])
    notes = [f"{path}: {note}" for path, each in zip(arguments.data, inputs, strict=True) for note in each.notes]
    if model.encoder is None and sizes.vision_tokens.any():
        notes.append(f"{model.name} has no vision encoder, so vision tokens cost no more than text")
    hosts, refusal = _hosts(model)
    return Scenario(
        model=model,
        cluster=cluster,
        sides=sides,
        sizes=sizes,
        inputs=inputs,
        batch_size=arguments.global_batch_size,
        answers_per_prompt=answers,
        notes=notes,
        hosts=hosts,
        refusal=refusal,
    )


def _recompute(arguments: argparse.Namespace) -> Literal["auto", "off", "full"]:
    if arguments.recompute and arguments.dhp_recompute == "auto":
        raise DHPError("--dhp-recompute auto leaves the choice open, and --recompute fixes it; drop one of them")
    if arguments.recompute:
        return "full"
    return arguments.dhp_recompute or ("off" if arguments.max_tokens_per_rank else "auto")  # as in training


def _within(jobs: Sequence[Job], inputs: list[Lengths], largest: SizeTable, policy: str | None) -> list[Lengths]:
    """The inputs, with samples that even the roomiest job does not hold dealt with as --long-samples says."""
    if any(job.problem.holds(largest).all() for job in jobs):
        return inputs
    problem = max((job.problem for job in jobs), key=lambda problem: longest_like(problem, largest).sum())
    pool = f"{problem.ranks} ranks at {problem.max_tokens_per_rank:,} tokens a rank"
    return [limit_lengths(each, longest_like(problem, each.sizes), policy, pool) for each in inputs]


def _model(arguments: argparse.Namespace) -> Model:
    model = load_model(arguments.model)
    if arguments.ep > 1 and not model.experts:
        raise DHPError(f"--ep is {arguments.ep}, but {model.name} has no experts; drop it")
    vision = None
    if model.encoder:
        patches = frame_patches(model.encoder, arguments.tokens_per_frame or TOKENS_PER_FRAME)
        vision = vision_shape(model.encoder, patches, trainable=not (arguments.freeze_encoder or arguments.lora_rank))
    shape = dataclasses.replace(model.shape, vision=vision)
    if rank := arguments.lora_rank:
        weights = rank * sum(layers * shape.adapted_channels(kind) for kind, layers in shape.kinds.items())
        if weights > LARGEST_COUNT:
            raise DHPError(
                f"--lora-rank {rank} gives {weights:,} weights, over the limit of {LARGEST_COUNT:,}; lower it"
            )
        shape = dataclasses.replace(shape, trainable=False, lora_weights=weights)
    return dataclasses.replace(model, shape=shape)


def _with_frames_of(model: Model, inputs: list[Lengths]) -> Model:
    """The model with the data's typical frame, by which training prices the encoder's attention."""
    frames = np.array([each.patches_per_frame or 0 for each in inputs])
    typical = typical_patches(frames, np.array([each.sizes.total().patches for each in inputs]) * (frames > 0))
    if model.shape.vision is None or typical is None:
        return model
    vision = dataclasses.replace(model.shape.vision, patches_per_frame=typical)
    return dataclasses.replace(model, shape=dataclasses.replace(model.shape, vision=vision))


def _hosts(model: Model) -> tuple[tuple[str, ...], str]:
    """The hosts that can train the model, or the reason why none can."""
    try:
        return registry.hosts_of(model.checkpoint), ""
    except DHPError as error:
        return (), str(error)


def _profile(arguments: argparse.Namespace, model: Model) -> Profile:
    path, profile = arguments.profile, Profile.load(arguments.profile)
    tp = arguments.tp or profile.shape.tensor_parallel
    shape = dataclasses.replace(model.shape, tensor_parallel=tp, recompute=arguments.recompute)
    for name in ("layers", "hidden", "heads", "kv_heads", "tensor_parallel", "recompute"):
        if (measured := getattr(profile.shape, name)) != (wanted := getattr(shape, name)):
            raise DHPError(
                f"{path} was measured with {name} = {measured}, and this simulation has {wanted}; "
                "match --model, --tp and --recompute to it"
            )
    return profile


def _lengths(path: str, model: Model, arguments: argparse.Namespace) -> Lengths:
    sampling = TableSampling(
        data=DataSettings.from_arguments(arguments),
        tokens_per_frame=arguments.tokens_per_frame,
        source_fps=arguments.source_fps,
    )
    lengths = load_lengths(path, model, sampling)
    if not (most := arguments.max_tokens):
        return lengths
    return limit_lengths(lengths, np.full(len(lengths.sizes), most), arguments.long_samples, f"--max-tokens {most}")
