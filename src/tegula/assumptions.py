"""What a compilation relied on and what it chose: guards for the launcher, and coded remarks for the user."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tegula import ir
from tegula.errors import Loc
from tegula.ir.evaluate import Number

Code = Literal[
    # What a tensor or an access is like.
    "unaligned", "unaligned-rows", "not-contiguous", "converts", "nonzero-fill", "narrow-elements", "too-many-axes",
    "varying-geometry", "out-of-range", "may-overlap", "failed-guard",

    # Why an access is not a region.
    "not-affine", "may-wrap", "may-overflow", "negative-stride", "repeats", "too-many-guards", "nest-restored",

    # The choice of a product's instructions.
    "wgmma", "mma", "cpu-product", "operand-type", "no-tf32", "partial-warps", "product-shape", "wgmma-rows",
    "wgmma-operands", "wgmma-registers", "unswizzled", "transposed", "unpacked",

    # Layouts and lowering.
    "converted-in-shared", "kept-in-shared", "totals-after-loop", "in-lockstep", "oversized-tile", "unknown-alignment",
    "scalar-atomics", "fenced-atomics", "repeated-division", "idle-threads", "emulated",

    # What a schedule does.
    "tma-load", "tma-store", "multicast", "cp-async", "loaded-ahead", "rotated", "alternated", "peeled", "persistent",
    "own-schedule", "gathered", "halved", "reordered", "loaded-late", "cache-warmed", "fewer-threads",

    # The candidates for a schedule.
    "chosen", "lost-on-time", "lost-on-memory", "lost-on-registers", "lost-on-serializing",

    # What keeps it from doing more.
    "not-a-copy", "shares-buffer", "needs-consumers", "jumps", "needs-whole-block", "other-blocks", "narrow-part",
    "uneven-parts", "blocking-load", "not-pipelined", "no-room-to-pipeline",

    # What ptxas reports.
    "spills", "serialized", "trade-ignored",
]  # fmt: skip
"""What a remark is about, for programs to tell. `explain/advice.toml` says what to change, by code."""


@dataclass(frozen=True)
class Remark:
    """A choice that the compiler made, or (with `missed`) a fast path that it could not take and why."""

    code: Code
    text: str
    loc: Loc
    missed: bool = False


VERDICTS: tuple[Code, ...] = ("chosen", "lost-on-time", "lost-on-memory", "lost-on-registers", "lost-on-serializing")


@dataclass(frozen=True)
class Candidate:
    """A schedule that was weighed."""

    schedule: str
    cycles: float
    bound: str
    """What the cost model expects to take the longest."""
    spare_registers: int
    gathers: bool
    order: str
    """The same for those that issue and await their products alike."""
    fits: bool
    chosen: bool


class Unsuited(Exception):
    """A fast path does not apply. The message says why, in the user's terms, and goes into a remark with the code."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code: Code = code


@dataclass(frozen=True)
class Disjoint:
    """The condition that two address variables differ, and that the tensors behind them share no byte."""

    first: ir.Var
    second: ir.Var


Guard = ir.Expr | Disjoint


@dataclass(frozen=True)
class Witness:
    """The launch for which a variant is being compiled."""

    values: Mapping[ir.Var, Number]
    spans: Mapping[ir.Var, tuple[int, int]]
    """For each tensor's address variable, the first byte that the launch may touch and the one after the last."""

    def satisfies(self, guard: Guard) -> bool:
        if isinstance(guard, Disjoint):
            (start, end), (other_start, other_end) = self.spans[guard.first], self.spans[guard.second]
            differ = self.values[guard.first] != self.values[guard.second]
            return differ and (end <= other_start or other_end <= start)
        return bool(ir.value_of(guard, self.values))
