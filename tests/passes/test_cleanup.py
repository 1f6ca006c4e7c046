from tegula import ir
from tegula.passes.cleanup import clean


def kinds(block):
    return [type(stmt).__name__ for stmt in ir.walk(block)]


def test_pure_lets_and_local_scalars_are_propagated(sketch):
    row = sketch.allocate("row", ir.INT32)
    sketch.store(row.at(), sketch.let("twice", sketch.block_id * 2))
    sketch.store(sketch.result.at(row[()] - sketch.block_id, 0), 1.0)
    (store,) = sketch.after(clean)
    assert store.target is sketch.result.at(sketch.block_id, 0)


def test_a_loaded_value_stays_fixed_in_time(sketch):
    old = sketch.allocate("old", ir.FLOAT32)
    sketch.store(old.at(), sketch.result[0, 0])
    sketch.store(sketch.result.at(0, 0), 1.0)
    sketch.store(sketch.result.at(0, 1), old[()])
    first, _, last = sketch.after(clean)
    assert first.value is sketch.result[0, 0]
    assert last.value is first.var


def test_a_scalar_that_a_loop_changes_is_not_propagated(sketch):
    count = sketch.allocate("count", ir.INT32)
    sketch.store(count.at(), 0)
    with sketch.while_(count[()] < sketch.n):
        sketch.store(count.at(), count[()] + 1)
    sketch.store(sketch.result.at(count[()], 0), 1.0)
    assert ir.block_text(sketch.after(clean)) == ir.block_text(sketch.finish())


def test_a_scalar_whose_address_is_passed_on_is_not_propagated(sketch):
    cell = sketch.allocate("cell", ir.INT32)
    pointer = sketch.let("pointer", cell.at())
    sketch.store(cell.at(), 0)
    sketch.emit(ir.Extern("change", (pointer,)))
    sketch.store(sketch.result.at(cell[()], 0), 1.0)
    assert sketch.after(clean)[-1].target.args[0] is cell[()]


def test_a_let_that_promises_a_range_stays(sketch):
    promised = ir.Var("promised", ir.INT32, ir.Range(0, 1024, 16))
    sketch.emit(ir.Let(promised, sketch.n))
    sketch.store(sketch.result.at(promised, 0), 1.0)
    assert kinds(sketch.after(clean)) == ["Let", "Store"]


def test_settled_control_flow_is_folded(sketch):
    with sketch.if_(sketch.n < 0):
        sketch.store(sketch.result.at(0, 0), 1.0)
    with sketch.else_(), sketch.for_("once", sketch.block_id + 1, start=sketch.block_id) as once:
        sketch.store(sketch.result.at(once, 1), 2.0)
    with sketch.for_("never", 0):
        sketch.store(sketch.result.at(0, 2), 3.0)
    (store,) = sketch.after(clean)
    assert store.target is sketch.result.at(sketch.block_id, 1)


def test_a_single_trip_that_breaks_stays_a_loop(sketch):
    with sketch.for_("once", 1):
        with sketch.when(sketch.n > 4):
            sketch.emit(ir.Break())
        sketch.store(sketch.result.at(0, 0), 1.0)
    assert kinds(sketch.after(clean)) == ["For", "If", "Break", "Store"]


def test_only_unread_tiles_are_dropped(sketch):
    kept, dead = sketch.loaded("kept"), sketch.loaded("dead")
    with sketch.for_("step", sketch.n):
        sketch.emit(ir.Matmul(kept.region, kept.region, dead.region))
    sketch.keep(kept)
    assert kinds(sketch.after(clean)) == ["Copy", "Copy"]
