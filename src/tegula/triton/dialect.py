"""Everything in which the language of Triton 1.x differs from that of 3.x. `TEGULA_TRITON=1` chooses the former."""

from __future__ import annotations

import os
from dataclasses import dataclass

from tegula import ir


@dataclass(frozen=True)
class Dialect:
    """The rules of one major version."""

    version: str
    argument_types: tuple[ir.DType, ...]
    """An integer argument takes the first of these that holds its value."""
    weak_literals: bool
    """Whether a Python number takes the type of the tensor beside it."""
    float_division: str
    """The operator for `/` on float32."""
    floored_remainder: bool
    """Whether float `%` takes the divisor's sign, rather than the dividend's."""
    shift_keeps_sign: bool
    """Whether `>>` fills a signed value with its sign, rather than with zeros."""


TRITON_1 = Dialect("1.1.2", (ir.INT32, ir.UINT32, ir.INT64, ir.UINT64), False, "div", True, False)
TRITON_3 = Dialect("3.6.0", (ir.INT32, ir.INT64, ir.UINT64), True, "fast_div", False, True)


def chosen() -> Dialect:
    """The dialect that the environment asks for. A kernel keeps the one under which it was defined."""
    major = os.environ.get("TEGULA_TRITON") or "3"
    if major not in ("1", "3"):
        raise ValueError(f"TEGULA_TRITON must be 1 or 3, not {major!r}")
    return TRITON_1 if major == "1" else TRITON_3


def require_triton_1(module: str) -> None:
    """Refuse to import a module that only Triton 1.x has, unless that version is chosen."""
    if chosen() is not TRITON_1:
        raise ModuleNotFoundError(
            f"{module} belongs to Triton 1.x: set TEGULA_TRITON=1, or use `tegula run --triton 1`", name=module
        )
