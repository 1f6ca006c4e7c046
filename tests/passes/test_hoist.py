"""Slow operators leave the loops that do not change their operands."""

import pytest

from tegula import ir
from tegula.passes.context import Context
from tegula.passes.hoist import hoist_invariants


@pytest.mark.parametrize("op", ["log", "floordiv"])
@pytest.mark.parametrize("varies", [False, True])
def test_only_an_invariant_is_hoisted(sketch, op, varies):
    with sketch.for_("i", 16) as i:
        operand = sketch.n + i if varies else sketch.n
        value = ir.apply(op, ir.cast(operand, ir.FLOAT32)) if op == "log" else sketch.block_id // operand
        sketch.store(sketch.result.at(0, i), value)
    *before, loop = sketch.after(lambda kernel: hoist_invariants(kernel, Context()))
    inside = {node.op for node in ir.nodes(loop.body[0].value) if isinstance(node, ir.Apply)}
    assert (len(before), op in inside) == ((0, True) if varies else (1, False))
