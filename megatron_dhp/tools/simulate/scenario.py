"""The flags that describe data, a model and a cluster, and the problem that they make."""

import argparse
import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from megatron_dhp.data.settings import DataSettings, add_data_arguments
from megatron_dhp.errors import DHPError
from megatron_dhp.planner import DEVICES, CostModel, Problem, estimate_cost
from megatron_dhp.planner.checks import LARGEST_COUNT
from megatron_dhp.planner.models import PRESETS, Model, load_model
from megatron_dhp.planner.profile import Profile
from megatron_dhp.tools.simulate.cluster import Cluster, build_problem, longest_like, with_links
from megatron_dhp.tools.simulate.lengths import Lengths, Sampling, limit_lengths, load_lengths


@dataclass(frozen=True)
class Scenario:
    model: Model
    cluster: Cluster
    problem: Problem
    sources: list[np.ndarray]  # the sizes of each input
    batch_size: int
    notes: list[str]

    @property
    def sizes(self) -> np.ndarray:
        return np.concatenate(self.sources)

    def draw_steps(self, count: int, seed: int) -> list[np.ndarray]:
        """Samples are drawn with replacement, so each input's share follows its number of samples."""
        sizes = self.sizes
        return list(sizes[np.random.default_rng(seed).integers(len(sizes), size=(count, self.batch_size))])


def count(text: str) -> int:
    """A whole number above 0, which may be written as 2e5 or, in units of 1,024, as 8k."""
    value = float(text[:-1]) * 1024 if text.lower().endswith("k") else float(text)
    if not 1 <= value <= LARGEST_COUNT or not value.is_integer():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {LARGEST_COUNT}")
    return int(value)


def rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def add_scenario_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", nargs="+", metavar="DATA", help="a manifest, a size index, or a table of tokens or durations"
    )
    model = parser.add_argument_group("model").add_argument
    model(
        "--model",
        default="qwen3-vl-8b",
        help=f"a config.json, its folder, or {', '.join(PRESETS)} (default: %(default)s)",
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

    table = parser.add_argument_group("tables", "--video-fps, --video-max-frames and --long-samples apply too.")
    table.add_argument("--tokens-per-frame", type=count, metavar="N", help="(default: by width and height, else 256)")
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
    )
    cost = _measured_cost(arguments.profile, model) if arguments.profile else estimate_cost(model.shape, cluster.device)
    cost = with_links(cost, arguments.within_node, arguments.between_nodes)
    problem = build_problem(model, cluster, arguments.max_tokens_per_rank, cost)
    sampling = Sampling(
        data=DataSettings.from_arguments(arguments),
        tokens_per_frame=arguments.tokens_per_frame,
        source_fps=arguments.source_fps,
    )
    inputs = [_limited(load_lengths(path, model, sampling), problem, arguments) for path in arguments.data]
    notes = [f"{path}: {note}" for path, each in zip(arguments.data, inputs, strict=True) for note in each.notes]
    if model.shape.vision is None and any(each.sizes[:, 1].any() for each in inputs):
        notes.append(f"{model.name} has no vision encoder, so vision tokens cost no more than text")
    return Scenario(model, cluster, problem, [each.sizes for each in inputs], arguments.global_batch_size, notes)


def _model(arguments: argparse.Namespace) -> Model:
    model = load_model(arguments.model)
    if arguments.ep > 1 and not model.shape.moe_top_k:
        raise DHPError(f"--ep is {arguments.ep}, but {model.name} has no experts; drop it")
    if vision := model.shape.vision:
        vision = dataclasses.replace(vision, trainable=not arguments.freeze_encoder, recompute=arguments.recompute)
        if arguments.tokens_per_frame and not model.encoding.tile_tokens:
            patches = arguments.tokens_per_frame * model.encoding.frames_per_span * model.encoding.patches_per_token
            vision = dataclasses.replace(vision, patches_per_frame=patches)
    shape = dataclasses.replace(model.shape, tensor_parallel=arguments.tp, recompute=arguments.recompute, vision=vision)
    return dataclasses.replace(model, shape=shape)


def _measured_cost(path: str, model: Model) -> CostModel:
    profile = Profile.load(path)
    for name in ("layers", "hidden", "heads", "kv_heads", "tensor_parallel", "recompute"):
        if (measured := getattr(profile.shape, name)) != (wanted := getattr(model.shape, name)):
            raise DHPError(
                f"{path} was measured with {name} = {measured}, and this simulation has {wanted}; "
                "match --model, --tp and --recompute to it"
            )
    return profile.cost


def _limited(lengths: Lengths, problem: Problem, arguments: argparse.Namespace) -> Lengths:
    if most := arguments.max_tokens:
        lengths = limit_lengths(
            lengths, np.full(len(lengths.sizes), most), arguments.long_samples, f"--max-tokens {most}"
        )
    pool = f"{problem.ranks} ranks at {problem.max_tokens_per_rank:,} tokens a rank"
    return limit_lengths(lengths, longest_like(problem, lengths.sizes), arguments.long_samples, pool)
