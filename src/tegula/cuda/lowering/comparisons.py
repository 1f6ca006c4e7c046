"""Make each of a mask's comparisons one instruction: a constant against a 32-bit value that the thread has worked out.

As written, each element adds up its own index first, often in 64 bits, and a C compiler may not reorder those sums.
Neighbours that must all get the same answer, because the bound is a multiple of their number, share one comparison.
"""

from __future__ import annotations

from dataclasses import replace
from math import gcd

from tegula import ir
from tegula.ir.simplify import LinearForm, simplify
from tegula.passes.context import Context
from tegula.passes.facts import slack

_FARTHEST = 1 << 20
_LONGEST_RUN = 16


def against_constants(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """For thread-level code, once nothing more has to be proved from its conditions."""
    unrolled = {stmt.var for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.For) and stmt.unroll}
    done: dict[ir.Expr, ir.Expr] = {}

    def change(root: ir.Expr) -> ir.Expr:
        for node in ir.nodes(root, skip=lambda node: node in done or unrolled.isdisjoint(node.vars)):
            done[node] = _separated(node.with_args(tuple(done.get(arg, arg) for arg in node.args)), unrolled, context)
        return done.get(root, root)

    return replace(kernel, body=ir.map_exprs(kernel.body, change))


def _separated(test: ir.Expr, unrolled: set[ir.Var], context: Context) -> ir.Expr:
    if test.dtype is not ir.BOOL or (form := slack(test)) is None or test.args[0].dtype is ir.UINT64:
        return test
    known, rest = form.split(lambda term, _: term.vars <= unrolled and not term.reads_memory)
    low, high, _ = known.range
    if not known.terms or not rest.terms or not rest.is_exact or not known.range.within(-_FARTHEST, _FARTHEST):
        return test
    if any(not unrolled.isdisjoint(term.vars) or term.dtype is ir.UINT64 for term in rest.terms):
        return test
    own = _summed(known, ir.INT32)
    run = gcd(_LONGEST_RUN, *(context.known_multiple(term, _LONGEST_RUN) * n for term, n in rest.terms.items()))
    if shared := known.range.multiple % run != 0:
        odd = rest.constant % run
        own, low = ((own + odd) & -run) - odd, low - run
    if rest.range.within(*ir.INT32.limits):
        bound = _summed(rest, ir.INT32)
    elif shared or test.args[0].dtype.bits == 64:
        bound = ir.cast(ir.minimum(ir.maximum(_summed(rest, ir.INT64), -high - 1), -low), ir.INT32)
    else:
        return test
    # Once the loops are unrolled, these settle the elements that all threads keep, and those that none does.
    (least, most, _), holds = bound.range, -own <= bound
    holds = (-own <= most) & holds if -low > most else holds
    return (-own <= least) | holds if -high <= least else holds


def _summed(form: LinearForm, dtype: ir.DType) -> ir.Expr:
    terms = (ir.cast(term, dtype) * ir.Const(factor, dtype) for term, factor in form.terms.items())
    return simplify(sum(terms, ir.Const(form.constant, dtype)))
