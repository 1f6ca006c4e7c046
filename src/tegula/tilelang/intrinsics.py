"""Where older releases keep `tilelang.cuda.intrinsics`."""

import sys

from tegula.tilelang.cuda import intrinsics
from tegula.tilelang.cuda.intrinsics import TensorCoreIntrinEmitter, get_swizzle_layout, make_mma_swizzle_layout

__all__ = ["TensorCoreIntrinEmitter", "get_swizzle_layout", "make_mma_swizzle_layout"]

__path__: list[str] = []
sys.modules.update({f"{__name__}.{name}": intrinsics for name in ("mma_layout", "mma_macro_generator", "utils")})
