"""The names in the signatures of Gluon's kernels, so that a module that has some can still be imported."""

from typing import Any

from tegula.triton.experimental.gluon import Missing
from tegula.triton.frontend import types


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(types, name) if name in types.__all__ else Missing(name)
