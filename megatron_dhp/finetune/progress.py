"""How far a run is: a bar on a terminal, and plain lines elsewhere."""

import math
import time
from collections.abc import Callable

from tqdm import tqdm

from megatron_dhp.finetune.console import Console

_MOST_LINES, _LONGEST_SILENCE_SECONDS = 20, 30


class Progress:
    """Of the steps after `done`, up to `total`. `unit` names a step."""

    def __init__(self, console: Console, unit: str, done: int, total: int) -> None:
        self._console, self._unit, self._first, self._total = console, unit, done, total
        self._began = self._last_shown = time.monotonic()
        self._tokens, self._bar = 0, None
        if console.stream.isatty():
            layout = "{desc} |{bar}|"
            self._bar = tqdm(total=total, initial=done, file=console.stream, bar_format=layout, dynamic_ncols=True)

    def advance(self, step: int, tokens: int, figures: Callable[[], list[str]] = list) -> None:
        """`figures` is asked only for a step that is shown, since reading them waits for the device."""
        now, done = time.monotonic(), step - self._first
        self._tokens += tokens
        if self._bar is not None:
            is_due = now - self._last_shown > self._bar.mininterval
        else:
            is_due = step % math.ceil(self._total / _MOST_LINES) == 0
        if not (is_due or done == 1 or step >= self._total or now - self._last_shown > _LONGEST_SILENCE_SECONDS):
            return
        speed = f"{self._tokens / max(now - self._last_shown, 1e-9):,.0f} tokens/s"
        left = tqdm.format_interval((now - self._began) / done * max(0, self._total - step))
        line = " | ".join([f"{self._unit} {step}/{self._total}", *figures(), speed, f"{left} left"])
        self._tokens, self._last_shown = 0, now
        if self._bar is None:
            self._console.show(line)
        else:
            self._bar.n = step
            self._bar.set_description_str(line)
        if step >= self._total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
