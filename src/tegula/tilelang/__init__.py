"""TileLang's API on Tegula. Use it as `import tegula.tilelang as tilelang`, or under `tegula run` as `tilelang`."""

import importlib
import logging
from typing import Any

from tegula.tilelang import language, layout, math, paths, transform
from tegula.tilelang.autotuner import autotune
from tegula.tilelang.cache import clear_cache, disable_cache, enable_cache, is_cache_enabled
from tegula.tilelang.engine import lower, register_c_postproc, register_cuda_postproc, register_hip_postproc
from tegula.tilelang.env import env
from tegula.tilelang.frontend.dtypes import DataType
from tegula.tilelang.jit import JITImpl, JITKernel, compile, jit, par_compile
from tegula.tilelang.layout import Fragment, Layout
from tegula.tilelang.math import cdiv, next_power_of_2
from tegula.tilelang.profiler import Profiler
from tegula.tilelang.transform import PassConfigKey
from tegula.tilelang.utils.tensor import TensorSupplyType

__version__ = "0.1.16"
"""The release of TileLang whose API this is."""

__all__ = [
    "DataType", "Fragment", "JITImpl", "JITKernel", "Layout", "PassConfigKey", "Profiler", "TensorSupplyType",
    "autotune", "cdiv", "clear_cache", "compile", "disable_cache", "enable_cache", "env", "is_cache_enabled", "jit",
    "language", "layout", "lower", "math", "next_power_of_2", "par_compile", "register_c_postproc",
    "register_cuda_postproc", "register_hip_postproc", "set_log_level", "transform",
]  # fmt: skip

paths.install()

_ON_DEMAND = ("backend", "carver", "contrib", "cuda", "intrinsics", "testing", "tools", "tvm")


def set_log_level(level: int | str) -> None:
    """Set the level of the `tilelang` logger."""
    logging.getLogger("tilelang").setLevel(level.upper() if isinstance(level, str) else level)


def __getattr__(name: str) -> Any:
    if name in _ON_DEMAND:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"tilelang has no {name} in Tegula")
