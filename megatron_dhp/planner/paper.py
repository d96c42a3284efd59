"""The DHP paper's solver (arXiv 2602.21788): atomic groups by best-fit decreasing, then degrees by a dynamic program.

The paper plans one micro-batch and leaves the split of a step open. Here samples are taken by falling length and
either cut into runs of equal memory, or added until a share of the pool is taken. Groups are rings, as in the paper,
unless the problem fixes an a2a size. The paper knows no recompute, so it serves only samples that the pool cannot hold
otherwise.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.planner.load import load_of, patch_charges, round_up
from megatron_dhp.planner.plan import Group, Plan
from megatron_dhp.planner.problem import Problem
from megatron_dhp.planner.sizes import SampleSize, SizeTable
from megatron_dhp.planner.timing import group_seconds, step_seconds


class Split(NamedTuple):
    """One way to cut a step into micro-batches."""

    extra: int | None = None  # cut into runs of equal memory, this many more than memory needs; None cuts nothing
    fill: float = 1.0  # the share of the pool that a micro-batch's atomic groups may claim


SPLITS = (Split(extra=0), Split(extra=1), Split(fill=0.9))
MOST_PAPER_RANKS = 16384  # its dynamic program keeps a table of groups x spare ranks
_BLOCK_VALUES = 2**20


@dataclass
class _Atom:
    """One of the paper's atomic groups."""

    degree: int  # the fewest ranks that hold it
    samples: list[int]


class _Waiting:
    """Samples by falling memory. A search passes over those that are taken, or too large, without visiting them."""

    def __init__(self, samples: list[int], rows: list[SampleSize], memory: list[int]) -> None:
        self.samples, self.end = samples, len(samples)
        self._rising = [-memory[sample] for sample in samples]
        self._onward = list(range(self.end + 1))  # a place itself while its sample waits, else a later one
        self._next_size = list(range(1, self.end + 1))
        for place in reversed(range(self.end - 1)):
            if rows[samples[place]] == rows[samples[place + 1]]:
                self._next_size[place] = self._next_size[place + 1]

    def first(self, place: int = 0) -> int:
        """The first place from this one on whose sample waits, or `end`."""
        onward = self._onward
        while onward[place] != place:
            onward[place] = onward[onward[place]]
            place = onward[place]
        return place

    def take(self, place: int) -> int:
        """Returns the next waiting place."""
        self._onward[place] = place + 1
        return self.first(place)

    def pass_over(self, place: int, most_memory: float) -> int:
        """The next waiting place whose sample has another size, and needs no more than this."""
        return self.first(bisect.bisect_left(self._rising, -most_memory, self._next_size[place]))


def solve_paper(problem: Problem, sizes: SizeTable, splits: Sequence[Split] = SPLITS) -> Plan:
    """The paper's plan under the best of these splits."""
    if problem.ranks > MOST_PAPER_RANKS:
        raise DHPError(
            f"the pool has {problem.ranks:,} ranks, over the limit of {MOST_PAPER_RANKS:,} for the solver 'paper'; "
            "use the default solver"
        )
    rows, memory = list(sizes), problem.loads_alone(sizes, 1).tolist()
    plans = [_plan(problem, rows, memory, split) for split in splits]
    return plans[0] if len(plans) == 1 else min(plans, key=lambda plan: step_seconds(problem, sizes, plan))


def _plan(problem: Problem, rows: list[SampleSize], memory: list[int], split: Split) -> Plan:
    order = sorted(range(len(rows)), key=lambda sample: -memory[sample])
    runs = [order]
    if split.extra is not None:
        total = sum(memory)
        count = -(-total // (problem.ranks * problem.max_tokens_per_rank)) + split.extra
        ends = np.cumsum([memory[sample] for sample in order])
        middles = ends - np.diff(ends, prepend=0) / 2
        cuts = np.searchsorted(middles, np.arange(1, count) * total / count)
        runs = [run.tolist() for run in np.split(np.array(order), cuts)]
    batches, plain = [], replace(problem, may_recompute=False) if problem.most_recompute else problem
    for run in runs:
        waiting = _Waiting(run, rows, memory)
        while waiting.first() < waiting.end:
            atoms = _pack(plain, rows, waiting, split.fill * problem.ranks)
            batches.append(_give_out_ranks(problem, rows, atoms))
    return Plan(
        tuple(_settle(problem, rows, groups) for groups in _in_multiples(batches, problem.micro_batch_multiple))
    )


def _pack(problem: Problem, rows: list[SampleSize], waiting: _Waiting, ranks: float) -> list[_Atom]:
    """Best-fit decreasing: a sample takes the tightest headroom, else opens a group, else waits."""
    atoms: list[_Atom] = []
    loads: list[int] = []  # summed sample by sample, which never understates a pack's load
    headroom: list[tuple[int, int]] = []  # (free tokens over all its ranks, atom), sorted
    turn, claimed, budget = waiting.first(), 0, problem.max_tokens_per_rank
    while turn < waiting.end:
        sample = waiting.samples[turn]
        row = rows[sample]
        for place in range(bisect.bisect_left(headroom, (row.tokens, 0)), len(headroom)):
            chosen = headroom[place][1]
            if loads[chosen] + problem.load([row], atoms[chosen].degree) <= budget:
                del headroom[place]
                break
        else:
            degree = problem.min_degree(row) or problem.degrees()[-1]
            if atoms and claimed + degree > ranks:
                room = max(headroom[-1][0], int(ranks - claimed) * budget)
                turn = waiting.pass_over(turn, room + problem.pack_multiple - 1)
                continue
            chosen, claimed = len(atoms), claimed + degree
            atoms.append(_Atom(degree, []))
            loads.append(0)
        atom = atoms[chosen]
        atom.samples.append(sample)
        loads[chosen] += problem.load([row], atom.degree)
        bisect.insort(headroom, ((budget - loads[chosen]) * atom.degree, chosen))
        turn = waiting.take(turn)
    return atoms


def _give_out_ranks(problem: Problem, rows: list[SampleSize], atoms: list[_Atom]) -> list[Group]:
    """One micro-batch: the atoms side by side, with the pool's spare ranks shared among them."""
    if problem.most_recompute:
        for atom in atoms:  # padding, or a fixed a2a size, can leave a single rank the leanest
            if problem.least_load([rows[i] for i in atom.samples], atom.degree) > problem.max_tokens_per_rank:
                atom.degree = 1
    spare = problem.ranks - sum(atom.degree for atom in atoms)
    degrees = _best_degrees(problem, rows, atoms, spare) if spare else [atom.degree for atom in atoms]
    groups, first = [], 0
    for atom, degree in zip(atoms, degrees, strict=True):
        groups.append(Group(tuple(range(first, first + degree)), tuple(atom.samples), problem.a2a_sizes(degree)[0]))
        first += degree
    return groups


def _settle(problem: Problem, rows: list[SampleSize], groups: tuple[Group, ...]) -> tuple[Group, ...]:
    """A micro-batch's groups with the least recompute that fits, and one exchange where that fits and is faster."""
    if not problem.most_recompute and problem.cost.exchange_tokens_per_key is None:
        return groups
    packs = [[rows[sample] for sample in group.samples] for group in groups]
    counts = [problem.least_recompute(pack, g.degree, g.a2a) or 0 for pack, g in zip(packs, groups, strict=True)]
    if problem.lock_step:
        counts = [max(counts)] * len(groups)
    settled = []
    for group, pack, count in zip(groups, packs, counts, strict=True):
        ways = [replace(group, recompute=count)]
        if problem.may_exchange(group.ranks, group.a2a):
            needed = problem.least_recompute(pack, group.degree, group.a2a, one_exchange=True)
            if needed is not None and (needed <= count or not problem.lock_step):
                ways.append(replace(group, recompute=max(needed, count), one_exchange=True))
        settled.append(min(ways, key=lambda way: group_seconds(problem, rows, way)))
    return tuple(settled)


def _best_degrees(problem: Problem, rows: list[SampleSize], atoms: list[_Atom], spare: int) -> list[int]:
    """The degrees at which the slowest atom is as fast as it can be.

    best[i][j] = min over e of max(best[i-1][j-e], time of atom i with e more ranks), for j spare ranks.
    """
    best = np.zeros(spare + 1)
    spent = np.arange(spare + 1)
    choices, priced = [], None
    for atom in atoms:
        pack = [rows[sample] for sample in atom.samples]
        if pack != priced:  # equal packs lie side by side, and have equal degrees
            priced, seconds = pack, _seconds_by_degree(problem, SizeTable.of(pack), atom.degree + spent)
            # More ranks for no less time is never the answer.
            useful = np.flatnonzero(seconds < np.minimum.accumulate(np.concatenate([[np.inf], seconds[:-1]])))
        # As this atom gets more ranks its time falls and the others' rises, so the best share lies where they cross.
        others_keep_up_from = useful + np.searchsorted(-best, -seconds[useful], side="right")
        crossing = np.searchsorted(others_keep_up_from, spent, side="right")
        shares = useful.take([crossing - 1, crossing], mode="clip")
        makespans = np.where(shares <= spent, np.maximum(best[spent - shares], seconds[shares]), np.inf)
        choices.append(shares[makespans.argmin(axis=0), spent].astype(np.int32))
        best = makespans.min(axis=0)
    degrees = []
    for atom, choice in zip(reversed(atoms), reversed(choices), strict=True):
        degrees.append(atom.degree + int(choice[spare]))
        spare -= int(choice[spare])
    return degrees[::-1]


def _seconds_by_degree(problem: Problem, pack: SizeTable, degrees: np.ndarray) -> np.ndarray:
    """The paper's cost model: compute, plus the ring traffic that attention does not hide. Infinite if not allowed."""
    cost = problem.cost
    chunks = np.where(degrees == 1, 1, 2 * degrees)
    lengths, block = pack.tokens[:, None], max(1, _BLOCK_VALUES // len(degrees))
    pieces, count = pack.pieces[:, None], int(pack.pieces.sum())
    blocks = (slice(first, first + block) for first in range(0, len(pack), block))
    padded = chunks * (count + sum(((lengths[each] - pieces[each]) // chunks).sum(axis=0) for each in blocks))
    held = round_up(padded // degrees, problem.pack_multiple)
    of_patches = int(patch_charges(pack, cost.tokens_per_patch).sum())
    charge = of_patches + (degrees > 1) * degrees * count * cost.tokens_per_sample_in_group
    a2a = np.where(degrees == 1, 1, problem.fixed_a2a or 1)
    kept = np.where(degrees == 1, problem.least_tokens_per_row(1), problem.least_tokens_per_row(2))
    least = load_of(np.ceil(held * kept).astype(np.int64), charge, degrees)
    allowed = (degrees % a2a == 0) & (least <= problem.max_tokens_per_rank)
    # Each row over the budget makes room by recompute.
    over = np.maximum(load_of(held, charge, degrees) - problem.max_tokens_per_rank, 0)
    again = over / np.where(kept < 1, 1 - kept, 1) * cost.recompute_seconds_per_token

    total = pack.total()
    encoder = (total.vision_tokens * cost.seconds_per_vision_token + total.patches * cost.seconds_per_patch) / degrees
    attention = sum(size.tokens**2 * size.density for size in pack) * cost.seconds_per_token_squared / degrees
    within_node = degrees <= problem.node_of.count(problem.node_of[0])
    speed = np.where(within_node, cost.bytes_per_second_within_node, cost.bytes_per_second_between_nodes)
    hops = degrees // a2a - 1
    ring = held * hops * cost.ring_bytes_per_token / speed
    exchange = held * (1 - 1 / a2a) * cost.a2a_bytes_per_token / speed
    links = ring - np.minimum(ring, attention * cost.ring_overlap) + exchange + hops * cost.seconds_per_hop
    seconds = held * cost.seconds_per_token + encoder + attention + count * cost.seconds_per_sample + links
    beside = held * (hops * cost.ring_seconds_per_token + (a2a > 1) * cost.a2a_seconds_per_token)
    head = total.supervised_tokens * cost.seconds_per_supervised_token / degrees
    halos = (hops > 0) * np.minimum(pack.tokens, 2 * cost.window_tokens).sum() * cost.halo_bytes_per_token / a2a
    in_group = held * cost.seconds_per_token_in_group + (count * cost.state_bytes_per_sample + halos) / speed
    linear = cost.window_seconds(pack.tokens).sum() / degrees + (degrees > 1) * in_group
    return np.where(allowed, seconds + beside + head + again + linear, np.inf)


def _in_multiples(micro_batches: Sequence[Sequence[Group]], multiple: int) -> list[tuple[Group, ...]]:
    """Micro-batches whose count suits virtual stages: the fullest is halved while any has two samples."""
    batches = [tuple(groups) for groups in micro_batches]
    while len(batches) % multiple:
        counts = [sum(len(group.samples) for group in groups) for groups in batches]
        if max(counts) == 1:
            break
        fullest = counts.index(max(counts))
        batches[fullest : fullest + 1] = _halves(batches[fullest])
    return batches


def _halves(groups: tuple[Group, ...]) -> list[tuple[Group, ...]]:
    if all(len(group.samples) == 1 for group in groups):
        return [groups[::2], groups[1::2]]
    return [
        tuple(Group(group.ranks, group.samples[half::2], group.a2a) for group in groups if group.samples[half:])
        for half in (0, 1)
    ]
