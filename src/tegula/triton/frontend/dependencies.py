"""What a kernel read from outside itself while it was built, so that a launch can tell when it is out of date."""

from __future__ import annotations

import builtins
import copy
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

MISSING: Any = object()


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in ("tegula", "torch", "numpy") or package in sys.stdlib_module_names


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


class Dependencies:
    """Globals, closure variables and attributes, each with the value that it had."""

    def __init__(self) -> None:
        self._tests: dict[tuple[str, int, str], tuple[object, object]] = {}
        self._followed: set[FunctionType] = set()

    def lookup(self, function: Callable[..., Any], name: str) -> Any:
        """What a name means to a Python function outside its own locals and the builtins, or `MISSING`."""
        if name in function.__code__.co_freevars:
            cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
            try:
                return self.attribute(cell, "cell_contents")
            except ValueError:
                return MISSING
        value = function.__globals__.get(name, MISSING)
        if value is not MISSING:
            self._note("{owner}[{name!r}] is {value}", function.__globals__, name, value)
        else:
            self._note("{name!r} not in {owner}", function.__globals__, name, value)
        return value

    def attribute(self, owner: object, name: str) -> Any:
        """Read an attribute of something that the user may change later."""
        value = getattr(owner, name)
        if not isinstance(value, MethodType | type(len)):
            comparison = "is" if getattr(owner, name) is value else "=="
            self._note(f"{{owner}}.{{name}} {comparison} {{value}}", owner, name, value)
        return value

    def may_change(self, owner: object) -> bool:
        """Whether an object is the user's own, rather than part of the language or of a library."""
        if isinstance(owner, ModuleType):
            return not _is_library(owner.__name__)
        kind = owner if isinstance(owner, type) else type(owner)
        return kind.__name__ in ("SimpleNamespace", "Namespace") or not _is_library(kind.__module__)

    def follow(self, function: object) -> None:
        """Note what a plain Python function may read when it is called, as far as its code shows."""
        holders = [function.__self__] if isinstance(function, MethodType) else []
        function = getattr(function, "__wrapped__", getattr(function, "__func__", function))
        if not isinstance(function, FunctionType) or _is_library(function.__module__) or function in self._followed:
            return
        self._followed.add(function)
        names = sorted(_names(function.__code__) | set(function.__code__.co_freevars))
        values = [self.lookup(function, name) for name in names if not hasattr(builtins, name)]
        for holder in filter(self.may_change, [*holders, *values]):
            values += [self.attribute(holder, name) for name in names if name in getattr(holder, "__dict__", ())]
        for value in values:
            self.follow(value)

    def _note(self, test: str, owner: object, name: str, value: object) -> None:
        self._tests[test, id(owner), name] = owner, value
        if isinstance(value, list | dict | set):
            self._tests["{owner} == {value}", id(value), ""] = value, _contents(value)
        elif isinstance(value, np.ndarray):
            self._tests["{owner}.tobytes() == {value}", id(value), ""] = value, value.tobytes()

    def test(self, namespace: dict[str, Any]) -> str:
        """A Python expression that is true while nothing has changed. What it names is added to `namespace`."""
        tests = []
        for index, ((test, _, name), (owner, value)) in enumerate(self._tests.items()):
            namespace[f"owner{index}"], namespace[f"value{index}"] = owner, value
            tests.append(test.format(owner=f"owner{index}", name=name, value=f"value{index}"))
        return " and ".join(tests) or "True"


def _contents(value: Any) -> Any:
    """A copy of nested containers that shares everything else."""
    if isinstance(value, dict):
        return {key: _contents(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_contents(item) for item in value]
    return copy.copy(value) if isinstance(value, set) else value
