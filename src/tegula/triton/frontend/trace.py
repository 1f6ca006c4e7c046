"""The state of building one kernel, which the functions of `triton.language` find through `current`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tegula import ir
from tegula.errors import Loc
from tegula.frontend import trace as shared
from tegula.frontend.inlining import Inlining
from tegula.frontend.recorder import Recorder
from tegula.frontend.unrolling import Unrolling
from tegula.triton.dialect import Dialect

GRID_LIMITS = ((1 << 31) - 1, 65535, 65535)
MAX_UNROLLED_STEPS = 1 << 16
MAX_CALL_DEPTH = 32


class Trace(shared.Trace):
    """A builder that also knows the kernel's grid, its options, and what the formulas of its tiles are made of."""

    def __init__(
        self, loc: Loc, dialect: Dialect, *, num_warps: int, num_stages: int, debug: bool, flushes: bool
    ) -> None:
        unrolling = Unrolling(MAX_UNROLLED_STEPS, "use range or tl.range")
        super().__init__(loc, unrolling, Inlining(MAX_CALL_DEPTH, "functions"))
        self.dialect, self.num_warps, self.num_stages, self.debug = dialect, num_warps, num_stages, debug
        self.flushes = flushes
        """Whether the approximate functions may take a subnormal number for zero."""
        axes = list(zip("xyz", GRID_LIMITS, strict=True))
        self.grid = [ir.Var(f"grid_{axis}", ir.INT32, ir.Range(0, most)) for axis, most in axes]
        self.block_ids = [ir.index_var(f"pid_{axis}", most) for axis, most in axes]
        self.recorder = Recorder(lambda: self.loc)
        self.name = "tile"
        """What to call the next value: the variable that the current statement assigns."""
        self.coordinate_vars: set[ir.Var] = set()
        self.tentative: set[ir.Buffer] = set()
        """Loop-carried fragments that may yet turn out to be formulas, so that no tile op may name them."""
        self.irregular: dict[int, object] = {}
        """By their `id`, the integer tiles that a loop changes other than by adding a scalar."""
        self.loaded: set[ir.Expr] = set()
        """The scalars that were read from global memory."""
        self._coordinates: dict[tuple[int, int], ir.Var] = {}
        self._views: dict[tuple[ir.Buffer, ir.DType], ir.Buffer] = {}
        self.memory = ir.Buffer("memory", ir.UINT8, (ir.UNBOUNDED,), ir.Scope.GLOBAL, base=ir.Const(0, ir.ADDRESS))
        """All of global memory, for pointers whose origin is not one parameter."""

    @contextmanager
    def appending_to(self, stmts: list[ir.Stmt]) -> Iterator[None]:
        """Emit at the end of a block that was built earlier."""
        with self.block() as more:
            yield
        stmts += more

    def coordinates(self, shape: Sequence[int]) -> tuple[ir.Expr, ...]:
        """The variables in which a tile of this shape is a formula.

        Axes count from the last, and one of extent 1 is the constant 0, so broadcasting leaves a formula as it is.
        """
        return tuple(self._coordinate(axis - len(shape), extent) for axis, extent in enumerate(shape))

    def _coordinate(self, axis: int, extent: int) -> ir.Expr:
        if extent == 1:
            return ir.ZERO
        if (axis, extent) not in self._coordinates:
            self._coordinates[axis, extent] = var = ir.index_var(f"axis{-axis}", extent)
            self.coordinate_vars.add(var)
        return self._coordinates[axis, extent]

    def varies(self, expr: ir.Expr) -> bool:
        """Whether a formula is anything but one scalar for the whole tile."""
        return expr.reads_memory or not expr.vars.isdisjoint(self.coordinate_vars)

    @property
    def views_memory(self) -> bool:
        return any(root is self.memory for root, _ in self._views)

    def view(self, buffer: ir.Buffer, dtype: ir.DType) -> ir.Buffer:
        """The memory of a global buffer, as elements of another type."""
        root = buffer.root
        if dtype is root.dtype:
            return root
        if (root, dtype) not in self._views:
            name = f"{root.name}_{dtype.name}"
            self._views[root, dtype] = ir.Buffer(name, dtype, root.shape, root.scope, origin=root, loc=self.loc)
        return self._views[root, dtype]


class Moment:
    """A point in the building of a kernel. What is in scope there stays in scope in the blocks that follow."""

    def __init__(self) -> None:
        self._serial = ir.Var("moment").order[0]

    def knows(self, expr: ir.Expr) -> bool:
        """Whether all of a formula's variables, but for its coordinates, were bound by then."""
        return all(var.order[0] < self._serial for var in expr.vars - current().coordinate_vars)


def is_tracing() -> bool:
    return Trace.innermost() is not None


def current() -> Trace:
    if (trace := Trace.innermost()) is None:
        raise ValueError("this can only be used inside a kernel: did you forget @triton.jit?")
    return trace
