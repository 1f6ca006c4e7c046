"""Replacing parts of PyTorch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def called_by_torch() -> bool:
    """Whether the function that asks was called by PyTorch's own code."""
    module: str = sys._getframe(2).f_globals.get("__name__", "")
    return module == "torch" or module.startswith("torch.")


def around(owner: object, name: str) -> Callable[[Function], Function]:
    """Replace a function with the decorated one, which gets the original as its first argument."""

    def replace(advice: Function) -> Function:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return advice(original, *args, **kwargs)

        setattr(owner, name, replacement)
        return advice

    return replace


def imitate(owner: object, name: str, imitation: Function, for_torch: bool = False) -> None:
    """Replace a function, if this release of PyTorch has it. PyTorch keeps the original, unless `for_torch`."""
    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return (imitation if for_torch or not called_by_torch() else original)(*args, **kwargs)

    setattr(owner, name, replacement)
