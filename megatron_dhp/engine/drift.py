"""Notices when steps stop taking the time that was predicted for them."""

import statistics

_WARM_UP, _WINDOW, _FIRST_SILENCE = 2, 10, 100
# An estimate is expected to be rough, and a plan needs only the proportions to be right.
_TOLERANCE_MEASURED, _TOLERANCE_ESTIMATED = 1.2, 2.0


class Drift:
    """It judges the median of ten steps, and each warning doubles the silence that follows."""

    def __init__(self, *, measured: bool) -> None:
        self._measured = measured
        self._ratios: list[float] = []
        self._skipping, self._silence = _WARM_UP, _FIRST_SILENCE

    def warning(self, predicted_seconds: float, measured_seconds: float) -> str | None:
        if self._skipping or min(predicted_seconds, measured_seconds) <= 0:
            self._skipping = max(0, self._skipping - 1)
            return None
        self._ratios.append(measured_seconds / predicted_seconds)
        if len(self._ratios) < _WINDOW:
            return None
        ratios, self._ratios = self._ratios, []
        tolerance = _TOLERANCE_MEASURED if self._measured else _TOLERANCE_ESTIMATED
        if statistics.median(max(ratio, 1 / ratio) for ratio in ratios) <= tolerance:
            return None
        self._skipping, self._silence = self._silence, 2 * self._silence
        remedy = "Look for a slow device or link, or calibrate again" if self._measured else "Add --dhp-calibrate"
        return (
            f"warning: predictions drift: the last {_WINDOW} steps took {min(ratios):.2f} to {max(ratios):.2f} times "
            f"as long as predicted, so plans may be unbalanced; gradients are not affected. {remedy}."
        )
