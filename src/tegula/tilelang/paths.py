"""TileLang's other module paths: those under which releases have kept the same names, and those that are refused."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tegula.tilelang import refusals

_PACKAGE = "tegula.tilelang."
_SAME_AS = {
    "language": "cuda.language cpu.language language.common language.tir language.tir.op language.tir.ir",
    "language.dtypes": "dtypes",
    "backend.target": "utils.target cuda.target rocm.target",
    "carver.arch": "carver.arch.arch_base carver.arch.cuda carver.arch.cpu",
    "cuda.intrinsics": """
        intrinsics intrinsics.mma_layout intrinsics.mma_macro_generator intrinsics.utils cuda.language.intrinsics
        cuda.intrinsics.macro cuda.intrinsics.macro.mma_macro_generator
        cuda.intrinsics.layout cuda.intrinsics.layout.mma_layout
    """,
    "cuda.wgmma_emitter": "cuda.intrinsics.macro.wgmma_macro_generator intrinsics.wgmma_macro_generator",
    "tvm.stmt_functor": "tvm.tir.stmt_functor tvm.tirx.stmt_functor",
    "cuda.sparse_layout": "cuda.intrinsics.sparse_layout",
    "language.gemm_op": "tileop.base primitives.gemm.base",
    "transform": "tvm.transform",
    "testing": "tvm.testing",
    "tvm.tirx": "tvm.tir tvm.tir.op tvm.tir.expr tvm.tirx.op tvm.tirx.expr",
}
_HOMES = {path: home for home, paths in _SAME_AS.items() for path in paths.split()}


class _Finder:
    """Comes last among the finders, so it sees only the paths that have no file."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> Any:
        short = name.removeprefix(_PACKAGE)
        if name.startswith(_PACKAGE) and (short in _HOMES or refusals.module(short)):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Take the usual empty module."""

    def exec_module(self, module: ModuleType) -> None:
        short = module.__name__.removeprefix(_PACKAGE)
        home: Any = importlib.import_module(_PACKAGE + _HOMES[short]) if short in _HOMES else refusals.module(short)
        vars(module)["__getattr__"] = lambda name: getattr(home, name)


def install() -> None:
    sys.meta_path.append(_Finder())
