from dataclasses import replace

from tegula import ir
from tegula.passes.bounds import guard_bounds, in_bounds


def test_only_unproved_bounds_are_checked(sketch):
    assert in_bounds(sketch.source[sketch.block_id, sketch.thread % 16]) is (sketch.block_id < sketch.n)
    assert len(ir.conjuncts(in_bounds(sketch.source[sketch.block_id - 1, sketch.thread]))) == 3
    assert in_bounds(ir.tensor("pointer", ir.FLOAT32, (ir.UNBOUNDED,))[sketch.block_id - 1]) is ir.TRUE


def test_a_load_gives_the_fill_and_a_store_is_dropped(sketch):
    row, source = sketch.block_id, replace(sketch.source, fill=ir.Const(7.0, ir.FLOAT32))
    sketch.store(sketch.result.at(row, 0), source[row, 0] + source[row + 1, 0])
    (branch,) = sketch.after(guard_bounds)
    assert branch.condition is (row < sketch.n)
    assert branch.then[0].value is source[row, 0] + ir.select(row + 1 < sketch.n, source[row + 1, 0], 7.0)


def test_loops_branches_and_selects_prove_bounds(sketch):
    with sketch.for_("row", sketch.n) as row:
        sketch.store(sketch.result.at(row, 0), ir.select(row < 1, 0.0, sketch.source[row - 1, 0]))
    with sketch.when(sketch.block_id + 2 <= sketch.n):
        sketch.store(sketch.result.at(sketch.block_id + 1, 0), sketch.source[sketch.block_id, 0])
    assert ir.block_text(sketch.after(guard_bounds)) == ir.block_text(sketch.finish())


def test_a_load_that_is_also_used_outside_its_select_is_guarded(sketch):
    load = sketch.source[sketch.block_id, 0]
    value = sketch.let("value", ir.select(sketch.block_id < sketch.n, load, 1.0) + load)
    assert value.dtype is ir.FLOAT32
    assert sketch.after(guard_bounds)[0].value.args[1] is ir.select(sketch.block_id < sketch.n, load, 0.0)


def test_a_condition_on_memory_proves_nothing_about_later_statements(sketch):
    row = sketch.allocate("row", ir.INT32)
    with sketch.when((row[()] >= 0) & (row[()] < sketch.n)):
        sketch.store(row.at(), row[()] + 1)
        sketch.store(sketch.result.at(row[()], 0), 1.0)
    assert isinstance(sketch.after(guard_bounds)[0].then[1], ir.If)


def test_an_atomic_is_masked_and_an_address_for_a_call_is_not(sketch):
    place = sketch.result.at(sketch.block_id, 0)
    sketch.emit(ir.Atomic("add", place, (ir.as_expr(1.0),)))
    sketch.call("zero", place, params=(4,))
    atomic, call = sketch.after(guard_bounds)
    assert atomic.mask is (sketch.block_id < sketch.n)
    assert call.args == (place,)
