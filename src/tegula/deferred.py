"""NumPy, imported at its first use: it would double the time that importing either language takes."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["np"]


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(importlib.import_module(self._module), name)
        return value


if TYPE_CHECKING:
    import numpy as np
else:
    np = _Deferred("numpy")
