"""What shared prefixes save in the simulated steps."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from megatron_dhp.errors import TooLongError
from megatron_dhp.planner import step_seconds
from megatron_dhp.planner.prefixes import Marks
from megatron_dhp.planner.shapes import DELTA, WINDOWED
from megatron_dhp.planner.units import solve_in_units
from megatron_dhp.tools.jobs import Job
from megatron_dhp.tools.simulate.scenario import Scenario


class Sharing(NamedTuple):
    saved_share: float  # of all tokens
    step_seconds: float | None  # None where nothing is shared, for the reason in `note`
    note: str = ""

    def describe(self, unshared_seconds: float) -> str:
        if self.step_seconds is None:
            return f"Samples begin alike, but no prefix is shared: {self.note}."
        return (
            f"The table has every prompt computed for each sample. Shared prefixes save {self.saved_share:.1%} of the "
            f"tokens, and DHP's step takes {self.step_seconds:.4g} s: {unshared_seconds / self.step_seconds:.2f}x as "
            f"fast again{f', {self.note}' if self.note else ''}."
        )


def predict_sharing(scenario: Scenario, job: Job, draws: np.ndarray) -> Sharing | None:
    """For these samples of each step. None if none begin alike, or sharing would gain nothing."""
    marks = [_marks(scenario, samples) for samples in draws]
    if not any(marks):
        return None
    shape = scenario.model.shape
    if shape.layers_with(DELTA) or shape.layers_with(WINDOWED) or shape.prediction_layers:
        return Sharing(0.0, None, "the model has gated delta nets, sliding windows or multi-token prediction")
    saved, seconds = 0, []
    for samples, own in zip(draws, marks, strict=True):
        sizes, coupled = job.priced(scenario.sizes[samples]), [False, True] * (len(samples) // 2 * scenario.pairs)
        try:
            plan = solve_in_units(job.problem, sizes, "default", [f"sample {n}" for n in samples], coupled, own)
        except TooLongError:
            return Sharing(0.0, None, "a pair is too long for the pool, though each of its sides fits")
        saved += plan.saved_tokens
        seconds.append(step_seconds(job.problem, sizes, plan))
    note = "if the experts have no balance loss" if scenario.model.experts else ""
    return Sharing(saved / int(scenario.sizes.tokens[draws].sum()), float(np.mean(seconds)), note) if saved else None


def _marks(scenario: Scenario, samples: np.ndarray) -> dict[int, Marks]:
    if (answers := scenario.answers_per_prompt) > 1:
        found = {}
        for place, size in enumerate(scenario.sizes[samples]):
            if (prompt := size.tokens - size.supervised_tokens - 1) >= size.vision_tokens:
                counts = np.array([[prompt, size.vision_tokens, size.patches]])
                found[place] = Marks(np.array([[place // answers]]).view(np.uint8), counts)
        return found
    # Training meets a sample once an epoch. So one that was drawn again stands for another, and shares with no copy.
    seen: Counter[int] = Counter()
    turns: np.ndarray = np.zeros(len(samples), int)
    for place, sample in enumerate(samples.tolist()):
        turns[place] = seen[sample] = seen[sample] + 1
    found, first = {}, 0
    for number, each in enumerate(scenario.inputs):
        for turn in np.unique(turns).tolist():
            places = np.flatnonzero((turns == turn) & (first <= samples) & (samples < first + len(each.sizes)))
            salt = np.array([number, turn, 0, 0]).view(np.uint8)
            for place, marks in each.marks((samples[places] - first).tolist()).items() if len(places) > 1 else ():
                found[int(places[place])] = marks._replace(digests=marks.digests ^ salt)
        first += len(each.sizes)
    return found
