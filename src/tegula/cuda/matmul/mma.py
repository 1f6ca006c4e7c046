"""Products by `mma.sync`: each warp loads its operands into registers, one step along K at a time."""

from __future__ import annotations

from tegula import ir
from tegula.cuda.frame import Frame
from tegula.cuda.matmul import shapes
from tegula.cuda.matmul.shapes import COLUMNS, ROWS
from tegula.cuda.matmul.terms import add_terms, in_parts
from tegula.cuda.matmul.tiling import runs_along_rows, starts_at_multiple
from tegula.hardware.devices import WARP

Offsets = tuple[ir.Expr, ir.Expr]


def lower_mma(frame: Frame, product: ir.Matmul) -> None:
    b, a, c = frame.b, product.a, product.c
    (rows, columns), (down, across) = c.shape, product.warps
    depth, total = shapes.step_depth(a.buffer.dtype), frame.registers(c.buffer)
    tiles_m, tiles_n, steps = rows // (ROWS * down), columns // (COLUMNS * across), a.shape[1] // depth
    warp = frame.thread // WARP
    first_row, first_column = warp % down * ROWS, warp // down % across * (tiles_n * COLUMNS)
    # Operands are made of 8 x 16-byte matrices, one register each: A has four, and each piece of B two.
    half = depth // 2
    together = 2 if tiles_n % 2 == 0 else 1

    with b.when(~product.accumulate), b.unrolled("r", total.size) as r:
        b.store(total.at(r), 0)
    # A product of bfloat16 parts is twice as deep as one of tf32, and so takes two steps at once.
    span, pairs = 2 if product.bf16 else 1, shapes.takes_pairs(product)
    names = ("f32", "bf16", "bf16") if product.bf16 else shapes.type_names(product)
    kind = (f"m{ROWS}n{COLUMNS}k{span * depth}", *names, int(product.may_saturate))
    as_held = a.buffer.scope is ir.Scope.FRAGMENT and not pairs and product.tf32 != 3
    with b.unrolled("k", steps // span) as k:
        left = b.allocate(f"{a.buffer.name}_piece", a.buffer.dtype, (span * tiles_m * half,))
        for s in range(0 if as_held else span):
            with b.unrolled("m", tiles_m) as m:
                first, step = (s * tiles_m + m) * half, k * span + s
                if a.buffer.scope is ir.Scope.SHARED:
                    corner = first_row + m * (ROWS * down), step * depth
                    _load_matrices(frame, a, left.at(first), corner, 4, down_first=True)
                else:
                    with b.unrolled("r", half) as r:
                        place = (m * steps + step) * half + (r % 2 * 2 + r // 2 if pairs else r)
                        b.store(left.at(first + r), frame.registers(a.buffer)[place])
        lefts = in_parts(b, product, left)
        right = b.allocate(f"{product.b.buffer.name}_piece", product.b.buffer.dtype, (span * together * half // 2,))
        with b.unrolled("n", tiles_n // together) as n:
            for s in range(span):
                corner = first_column + n * (together * COLUMNS), (k * span + s) * depth
                to = right.at(s * together * half // 2)
                _load_matrices(frame, product.b.transposed(), to, corner, 2 * together, False, pairs)
            rights = in_parts(b, product, right)
            with b.unrolled("m", tiles_m) as m, b.unrolled("side", together) as side:
                own = [part.at(m * (span * half)) for part in lefts]
                own = [frame.registers(a.buffer).at((m * steps + k) * half)] if as_held else own
                other = [part.at(side * (span * half // 2)) for part in rights]
                add_terms(b, product, total.at((m * tiles_n + n * together + side) * 4), own, other, kind)


def _load_matrices(
    frame: Frame, operand: ir.Region, to: ir.Address, corner: Offsets, count: int, down_first: bool, pairs: bool = False
) -> None:
    """Load `count` matrices of an (M or N, K) operand, which lie two by two from `corner`, into registers."""
    b, lane, buffer = frame.b, frame.thread % WARP, operand.buffer
    per_row = 128 // buffer.dtype.bits

    def place(matrix: ir.Expr, row: ir.Expr | int, k: ir.Expr | int) -> ir.Address:
        below, beside = (matrix % 2, matrix // 2) if down_first else (matrix // 2, matrix % 2)
        indices = operand.at(corner[0] + below * 8 + row, corner[1] + beside * per_row + k).args
        return (
            frame.flat(buffer).at(buffer.tiling.offset(buffer.extents, indices))
            if buffer.tiling
            else buffer.at(*indices)
        )

    if pairs:
        with b.unrolled("matrix", count) as matrix:
            value = place(matrix // 2 * 2, lane // 4, lane % 4 * 2 + matrix % 2).load
            b.store(to.buffer.at(to.args[0] + matrix), value)
        return
    aligned = buffer.extents[-1] % per_row == buffer.offset.range.multiple % per_row == 0
    k_major = runs_along_rows(operand)
    if aligned and starts_at_multiple(operand, -1, per_row) and (k_major or buffer.dtype.bits == 16):
        within = (lane % 8, 0) if k_major else (0, lane % 8)
        b.call("ldmatrix", to, place(lane // 8 % count, *within), params=(count, int(not k_major)))
        return
    run = per_row // 4
    with b.unrolled("matrix", count) as matrix, b.unrolled("e", run) as e:
        b.store(to.buffer.at(to.args[0] + matrix * run + e), place(matrix, lane // 4, lane % 4 * run + e).load)
