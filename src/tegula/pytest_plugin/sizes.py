"""Skipping a test whose tensors are too large for a processor to get through."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import pytest
import torch

_MADE_FROM_A_SHAPE = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)


class SizeLimit(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Sees each call into PyTorch. A tensor whose shape is given outright is never made."""

    def __init__(self, largest: int) -> None:
        super().__init__()
        self._largest = largest

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # Dynamo traces this function too, and its tensors have no memory
            return function(*args, **kwargs)
        if function in _MADE_FROM_A_SHAPE and str(kwargs.get("device") or torch.get_default_device()) != "meta":
            shape = kwargs.get("size") or (args[0] if args and isinstance(args[0], tuple | list) else args)
            self._check(prod(extent for extent in shape if isinstance(extent, int)))
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and not result.is_meta and not result._is_view():
            self._check(result.numel())
        return result

    def _check(self, elements: int) -> None:
        __tracebackhide__ = True
        if elements > self._largest:
            pytest.skip(f"a tensor has more than {self._largest:,} elements (--tegula-largest)")
