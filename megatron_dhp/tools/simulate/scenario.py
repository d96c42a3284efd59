"""The flags that describe data, a model and a cluster, and the problem that they make."""

import argparse
import dataclasses
from dataclasses import dataclass

import numpy as np

from megatron_dhp import registry
from megatron_dhp.config.values import LARGEST_COUNT
from megatron_dhp.data.settings import DataSettings, add_data_arguments
from megatron_dhp.errors import DHPError
from megatron_dhp.planner import DEVICES, Problem, SizeTable, match_device
from megatron_dhp.planner.builder import (
    NO_BUDGET,
    TokenBudget,
    budget_for_longest,
    build_problem,
    choose_budget,
    degree_of_longest,
)
from megatron_dhp.planner.models import TOKENS_PER_FRAME, Model, frame_patches, load_model, vision_shape
from megatron_dhp.planner.profile import Profile
from megatron_dhp.tools.simulate.cluster import Cluster
from megatron_dhp.tools.simulate.lengths import (
    Lengths,
    TableSampling,
    limit_lengths,
    load_lengths,
    longest_like,
    typical_patches,
)

MAX_DRAWN = 10**7  # samples in all simulated steps
MAX_STEPS = 10**4
_RATES = (1e-3, 1e6)  # of GB/s and of frames a second


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """A job to simulate: its model, its cluster, its samples, and the problem that training would pose."""

    model: Model
    cluster: Cluster
    problem: Problem
    budget: TokenBudget
    sizes: SizeTable
    batch_size: int
    notes: list[str]
    hosts: tuple[str, ...]  # those that can train the model
    refusal: str  # why there are none
    training_profile: str | None  # the profile's path, if it was measured on this very layout

    def draw_steps(self, count: int, seed: int) -> list[SizeTable]:
        """Random steps. Samples are drawn with replacement, so each input's share follows its number of samples."""
        if count > MAX_STEPS or count * self.batch_size > MAX_DRAWN:
            raise DHPError(
                f"--steps {count} of --global-batch-size {self.batch_size} is over the limit of {MAX_STEPS:,} steps "
                f"or {MAX_DRAWN:,} samples in all; lower one of them"
            )
        draws = np.random.default_rng(seed).integers(len(self.sizes), size=(count, self.batch_size))
        return [self.sizes[samples] for samples in draws]


def count(text: str) -> int:
    """A whole number above 0, which may be written as 2e5 or, in units of 1,024, as 8k."""
    value = float(text[:-1]) * 1024 if text.lower().endswith("k") else float(text)
    if not 1 <= value <= LARGEST_COUNT or not value.is_integer():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {LARGEST_COUNT}")
    return int(value)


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
    model("--recompute", action="store_true", help="recompute whole layers, in the encoder too")
    model("--freeze-encoder", action="store_true", help="do not train the vision encoder")
    model("--profile", metavar="FILE", help="measured costs, in place of the device table's")

    cluster = parser.add_argument_group("cluster").add_argument
    cluster("--device", type=str.lower, choices=DEVICES, default="h100", help="(default: h100)")
    cluster("--world-size", "--gpus", type=count, default=64, metavar="N", help="devices in all (default: 64)")
    cluster("--devices-per-node", "--gpus-per-node", type=count, default=8, metavar="N", help="(default: 8)")
    cluster("--within-node", type=rate, metavar="GB/S", help="a device's link speed (default: the table's)")
    cluster("--between-nodes", type=rate, metavar="GB/S", help="a device's share of the network (default: the table's)")

    job = parser.add_argument_group("job").add_argument
    job("--global-batch-size", type=count, default=512, metavar="N", help="samples in a step (default: 512)")
    job("--max-tokens-per-rank", type=count, metavar="N", help="in one micro-batch (default: from the device's memory)")
    job("--max-tokens", type=count, metavar="N", help="longer samples are over-long (default: what the pool holds)")
    job("--tp", "--tensor-model-parallel-size", type=count, default=1, metavar="N", help="tensor parallelism")
    job("--pp", "--pipeline-model-parallel-size", type=count, default=1, metavar="N", help="pipeline stages")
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
    parallelism, memory = cluster.parallelism(model.shape), cluster.memory(model)
    profile = _profile(arguments.profile, model) if arguments.profile else None
    # Measured memory holds only for the layout and the device that it was measured on.
    own_profile = profile if profile and _was_measured_on(profile, cluster, model) else None
    if memory and own_profile:
        memory = memory._replace(capacity_bytes=own_profile.memory.get("capacity_bytes", memory.capacity_bytes))

    inputs = [_lengths(path, model, arguments) for path in arguments.data]
    model = _with_frames_of(model, inputs)
    budget = choose_budget(
        model.shape, parallelism, given=arguments.max_tokens_per_rank, memory=memory, profile=own_profile
    )
    problem = build_problem(model.shape, parallelism, cluster.device, budget, profile)
    if budget is NO_BUDGET:
        sizes = SizeTable.joined([each.sizes for each in inputs])
        budget = budget_for_longest(problem, [sizes[problem.loads_alone(sizes, degree_of_longest(problem)).argmax()]])
        problem = build_problem(model.shape, parallelism, cluster.device, budget, profile)
    pool = f"{problem.ranks} ranks at {problem.max_tokens_per_rank:,} tokens a rank"
    inputs = [limit_lengths(each, longest_like(problem, each.sizes), arguments.long_samples, pool) for each in inputs]

    sizes = SizeTable.joined([each.sizes for each in inputs])
    notes = [f"{path}: {note}" for path, each in zip(arguments.data, inputs, strict=True) for note in each.notes]
    if model.encoder is None and sizes.vision_tokens.any():
        notes.append(f"{model.name} has no vision encoder, so vision tokens cost no more than text")
    hosts, refusal = _hosts(model)
    return Scenario(
        model=model,
        cluster=cluster,
        problem=_with_links(problem, arguments.within_node, arguments.between_nodes),
        budget=budget,
        sizes=sizes,
        batch_size=arguments.global_batch_size,
        notes=notes,
        hosts=hosts,
        refusal=refusal,
        training_profile=arguments.profile if own_profile else None,
    )


def _model(arguments: argparse.Namespace) -> Model:
    model = load_model(arguments.model)
    if arguments.ep > 1 and not model.experts:
        raise DHPError(f"--ep is {arguments.ep}, but {model.name} has no experts; drop it")
    vision = None
    if model.encoder:
        patches = frame_patches(model.encoder, arguments.tokens_per_frame or TOKENS_PER_FRAME)
        vision = vision_shape(
            model.encoder, patches, trainable=not arguments.freeze_encoder, recompute=arguments.recompute
        )
    shape = dataclasses.replace(model.shape, tensor_parallel=arguments.tp, recompute=arguments.recompute, vision=vision)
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


def _profile(path: str, model: Model) -> Profile:
    profile = Profile.load(path)
    for name in ("layers", "hidden", "heads", "kv_heads", "tensor_parallel", "recompute"):
        if (measured := getattr(profile.shape, name)) != (wanted := getattr(model.shape, name)):
            raise DHPError(
                f"{path} was measured with {name} = {measured}, and this simulation has {wanted}; "
                "match --model, --tp and --recompute to it"
            )
    return profile


def _was_measured_on(profile: Profile, cluster: Cluster, model: Model) -> bool:
    layout = {
        "pool_ranks": cluster.pool_size(model.shape),
        "pipeline_model_parallel_size": cluster.pipeline_stages,
        "virtual_pipeline_model_parallel_size": cluster.virtual_stages,
        "expert_model_parallel_size": cluster.expert_parallel,
    }
    same_layout = all((profile.layout.get(key) or 1) == size for key, size in layout.items())
    return same_layout and match_device(profile.device) == (cluster.device, True)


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


def _with_links(problem: Problem, within_node: float | None, between_nodes: float | None) -> Problem:
    """The problem with these link speeds, in GB/s, where they are given."""
    speeds = {"bytes_per_second_within_node": within_node, "bytes_per_second_between_nodes": between_nodes}
    cost = dataclasses.replace(problem.cost, **{name: speed * 1e9 for name, speed in speeds.items() if speed})
    return dataclasses.replace(problem, cost=cost)
