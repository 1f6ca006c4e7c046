"""Comparing expressions and functions by structure."""

from collections.abc import Sequence
from typing import Any

from tegula.tilelang import refusals
from tegula.tilelang.frontend.functions import PrimFunc
from tegula.tilelang.frontend.values import PrimExpr, expr_of, is_scalar
from tegula.tilelang.language.instructions import Op

__all__ = ["Op", "PrimExpr", "assert_structural_equal", "structural_equal"]


def structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> bool:
    """Whether two expressions, functions or lists of them are built alike. `map_free_vars` matches symbols by name."""
    if is_scalar(lhs) and is_scalar(rhs):
        return repr(expr_of(lhs)) == repr(expr_of(rhs)) if map_free_vars else expr_of(lhs) is expr_of(rhs)
    if isinstance(lhs, PrimFunc) and isinstance(rhs, PrimFunc):
        return lhs.script() == rhs.script()
    if isinstance(lhs, Sequence) and isinstance(rhs, Sequence) and not isinstance(lhs, str):
        return len(lhs) == len(rhs) and all(
            structural_equal(a, b, map_free_vars) for a, b in zip(lhs, rhs, strict=True)
        )
    return bool(lhs == rhs)


def assert_structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> None:
    """Raise ValueError unless `structural_equal` holds."""
    if not structural_equal(lhs, rhs, map_free_vars):
        raise ValueError(f"the structures differ:\n{lhs}\nand\n{rhs}")


def __getattr__(name: str) -> Any:
    return refusals.internal("tvm.ir", name)
