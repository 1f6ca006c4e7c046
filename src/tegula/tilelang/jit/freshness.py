"""Telling when a kernel that was traced earlier is still what its function would give now."""

from __future__ import annotations

import functools
import sys
import sysconfig
from collections.abc import Hashable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_MISSING = object()
_ATOMS = frozenset((int, str, bool, type(None)))
_CONTAINERS = (list, dict, set)


def freeze(value: Any) -> Any:
    """A key that is equal only for values that trace alike: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    kind = type(value)
    if kind in _ATOMS:
        return (kind, value) if kind is bool else value
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, tuple | list):
        return kind, *map(freeze, value)
    if isinstance(value, Mapping):
        return kind, *((freeze(key), freeze(item)) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(freeze, value))
    if isinstance(value, np.ndarray):
        return kind, value.dtype, value.shape, value.tobytes()
    if hasattr(value, "data_ptr") and not isinstance(value, type):  # a tensor counts its own changes
        return kind, value, getattr(value, "_version", None)
    if isinstance(value, Hashable):
        return kind, value
    return kind, freeze(vars(value))


@functools.cache
def _is_library(module: str) -> bool:
    """Whether a module is part of Python, Tegula or a large library, whose constants nobody changes."""
    top = module.partition(".")[0]
    file = getattr(sys.modules.get(top), "__file__", None) or ""
    standard = top in sys.stdlib_module_names and (not file or file.startswith(sysconfig.get_path("stdlib")))
    return standard or top in ("tegula", "torch", "numpy")


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class Watch:
    """The globals, closure cells, attributes and containers that some functions can reach, as they were once."""

    def __init__(self, *roots: Any) -> None:
        self._entries: list[tuple[Mapping[str, Any], str, Any]] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set()
        self._objects: list[Mapping[str, Any]] = []
        for root in roots:
            self._visit(root)
        watched: set[tuple[int, str]] = set()
        # An attribute counts if any function that was reached mentions its name, and may lead to more functions.
        while pending := [
            (o, name) for o in self._objects for name in self._names & set(o) if (id(o), name) not in watched
        ]:
            for namespace, name in pending:
                watched.add((id(namespace), name))
                self._note(namespace, name)

    def is_fresh(self) -> bool:
        """Whether all of it is still the same."""
        for namespace, name, value in self._entries:
            if (now := namespace.get(name, _MISSING)) is not value and not _alike(now, value):
                return False
        for cell, value in self._cells:
            if (now := _contents(cell)) is not value and not _alike(now, value):
                return False
        return not self._containers or all(_same_items(now, then) for now, then in self._containers)

    def _note(self, namespace: Mapping[str, Any], name: str) -> None:
        self._entries.append((namespace, name, namespace[name]))
        self._visit(namespace[name])

    def _visit(self, value: Any) -> None:
        if type(value) in _ATOMS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._visit((value.__func__, value.__self__))
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, value.keywords))
        elif isinstance(value, (tuple, *_CONTAINERS)):
            if not isinstance(value, tuple):
                self._containers.append((value, _items(value)))
            for item in _items(value):
                self._visit(item)
        elif isinstance(value, ModuleType | type):
            if not _is_library(value.__name__ if isinstance(value, ModuleType) else value.__module__):
                self._objects.append(vars(value))
        elif hasattr(value, "__dict__"):
            self._visit(vars(value).get("__wrapped__"))
            if not _is_library(type(value).__module__) or type(value).__name__.endswith("Namespace"):
                self._objects.append(vars(value))
                self._visit(type(value))

    def _visit_function(self, function: FunctionType) -> None:
        self._visit(getattr(function, "__wrapped__", None))
        if _is_library(function.__module__ or ""):
            return
        names = set(_names(function.__code__)) | set(getattr(function, "annotation_names", ()))
        self._names |= names
        for name in sorted(names & function.__globals__.keys()):
            self._note(function.__globals__, name)
        for cell in function.__closure__ or ():
            self._cells.append((cell, _contents(cell)))
            self._visit(_contents(cell))
        self._visit(function.__defaults__)


def _alike(now: Any, then: Any) -> bool:
    return isinstance(then, int | float | str | tuple) and type(now) is type(then) and freeze(now) == freeze(then)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _same_items(container: Any, then: list[Any]) -> bool:
    now = _items(container)
    return len(now) == len(then) and all(a is b or _alike(a, b) for a, b in zip(now, then, strict=True))
