"""Replacing parts of a host: each target is checked first, and each replacement can be repeated and undone."""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias

from megatron_dhp.errors import DHPError

Call: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments that a module's pre-hook hands on
_ABSENT = object()
_KNOWN_PACKAGES = ("megatron", "megatron_dhp", "mindspeed", "torch", "torch_npu", "transformer_engine", "apex")


@dataclass(frozen=True)
class Hook:
    """Calls to `target` ("module:name" or "module:Class.name") go to `wrapper(original, *args, **kwargs)`."""

    target: str
    wrapper: Callable[..., Any]
    reason: str
    parameters: tuple[str, ...] = ()  # of the target, which the wrapper relies on
    optional: bool = False  # only some supported versions have it


class Patches:
    """The replacements made in one host."""

    def __init__(self, host: str) -> None:
        self.host = host
        self._replaced: list[tuple[Any, str, Any, Any]] = []

    def apply(self, hooks: Sequence[Hook]) -> None:
        """Applies all hooks or none. Modules that imported a target by name, a script too, get the replacement."""
        found = [(hook, _find(hook)) for hook in hooks]
        missing = [f"{hook.target} ({hook.reason})" for hook, place in found if place is None and not hook.optional]
        missing += [
            f"the parameter {parameter} of {hook.target} ({hook.reason})"
            for hook, place in found
            if place is not None
            for parameter in hook.parameters
            if parameter not in inspect.signature(getattr(*place)).parameters
        ]
        if missing:
            raise DHPError(
                f"this {self.host} lacks what DHP hooks: {'; '.join(missing)}. "
                "Install one of the versions that docs/status.md lists."
            )
        # Not `vars`, which would run a lazily loaded module.
        modules = [
            (module, object.__getattribute__(module, "__dict__"))
            for module in list(sys.modules.values())
            if issubclass(type(module), ModuleType)
        ]
        for hook, place in found:
            if place is not None and not is_hooked(getattr(*place), hook):
                self._wrap(hook, *place, modules)

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._replaced.append((owner, name, vars(owner).get(name, _ABSENT), value))
        setattr(owner, name, value)

    def undo(self) -> None:
        """Puts back what was there, unless somebody else has replaced it since."""
        while self._replaced:
            owner, name, before, ours = self._replaced.pop()
            if vars(owner).get(name) is not ours:
                continue
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

    def _wrap(self, hook: Hook, owner: Any, name: str, modules: Sequence[tuple[ModuleType, dict[str, Any]]]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return hook.wrapper(original, *args, **kwargs)

        replacement.dhp_hook = hook  # type: ignore[attr-defined]
        importers = [module for module, names in modules if names.get(name) is original and module is not owner]
        for holder in [owner, *importers]:
            self.set(holder, name, replacement)


@contextlib.contextmanager
def temporarily(owner: Any, **values: Any) -> Iterator[None]:
    """Gives existing attributes of a module or an object these values, for the length of a block."""
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


def bind(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    """A call's arguments by name, since their order differs between a host's versions."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound


def _find(hook: Hook) -> tuple[Any, str] | None:
    module, _, path = hook.target.partition(":")
    *classes, name = path.split(".")
    try:
        owner = functools.reduce(getattr, classes, importlib.import_module(module))
    except (ImportError, AttributeError):
        return None
    return (owner, name) if hasattr(owner, name) else None


def is_megatrons(function: object) -> bool:
    """Whether a function was written by Megatron, by what it is built on or by us, and not by a user's script."""
    while isinstance(function, functools.partial):
        function = function.func
    # Not `__module__`, which a wrapper copies from what it wraps.
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    wrapped = getattr(function, "__wrapped__", None)
    return package in _KNOWN_PACKAGES and (wrapped is None or is_megatrons(wrapped))


def is_hooked(function: object, hook: Hook) -> bool:
    """Whether `hook` is among the wrappers of `function`."""
    while function is not None:
        if getattr(function, "dhp_hook", None) is hook:
            return True
        function = getattr(function, "__wrapped__", None)
    return False
