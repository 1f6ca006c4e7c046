"""The state of the function being traced: its parameters, the statements so far, and what encloses the next one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal

from tegula import ir
from tegula.errors import Loc
from tegula.frontend import trace as shared
from tegula.frontend.inlining import Inlining
from tegula.frontend.unrolling import Unrolling
from tegula.layout import FragmentLayout, SharedLayout
from tegula.tilelang.frontend.mistakes import KernelError, OutsideKernel

if TYPE_CHECKING:
    from tegula.tilelang.language.random import Generator
    from tegula.tilelang.language.warp import comm_reducer

MOST_PYTHON_TRIPS = 100_000
_MOST_NESTED_MACROS = 64


@dataclass(eq=False)
class Nest:
    """A construct of the kernel that is open around the next statement. Names bound inside end with it."""

    kind: str
    """"kernel", "branch", "threads", "loop", "parallel", or "python loop" for one that runs while tracing."""
    vars: tuple[ir.Var, ...] = ()
    condition: ir.Expr = ir.TRUE
    """What holds inside the arm of an `if`."""
    is_open: bool = True
    before: list[ir.Stmt] = field(default_factory=list)
    """Statements to put ahead of a parallel loop."""
    after: list[ir.Stmt] = field(default_factory=list)
    trailing: ExitStack = field(default_factory=ExitStack)
    """Constructs that an assignment opened, and that last as long as this one."""


@dataclass(eq=False)
class OpenKernel:
    """What is known so far of the kernel being built."""

    grid: list[ir.Expr]
    block_ids: list[ir.Var]
    thread_shape: list[int]
    thread: ir.Var
    settings: dict[str, Any] = field(default_factory=dict)
    """Further fields of the `ir.Kernel`."""
    cluster_shape: Sequence[int] = (1, 1, 1)
    prologue: list[ir.Stmt] = field(default_factory=list)
    views: dict[ir.Buffer, ir.Buffer] = field(default_factory=dict)
    """Global buffers that this kernel sees through an annotation."""
    undo: list[Callable[[], None]] = field(default_factory=list)
    """Takes back the annotations that hold only within this kernel."""
    lent: set[ir.Buffer] = field(default_factory=set)
    """The buffers whose addresses have gone to C++."""
    loosely_laid: set[ir.Buffer] = field(default_factory=set)
    """Fragments whose annotated threads, or order of registers, digits cannot say."""
    shared_layouts: dict[ir.Buffer, SharedLayout | Literal["rows", "other"]] = field(default_factory=dict)
    """What the program asked for, which only C++ can see."""
    fragment_layouts: dict[ir.Buffer, FragmentLayout | None] = field(default_factory=dict)
    """What the program asked for. A fragment takes its layout when the kernel is finished."""
    bound_threads: dict[ir.Var, int] | None = None
    """Where `T.thread_binding` loops imply the kernel: their variables, each with its dimension of the block."""
    reducer: comm_reducer | None = None
    """Of the open "reduce_scope"."""
    generator: Generator | None = None
    """What `T.rng_init` made."""


class SizesFound(BaseException):
    """Ends the first run of an eager function, which only looks for the tensors that give each `T.const`."""


class Trace(shared.Trace):
    """A builder whose location follows the user's running function."""

    def __init__(self, name: str, loc: Loc, constants: Mapping[str, Any] | None = None, probing: bool = False) -> None:
        hint = "use T.serial, or keep the counter of a `while` in a T.alloc_var"
        super().__init__(loc, Unrolling(MOST_PYTHON_TRIPS, hint), Inlining(_MOST_NESTED_MACROS, "macros"))
        self.name = name
        self.label: str | None = None
        """What to call a new buffer: the variable that the current statement assigns."""
        self.viewed: set[ir.Buffer] = set()
        """The shared buffers that have views, so that their elements must lie in row-major order."""
        self.frames: list[FrameType] = []
        self.nests: list[Nest] = []
        self.kernel: OpenKernel | None = None
        self.params: dict[str, Any] = {}
        self.allocated: list[Any] = []
        self.requires: list[tuple[ir.Expr, str]] = []
        self.sources: list[str] = []
        self.conditions: list[ir.Expr] = []
        """Those of the open `T.If` blocks."""
        self.attrs: dict[str, Any] = {}
        self.constants = None if constants is None else dict(constants)
        """The value of each `T.const`, in an eager function."""
        self.probing = probing
        self.answer: Callable[[ir.Expr], bool] | None = None
        """Settles a branch of plain Python, for a caller that traces each way in turn."""

    @property
    def loc(self) -> Loc:
        loc = None
        for frame in self.frames:
            loc = Loc(frame.f_code.co_filename, frame.f_lineno, loc)
        return loc or self.definition

    @loc.setter
    def loc(self, loc: Loc) -> None:
        self.definition = loc

    @contextmanager
    def nest(self, kind: str, variables: tuple[ir.Var, ...] = ()) -> Iterator[Nest]:
        nest = Nest(kind, variables)
        self.nests.append(nest)
        try:
            with nest.trailing:
                yield nest
        finally:
            self.nests.pop().is_open = False

    @property
    def parallel_nests(self) -> list[Nest]:
        return [nest for nest in self.nests if nest.kind == "parallel"]

    def open_kernel(self, what: str) -> OpenKernel:
        if self.kernel is None:
            raise KernelError(f"{what} can only be used inside `with T.Kernel(...)`")
        return self.kernel

    def collective(self, what: str) -> None:
        """Check that all threads can reach this place together."""
        if self.parallel_nests:
            raise KernelError(f"{what} cannot be inside T.Parallel", "move it out, or make the loop T.serial")

    def snapshot(self, name: str, value: ir.Expr) -> ir.Expr:
        # Between kernels there is nowhere to keep a value, so the kernel that uses it reads it.
        return super().snapshot(name, value) if self.nests else value


def tracing() -> bool:
    return Trace.innermost() is not None


def current() -> Trace:
    if (trace := Trace.innermost()) is None:
        raise OutsideKernel("this can only be used inside a function marked @T.prim_func or @tilelang.jit")
    return trace
