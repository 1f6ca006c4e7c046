"""Prefixes of an array, of its segments, and of its runs of equal keys."""

from collections.abc import Callable
from typing import Any

from tegula.primitives.block.chain import chained_over
from tegula.primitives.block.tile import Tile, each, fill
from tegula.primitives.elements import Element, Records, Scalar, T, Value, choose, macro
from tegula.primitives.formulas import Function, same
from tegula.primitives.inputs import Array, Input, Pairs, PolicyChoice, operator_for, segment_offsets, take
from tegula.primitives.operations import Operation
from tegula.primitives.programs import output, parameter, program, seed
from tegula.tuning.policies import Policy

Test = Callable[[Scalar], Scalar]
"""Says something of one of the thread's items."""


def _operator(op: str | Function, of: Input, exclusive: bool, initial: Any, dtype: Any) -> tuple[Operation, Value]:
    return operator_for(op, of, initial, dtype, "an exclusive scan" if exclusive else "")


@program
def scan_program(policy: Policy, index: str, element: Element, op: Operation, exclusive: bool) -> Any:
    n = T.dynamic("n", index)
    x, first, out = parameter("x", element, n), seed(op), output("out", op.result, n)
    with chained_over(policy, op.monoid, n, [x]) as (chain, tile):
        held, made = tile.load(x), tile.empty("made", op.result)

        def record(item: Scalar, before: Value, through: Value) -> None:
            made[item] = op.lower(before if exclusive else through)

        chain.scan(tile, lambda item: op.lift(held[item]), first, record)
        tile.store(made, out)
    return out.whole


def scan(
    x: Array,
    op: str | Function = "sum",
    exclusive: bool = False,
    *,
    initial: Any = None,
    dtype: Any = None,
    policy: PolicyChoice = None,
) -> Array:
    """For each element, all up to it combined in order by an associative operator; if `exclusive`, all before it."""
    given = take("x", x)
    found, start = _operator(op, given, exclusive, initial, dtype)
    chosen = given.policy("scan", policy, type_size=max(given.size, found.result.size))
    return scan_program(chosen, given.index, given.element, found, bool(exclusive))(given.data, *start)


def run_edges(tile: Tile, keys: Records, held: Records, step: int) -> Test:
    """Whether a loaded item is the first (`step` -1) or the last (1) of a run of equal keys."""
    beside, end = tile.neighbours(held, keys, step), 0 if step < 0 else tile.stop - 1
    return lambda item: tile.holds(item) & ((tile.position(item) == end) | ~same(held[item], beside[item]))


@macro
def _scan_segments(
    policy: Policy, n: Scalar, x: Records, op: Operation, exclusive: bool, find_heads: Callable[[Tile], Test]
) -> Any:
    first, out, monoid = seed(op), output("out", op.result, n), op.monoid
    with chained_over(policy, monoid.segmented(n.dtype), n, [x]) as (chain, tile):
        held, is_head, made = tile.load(x), find_heads(tile), tile.empty("made", op.result)

        def record(item: Scalar, before: Value, through: Value) -> None:
            own = choose(is_head(item), monoid.identity, before[1:]) if exclusive else through[1:]
            made[item] = op.lower(monoid.combine(first, own))

        chain.scan(tile, lambda item: (is_head(item), *op.lift(held[item])), chain.monoid.identity, record)
        tile.store(made, out)
    return out.whole


@program
def segmented_scan_program(policy: Policy, index: str, element: Element, op: Operation, exclusive: bool) -> Any:
    n, segments = T.dynamic("n", index), T.dynamic("segments")
    x, starts = parameter("x", element, n), parameter("starts", Element(index), segments)
    heads = output("heads", Element("uint8"), n)
    fill(heads.flat, n, 0)
    each(segments, lambda segment: heads.flat.__setitem__(starts[segment][0], 1))

    def find_heads(tile: Tile) -> Test:
        marks = tile.load(heads)
        return lambda item: marks[item][0] != 0

    return _scan_segments(policy, n, x, op, exclusive, find_heads)


def segmented_scan(
    x: Array,
    offsets: Any,
    op: str | Function = "sum",
    exclusive: bool = False,
    *,
    initial: Any = None,
    dtype: Any = None,
    policy: PolicyChoice = None,
) -> Array:
    """`scan` each segment `x[offsets[i] : offsets[i + 1]]`."""
    given = take("x", x)
    bounds = segment_offsets(offsets, given)
    starts = bounds[:-1][bounds[:-1] < bounds[1:]].astype(given.index)
    found, start = _operator(op, given, exclusive, initial, dtype)
    chosen = given.policy("segmented_scan", policy, type_size=max(given.size, found.result.size))
    run = segmented_scan_program(chosen, given.index, given.element, found, bool(exclusive))
    return run(given.data, given.upload(starts), *start)


@program
def scan_by_key_program(
    policy: Policy, index: str, key: Element, value: Element, op: Operation, exclusive: bool
) -> Any:
    n = T.dynamic("n", index)
    keys, values = parameter("keys", key, n), parameter("values", value, n)
    return _scan_segments(policy, n, values, op, exclusive, lambda tile: run_edges(tile, keys, tile.load(keys), -1))


def scan_by_key(
    keys: Array,
    values: Array,
    op: str | Function = "sum",
    exclusive: bool = False,
    *,
    initial: Any = None,
    dtype: Any = None,
    policy: PolicyChoice = None,
) -> Array:
    """`scan` the values of each run of equal consecutive keys."""
    given = take("keys", keys)
    scanned = given.beside("values", values)
    found, start = _operator(op, scanned, exclusive, initial, dtype)
    chosen = given.policy("scan_by_key", policy, key_size=given.size, accum_size=found.result.size)
    run = scan_by_key_program(chosen, *Pairs(given, scanned).types, found, bool(exclusive))
    return run(given.data, scanned.data, *start)
