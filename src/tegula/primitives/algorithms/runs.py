"""Algorithms that give one result for each run of equal consecutive keys."""

from typing import Any

from tegula.primitives.algorithms.scans import run_edges
from tegula.primitives.block.chain import chained_over
from tegula.primitives.elements import Element, Scalar, T, Value
from tegula.primitives.formulas import Function
from tegula.primitives.inputs import Array, Pairs, PolicyChoice, operator_for, take
from tegula.primitives.operations import Operation, counting, operation
from tegula.primitives.programs import output, parameter, program, results
from tegula.tuning.policies import Policy

_INT64 = Element("int64")


def _trimmed(keys: Array, values: Array, count: Array) -> tuple[Array, Array]:
    length = int(count)
    return keys[:length], values[:length]


@program
def reduce_by_key_program(policy: Policy, index: str, key: Element, value: Element | None, op: Operation) -> Any:
    """Without values, each key has a value of one."""
    n = T.dynamic("n", index)
    keys, values = parameter("keys", key, n), value and parameter("values", value, n)
    unique, totals = output("unique", key, n), output("totals", op.result, n)
    count = output("count", _INT64, None)
    with chained_over(policy, op.monoid.segmented(index), n, [keys, values] if values else [keys]) as (chain, tile):
        held, terms = tile.load(keys), values and tile.load(values)
        is_head, is_tail = run_edges(tile, keys, held, -1), run_edges(tile, keys, held, 1)

        def term(item: Scalar) -> Value:
            return (is_head(item), *op.lift(terms[item] if terms else (1,)))

        def record(item: Scalar, before: Value, through: Value) -> None:
            if is_head(item):
                unique[before[0]] = held[item]
            if is_tail(item):
                totals[through[0] - 1] = op.lower(through[1:])

        chain.report(count, chain.scan(tile, term, chain.monoid.identity, record)[:1])
    return results(unique, totals, count)


def reduce_by_key(
    keys: Array, values: Array, op: str | Function = "sum", *, dtype: Any = None, policy: PolicyChoice = None
) -> tuple[Array, Array]:
    """The first key of each run of equal consecutive keys, and its values combined in order."""
    given = take("keys", keys)
    reduced = given.beside("values", values)
    found, _ = operator_for(op, reduced, None, dtype)
    chosen = given.policy("reduce_by_key", policy, key_size=given.size, accum_size=found.result.size)
    return _trimmed(*reduce_by_key_program(chosen, *Pairs(given, reduced).types, found)(given.data, reduced.data))


def rle_encode(x: Array, *, policy: PolicyChoice = None) -> tuple[Array, Array]:
    """The value and the length of each run of equal consecutive elements."""
    given = take("x", x)
    chosen = given.policy("rle_encode", policy, item_size=given.size)
    return _trimmed(
        *reduce_by_key_program(chosen, given.index, given.element, None, operation("sum", _INT64))(given.data)
    )


@program
def non_trivial_runs_program(policy: Policy, index: str, element: Element) -> Any:
    n = T.dynamic("n", index)
    x = parameter("x", element, n)
    starts, lengths = output("starts", _INT64, n // 2), output("lengths", _INT64, n // 2)
    count = output("count", _INT64, None)
    with chained_over(policy, counting(index).segmented(index), n, [x]) as (chain, tile):
        held = tile.load(x)
        is_head, is_tail = run_edges(tile, x, held, -1), run_edges(tile, x, held, 1)

        def record(item: Scalar, before: Value, through: Value) -> None:
            if is_tail(item) and not is_head(item):
                starts[through[0] - 1], lengths[through[0] - 1] = (tile.position(item) + 1 - through[1],), through[1:]

        so_far = chain.scan(tile, lambda item: (is_head(item) & ~is_tail(item), 1), chain.monoid.identity, record)
        chain.report(count, so_far[:1])
    return results(starts, lengths, count)


def rle_non_trivial_runs(x: Array, *, policy: PolicyChoice = None) -> tuple[Array, Array]:
    """The offset and the length of each run of two or more equal consecutive elements."""
    given = take("x", x)
    chosen = given.policy("rle_non_trivial_runs", policy, item_size=given.size)
    return _trimmed(*non_trivial_runs_program(chosen, given.index, given.element)(given.data))
