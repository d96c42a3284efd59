"""The predicted time of a group, and of a whole step under Megatron's 1F1B schedule."""

import math
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.planner.cost import CostModel
from megatron_dhp.planner.load import padded_tokens, round_up
from megatron_dhp.planner.plan import Group, Plan
from megatron_dhp.planner.problem import Problem
from megatron_dhp.planner.sizes import SampleSize, Sizes, SizeTable


class Span(NamedTuple):
    """A group's forward or backward pass through one chunk of the model."""

    micro_batch: int
    group: Group
    stage: int
    backward: bool
    start: float
    end: float


class Parts(NamedTuple):
    """A group's seconds, by where in the pipeline they fall."""

    layers: float  # on every stage by its share of the layers: a third forward, the rest backward
    again: float  # recompute: the same, but all backward
    encoder: float  # on the first stage
    head: float  # on the last


def shape_parts(
    problem: Problem,
    pack: Iterable[Sequence[int]],
    degree: int,
    a2a: int,
    *,
    ring_local: bool,
    a2a_local: bool,
    recompute: int = 0,
    one_exchange: bool = False,
) -> Parts:
    """A pack's time on a group of this shape. `*_local` says that the group, or each a2a set, lies within a node."""
    cost = problem.cost
    count = rows = vision = patches = supervised = halo = 0
    squares = windowed = 0.0
    for size in map(SampleSize.of, pack):
        pieces = size.pieces
        tokens = padded_tokens(size.tokens, degree, pieces)
        count += pieces
        rows += tokens // degree
        squares += tokens * tokens * size.density
        seen = min(size.tokens, pieces * cost.window_tokens)
        windowed += seen * (2 * size.tokens - seen) / pieces
        halo += min(size.tokens, 2 * pieces * cost.window_tokens)
        vision += size.vision_tokens
        patches += size.patches
        supervised += size.supervised_tokens
    rows = round_up(rows, problem.pack_multiple)
    encoded = patches / degree
    if cost.patches_per_frame and degree > 1:
        encoded = min(patches, math.ceil(encoded / cost.patches_per_frame) * cost.patches_per_frame)
    attention = squares * cost.seconds_per_token_squared / degree
    layers = cost.seconds_per_micro_batch + count * cost.seconds_per_sample + rows * cost.seconds_per_token + attention
    near, far = cost.bytes_per_second_within_node, cost.bytes_per_second_between_nodes
    layers += windowed * cost.seconds_per_windowed_square / degree
    ring = degree // a2a
    if degree > 1:  # neither states nor halos travel behind compute
        sent = count * cost.state_bytes_per_sample + (ring > 1) * halo * cost.halo_bytes_per_token / a2a
        layers += rows * cost.seconds_per_token_in_group + sent / (near if ring_local else far)
    if ring > 1:
        transfer = rows * cost.ring_bytes_per_token / (near if ring_local else far)
        block = cost.ring_overlap * attention / ring
        if one_exchange:  # all blocks travel behind the rank's own; their gradients, a third of the bytes, after it
            beside = cost.seconds_per_hop + rows * cost.exchange_seconds_per_token
            layers += beside + max((ring - 1) * transfer / 3, (ring - 1) * transfer - block)
        else:  # every step but the last computes while the next block travels
            beside = cost.seconds_per_hop + rows * cost.ring_seconds_per_token
            layers += (ring - 1) * (beside + max(0.0, transfer - block))
    if a2a > 1:
        transfer = rows * cost.a2a_bytes_per_token * (1 - 1 / a2a) / (near if a2a_local else far)
        layers += cost.seconds_per_hop + rows * cost.a2a_seconds_per_token + transfer
    return Parts(
        layers=layers,
        again=rows * cost.recompute_seconds_per_token * recompute / problem.layers if recompute else 0.0,
        encoder=vision * cost.seconds_per_vision_token / degree + encoded * cost.seconds_per_patch,
        head=supervised * cost.seconds_per_supervised_token / degree,
    )


def group_parts(problem: Problem, sizes: Sizes, group: Group) -> Parts:
    """`sizes` are those of the whole step."""
    nodes = [problem.node_of[rank] for rank in group.ranks]
    return shape_parts(
        problem,
        group.pack(sizes),
        group.degree,
        group.a2a,
        ring_local=len(set(nodes)) == 1,
        a2a_local=all(node == nodes[place - place % group.a2a] for place, node in enumerate(nodes)),
        recompute=group.recompute,
        one_exchange=group.one_exchange,
    )


def group_seconds(problem: Problem, sizes: Sizes, group: Group) -> float:
    """Forward plus backward of one group, through the whole model. `sizes` are those of the whole step."""
    return sum(group_parts(problem, sizes, group))


def pass_shares(problem: Problem, chunk: int, backward: bool) -> Parts:
    """How much of each of a group's parts falls in one pass through one chunk of the model."""
    direction = (2 if backward else 1) / 3
    if not problem.stage_layers:
        share = direction / problem.chunks
        return Parts(share, backward / problem.chunks, share, share)
    stages, in_backward = problem.pipeline_stages, problem.cost.encoder_backward_share
    layers = problem.stage_layers[chunk % stages] / problem.layers / (problem.chunks // stages)
    return Parts(
        layers=direction * layers,
        again=backward * layers,
        encoder=(chunk == 0) * (in_backward if backward else 1 - in_backward),
        head=(chunk == problem.chunks - 1) * direction,
    )


def step_seconds(problem: Problem, sizes: Sizes, plan: Plan) -> float:
    """Forward plus backward of a whole step, with all the waiting that the plan causes."""
    return _simulate(problem, sizes, plan, None)


def timeline(problem: Problem, sizes: Sizes, plan: Plan) -> list[Span]:
    """When each group runs, as predicted."""
    spans: list[Span] = []
    _simulate(problem, sizes, plan, spans)
    return spans


def idle_share(problem: Problem, sizes: Sizes, plan: Plan) -> float:
    """The share of all ranks' time in which they run no group. A group's exposed communication counts as running."""
    rows = list(SizeTable.checked(sizes))
    busy = sum(group.degree * group_seconds(problem, rows, group) for group in plan.groups())
    busy = busy / (problem.ranks * problem.pipeline_stages) + problem.cost.seconds_per_step
    return max(0.0, 1 - busy / step_seconds(problem, sizes, plan)) if busy else 0.0


def recomputed_share(problem: Problem, sizes: SizeTable, plan: Plan) -> float:
    """The share of all tokens' passes through a layer that the plan runs twice."""
    groups = (group for group in plan.groups() if group.recompute)
    again = sum(
        group.recompute * (int(sizes.tokens[list(group.samples)].sum()) - group.saved_tokens) for group in groups
    )
    return again / (problem.layers * (sizes.total().tokens - plan.saved_tokens)) if again else 0.0


def work_seconds(cost: CostModel, sizes: Sizes) -> np.ndarray:
    """Each sample's compute, were it to run on one rank."""
    table = SizeTable.checked(sizes)
    tokens, vision, patches = table.tokens.astype(float), table.vision_tokens, table.patches
    pieces, attention = table.pieces, tokens * table.density * cost.seconds_per_token_squared
    language = tokens * (cost.seconds_per_token + attention) + pieces * cost.window_seconds(tokens / pieces)
    encoder = vision * cost.seconds_per_vision_token + patches * cost.seconds_per_patch
    head = table.supervised_tokens * cost.seconds_per_supervised_token
    return language + encoder + head + pieces * cost.seconds_per_sample


def bound_seconds(problem: Problem, sizes: Sizes) -> float:
    """A time that no plan beats: perfect balance, full micro-batches, free links and no pipeline bubble."""
    cost, table = problem.cost, SizeTable.checked(sizes)
    fewest_packs = table.tokens.sum() * problem.least_tokens_per_row(1) / problem.max_tokens_per_rank
    work = work_seconds(cost, table).sum() + fewest_packs * cost.seconds_per_micro_batch
    return float(work) / problem.ranks / problem.pipeline_stages + cost.seconds_per_step


def _simulate(problem: Problem, sizes: Sizes, plan: Plan, spans: list[Span] | None) -> float:
    rows = list(SizeTable.checked(sizes))
    count = round_up(len(plan.micro_batches), problem.micro_batch_multiple)
    batches = [*plan.micro_batches, *[()] * (count - len(plan.micro_batches))]
    parts = [[group_parts(problem, rows, group) for group in groups] for groups in batches]
    stages, chunks = problem.pipeline_stages, problem.chunks
    clocks = [[0.0] * problem.ranks for _ in range(stages)]
    arrivals = [[0.0] * problem.ranks for _ in batches]  # when a micro-batch left its latest pass, by rank
    shares = [[pass_shares(problem, chunk, backward) for backward in (False, True)] for chunk in range(chunks)]
    for number, chunk, backward in _pipeline_order(stages, chunks // stages, count, problem.micro_batch_multiple):
        stage, share = chunk % stages, shares[chunk][backward]
        ready = list(map(max, clocks[stage], arrivals[number]))
        if problem.lock_step:
            ready = [max(ready)] * problem.ranks
        runs_filler = not batches[number] or (problem.sync_ends and number in (0, count - 1))
        filler = share.layers * problem.cost.seconds_per_micro_batch
        after = [time + filler for time in ready] if runs_filler else list(clocks[stage])
        for group, whole in zip(batches[number], parts[number], strict=True):
            start = max([ready[rank] for rank in group.ranks])
            end = start + sum(map(operator.mul, share, whole))
            for rank in group.ranks:
                after[rank] = end
            if spans is not None:
                spans.append(Span(number, group, stage, backward, start, end))
        clocks[stage] = arrivals[number] = after
    return max(map(max, clocks)) + problem.cost.seconds_per_step


@lru_cache(maxsize=256)
def _pipeline_order(stages: int, virtual_stages: int, count: int, multiple: int) -> tuple[tuple[int, int, bool], ...]:
    """Each pass as (micro-batch, chunk, backward), after every pass that it waits for."""
    queues = [deque(_stage_order(stage, stages, virtual_stages, count, multiple)) for stage in range(stages)]
    chunks = stages * virtual_stages
    passes_done = [0] * count
    order: list[tuple[int, int, bool]] = []
    while any(queues):
        before = len(order)
        for stage, queue in enumerate(queues):
            while queue:
                number, virtual, backward = queue[0]
                chunk = virtual * stages + stage
                if passes_done[number] != (2 * chunks - 1 - chunk if backward else chunk):
                    break
                passes_done[number] += 1
                order.append((number, chunk, backward))
                queue.popleft()
        if len(order) == before:
            raise DHPError(
                f"{count} micro-batches cannot be interleaved over {stages} stages; "
                f"set micro_batch_multiple to {stages}"
            )
    return tuple(order)


def _stage_order(
    stage: int, stages: int, virtual_stages: int, count: int, multiple: int
) -> list[tuple[int, int, bool]]:
    wave = max(multiple, stages)  # micro-batches that pass through one chunk before the next chunk's turn
    turns = [
        (number, virtual)
        for first in range(0, count, wave)
        for virtual in range(virtual_stages)
        for number in range(first, min(first + wave, count))
    ]
    forwards = [(number, virtual, False) for number, virtual in turns]
    backwards = [(number, virtual_stages - 1 - virtual, True) for number, virtual in turns]
    later_stages = stages - 1 - stage
    warmup = later_stages if virtual_stages == 1 else 2 * later_stages + (virtual_stages - 1) * wave
    steady = [step for pair in zip(forwards[warmup:], backwards, strict=False) for step in pair]
    return forwards[:warmup] + steady + backwards[len(steady) // 2 :]
