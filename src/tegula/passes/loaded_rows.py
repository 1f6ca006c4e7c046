"""Tiles whose first row comes from memory, as in block-sparse attention.

No guard can bound such a row. But an offset that wraps at 32 bits is undefined, so if any element of the tile is
accessed, `row * stride` fits in them. The row is worked out in the program's own arithmetic and clamped to that range,
which changes no access that is made. From there the address is affine, and has bounds.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd

from tegula import ir
from tegula.passes.arithmetic import Arithmetic
from tegula.passes.polynomial import Polynomial

_LARGEST = ir.INT32.limits[1]
_LEAST_STRIDE = 8
_LAST_ROW = 1 << 29
"""Past every row that the least stride allows, with room left in a tensor map's 31 bits for those before zero."""


@dataclass(frozen=True)
class _Row:
    loose: Polynomial
    """The part of its number that has no bounds."""
    clamped: Polynomial
    least: Polynomial


def bound_loaded_rows(
    offset: ir.Expr, mask: ir.Expr, tile: dict[ir.Var, int], arithmetic: Arithmetic
) -> tuple[ir.Expr, ir.Expr]:
    """An equal offset and mask in 64 bits with the row clamped, or else the two as they are."""
    for node in ir.nodes(offset):
        match node:
            case ir.Apply("cast", (narrow,)) if narrow.dtype is ir.INT32 and not narrow.vars.isdisjoint(tile):
                loose, rest = arithmetic.split_loose(narrow)
                if node.dtype is ir.INT64 and loose and (found := _find_row(loose, rest, tile, arithmetic)):
                    row, stride = found
                    bounds = [_bound(condition, row, arithmetic) for condition in ir.conjuncts(mask)]
                    if len(kept := [bound for bound in bounds if bound is not None]) == len(bounds):
                        wide = arithmetic.expr(row.clamped * stride + rest, ir.INT64)
                        return ir.substitute(offset, {node: wide}), ir.all_of(kept)
                elif loose and mask is ir.TRUE and (piece := _as_piece(narrow, tile, arithmetic)) is not None:
                    return ir.substitute(offset, {node: ir.cast(piece, node.dtype)}), mask
    return offset, mask


def _as_piece(narrow: ir.Expr, tile: dict[ir.Var, int], arithmetic: Arithmetic) -> ir.Expr | None:
    """A vector that starts at a multiple of its length cannot wrap, and is a row of a matrix of that width."""
    within, rest = arithmetic.residue(narrow).split(lambda monomial, _: any(a.vars & tile.keys() for a in monomial))
    start = arithmetic.expr(rest, ir.INT32)
    width = gcd(start.range.multiple, _LAST_ROW)
    if width < _LEAST_STRIDE or not arithmetic.within(within, 0, width - 1):
        return None
    return ir.cast(start // width, ir.INT64) * width + arithmetic.expr(within, ir.INT64)


def _find_row(
    loose: Polynomial, rest: Polynomial, tile: dict[ir.Var, int], arithmetic: Arithmetic
) -> tuple[_Row, Polynomial] | None:
    """The row and the stride, if the loose part of an offset moves along one of the tile's axes."""
    context = arithmetic.context
    if not all(atom.vars.isdisjoint(tile) for atom in loose.atoms):
        return None
    for monomial, stride in rest.grouped(lambda atom: atom in tile).items():
        if len(monomial) != 1 or (number := loose.quotient(stride)) is None:
            continue
        step = arithmetic.expr(stride, ir.INT64)
        if context.assume((step >= _LEAST_STRIDE) & (step <= _LARGEST)) and arithmetic.within(rest, -_LARGEST):
            least = ir.cast(ir.Const(_LARGEST, ir.INT64) // step, ir.INT32) * -1 - 1
            clamped = ir.minimum(ir.maximum(arithmetic.expr(number, ir.INT32), least), _LAST_ROW)
            return _Row(number, Polynomial.of(clamped), Polynomial.of(least)), stride
    return None


def _bound(condition: ir.Expr, row: _Row, arithmetic: Arithmetic) -> ir.Expr | None:
    """One part of a mask, over the clamped row. None unless it leaves out all that it did."""
    if not (isinstance(condition, ir.Apply) and condition.op in ("lt", "le") and condition.args[0].dtype.is_integer):
        return condition
    (lesser_loose, lesser), (greater_loose, greater) = map(arithmetic.split_loose, condition.args)
    if not lesser_loose and not greater_loose:
        return condition
    if not (arithmetic.within(lesser, 0, _LAST_ROW - 1) and arithmetic.within(greater, 0, _LAST_ROW - 1)):
        return None
    if lesser_loose == row.loose and not greater_loose:
        lesser += row.clamped
    elif greater_loose == row.loose and not lesser_loose and arithmetic.within(-row.least - greater, 1):
        greater += row.clamped
    else:
        return None
    return ir.apply(condition.op, arithmetic.expr(lesser, ir.INT64), arithmetic.expr(greater, ir.INT64))
