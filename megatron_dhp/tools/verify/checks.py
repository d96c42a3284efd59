"""The checks, in order. Every rank runs them all and arrives at the same findings."""

import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist

from megatron_dhp.runtime.attention import suits_one_exchange
from megatron_dhp.runtime.groups import RankPool
from megatron_dhp.runtime.kernels import BlockKernel
from megatron_dhp.runtime.layout import PackLayout
from megatron_dhp.runtime.reference import RESULT_NAMES, Reference
from megatron_dhp.tools.verify import parity, speed
from megatron_dhp.tools.verify.parity import Shape
from megatron_dhp.tools.verify.report import Finding
from megatron_dhp.tools.verify.stand_ins import cut_off_pool, on_threads

T = TypeVar("T")

_PEER_SAMPLE_TOKENS = 512


def from_all_ranks(value: T) -> list[T]:
    """Every rank's value, by rank."""
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _named(shape: Shape, one_exchange: bool) -> str:
    return f"group of {math.prod(shape)}, a2a {shape[0]} x {'exchange' if one_exchange else 'ring'} {shape[1]}"


def _listed(ranks: Sequence[int], most: int = 8) -> str:
    return ", ".join(map(str, ranks[:most])) + (f" and {len(ranks) - most} more" if len(ranks) > most else "")


def judged(check: str, case: str, reference: Reference, errors: Sequence[float]) -> Finding:
    """One finding from every rank's errors."""
    by_rank = from_all_ranks(list(errors))
    worst = np.max(by_rank, axis=0).tolist()
    figures = dict(zip(RESULT_NAMES, worst, strict=True))
    figures |= {f"{name}_limit": limit for name, limit in zip(RESULT_NAMES, reference.limits, strict=True)}
    # Each rank judges by its own limits, which can differ in the last digits between devices.
    faults = from_all_ranks(reference.faults(errors))
    if wrong := [rank for rank, found in enumerate(faults) if found]:
        return Finding(check, case, "FAILED", f"on rank {_listed(wrong)}: {', '.join(faults[wrong[0]])}", figures)
    return Finding(check, case, "ok", "  ".join(f"{name} {figures[name]:.0e}" for name in RESULT_NAMES), figures)


class Checks:
    """Each public method runs one kind of check, and yields its rows of the table."""

    def __init__(self, pool: RankPool, heads: speed.Heads, kernel: BlockKernel) -> None:
        self.pool, self.heads, self.kernel = pool, heads, kernel
        self.reference = Reference(parity.SAMPLE_LENGTHS, **asdict(heads))

    def _errors(self, shape: Shape, one_exchange: bool, pool: RankPool) -> list[float]:
        group, kernel = parity.tiled_group(pool, shape), self.kernel.for_small_blocks()
        return parity.attention_errors(self.reference, group, kernel, None if one_exchange else False)

    def _schedules(self, shape: Shape) -> list[bool]:
        """The stepwise ring, and the one exchange if a group of this shape would take it; the others then do not."""
        group = parity.tiled_group(self.pool, shape)
        takes_it = group.size() == math.prod(shape) and suits_one_exchange(group)
        return [False, True] if any(from_all_ranks(takes_it)) else [False]

    def one_device(self) -> Iterator[Finding]:
        """Checks both schedules and the all-to-all with no network, so that a fault here is the kernel's."""
        cases = [((1, 1), False), ((1, 3), False), ((1, 4), True)]
        for shape, one_exchange in cases + ([((2, 3), False)] if self.heads.kv_heads % 2 == 0 else []):
            errors = on_threads(partial(self._errors, shape, one_exchange), math.prod(shape), self.pool.device)
            yield judged("one device", _named(shape, one_exchange), self.reference, np.max(errors, axis=0).tolist())

    def groups(self, most_shapes: int, *, communicate: bool = True) -> Iterator[Finding]:
        """Checks attention and collectives on real groups, over the real links."""
        if self.pool.size == 1:
            yield Finding("attention", "groups of ranks", "skipped", "one rank; start several with torchrun")
            return
        pool = self.pool if communicate else cut_off_pool(self.pool.rank, self.pool.size, self.pool.device)
        for shape in parity.shapes_to_check(pool.size, self.heads.kv_heads, most_shapes):
            for one_exchange in self._schedules(shape):
                errors = self._errors(shape, one_exchange, pool)
                yield judged("attention", _named(shape, one_exchange), self.reference, errors)
        whole = self.pool.view(range(pool.size))
        faults = sorted({fault for found in from_all_ranks(parity.collective_faults(whole)) for fault in found})
        detail = ", ".join(faults) or "all_reduce, broadcast, all_to_all_single"
        yield Finding("collectives", f"group of {pool.size}", "FAILED" if faults else "ok", detail)

    def control(self) -> Iterator[Finding]:
        """Checks that the comparison can fail, on an attention whose communication is off."""
        errors = self._errors((1, 2), False, cut_off_pool(1, 2, self.pool.device))
        caught = all(from_all_ranks(len(self.reference.faults(errors)) == len(errors)))
        detail = f"{'caught' if caught else 'not caught'}: out is off by {errors[0]:.0e}"
        yield Finding("control", "communication turned off", "ok" if caught else "FAILED", detail)

    def links(self, message_bytes: int) -> Iterator[Finding]:
        """Measures the links while all ranks send at once, as in training."""
        pool = self.pool
        nodes = [[rank for rank in range(pool.size) if pool.node_of[rank] == node] for node in set(pool.node_of)]
        own_node = next(node for node in nodes if pool.rank in node)
        place = own_node.index(pool.rank)
        rings = {"within a node": own_node, "between nodes": [node[place] for node in nodes if place < len(node)]}
        if len(nodes) > 1:
            rings["a ring of all ranks"] = list(range(pool.size))
        for case, ranks in rings.items():
            own = speed.ring_bytes_per_second(pool.view(ranks), message_bytes) if len(ranks) > 1 else None
            rates = {rank: rate for rank, rate in enumerate(from_all_ranks(own)) if rate}
            if not rates:
                yield Finding("link", case, "skipped", "no two ranks are placed so")
                continue
            slowest, median = min(rates, key=rates.__getitem__), float(np.median(list(rates.values())))
            detail = f"{median / 1e9:.2f} GB/s a rank; slowest {rates[slowest] / 1e9:.2f} on rank {slowest}"
            figures = {"bytes_per_second": median, "slowest_bytes_per_second": rates[slowest]}
            yield Finding("link", case, "measured", detail, figures)

    def _slowest(self, attend: speed.Attend, rows: int) -> float:
        return max(from_all_ranks(speed.seconds_of(self.heads.training_step(attend, rows), self.pool.device)))

    def speeds(self, tokens: int) -> Iterator[Finding]:
        """Forward plus backward of one sample, as a share of torch's unsplit speed times the group's size."""
        pool = self.pool
        size = min(pool.size, 8)
        multiple = math.lcm(2 * size, 4)
        tokens = -(-tokens // multiple) * multiple
        unsplit = self._slowest(speed.torch_unsplit, tokens)

        def timed(case: str, ranks: int, seconds: float) -> Finding:
            share = unsplit / ranks / seconds
            detail = f"{seconds * 1e3:.1f} ms for {tokens} tokens, {share:.0%} of {ranks} x unsplit"
            return Finding("speed", case, "measured", detail, {"seconds": seconds, "tokens": tokens, "share": share})

        yield timed("torch, unsplit", 1, unsplit)
        a2a = math.gcd(size, self.heads.kv_heads)
        for shape in dict.fromkeys([(1, 1), (1, min(2, size)), (1, size), (a2a, size // a2a)]):
            group = parity.tiled_group(pool, shape)
            full = group.size() == math.prod(shape)
            for one_exchange in self._schedules(shape):
                attention = speed.ours([tokens], group, self.kernel, None if one_exchange else False)
                seconds = speed.seconds_of(self.heads.training_step(*attention) if full else speed.rest, pool.device)
                yield timed(_named(shape, one_exchange), math.prod(shape), max(from_all_ranks(seconds)))
        yield from self._transformer_engine(size, tokens, timed)

    def _transformer_engine(
        self, size: int, tokens: int, timed: Callable[[str, int, float], Finding]
    ) -> Iterator[Finding]:
        """The vendor's own CP on the first `size` ranks. Its faults are not ours, so they fail nothing."""
        if not all(from_all_ranks(self._has_transformer_engine())):
            yield Finding("speed", "the vendor's own CP", "skipped", "needs Transformer Engine, CUDA, and bf16 or fp16")
            return
        group = cast(dist.ProcessGroup, dist.new_group(list(range(size)))) if size > 1 else None
        cases = {"unsplit": 1} | ({"p2p": size} if size > 1 else {})
        if size > 1 and self.heads.kv_heads % size == 0:
            cases["a2a"] = size
        for kind, ranks in cases.items():
            case = f"Transformer Engine, {kind}"
            seconds, gap, problem = 0.0, 0.0, ""
            try:
                if self.pool.rank < ranks:
                    attend = speed.transformer_engine(self.heads, group if ranks > 1 else None, kind)
                    gap = self._gap_from(attend, ranks)
                    seconds = speed.seconds_of(self.heads.training_step(attend, tokens // ranks), self.pool.device)
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
            all_seconds, gaps, problems = zip(*from_all_ranks((seconds, gap, problem)), strict=True)
            if any(problems):
                yield Finding("speed", case, "skipped", "it could not run", error_text=max(problems))
                continue
            yield timed(case, ranks, max(all_seconds))
            detail = f"its results and ours differ by {max(gaps):.0e} at most"
            yield Finding("peer", case, "measured", detail, {"relative_gap": max(gaps)})

    def _has_transformer_engine(self) -> bool:
        # Ascend has a package of the same name.
        fits = self.pool.device.type == "cuda" and self.heads.dtype.itemsize == 2
        return fits and importlib.util.find_spec("transformer_engine") is not None

    def _gap_from(self, peer: speed.Attend, ranks: int) -> float:
        """The largest relative difference in (out, dq, dk, dv) between a peer and us, on the same rows."""
        tokens = _PEER_SAMPLE_TOKENS // (2 * ranks) * 2 * ranks
        *qkv, dout = parity.shard(self.reference.inputs, PackLayout([tokens], ranks, self.pool.rank))
        leaves = [tensor.requires_grad_() for tensor in qkv]
        results = []
        for attend in (peer, speed.ours([tokens], self.pool.view(range(ranks)), self.kernel)[0]):
            out = attend(*leaves)
            results.append([result.detach().float() for result in (out, *torch.autograd.grad(out, leaves, dout))])
        return max(((theirs - own).norm() / own.norm()).item() for theirs, own in zip(*results, strict=True))
