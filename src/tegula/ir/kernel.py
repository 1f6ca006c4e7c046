"""Kernels and programs: a body, and what the host must work out to launch it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tegula.errors import NOWHERE, Loc
from tegula.ir.buffer import Buffer
from tegula.ir.expr import Expr, Var
from tegula.ir.ranges import Range
from tegula.ir.stmt import Block
from tegula.ir.types import INT32, DType

MULTIPROCESSORS = Var("multiprocessors", INT32, Range(1, 1024))
"""The device's count of multiprocessors. The launcher binds it, like a parameter."""

LARGEST_EXTENT = (1 << 31) - (1 << 16)
"""The most that a 32-bit symbolic size may be, so that rounding it up to whole tiles cannot overflow."""


@dataclass(frozen=True)
class TensorMap:
    """A description of a global tensor for the copy engine, built at launch. Dimensions run from the innermost."""

    var: Var
    """Stands for a pointer to the map in the body."""
    dtype: DType
    address: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    """In bytes, for every dimension but the innermost."""
    box: tuple[int, ...]
    swizzle: int
    """0, 32, 64 or 128 bytes."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch. Its *arguments* are the variables that it uses and does not bind (see `launch_vars`)."""

    name: str
    grid: tuple[Expr, Expr, Expr]
    block_ids: tuple[Var, Var, Var]
    threads: int
    thread: Var
    """The thread's number within the block."""
    body: Block
    band: int = 0
    """A hint: visit the blocks in bands of so many along the second axis (the first, if negative), to share L2."""
    min_blocks: int = 0
    """A hint: leave room for so many blocks on a multiprocessor."""
    cluster: int = 1
    """Blocks in a cluster, along the first axis."""
    cooperative: bool = False
    """Whether all blocks must be resident at once."""
    sources: tuple[str, ...] = ()
    """The user's C++, for `Extern`."""
    loc: Loc = NOWHERE

    # What lowering for a GPU adds.
    shared_offsets: Mapping[Buffer, int] = field(default_factory=dict)
    shared_bytes: int = 0
    tensor_maps: tuple[TensorMap, ...] = ()


@dataclass(frozen=True, eq=False)
class Program:
    """What a front end makes of a function: parameters, and kernels that run one after another.

    A variable in a tensor parameter's shape or strides that is no parameter itself is bound from the argument.
    """

    name: str
    params: tuple[Buffer | Var, ...]
    """What the caller passes, in order. A buffer of shape `(UNBOUNDED,)` takes a tensor of any shape."""
    kernels: tuple[Kernel, ...]
    allocated: tuple[Buffer, ...] = ()
    """Global buffers that the launcher allocates for each call."""
    results: tuple[Buffer, ...] = ()
    """What a call returns, from among the allocated buffers and the parameters."""
    requires: tuple[tuple[Expr, str], ...] = ()
    """Conditions on the arguments, each with the message to raise if it is false."""
    unspecialized: frozenset[Var] = frozenset()
    """Parameters on whose values the user wants no compiled variant to depend."""
    skip_empty: bool = False
    """Whether a grid with a zero dimension is skipped. Otherwise it raises, before any kernel runs."""
    loc: Loc = NOWHERE
