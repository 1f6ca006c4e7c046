"""Values that hold other values: tuples, block pointers, descriptors and the user's aggregates."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tegula.triton.frontend.tile import settled, tensor


class Composite:
    """A value of the language whose fields branches merge, and loops carry, one by one."""


@dataclass(frozen=True)
class Unbound:
    """Stands for a variable that may not be read, and says why."""

    reason: str


def _parts(value: Any) -> Sequence[Any] | None:
    if isinstance(value, Composite):
        return [vars(value)[name] for name in sorted(vars(value))]
    return value if isinstance(value, tuple) else None


def rebuilt(like: Any, parts: Sequence[Any]) -> Any:
    """A tuple, named tuple or composite of the same class, with other parts."""
    if isinstance(like, Composite):
        vars(new := copy.copy(like)).update(zip(sorted(vars(like)), parts, strict=True))
        return new
    return type(like)(*parts) if hasattr(like, "_fields") else type(like)(parts)


def map_leaves(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function to corresponding leaves. Where the structures differ, it gets what is there."""
    parts = [part for value in values if (part := _parts(value)) is not None]
    kinds = {tuple if isinstance(value, tuple) else type(value) for value in values}
    if len(parts) < len(values) or len(kinds) > 1 or len({len(part) for part in parts}) > 1:
        return function(*values)
    return rebuilt(values[0], [map_leaves(function, *items) for items in zip(*parts, strict=True)])


def leaves(value: Any) -> list[Any]:
    parts = _parts(value)
    return [value] if parts is None else [leaf for part in parts for leaf in leaves(part)]


def settle(value: Any) -> Any:
    """Prepare a value for being used any number of times."""
    return map_leaves(lambda leaf: settled(leaf) if isinstance(leaf, tensor) else leaf, value)
