"""Peeling, checked by running every trip of the resulting loops on the host."""

from functools import partial
from itertools import product

import pytest

from tegula import ir
from tegula.passes.context import Context, Options
from tegula.passes.peel import peel_masks

peel = partial(peel_masks, context=Context())
HIDDEN = float("-inf")
MASKS = {
    "causal": (2, lambda q, k, n, x: ir.select(q >= k, x, HIDDEN)),
    "causal, as a bias": (2, lambda q, k, n, x: ir.select(q < k, HIDDEN, 0.0)),
    "ragged": (2, lambda q, k, n, x: ir.select(k >= n, HIDDEN, x)),
    "window": (3, lambda q, k, n, x: ir.select((q >= k) & (q - k < 11) & (k < n), x, HIDDEN)),
    "window, negated": (3, lambda q, k, n, x: ir.select((k > q) | (k + 11 <= q), HIDDEN, x)),
    "may wrap": (2, lambda q, k, n, x: ir.select(k <= q + (n - 20) * (1 << 27), x, HIDDEN)),
}


def masked_loop(sketch, mask, stages=2, start=0):
    scores = sketch.tile("scores", (2, 4))
    with sketch.for_("first", sketch.n, start=start, step=4, stages=stages) as first:
        sketch.assign(scores, lambda i, j: mask(sketch.block_id * 2 + i, first + j, sketch.n, scores[i, j]))
    return scores


def trips(loops, scores, values):
    """For each trip, the loop's variable, the tile that it computes from ones, and whether it has a mask."""
    for loop in loops:
        (tile,) = loop.body
        value = ir.substitute(tile.body[0].value, {scores[tile.vars]: ir.as_expr(1.0)})
        for first in range(*(ir.value_of(bound, values) for bound in (loop.start, loop.stop, loop.step))):
            points = (dict(zip(tile.vars, at, strict=True)) for at in product(*map(range, tile.shape)))
            yield first, [ir.value_of(value, {**values, loop.var: first, **at}) for at in points], bool(value.vars)


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("start", [0, 3])
def test_the_same_trips_give_the_same_values(sketch, name, start):
    count, mask = MASKS[name]
    scores = masked_loop(sketch, mask, start=start)
    loops = sketch.after(peel)
    assert len(loops) == count
    for n, block in product([0, 1, 4, 9, 23, 37], [0, 2, 9]):
        values = {sketch.n: n, sketch.block_id: block}
        before, after = (list(trips(each, scores, values)) for each in (sketch.finish(), loops))
        assert [trip[:2] for trip in after] == [trip[:2] for trip in before]
        if name != "may wrap":
            assert all(masked == (HIDDEN in tile) for _, tile, masked in after)


def test_a_branch_is_folded_too(sketch):
    scores = sketch.tile("scores", (4,))
    with sketch.for_("step", sketch.n, stages=2) as step, sketch.parallel((4,)) as (j,):
        with sketch.when(step * 4 + j >= sketch.block_id):
            sketch.store(scores.at(j), HIDDEN)
    unmasked, masked = sketch.after(peel)
    assert [isinstance(stmt, ir.If) for stmt in ir.walk(unmasked.body)].count(True) == 0
    assert isinstance(masked.body[0].body[0], ir.If)


@pytest.mark.parametrize(
    ("mask", "stages", "options"),
    [
        (MASKS["causal"][1], 0, Options()),
        (MASKS["causal"][1], 2, Options(peel=False)),
        (lambda q, k, n, x: ir.select(k % 3 < q, x, HIDDEN), 2, Options()),
        (lambda q, k, n, x: ir.select(q < n, x, HIDDEN), 2, Options()),
        (lambda q, k, n, x: ir.select(x < ir.cast(k, ir.FLOAT32), x, HIDDEN), 2, Options()),
    ],
)
def test_other_loops_are_left_alone(sketch, mask, stages, options):
    masked_loop(sketch, mask, stages)
    context = Context(options)
    assert sketch.after(partial(peel_masks, context=context)) == sketch.finish()
    assert not context.remarks
