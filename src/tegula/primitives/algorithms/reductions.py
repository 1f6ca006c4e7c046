"""Reductions of an array, and of its segments."""

from typing import Any

from tegula.primitives.block.scan import block_scan
from tegula.primitives.block.tile import Block, blocks, sweep, sweepers
from tegula.primitives.elements import Element, Records, Scalar, T, Value, Variable, macro
from tegula.primitives.formulas import Function
from tegula.primitives.inputs import Array, PolicyChoice, operator_for, segment_offsets, take
from tegula.primitives.operations import Operation
from tegula.primitives.programs import as_list, output, parameter, program, results, seed
from tegula.tuning.policies import Policy


@macro
def _block_total(block: Block, op: Operation, x: Records, start: Scalar, stop: Scalar, **how: Any) -> Value:
    monoid = op.monoid
    own, in_tile = Variable("own", monoid.dtypes, monoid.identity), Variable("in_tile", monoid.dtypes, monoid.identity)

    def include(element: Value) -> None:
        in_tile.value = monoid.combine(in_tile.value, op.lift(element))

    def carry() -> None:  # a long sum of floats rounds less in two steps
        own.value, in_tile.value = monoid.combine(own.value, in_tile.value), monoid.identity

    sweep(block, x, start, stop, include, after_tile=carry, **how)
    return block_scan(block, monoid, lambda item: own.value).total


@program
def parts_program(policy: Policy, index: str, element: Element, op: Operation) -> Any:
    """Gives each block's total, as an array for each field."""
    n = T.dynamic("n", index)
    x, parts = parameter("x", element, n), sweepers(n, policy)
    fields = [output("partial", Element(dtype), parts) for dtype in op.monoid.dtypes]
    with blocks(parts, policy) as block:
        total = _block_total(block, op, x, 0, n, share=(block.index, parts), aligned=True)
        if block.thread == 0:
            for field, value in zip(fields, total, strict=True):
                field[block.index] = (value,)
    return results(*fields)


@program
def total_program(policy: Policy, op: Operation) -> Any:
    """Combines the blocks' totals. As a program of its own, it is prepared while the first one runs."""
    parts, monoid = T.dynamic("parts"), op.monoid
    fields = [parameter(f"partial_{place}", Element(dtype), parts) for place, dtype in enumerate(monoid.dtypes)]
    first, out = seed(op), output("out", op.result, None)
    with blocks(1, policy) as block:
        own = Variable("own", monoid.dtypes, monoid.identity)
        for part in block.spread(parts):
            own.value = monoid.combine(own.value, tuple(field[part][0] for field in fields))
        total = block_scan(block, monoid, lambda item: own.value).total
        if block.thread == 0:
            out[0] = op.lower(monoid.combine(first, total))
    return out.whole


def reduce(
    x: Array, op: str | Function = "sum", *, initial: Any = None, dtype: Any = None, policy: PolicyChoice = None
) -> Array:
    """Combine all elements into one, with an operator that is associative and commutative."""
    given = take("x", x)
    found, start = operator_for(op, given, initial, dtype, "" if given.length else "reducing no elements")
    chosen = given.policy("reduce", policy, type_size=given.size)
    parts = parts_program(chosen, given.index, given.element, found)(given.data)
    return total_program(chosen, found)(*as_list(parts), *start)


@program
def segmented_reduce_program(policy: Policy, index: str, element: Element, op: Operation) -> Any:
    bounds = T.dynamic("bounds")
    x, offsets = parameter("x", element, T.dynamic("n", index)), parameter("offsets", Element(index), bounds)
    first, out = seed(op), output("out", op.result, T.max(bounds - 1, 0))
    with blocks(T.max(bounds - 1, 0), policy) as block:
        total = _block_total(block, op, x, *offsets[block.index], *offsets[block.index + 1])
        if block.thread == 0:
            out[block.index] = op.lower(op.monoid.combine(first, total))
    return out.whole


def segmented_reduce(
    x: Array,
    offsets: Any,
    op: str | Function = "sum",
    *,
    initial: Any = None,
    dtype: Any = None,
    policy: PolicyChoice = None,
) -> Array:
    """`reduce` each segment `x[offsets[i] : offsets[i + 1]]`."""
    given = take("x", x)
    bounds = segment_offsets(offsets, given)
    found, start = operator_for(op, given, initial, dtype, "an empty segment" * bool((bounds[1:] == bounds[:-1]).any()))
    chosen = given.policy("segmented_reduce", policy, type_size=given.size)
    run = segmented_reduce_program(chosen, given.index, given.element, found)
    return run(given.data, given.upload(bounds.astype(given.index)), *start)
