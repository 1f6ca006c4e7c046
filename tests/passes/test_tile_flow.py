"""Splitting, fusing and merging tiles, each beside a twin that must be left alone."""

import pytest

from tegula import ir
from tegula.passes.coalesce import coalesce_copies
from tegula.passes.fusion import fuse_elementwise
from tegula.passes.live_ranges import split_live_ranges
from tegula.passes.products import fold_additions, fold_zero_fills


def tiles(block):
    return [buffer.name for buffer in ir.buffers(block) if buffer.scope is not ir.Scope.GLOBAL]


def kinds(block):
    return [type(stmt).__name__ for stmt in block]


@pytest.mark.parametrize("scope", [ir.Scope.FRAGMENT, ir.Scope.SHARED])
@pytest.mark.parametrize(("rows", "ranges"), [(16, 2), (15, 1)])
def test_only_a_whole_overwrite_starts_a_range(sketch, scope, rows, ranges):
    tile = sketch.loaded("tile", scope=scope)
    sketch.keep(tile)
    sketch.fill(ir.Region(tile.at(0, 0), (rows, 16), (0, 1)), 1.0)
    sketch.keep(tile)
    assert len(tiles(sketch.after(split_live_ranges))) == ranges


@pytest.mark.parametrize(("read_after", "ranges"), [(False, 2), (True, 1)])
def test_a_loop_may_run_no_trip(sketch, read_after, ranges):
    tile = sketch.loaded("tile")
    sketch.keep(tile)
    with sketch.for_("step", sketch.n):
        sketch.fill(tile.region, 1.0)
        sketch.keep(tile)
    if read_after:
        sketch.keep(tile)
    assert len(tiles(sketch.after(split_live_ranges))) == ranges


def test_a_buffer_whose_address_is_passed_on_is_not_split(sketch):
    tile = sketch.loaded("tile", scope=ir.Scope.SHARED)
    sketch.let("pointer", tile.at(0, 0))
    sketch.fill(tile.region, 1.0)
    sketch.keep(tile)
    assert tiles(sketch.after(split_live_ranges)) == ["tile"]


@pytest.mark.parametrize("obstacle", [None, "write", "loop", "broadcast", "second reader", "transposed update"])
def test_a_single_use_is_fused_unless_something_is_in_the_way(sketch, obstacle):
    x = sketch.loaded("x")
    if obstacle == "broadcast":
        middle = sketch.assign(sketch.tile("middle", (16,)), lambda i: ir.apply("exp", x[i, 0]))
    else:
        middle = sketch.assign(sketch.tile("middle"), lambda i, j: ir.apply("exp", x[j, i]))
    if obstacle == "write":
        sketch.fill(x.region, 0.0)
    y = x if obstacle == "transposed update" else sketch.tile("y")
    with sketch.for_("step", sketch.n) if obstacle == "loop" else sketch.when(ir.TRUE):
        sketch.assign(y, lambda i, j: (middle[i] if obstacle == "broadcast" else middle[i, j]) + 1.0)
    sketch.keep(middle if obstacle == "second reader" else y)
    assert ("middle" in tiles(sketch.after(fuse_elementwise))) == (obstacle is not None)


@pytest.mark.parametrize("obstacle", [None, "old value read", "transposed"])
def test_a_carried_tile_is_updated_in_place(sketch, obstacle):
    a, total, new = sketch.loaded("a"), sketch.loaded("total"), sketch.tile("new")
    with sketch.for_("step", sketch.n):
        sketch.assign(new, lambda i, j: (total[j, i] if obstacle == "transposed" else total[i, j]) * 2.0)
        sketch.emit(ir.Matmul(a.region, a.region, new.region))
        if obstacle == "old value read":
            sketch.keep(total)
        sketch.assign(total, lambda i, j: new[i, j])
    sketch.keep(total)
    body = sketch.after(coalesce_copies)
    assert (kinds(body[2].body) == ["Parallel", "Matmul"]) == (obstacle is None)
    assert len(tiles(body)) == (3 if obstacle else 2)


def test_tiles_that_swap_stay_apart(sketch):
    a, b, spare = sketch.loaded("a"), sketch.loaded("b"), sketch.tile("spare")
    with sketch.for_("step", sketch.n):
        sketch.emit(ir.Copy(a.region, spare.region), ir.Copy(b.region, a.region), ir.Copy(spare.region, b.region))
    sketch.keep(a)
    assert kinds(sketch.after(coalesce_copies)[2].body) == ["Copy"] * 3


@pytest.mark.parametrize(("dtype", "folded"), [(ir.FLOAT16, True), (ir.FLOAT8_E4M3FN, False)])
def test_a_running_sum_moves_into_the_product(sketch, dtype, folded):
    a, total, product = sketch.loaded("a", dtype=dtype), sketch.loaded("total"), sketch.tile("product")
    with sketch.for_("step", sketch.n):
        sketch.emit(ir.Matmul(a.region, a.region, product.region, ir.FALSE))
        sketch.assign(total, lambda i, j: total[i, j] * 0.5 + product[i, j])
    sketch.keep(total)
    loop = sketch.after(fold_additions, coalesce_copies)[2]
    assert kinds(loop.body) == (["Parallel", "Matmul"] if folded else ["Matmul", "Parallel"])


@pytest.mark.parametrize("obstacle", [None, "not zero", "read first", "operand", "break"])
def test_a_zero_fill_moves_into_the_product(sketch, obstacle):
    a, c = sketch.loaded("a"), sketch.tile("c")
    with sketch.for_("step", sketch.n):
        sketch.fill(c.region, 1.0 if obstacle == "not zero" else 0.0)
        if obstacle == "read first":
            sketch.keep(c)
        with sketch.when(sketch.n > 4 if obstacle == "break" else ir.FALSE):
            sketch.emit(ir.Break())
        sketch.emit(ir.Matmul((c if obstacle == "operand" else a).region, a.region, c.region))
    sketch.keep(c)
    body = sketch.after(fold_zero_fills)[1].body
    assert ("Parallel" in kinds(body), body[-1].accumulate) == ((True, ir.TRUE) if obstacle else (False, ir.FALSE))
