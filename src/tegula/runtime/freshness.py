"""Telling when a kernel that was traced earlier is still what its function would give now."""

from __future__ import annotations

import builtins
import dis
import functools
import sys
import sysconfig
from collections.abc import Hashable, Iterator, Mapping, Set
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tegula.deferred import np

_MISSING = object()
_ATOMS = frozenset((int, str, bool, type(None)))
_CONTAINERS = (list, dict, set)
_LIBRARIES = ("tegula", "torch", "numpy", "_pytest")
"""In a test file, each `assert` is rewritten to call pytest, and from there most of the process can be reached."""
_LARGEST_ARRAY = 1 << 12
"""Bytes. Comparing more at each call would cost more than the launch."""
_READ_EVERYTHING = frozenset(("__repr__", "__str__", "__eq__", "__hash__", "__getstate__"))
"""Following these would trace a kernel again whenever any field of an object changed."""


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
    return standard or top in _LIBRARIES


def is_users(owner: object) -> bool:
    """Whether a module, a class or an instance is the user's own, so that its attributes may change."""
    if isinstance(owner, ModuleType):
        return not _is_library(owner.__name__)
    kind = owner if isinstance(owner, type) else type(owner)
    return not _is_library(kind.__module__) or (kind is not owner and kind.__name__.endswith("Namespace"))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str) and "getattr" in code.co_names:
            yield constant


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class Watch:
    """The globals, closure cells, attributes and containers that some functions can reach, as they were once."""

    def __init__(self, *roots: Any) -> None:
        self._entries: list[tuple[Mapping[str, Any], str, Any]] = []
        self._slots: list[tuple[Any, str, Any]] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set()
        self._objects: list[Mapping[str, Any]] = []
        self._instances: list[tuple[Mapping[str, Any], type]] = []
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
        for instance, kind in self._instances:  # it may gain an attribute that hides a class's
            inherited = (name for name in self._names if name not in instance and hasattr(kind, name))
            self._entries += [(instance, name, _MISSING) for name in inherited]

    @property
    def is_empty(self) -> bool:
        return not (self._entries or self._cells or self._slots or self._containers)

    def is_fresh(self) -> bool:
        """Whether all of it is still the same."""
        for namespace, name, value in self._entries:
            if (now := namespace.get(name, _MISSING)) is not value and not _alike(now, value):
                return False
        for cell, value in self._cells:
            if (now := _contents(cell)) is not value and not _alike(now, value):
                return False
        for owner, name, value in self._slots:
            if (now := getattr(owner, name, _MISSING)) is not value and not _alike(now, value):
                return False
        return not self._containers or all(_same_items(now, then) for now, then in self._containers)

    def _note(self, namespace: Mapping[str, Any], name: str) -> None:
        self._entries.append((namespace, name, value := namespace.get(name, _MISSING)))
        self._visit(value)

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
        elif isinstance(value, property | staticmethod | classmethod):
            self._visit(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_ARRAY:
            self._containers.append((value, _items(value)))
        elif isinstance(value, (tuple, *_CONTAINERS)):
            if not isinstance(value, tuple):
                self._containers.append((value, _items(value)))
            for item in _items(value):
                self._visit(item)
        elif isinstance(value, ModuleType | type):
            if is_users(value):
                self._objects.append(vars(value))
                if isinstance(value, type):
                    self._visit_class(value)
        else:
            self._visit_instance(value, type(value), getattr(value, "__dict__", {}))

    def _visit_class(self, kind: type) -> None:
        """Special methods run without being named. What they assign, as `__init__` does, is no input of theirs."""
        self._visit(kind.__bases__)
        for name, method in vars(kind).items():
            if name.startswith("__") and isinstance(method, FunctionType) and name not in _READ_EVERYTHING:
                assigned = {step.argval for step in dis.get_instructions(method) if step.opname == "STORE_ATTR"}
                self._visit_function(method, assigned)

    def _visit_instance(self, value: Any, kind: type, attributes: Mapping[str, Any]) -> None:
        self._visit(attributes.get("__wrapped__"))
        if is_users(value):
            self._objects.append(attributes)
            self._instances.append((attributes, kind))
            self._visit(kind)
            for name in (name for base in kind.__mro__ for name in vars(base).get("__slots__", ())):
                self._slots.append((value, name, held := getattr(value, name, _MISSING)))
                self._visit(held)

    def _visit_function(self, function: FunctionType, ignored: Set[str] = frozenset()) -> None:
        self._visit(getattr(function, "__wrapped__", None))
        if _is_library(function.__module__ or ""):
            return
        names = set(_names(function.__code__)) | set(getattr(function, "annotation_names", ()))
        self._names |= names - ignored
        for name in sorted(names & (function.__globals__.keys() | vars(builtins).keys())):
            self._note(function.__globals__, name)
        for cell in function.__closure__ or ():
            self._cells.append((cell, _contents(cell)))
            self._visit(_contents(cell))
        self._visit(function.__defaults__)


def _alike(now: Any, then: Any) -> bool:
    return (
        isinstance(then, int | float | str | bytes | tuple) and type(now) is type(then) and freeze(now) == freeze(then)
    )


def _items(container: Any) -> list[Any]:
    if isinstance(container, np.ndarray):
        return [container.tobytes()]
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _same_items(container: Any, then: list[Any]) -> bool:
    now = _items(container)
    return len(now) == len(then) and all(a is b or _alike(a, b) for a, b in zip(now, then, strict=True))
