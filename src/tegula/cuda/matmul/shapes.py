"""Hardware facts about the tensor cores: the types they take, and how they hold their operands in registers.

`mma.sync` and `wgmma` hold a warp's 16 rows alike, so one family of layouts serves both, and an accumulator
can pass from one to the other.
"""

from __future__ import annotations

from tegula import ir
from tegula.hardware.devices import WARP
from tegula.layout import Digit, FragmentLayout
from tegula.layout.fragment import copies

ROWS, COLUMNS = 16, 8
"""The piece of the result that one warp's `mma.sync` gives."""
STEP_BITS = 256
"""One instruction takes this much of each row of A, whatever the type."""
WGMMA_ROWS, WGMMA_COLUMNS = 64, 256
"""The largest piece that one `wgmma` gives."""

OPERAND_NAMES = {
    ir.FLOAT16: "f16",
    ir.BFLOAT16: "bf16",
    ir.FLOAT32: "tf32",
    ir.FLOAT8_E4M3FN: "e4m3",
    ir.FLOAT8_E5M2: "e5m2",
    ir.INT8: "s8",
    ir.UINT8: "u8",
}
ACCUMULATOR_NAMES = {ir.FLOAT32: "f32", ir.FLOAT16: "f16", ir.INT32: "s32"}


def step_depth(dtype: ir.DType) -> int:
    """The elements along K that one instruction takes."""
    return STEP_BITS // dtype.bits


def type_names(product: ir.Matmul) -> tuple[str, str, str]:
    """PTX's names for the types of c, a and b."""
    a, b = (OPERAND_NAMES[operand.buffer.dtype] for operand in (product.a, product.b))
    return ACCUMULATOR_NAMES[product.c.buffer.dtype], a, b


def _warp_rows(shape: tuple[int, ...], run: int, warps: tuple[int, int], threads: int, split: bool) -> FragmentLayout:
    """Four lanes share a row, `run` neighbours each; a thread has two rows, 8 apart, of each group of 16."""
    (rows, columns), (down, across) = shape, warps
    width = columns // across if split else columns
    lanes = Digit(4, 1, run), Digit(8, 0, 1)
    others = Digit(down, 0, ROWS), Digit(across, 1, width) if split else copies(across)
    spare = copies(threads // (WARP * down * across))
    within = Digit(run, 1, 1), Digit(2, 0, 8)
    repeats = Digit(width // (4 * run), 1, 4 * run), Digit(rows // (ROWS * down), 0, ROWS * down)
    return FragmentLayout(shape, (*lanes, *others, spare), (*within, *repeats))


def accumulator_layout(shape: tuple[int, ...], warps: tuple[int, int], threads: int) -> FragmentLayout:
    return _warp_rows(shape, 2, warps, threads, split=True)


def operand_layout(
    shape: tuple[int, ...], dtype: ir.DType, warps: tuple[int, int], threads: int, pairs: bool = False
) -> FragmentLayout:
    """The layout of an A in registers. In pairs, as 16-bit types are, it is the accumulator's, so products chain."""
    return _warp_rows(shape, 2 if pairs else 32 // dtype.bits, warps, threads, split=False)


def with_adjacent_rows(layout: FragmentLayout, down: int, run: int) -> FragmentLayout:
    """A result's or an operand's layout, renumbered so that a thread's rows come in runs of 2, 4 or 8 neighbours.

    The tensor cores do not know which row of a tile they work on, so long as A and C number them alike.
    """
    if run == 1:
        return layout
    tiles = layout.shape[0] // (ROWS * down)
    lanes = layout.threads[0], Digit(8 * down, 0, run)
    others = tuple(digit for digit in layout.threads[1:] if digit.axis != 0)
    within = tuple(Digit(2, 0, 1) if d.axis == 0 else d for d in layout.registers if d.axis != 0 or d.stride == 8)
    repeats = Digit(run // 2, 0, 2), Digit(2 * tiles // run, 0, 8 * down * run)
    return FragmentLayout(layout.shape, (*lanes, *others), (*within, *repeats))


def takes_pairs(product: ir.Matmul) -> bool:
    """Whether a lane gives steps 2t and 2t + 1 along K, as it holds a result, in place of tf32's t and t + 4.

    The order of a sum's terms is free, so long as B is read in the same order. Only `mma.sync` leaves that to us.
    """
    a = product.a.buffer
    return a.dtype is ir.FLOAT32 and a.layout is not None and a.layout.run_along(1) == 2


def warp_grids(shape: tuple[int, ...], threads: int) -> list[tuple[int, int]]:
    """The ways to share a result among warps, down and across. Warps that are left over repeat the others' work."""
    (rows, columns), (count, odd) = shape, divmod(threads, WARP)
    return [
        (down, across)
        for down in range(1, count + 1)
        for across in range(1, count // down + 1)
        if not odd and count % (down * across) == 0 and rows % (ROWS * down) == 0 and columns % (COLUMNS * across) == 0
    ]


def warps_of(layout: FragmentLayout) -> tuple[int, int] | None:
    """The grid of warps for which this is the accumulator's layout, if there is one."""
    shape, threads = layout.shape, layout.thread_count
    grids = warp_grids(shape, threads) if len(shape) == 2 else []
    return next((warps for warps in grids if accumulator_layout(shape, warps, threads) == layout), None)


def in_result_order(layout: FragmentLayout) -> FragmentLayout:
    """An accumulator's layout, if the threads hold what they would of one. That is so for a slice of its columns."""
    shape, threads = layout.shape, layout.thread_count
    results = (
        accumulator_layout(shape, warps, threads) for warps in (warp_grids(shape, threads) if len(shape) == 2 else [])
    )
    return next((each for each in results if each.threads == layout.threads), layout)


def holds_results(layout: FragmentLayout) -> bool:
    """Whether it is that of an accumulator, transposed or not, of whose rows a thread has only a few neighbours."""
    if len(layout.shape) != 2 or warps_of(layout):
        return len(layout.shape) == 2
    turned, threads = layout.transposed(), layout.thread_count
    return any(
        with_adjacent_rows(accumulator_layout(turned.shape, warps, threads), warps[0], run) == turned
        for warps in warp_grids(turned.shape, threads)
        for run in (1, 2, 4)
        if 2 * turned.shape[0] // (ROWS * warps[0]) % run == 0
    )


def wgmma_registers(product: ir.Matmul, warps: tuple[int, int]) -> int:
    """What ptxas wants a thread to have at launch for one `wgmma`, whatever `setmaxnreg` gives it later."""
    operand = 4 if product.a.buffer.scope is ir.Scope.FRAGMENT else 0
    return piece_width(product.c.shape[1] // warps[1]) * product.c.buffer.dtype.bits // 64 + operand + 26


def piece_width(columns: int) -> int:
    """How many of a warpgroup's columns go to one `wgmma`."""
    return max(width for width in range(COLUMNS, WGMMA_COLUMNS + 1, COLUMNS) if columns % width == 0)
