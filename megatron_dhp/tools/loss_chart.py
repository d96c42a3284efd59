"""A run's training and validation losses, as a line of text and as a chart."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TRAINING, _VALIDATION = "#1f6fb2", "#d9541e"
_POINTS = 50  # beyond so many steps, a running mean is drawn over them


def describe_losses(training: Mapping[int, float], validation: Mapping[int, float]) -> Iterator[str]:
    if training:
        first, last = min(training), max(training)
        yield f"training loss: {training[first]:.4g} at step {first}, {training[last]:.4g} at step {last}"
    if validation:
        best, last = min(validation, key=validation.__getitem__), max(validation)
        yield f"validation loss: {validation[last]:.4g} at step {last}; lowest {validation[best]:.4g} at step {best}"


def draw_losses(training: Mapping[int, float], validation: Mapping[int, float], axes: "Axes") -> None:
    from matplotlib.ticker import MaxNLocator

    steps, losses = np.array(list(training)), np.array(list(training.values()))
    if (window := len(steps) // _POINTS + 1) > 1:
        axes.plot(steps, losses, color=_TRAINING, alpha=0.25, linewidth=0.7)
        middles, means = (np.convolve(each, np.ones(window) / window, "valid") for each in (steps, losses))
        axes.plot(middles, means, color=_TRAINING, label=f"training, mean of {window}")
    elif training:
        axes.plot(steps, losses, color=_TRAINING, marker="o", markersize=3, label="training")
    if validation:
        points = list(validation), list(validation.values())
        axes.plot(*points, color=_VALIDATION, marker="s", markersize=3, label="validation")
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, nbins=5))
    axes.legend(frameon=False)
