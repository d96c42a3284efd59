"""DHP and its rivals, each at its best, and where the gain over Megatron comes from."""

from collections.abc import Sequence
from dataclasses import dataclass

from megatron_dhp.errors import DHPError
from megatron_dhp.planner import SizeTable, solve
from megatron_dhp.tools import peers
from megatron_dhp.tools.simulate.scenario import Scenario
from megatron_dhp.tools.tuning import Contender

CAPTIONS = {
    "default": "DHP",
    "static": "best static layout",
    "paper": "the paper's method",
    "megatron_static": "Megatron static",
    "megatron_ring": "Megatron static, ring",
    "megatron_dynamic": "Megatron dynamic CP",
    "stand_in": "Megatron's stand-in",
}
_WORTHWHILE = 1.01  # a smaller predicted gain is within the cost model's error


@dataclass(frozen=True)
class Gain:
    """DHP over the best of Megatron's rows: `speed_up` is `balance` times `saved_work`."""

    over: str  # a key of CAPTIONS
    peer: Contender
    balanced: Contender  # the default solver in the peer's own job
    dhp: Contender

    @property
    def speed_up(self) -> float:
        return self.peer.step_seconds / self.dhp.step_seconds

    @property
    def balance(self) -> float:
        return self.peer.step_seconds / self.balanced.step_seconds

    @property
    def saved_work(self) -> float:
        return self.balanced.step_seconds / self.dhp.step_seconds


@dataclass(frozen=True)
class Comparison:
    results: dict[str, Contender]  # by the keys of CAPTIONS
    gain: Gain | None  # None if Megatron cannot run the job
    notes: list[str]

    @property
    def dhp(self) -> Contender:
        return self.results["default"]

    def rows(self) -> dict[str, Contender]:
        """The results, and Megatron's stand-in if there is one."""
        return self.results | ({self.gain.over: self.gain.peer} if self.gain else {})

    def advised(self) -> Contender:
        """The one to launch."""
        static = self.results["static"]
        return static if static.step_seconds < _WORTHWHILE * self.dhp.step_seconds else self.dhp


def compare(scenario: Scenario, steps: Sequence[SizeTable], *, with_schedulers: bool = True) -> Comparison:
    """Without Megatron's schedulers, our static solver stands in for them, in Megatron's jobs."""
    ours, theirs, largest = scenario.sides.dhp, scenario.sides.megatron, peers.largest_samples(scenario.sizes)
    dhp, static = peers.run_default(ours, steps, largest), peers.run_static(ours, steps, largest)
    if dhp is None or static is None:
        for sizes in steps:
            solve(ours[-1].problem, sizes)  # says what is wrong, if it is the step
        raise DHPError("no setting holds these samples; raise the token budget of a rank")
    results, notes = {"default": dhp, "static": static}, []
    if not any(job.problem.holds(largest).all() for job in theirs):
        notes.append(
            "Megatron is left out: with logits for every row, none of its setups holds the longest sample. "
            "To compare, pass --long-samples thin or --long-samples skip"
        )
        return Comparison(results, None, notes)

    if (freest := max(theirs, key=lambda job: job.split_heads)).split_heads:
        notes.append(
            "Megatron splits the heads of delta nets and of layers with a window, so under TP "
            f"{freest.setup.tensor_parallel} its CP size must divide {freest.split_heads}; DHP's groups have any size"
        )
    found = {"paper": peers.run_paper(theirs, steps, largest)}
    if with_schedulers and peers.megatron_schedulers() is None:
        notes.append("Megatron's schedulers are left out: megatron-core is missing, or has no dynamic CP")
    elif with_schedulers:
        found["megatron_static"] = peers.run_megatron_static(theirs, steps, largest)
        found["megatron_ring"] = peers.run_megatron_static(theirs, steps, largest, ring_only=True)
        found["megatron_dynamic"] = peers.run_megatron_dynamic(theirs, steps, largest)
        # Rings are static layouts too, and either search may have come upon the best.
        layouts = filter(None, (found["megatron_static"], found["megatron_ring"]))
        found["megatron_static"] = min(layouts, key=lambda each: each.step_seconds, default=None)
    for name, result in found.items():
        if result is None:
            notes.append(f"{CAPTIONS[name]} is left out: none of its settings holds these steps on this pool")
        else:
            results[name] = result

    megatrons = {name: result for name, result in results.items() if name.startswith("megatron")}
    if not megatrons and (stand_in := peers.run_static(theirs, steps, largest)):
        megatrons["stand_in"] = stand_in
        notes.append(f"{CAPTIONS['stand_in']} does Megatron's work, but packs by time, as our static solver does")
    if not megatrons:
        return Comparison(results, None, notes)
    over, peer = min(megatrons.items(), key=lambda item: item[1].step_seconds)
    balanced = peers.run_default([peer.job], steps, largest)
    return Comparison(results, Gain(over, peer, balanced, dhp) if balanced else None, notes)
