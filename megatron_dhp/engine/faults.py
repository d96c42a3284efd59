"""Samples that go wrong in a step: those whose media break, and those whose loss is not a finite number."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_dhp.batch.steps import Step
from megatron_dhp.errors import DHPError

_MASKED_SHARE, _MASKED_ANYWAY, _WINDOW = 0.1, 3, 1000
_NAMED = 5


class MaskedSamples:
    """Counts the samples that were masked out, and ends a run in which too many are. All ranks count alike."""

    def __init__(self) -> None:
        self._total = 0
        self._recent: deque[bool] = deque(maxlen=_WINDOW)  # for each sample with media, whether it was masked

    def add(self, step: Step) -> list[str]:
        """Lines for the log."""
        self._recent.extend(number in step.broken for number in np.flatnonzero(step.sizes.patches).tolist())
        masked, seen = sum(self._recent), len(self._recent)
        if step.broken and masked > _MASKED_ANYWAY + _MASKED_SHARE * seen:
            raise DHPError(
                f"{masked} of the last {seen} samples with media could not be read, and --broken-media mask allows "
                f"{_MASKED_ANYWAY} and {_MASKED_SHARE:.0%} more. Restore the files, and resume. The last: "
                f"{step.broken[max(step.broken)]}"
            )
        first, self._total = self._total + 1, self._total + len(step.broken)
        return [f"masked out a sample ({n} so far): {why}" for n, why in enumerate(step.broken.values(), first)]


class RowLosses(NamedTuple):
    """Which of a micro-batch's supervised rows had no finite loss. It is read only once a step has failed."""

    sample_of_row: np.ndarray
    not_finite: Tensor  # bool [1, rows], on the device

    def samples(self) -> set[int]:
        return set(self.sample_of_row[self.not_finite[0].cpu().numpy()].tolist())


class RejectedLossError(Exception):
    """The host's loss function has raised, on a micro-batch in which these samples had no finite loss."""

    def __init__(self, samples: set[int]) -> None:
        super().__init__(samples)
        self.samples = sorted(samples)


def screen_losses(losses: Tensor, loss_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Zeroes masked rows' losses that are not finite, since 0 x inf is NaN. Also returns the other such rows."""
    not_finite, masked = ~torch.isfinite(losses), loss_mask == 0
    return losses.masked_fill(not_finite & masked, 0), not_finite & ~masked


def describe_failed_step(step: Step, not_finite: Sequence[int]) -> str:
    """What to tell of a step whose results the host has rejected. `not_finite` are samples, by number."""
    if not not_finite:
        return (
            "the step's loss or gradients failed Megatron's check (not finite, or a spike), though no token's loss was "
            f"seen to be NaN or infinite. Its samples: {_some_of(step.names)}. Lower the learning rate, or use bf16"
        )
    remedy = (
        "The weights are probably broken: check the checkpoint, or resume an earlier one with a lower learning rate"
        if len(not_finite) == len(step.names) > 1
        else "Check or remove those samples, or lower the learning rate"
    )
    names = _some_of([step.names[number] for number in not_finite])
    return (
        f"the loss is NaN or infinite on {len(not_finite)} of the step's {len(step.names)} samples: {names}. {remedy}"
    )


def _some_of(names: Sequence[str]) -> str:
    return "; ".join(names[:_NAMED]) + (f"; and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
