"""Start-up work of Megatron's that would end a DHP run on an accelerator before its first step."""

import importlib.util
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_dhp.hosts.megatron_lm.state import current_session
from megatron_dhp.mcore.patching import Hook


def _skip_static_warm_up(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    if current_session() is None:
        original(*args, **kwargs)


def _compile_if_there_are_sources(original: Callable[..., Any]) -> None:
    has_makefile = Path(inspect.getfile(inspect.unwrap(original))).with_name("Makefile").exists()
    if current_session() is None or has_makefile or not importlib.util.find_spec("megatron.core.datasets.helpers_cpp"):
        original()


_WHOLE_SAMPLE = "it puts --seq-length tokens on one rank, which may be far more than its budget"
HOOKS = (
    Hook("megatron.training.initialize:_warmup_jit_function", _skip_static_warm_up, _WHOLE_SAMPLE, optional=True),
    Hook("megatron.training.training:warmup_training_kernels", _skip_static_warm_up, _WHOLE_SAMPLE, optional=True),
    Hook(
        "megatron.core.datasets.utils:compile_helpers",
        _compile_if_there_are_sources,
        "it fails in a wheel, whose helpers are already built",
        optional=True,
    ),
)
