"""The little of TVM that TileLang programs touch, over Tegula's own types and expressions."""

import sys
from typing import Any

from tegula.errors import TegulaError as TVMError
from tegula.tilelang import __version__, refusals, testing, transform
from tegula.tilelang.frontend.dtypes import DataType
from tegula.tilelang.tvm import arith, error, ir, target, tirx

__all__ = [
    "DataType",
    "TVMError",
    "__version__",
    "arith",
    "error",
    "ir",
    "target",
    "testing",
    "tir",
    "tirx",
    "transform",
]

# Older releases call it `tir`.
tir = sys.modules[f"{__name__}.tir"] = sys.modules[f"{__name__}.tir.op"] = sys.modules[f"{__name__}.tir.expr"] = tirx
sys.modules.update({f"{__name__}.testing": testing, f"{__name__}.transform": transform})


def __getattr__(name: str) -> Any:
    return refusals.internal("tvm", name)
