"""Step times and best plans worked out the slow way, sharing no code with the planner."""

import itertools
import math
from fractions import Fraction
from functools import cache


def fits(problem, *group):
    return memory(problem, *group) <= problem.max_tokens_per_rank + 1e-9


def memory(problem, pack, degree, a2a, recompute, one_exchange):
    """Adds up a rank's memory layer by layer, in fractions."""
    cost, rows = problem.cost, _rows(problem, pack, degree)
    share = cost.recomputed_memory_share
    if a2a > 1 and cost.recomputed_memory_share_with_a2a is not None:
        share = cost.recomputed_memory_share_with_a2a
    layers = [Fraction(share) if layer < recompute else 1 for layer in range(problem.layers or 1)]
    tokens = Fraction(rows * sum(layers), len(layers))
    if one_exchange:
        tokens += rows * (degree // a2a) * Fraction(cost.exchange_tokens_per_key)
    charge = sum(math.ceil(cost.tokens_per_patch * size.patches) for size in pack)
    tokens += len(pack) * cost.tokens_per_sample_in_group if degree > 1 else 0
    return tokens + math.ceil(Fraction(charge, degree))


def _lengths(pack, degree):
    lengths = []
    for size in pack:
        tokens = size.tokens
        while degree > 1 and tokens % (2 * degree):
            tokens += 1
        lengths.append(tokens)
    return lengths


def _rows(problem, pack, degree):
    rows = sum(_lengths(pack, degree)) // degree
    while rows % problem.pack_multiple:
        rows += 1
    return rows


def group_time(problem, pack, ranks, a2a, recompute=0, one_exchange=False):
    """Infinite if the pack does not fit."""
    if not fits(problem, pack, len(ranks), a2a, recompute, one_exchange):
        return math.inf
    return sum(map(sum, stage_times(problem, pack, ranks, a2a, recompute, one_exchange)))


def stage_times(problem, pack, ranks, a2a, recompute, one_exchange):
    """(forward, backward) on each stage. Walks through the ring's steps."""
    cost, degree = problem.cost, len(ranks)
    lengths, rows = _lengths(pack, degree), _rows(problem, pack, degree)

    def speed(members):
        spread = len({problem.node_of[rank] for rank in members}) > 1
        return cost.bytes_per_second_between_nodes if spread else cost.bytes_per_second_within_node

    patches = sum(size.patches for size in pack)
    encoded, to_deal = [0.0] * degree, patches
    for rank in itertools.cycle(range(degree)):
        if to_deal <= 1e-9:
            break
        encoded[rank] += cost.patches_per_frame or patches / degree
        to_deal -= cost.patches_per_frame or patches / degree
    seconds = cost.seconds_per_micro_batch + len(pack) * cost.seconds_per_sample + rows * cost.seconds_per_token
    encoder = sum(size.vision_tokens for size in pack) / degree * cost.seconds_per_vision_token
    encoder += min(patches, max(encoded)) * cost.seconds_per_patch
    head = sum(size.supervised_tokens for size in pack) / degree * cost.seconds_per_supervised_token
    sets = [ranks[first : first + a2a] for first in range(0, degree, a2a)]
    block = sum(tokens**2 for tokens in lengths) * cost.seconds_per_token_squared / degree / len(sets)
    transfer = rows * cost.ring_bytes_per_token / speed(ranks)
    if one_exchange:
        keys, gradients = 2 / 3 * transfer * len(sets[1:]), 1 / 3 * transfer * len(sets[1:])
        seconds += max(block, keys + (1 - cost.ring_overlap) * block) + block * len(sets[1:]) + gradients
        seconds += cost.seconds_per_hop + rows * cost.exchange_seconds_per_token
    else:
        for _ in sets[1:]:
            seconds += max(block, transfer + (1 - cost.ring_overlap) * block)
            seconds += cost.seconds_per_hop + rows * cost.ring_seconds_per_token
        seconds += block
    if a2a > 1:
        seconds += cost.seconds_per_hop + rows * (a2a - 1) / a2a * cost.a2a_bytes_per_token / min(map(speed, sets))
        seconds += rows * cost.a2a_seconds_per_token
    for size in pack:
        unseen = max(0, size.tokens - cost.window_tokens)
        seconds += (size.tokens**2 - unseen**2) * cost.seconds_per_windowed_square / degree
        seconds += cost.state_bytes_per_sample / speed(ranks) if degree > 1 else 0
        if sets[1:]:
            seconds += 2 * min(size.tokens / 2, cost.window_tokens) * cost.halo_bytes_per_token / a2a / speed(ranks)
    seconds += rows * cost.seconds_per_token_in_group if degree > 1 else 0
    again = sum(rows * cost.recompute_seconds_per_token / problem.layers for _ in range(recompute))
    if not problem.stage_layers:
        stages, seconds = problem.pipeline_stages, seconds + encoder + head
        return [[seconds / 3 / stages, (seconds * 2 / 3 + again) / stages]] * stages
    shares = [count / problem.layers for count in problem.stage_layers]
    times = [[share * seconds / 3, share * (seconds * 2 / 3 + again)] for share in shares]
    times[0][0] += encoder * (1 - cost.encoder_backward_share)
    times[0][1] += encoder * cost.encoder_backward_share
    times[-1][0] += head / 3
    times[-1][1] += head * 2 / 3
    return times


def pipeline_time(problem, times):
    """Plain 1F1B by recursion on what each pass waits for. `times` has (ranks, `stage_times`) for each group."""
    stages, count = problem.pipeline_stages, len(times)
    orders = []
    for stage in range(stages):
        order, in_flight = [], []
        for number in range(count):
            order.append((number, False))
            in_flight.append(number)
            if len(in_flight) == stages - stage:
                order.append((in_flight.pop(0), True))
        orders.append(order + [(number, True) for number in in_flight])

    @cache
    def end(stage, place, rank):
        if place < 0:
            return 0.0
        number, backward = orders[stage][place]
        ranks, seconds = next((entry for entry in times[number] if rank in entry[0]), (None, 0))
        if ranks is None:
            return end(stage, place - 1, rank)
        waits_for = range(problem.ranks) if problem.lock_step else ranks
        start = max(end(stage, place - 1, other) for other in waits_for)
        source = stage + (1 if backward else -1)
        if 0 <= source < stages:
            start = max(start, *(end(source, orders[source].index((number, backward)), other) for other in waits_for))
        return start + seconds[stage][backward]

    return max(end(0, 2 * count - 1, rank) for rank in range(problem.ranks)) + problem.cost.seconds_per_step


def plan_time(problem, sizes, plan):
    times = [
        [
            (g.ranks, stage_times(problem, [sizes[i] for i in g.samples], g.ranks, g.a2a, g.recompute, g.one_exchange))
            for g in groups
        ]
        for groups in plan.micro_batches
    ]
    return pipeline_time(problem, times)


def settings(problem, ranks):
    """Every (a2a, recompute, one exchange) that a group may have."""
    degree, one_node = len(ranks), len({problem.node_of[rank] for rank in ranks}) == 1
    saves = problem.may_recompute and problem.cost.recomputed_memory_share < 1
    for a2a in range(1, min(degree, problem.max_a2a or degree) + 1):
        if degree % a2a or problem.kv_heads % a2a or (degree > 1 and a2a != (problem.fixed_a2a or a2a)):
            continue
        exchanges = degree // a2a > 2 and one_node and problem.cost.exchange_tokens_per_key is not None
        yield from itertools.product([a2a], range(1 + saves * problem.layers), {False, exchanges})


def least_group_time(problem, pack, ranks):
    return min(group_time(problem, pack, ranks, *setting) for setting in settings(problem, ranks))


def best_pipeline_time(problem, sizes):
    """Every sequence of micro-batches, each any way to seat some samples on runs of ranks, at each group's best."""

    @cache
    def seatings(samples, first):
        if not samples:
            return [()]
        found = []
        for start, end in itertools.combinations(range(first, problem.ranks + 1), 2):
            for members in _subsets(samples):
                pack, ranks = [sizes[i] for i in members], range(start, end)
                best = min(settings(problem, ranks), key=lambda setting: group_time(problem, pack, ranks, *setting))
                if fits(problem, pack, len(ranks), *best):
                    group = (ranks, stage_times(problem, pack, ranks, *best))
                    found += [(group, *rest) for rest in seatings(_without(samples, members), end)]
        return found

    def steps(waiting):
        if not waiting:
            yield ()
        for samples in _subsets(waiting):
            for batch, rest in itertools.product(seatings(samples, 0), steps(_without(waiting, samples))):
                yield (batch, *rest)

    return min(pipeline_time(problem, times) for times in steps(tuple(range(len(sizes)))))


def _without(items, taken):
    return tuple(item for item in items if item not in taken)


def best_time(problem, sizes):
    """Without a pipeline: every order of groups, each any set of samples on any set of ranks at any setting."""
    options = {}
    for samples in _subsets(range(len(sizes))):
        for ranks in _subsets(range(problem.ranks)):
            seconds = least_group_time(problem, [sizes[i] for i in samples], ranks)
            if seconds < math.inf:
                options.setdefault(frozenset(samples), []).append((ranks, seconds))
    best, seen = math.inf, set()

    def extend(waiting, clocks):
        nonlocal best
        if max(clocks) >= best or (waiting, clocks) in seen:
            return
        seen.add((waiting, clocks))
        if not waiting:
            best = max(clocks)
        for samples, seats in options.items():
            for ranks, seconds in seats if samples <= waiting else ():
                end = max(clocks[rank] for rank in ranks) + seconds
                extend(waiting - samples, tuple(end if rank in ranks else time for rank, time in enumerate(clocks)))

    extend(frozenset(range(len(sizes))), (0.0,) * problem.ranks)
    return best


def _subsets(items):
    return [subset for count in range(len(items), 0, -1) for subset in itertools.combinations(items, count)]
