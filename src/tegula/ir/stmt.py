"""Statements: control flow, tile ops and thread-level ops.

Every thread of a block (or of the `Threads` scope around) runs every statement. A *tile op* is collective: the
threads reach it together, and it happens once. Statements take effect in program order as far as the block can
tell; the back end places the barriers.

An op is declared once, here. Walking, rewriting, printing and dependence checks all follow from its fields.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from tegula.errors import NOWHERE, CompileError, Loc
from tegula.hardware.operations import OPERATIONS, Operation, ProductUnit
from tegula.ir.buffer import Buffer, Region
from tegula.ir.expr import ONE, TRUE, Address, Const, Expr, Var

if TYPE_CHECKING:
    from tegula.layout import FragmentLayout


class Role(enum.Flag):
    """What an op does with the thing in a field. A field without a role is an operand or a plain attribute."""

    READS = enum.auto()
    WRITES = enum.auto()
    UPDATES = READS | WRITES
    BINDS = enum.auto()
    BLOCK = enum.auto()

    @property
    def tag(self) -> dict[str, Role]:
        """The metadata that gives a field this role."""
        return {"role": self}


@dataclass(frozen=True, eq=False)
class Stmt:
    loc: Loc = field(default=NOWHERE, kw_only=True)


Block = tuple[Stmt, ...]


# Scalars


@dataclass(frozen=True, eq=False)
class Let(Stmt):
    """Bind a variable for the rest of the block."""

    var: Var = field(metadata=Role.BINDS.tag)
    value: Expr


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    """Write a value of the buffer's own type."""

    target: Address = field(metadata=Role.WRITES.tag)
    value: Expr


AtomicOp = Literal["add", "min", "max", "and", "or", "xor", "exchange", "cas", "load", "store"]
MemoryOrder = Literal["relaxed", "acquire", "release", "acq_rel", "seq_cst"]


@dataclass(frozen=True, eq=False)
class Atomic(Stmt):
    """Update an element of global or shared memory atomically, and bind its old value for the rest of the block.

    Where `mask` is false nothing happens and the result is zero. For "min" and "max" a NaN is the greatest value.
    """

    op: AtomicOp
    target: Address = field(metadata=Role.UPDATES.tag)
    operands: tuple[Expr, ...]
    """The value; (expected, new) for "cas"; none for "load"."""
    result: Var | None = field(metadata=Role.BINDS.tag, default=None)
    mask: Expr = TRUE
    order: MemoryOrder = "relaxed"
    reach: Literal["cta", "gpu", "sys"] = "gpu"
    for_block: bool = False
    """Whether its order covers the whole block's accesses even in a parallel loop of many trips."""


@dataclass(frozen=True, eq=False)
class Call(Stmt):
    """A hardware intrinsic. Its effects count every buffer that it is pointed at, and its `operation` says more."""

    name: str
    args: tuple[Expr, ...] = field(metadata=Role.UPDATES.tag, default=())
    params: tuple[int | str, ...] = ()
    """Compile-time parameters."""
    result: Var | None = field(metadata=Role.BINDS.tag, default=None)

    @property
    def operation(self) -> Operation:
        """Its row in the table of the hardware. Passes ask that, and never look at the name."""
        if self.name not in OPERATIONS:
            raise CompileError(f"there is no intrinsic called `{self.name}`", self.loc)
        return OPERATIONS[self.name]

    def pointers(self, positions: tuple[int, ...]) -> list[Address]:
        """Those of some arguments that point into buffers."""
        return [arg for place, arg in enumerate(self.args) if place in positions and isinstance(arg, Address)]


@dataclass(frozen=True, eq=False)
class Extern(Stmt):
    """A call of a C++ function that `Kernel.sources` or the CUDA language defines."""

    name: str
    args: tuple[Expr, ...] = field(metadata=Role.UPDATES.tag, default=())
    result: Var | None = field(metadata=Role.BINDS.tag, default=None)
    pure: bool = field(default=False, kw_only=True)
    """Whether it is known to do nothing but compute, on its arguments and on what they point at."""


@dataclass(frozen=True, eq=False)
class Asm(Stmt):
    """The user's inline PTX, with operands written `%0`, `%1`, ...: results first."""

    text: str
    constraints: tuple[str, ...]
    args: tuple[Expr, ...]
    results: tuple[Var, ...] = field(metadata=Role.BINDS.tag, default=())
    pure: bool = False


@dataclass(frozen=True, eq=False)
class Print(Stmt):
    """Print one line: text as it stands, and values in the usual form for their type."""

    parts: tuple[str | Expr, ...]
    forms: tuple[int | Literal["hex", "hex-float"], ...] = ()
    """For the first values: the least width, hexadecimal bits, or C's hexadecimal form of a float."""


@dataclass(frozen=True, eq=False)
class Assert(Stmt):
    condition: Expr
    message: str


@dataclass(frozen=True, eq=False)
class Probe(Stmt):
    """Tell a debugger of an event, with some 64-bit scalars and addresses. Only the CPU back end has it."""

    event: str
    args: tuple[Expr, ...] = field(metadata=Role.READS.tag, default=())


# Control flow


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    then: Block = field(metadata=Role.BLOCK.tag)
    otherwise: Block = field(metadata=Role.BLOCK.tag, default=())


@dataclass(frozen=True, eq=False)
class For(Stmt):
    """Count from `start` up to `stop`, which is left out. The step is positive, and the bounds read no memory."""

    var: Var = field(metadata=Role.BINDS.tag)
    start: Expr
    stop: Expr
    body: Block = field(metadata=Role.BLOCK.tag)
    step: Expr = ONE
    stages: int = 0
    """A hint: how many trips' loads to keep in flight. Zero asks for no pipeline."""
    unroll: bool | None = None
    """A hint: unroll it wholly, or not at all. None leaves it to the C compiler."""
    vectorize: bool = False
    """The trips are independent, so one thread may do several at once with wide accesses."""


@dataclass(frozen=True, eq=False)
class While(Stmt):
    """The condition is evaluated before each trip."""

    condition: Expr
    body: Block = field(metadata=Role.BLOCK.tag)


@dataclass(frozen=True, eq=False)
class Break(Stmt):
    """Leave the innermost `For` or `While`, which no `Parallel` lies between."""


@dataclass(frozen=True, eq=False)
class Continue(Stmt):
    """Go on to the next trip of the innermost `For` or `While`."""


@dataclass(frozen=True, eq=False)
class Return(Stmt):
    """End the threads that reach it. Not inside a `Parallel`."""


@dataclass(frozen=True, eq=False)
class Threads(Stmt):
    """Only threads `first` to `first + count - 1` of the block run the body, and share its tile ops among them."""

    first: int
    count: int
    body: Block = field(metadata=Role.BLOCK.tag)


# Tile ops


@dataclass(frozen=True, eq=False)
class TileOp(Stmt):
    """A collective op."""


@dataclass(frozen=True, eq=False)
class Parallel(TileOp):
    """Run the body once for each point of a constant shape, in any order and on any thread.

    The body holds no tile ops. With no variables it runs once for the whole block. Local buffers that it writes
    are scratch space of one trip.
    """

    vars: tuple[Var, ...] = field(metadata=Role.BINDS.tag)
    shape: tuple[int, ...]
    body: Block = field(metadata=Role.BLOCK.tag)
    layout: FragmentLayout | None = None
    """Which thread runs which trips, once the user or the GPU back end has chosen."""
    asynchronous: bool = False
    """Its stores to shared memory need only have landed after `cp_async_commit` and `cp_async_wait`."""
    personal: bool = False
    """Its trips use values of the thread that runs them, so each runs on every thread that holds its elements."""


@dataclass(frozen=True, eq=False)
class TileExtern(Extern, TileOp):
    """A call of C++ in which each thread passes pointers to its own registers of some fragments, in their layouts."""

    fragments: tuple[Buffer, ...] = field(metadata=Role.UPDATES.tag, default=())


@dataclass(frozen=True, eq=False)
class Copy(TileOp):
    """Copy between regions of one shape, casting the elements if their types differ."""

    source: Region = field(metadata=Role.READS.tag)
    target: Region = field(metadata=Role.WRITES.tag)
    mode: Literal["sync", "async", "bulk"] = "sync"
    """The compiler schedules a "sync" copy as it likes. The others are issued here and waited for by the program:
    "async" (global to shared) by `cp_async_commit` and `cp_async_wait`; "bulk" by `barrier` for a load, which is
    told to expect the bytes but is not arrived at, and by `tma_store_wait` for a store, which commits itself."""
    barrier: Address | None = field(metadata=Role.UPDATES.tag, default=None)
    staging: Buffer | None = field(metadata=Role.UPDATES.tag, default=None)
    """For a bulk store from a fragment: the shared memory through which each warp sends its own part."""
    adds: bool = False
    """Whether such a store adds to the target, as relaxed atomics do."""
    multicast: int = 1
    """The blocks of the cluster that all make this same bulk load, and split the work."""
    issuer: Expr | None = None
    """The threads where this holds each make this bulk load, with corners of their own. Without it, the first does."""


@dataclass(frozen=True, eq=False)
class Matmul(TileOp):
    """`c = a @ b`, or `c += a @ b` where `accumulate` holds, for regions of shapes (M, K), (K, N) and (M, N).

    The regions lie in shared or fragment buffers. `a` and `b` have one type, or are both 8-bit types of one kind.
    """

    a: Region = field(metadata=Role.READS.tag)
    b: Region = field(metadata=Role.READS.tag)
    c: Region = field(metadata=Role.UPDATES.tag)
    accumulate: Expr = TRUE
    tf32: Literal[0, 1, 3] = 0
    """How many tf32 products may stand for one of float32 operands. One keeps 10 bits of a fraction, and three 21."""
    split: Literal["any", "rows", "columns"] = "any"
    """A hint: how to share `c` among the warps."""
    asynchronous: bool = False
    """Only issue it; the program waits with a `MatmulWait`."""
    unit: ProductUnit | None = None
    """The instruction family, once the GPU back end has chosen it."""
    warps: tuple[int, int] = (1, 1)
    """With `unit`: how many warps share the rows of `c`, and how many its columns."""
    bf16: Literal[0, 3, 6] = 0
    """With three tf32 products and K in 16s: how many of bfloat16 may stand for them. Three keep 16 bits, six all."""
    may_saturate: bool = False
    """Whether an integer sum that overflows is left to the instruction: `mma.sync` then stops at the type's limit."""


@dataclass(frozen=True, eq=False)
class MatmulWait(TileOp):
    """Wait until at most `pending` of the latest asynchronous products are still running."""

    pending: int
    finished: tuple[Buffer, ...] = field(metadata=Role.UPDATES.tag, default=())
    """The buffers that the finished products were using; the back end fills this in."""


@dataclass(frozen=True)
class Combiner:
    """An associative function of two tuples of scalars, as expressions that read no memory."""

    left: tuple[Var, ...]
    right: tuple[Var, ...]
    results: tuple[Expr, ...]
    identity: tuple[Const, ...] | None = None


@dataclass(frozen=True, eq=False)
class Reduce(TileOp):
    """Combine fragments of one shape along an axis, in any order, into fragments of that shape without the axis."""

    sources: tuple[Buffer, ...] = field(metadata=Role.READS.tag)
    results: tuple[Buffer, ...] = field(metadata=Role.WRITES.tag)
    axis: int
    combiner: Combiner


@dataclass(frozen=True, eq=False)
class Scan(TileOp):
    """Inclusive prefixes of fragments along an axis, into fragments of the same shape (which may be the sources).

    The combiner's left side is what has been gathered so far, from the far end if `reverse`.
    """

    sources: tuple[Buffer, ...] = field(metadata=Role.READS.tag)
    results: tuple[Buffer, ...] = field(metadata=Role.WRITES.tag)
    axis: int
    combiner: Combiner
    reverse: bool = False


@dataclass(frozen=True, eq=False)
class Barrier(TileOp):
    """The threads of the block, or of the `Threads` scope around, wait for each other and see each other's writes."""


@dataclass(frozen=True, eq=False)
class InitBarriers(TileOp):
    """Make the elements of a shared uint64 buffer into mbarriers that await so many arrivals each."""

    barriers: Buffer = field(metadata=Role.WRITES.tag)
    counts: tuple[int, ...]
