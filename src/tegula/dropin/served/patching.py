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


def imitate(owner: object, name: str, imitation: Function) -> None:
    """Replace a function, where this release of PyTorch has it, for every caller but PyTorch itself."""
    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return (original if called_by_torch() else imitation)(*args, **kwargs)

    setattr(owner, name, replacement)
