"""The little of TVM that TileLang programs touch, over Tegula's own types and expressions."""

from typing import Any

from tegula.errors import TegulaError as TVMError
from tegula.tilelang import __version__, refusals, testing, transform
from tegula.tilelang import ffi as _ffi
from tegula.tilelang.engine.callback import registry
from tegula.tilelang.frontend.dtypes import DataType
from tegula.tilelang.tvm import arith, error, ir, target, tirx

__all__ = [
    "DataType", "TVMError", "__version__", "arith", "error", "ir", "target", "testing", "tir", "tirx", "transform",
]  # fmt: skip

tir = tirx
"""Its name in older releases."""


def __getattr__(name: str) -> Any:
    if name in _ffi.__all__:
        return getattr(registry(), name)
    if name == "ffi":
        return registry()
    return refusals.internal("tvm", name)
