"""The registry of global functions of `tvm_ffi`. It answers to that name where the real package is not installed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

__all__ = ["get_global_func", "register_func", "register_global_func", "remove_global_func"]

_functions: dict[str, Callable[..., Any]] = {}


def register_global_func(func_name: Any, f: Callable[..., Any] | None = None, override: bool = False) -> Any:
    """Register a function under a name, or as a decorator under its own."""
    if callable(func_name):
        func_name, f = func_name.__name__, func_name

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        if func_name in _functions and not override:
            raise RuntimeError(f"the global function {func_name} is already registered: pass override=True")
        _functions[func_name] = function
        return function

    return register if f is None else register(f)


register_func = register_global_func


def get_global_func(name: str, allow_missing: bool = False) -> Callable[..., Any] | None:
    """The function that the program has registered under a name. TVM's own are not there."""
    if name not in _functions and not allow_missing:
        raise ValueError(f"cannot find the global function {name}")
    return _functions.get(name)


def remove_global_func(name: str) -> None:
    """Forget a registered function."""
    _functions.pop(name, None)
