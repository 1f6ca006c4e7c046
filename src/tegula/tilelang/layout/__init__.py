"""Layouts that a program gives to its buffers and loops."""

from typing import Any

from tegula.tilelang import refusals
from tegula.tilelang.layout.fragment import *
from tegula.tilelang.layout.layout import *
from tegula.tilelang.layout.swizzle import *


def __getattr__(name: str) -> Any:
    if name.startswith(("make_volta", "make_tcgen05", "make_cutlass")):
        return refusals.Refused(f"tilelang.layout.{name}", "is a layout for hardware that Tegula does not compile for")
    return refusals.internal("tilelang.layout", name)
