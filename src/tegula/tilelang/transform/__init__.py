"""The switches of the compiler's passes. TVM's passes themselves are refused by name."""

from typing import Any

from tegula.tilelang import refusals
from tegula.tilelang.transform.pass_config import PassConfigKey, PassContext
from tegula.tilelang.transform.simplify import simplify_prim_func

__all__ = ["PassConfigKey", "PassContext", "get_pass_context", "simplify_prim_func"]

get_pass_context = PassContext.current


def __getattr__(name: str) -> Any:
    return refusals.internal("tilelang.transform", name)
