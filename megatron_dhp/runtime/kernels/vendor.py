"""Calling other packages' private functions, whose parameters move between releases."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from megatron_dhp.runtime.kernels.base import UnfitError


def load(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except Exception as error:  # a build for another torch or CUDA fails in many ways
        raise UnfitError(f"needs {package}, which did not load ({error})") from error


class VendorFunction:
    """Calls a vendor's function by keyword, and raises `UnfitError` rather than drop a keyword that matters.

    `renamed` has the other name of a keyword in some releases. `implied` has the value that releases without a
    keyword work with: only that very value may be left out.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        renamed: Mapping[str, str] | None = None,
        implied: Mapping[str, object] | None = None,
    ) -> None:
        self._function, self._implied = function, implied or {}
        source = getattr(function, "_init_fn", function)  # torch.library.custom_op hides the signature
        self._title = source.__name__
        # What `**kwargs` takes it may also ignore, so only named parameters count.
        parameters = [
            each
            for each in inspect.signature(source).parameters.values()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        names = {each.name: each.name for each in parameters}
        self._names = {ours: theirs for ours, theirs in (renamed or {}).items() if theirs in names} | names
        self._required = [each.name for each in parameters if each.default is each.empty]

    def takes(self, keyword: str) -> bool:
        return keyword in self._names

    def __call__(self, **arguments: object) -> Any:
        """Calls it. Required parameters that are not given are features that we do not use, and get None."""
        passed: dict[str, object] = dict.fromkeys(self._required)
        for keyword, value in arguments.items():
            if keyword in self._names:
                passed[self._names[keyword]] = value
            elif keyword not in self._implied or value != self._implied[keyword]:
                raise UnfitError(f"needs the parameter {keyword}, which the installed {self._title} lacks")
        return self._function(**passed)
