"""Decorators for the functions and classes that kernels use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tegula.triton.frontend.structures import Composite

_F = TypeVar("_F", bound=Callable[..., Any])


def constexpr_function(fn: _F) -> _F:
    """Mark a Python function that kernels call while compiling. Any function will do here, so it is left as it is."""
    return fn


def must_use_result(x: Any, s: str = "") -> Any:
    """Make it an error to call a function and drop its result. `@must_use_result("why")` adds a hint."""
    if isinstance(x, str):
        return lambda function: must_use_result(function, x)
    x.hint_if_unused = s
    return x


def aggregate(cls: type) -> type:
    """Make a class one whose objects a kernel may pass to functions, return, and change in branches and loops."""
    if "__init__" not in vars(cls):
        cls = dataclass(eq=False)(cls)
    return type(cls.__name__, (cls, Composite), {"__module__": cls.__module__, "__doc__": cls.__doc__})
