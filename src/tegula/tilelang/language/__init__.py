"""TileLang's language. Use it as `import tilelang.language as T`."""

from typing import Any

from tegula.tilelang import refusals as _refusals
from tegula.tilelang.frontend import dtypes as _dtypes
from tegula.tilelang.frontend.buffers import BufferLoad as BufferLoad
from tegula.tilelang.frontend.buffers import BufferRegion as BufferRegion
from tegula.tilelang.frontend.functions import Macro as Macro
from tegula.tilelang.frontend.functions import PrimFunc as PrimFunc
from tegula.tilelang.frontend.functions import Ref as Ref
from tegula.tilelang.frontend.functions import macro as macro
from tegula.tilelang.frontend.functions import prim_func as prim_func
from tegula.tilelang.frontend.values import FloatImm as FloatImm
from tegula.tilelang.frontend.values import IntImm as IntImm
from tegula.tilelang.frontend.values import PrimExpr as PrimExpr
from tegula.tilelang.frontend.values import Var as Var
from tegula.tilelang.language import builtin as _builtin
from tegula.tilelang.language.allocate import *
from tegula.tilelang.language.annotations import *
from tegula.tilelang.language.annotations import HINTS as _HINTS
from tegula.tilelang.language.atomic import *
from tegula.tilelang.language.barrier import *
from tegula.tilelang.language.builtin import *
from tegula.tilelang.language.copy_op import *
from tegula.tilelang.language.customize import *
from tegula.tilelang.language.gemm_op import *
from tegula.tilelang.language.instructions import *
from tegula.tilelang.language.kernel import *
from tegula.tilelang.language.loop import *
from tegula.tilelang.language.math_intrinsics import FUNCTIONS as _FUNCTIONS
from tegula.tilelang.language.proxy import *
from tegula.tilelang.language.random import *
from tegula.tilelang.language.reduce_op import *
from tegula.tilelang.language.reducer import *
from tegula.tilelang.language.rounding import *
from tegula.tilelang.language.tile_schedule import *
from tegula.tilelang.language.warp import *
from tegula.tilelang.layout import Fragment as Fragment
from tegula.tilelang.layout import Layout as Layout

dtype, inline = _dtypes.DataType, macro
_BY_TABLE = {**_FUNCTIONS, **_HINTS, "print": _builtin.print_, "__ldg": _builtin.ldg}
_DTYPES = frozenset(_dtypes.names())


def __getattr__(name: str) -> Any:
    """The math functions and the types, many of which have the names of Python's own; and what is refused."""
    if name == "__all__":
        return __dir__()
    if name in _BY_TABLE:
        return _BY_TABLE[name]
    return dtype(name) if name in _DTYPES else _refusals.language(name, __dir__())


def __dir__() -> list[str]:
    return sorted({*(name for name in globals() if not name.startswith("_")), *_BY_TABLE, *_DTYPES})
