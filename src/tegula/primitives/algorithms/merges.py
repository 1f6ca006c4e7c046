"""Merging, and the sorts that compare their keys."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tegula.errors import ArgumentError
from tegula.primitives.block.merge import MergeTile, merge_path, search
from tegula.primitives.block.tile import blocks, each
from tegula.primitives.elements import Element, Records, Scalar, T, Value, Variable, macro, records, registers
from tegula.primitives.formulas import Formula, Function, order
from tegula.primitives.inputs import Array, Pairs, PolicyChoice, index_type, segment_offsets
from tegula.primitives.programs import (
    as_list,
    one_or_all,
    output,
    outputs_like,
    pair_parameters,
    parameter,
    program,
    results,
    scalar,
)
from tegula.tuning.policies import Policy

_BYTES_IN_FLIGHT = 128


class _Task(NamedTuple):
    """One tile of the merge of two runs: where they lie, how much of it precedes the tile, and where that goes."""

    a_start: Scalar
    a_length: Scalar
    b_start: Scalar
    b_length: Scalar
    taken: Scalar
    goal: Scalar


@macro
def _merge_tiles(
    policy: Policy,
    tiles: Scalar,
    task_of: Callable[[Scalar], _Task],
    a: Sequence[Records],
    b: Sequence[Records],
    out: Sequence[Records],
    less: Formula,
    index: str,
) -> None:
    """One kernel finds where each tile's share of the two runs begins and ends, and another merges the shares."""
    cuts = output("cuts", Element(index, 2), 2 * tiles)

    def cut(end: Scalar) -> None:
        task = task_of(T.cast(end // 2, index))
        taken = T.min(task.taken + T.cast(end % 2, index) * policy.tile, task.a_length + task.b_length)
        from_a = merge_path(
            lambda i: a[0][task.a_start + i],
            task.a_length,
            lambda i: b[0][task.b_start + i],
            task.b_length,
            taken,
            less,
        )
        cuts[end] = task.a_start + from_a, task.b_start + taken - from_a

    each(2 * tiles, cut)
    with blocks(tiles, policy) as block:
        (a_first, b_first), (a_stop, b_stop) = cuts[2 * block.index], cuts[2 * block.index + 1]
        count = a_stop - a_first + b_stop - b_first
        # Where the input is not in order the cuts may cross. The result then means nothing, but stays within bounds.
        a_count = T.cast(T.max(T.min(a_stop - a_first, count), 0), "int32")
        goal = task_of(T.cast(block.index, index)).goal

        def fetch(side: int, place: Scalar) -> Value:
            if a is b:
                return a[side][(a_first if place < a_count else b_first - a_count) + place]
            found = Variable("found", a[side].dtypes, [0] * len(a[side].dtypes))
            if place < a_count:
                found.value = a[side][a_first + place]
            else:
                found.value = b[side][b_first + place - a_count]
            return found.value

        tile = MergeTile(block, a[0].element, less, count, tracked=len(a) > 1)
        tile.load(lambda place: fetch(0, place))
        tile.merge(0, a_count, tile.count)
        _write(tile, out, goal, lambda origin: fetch(1, origin))


@macro
def _write(tile: MergeTile, out: Sequence[Records], goal: Scalar, value_at: Callable[[Scalar], Value]) -> None:
    """The C compiler will move no load above a store, so values are fetched several at a time."""
    block = tile.block
    block.each_place(tile.count, lambda place: out[0].__setitem__(goal + place, tile.keys[place]))
    if tile.tracked:
        batch = min(block.items, max(_BYTES_IN_FLIGHT // out[1].element.size, 1))
        held = records(registers, "fetched", out[1].element, batch)
        for first in T.serial(block.thread, tile.count, batch * block.threads):
            for j in T.unroll(batch):
                held[j] = value_at(tile.origin(first + j * block.threads))
            for j in T.unroll(batch):
                if first + j * block.threads < tile.count:
                    out[1][goal + first + j * block.threads] = held[j]


@program
def merge_program(policy: Policy, index: str, key: Element, value: Element | None, less: Formula) -> Any:
    a_length, b_length = T.dynamic("a_length", index), T.dynamic("b_length", index)
    a, b = pair_parameters(key, value, a_length, "a_"), pair_parameters(key, value, b_length, "b_")
    out, tiles = outputs_like(a, a_length + b_length), T.ceildiv(a_length + b_length, policy.tile)

    def task_of(number: Scalar) -> _Task:
        return _Task(0, a_length, 0, b_length, number * policy.tile, number * policy.tile)

    _merge_tiles(policy, tiles, task_of, a, b, out, less, index)
    return results(*out)


def merge(
    a: Array,
    b: Array,
    a_values: Array | None = None,
    b_values: Array | None = None,
    *,
    descending: bool = False,
    less: Function | None = None,
    policy: PolicyChoice = None,
) -> Any:
    """Merge two sorted arrays. Of equal keys, those of `a` come first. With values, gives keys and values."""
    left, right = Pairs.take(a, a_values, names=("a", "a_values")), Pairs.take(b, b_values, names=("b", "b_values"))
    left.keys.alike("b", b)
    if (a_values is None) != (b_values is None):
        raise ArgumentError("give both a_values and b_values, or neither")
    if left.values:
        left.values.alike("b_values", b_values)
    _, key, value = left.types
    index = index_type((left.keys.length + right.keys.length) * max(key.fields, (value or key).fields))
    chosen = left.keys.policy("merge", policy, type_size=key.size)
    return one_or_all(merge_program(chosen, index, key, value, order(key, descending, less))(*left.data, *right.data))


def _segments(policy: Policy, index: str, n: Scalar, segmented: bool) -> tuple[Scalar, Callable[[Scalar], Value]]:
    """The number of tiles, and a function from a tile to its segment's start and length and its offset in that."""
    if not segmented:
        return T.ceildiv(n, policy.tile), lambda number: (0, n, number * policy.tile)
    rows = T.dynamic("segments")
    table = parameter("table", Element(index, 3), rows)  # for each segment: its start, its length, its first tile

    def locate(number: Scalar) -> Value:
        start, length, first = table[search(0, rows, lambda row: table[row][2] <= number) - 1]
        return start, length, (number - first) * policy.tile

    return scalar("tiles", "int32"), locate


@program
def sort_tiles_program(
    policy: Policy, index: str, key: Element, value: Element | None, less: Formula, segmented: bool
) -> Any:
    n = T.dynamic("n", index)
    sources = pair_parameters(key, value, n)
    out, (tiles, locate) = outputs_like(sources, n), _segments(policy, index, n, segmented)
    with blocks(tiles, policy) as block:
        start, length, offset = locate(T.cast(block.index, index))
        tile = MergeTile(block, key, less, T.min(length - offset, block.size), tracked=value is not None)
        tile.load(lambda place: sources[0][start + offset + place])
        tile.sort()
        _write(tile, out, start + offset, lambda origin: sources[1][start + offset + origin])
    return results(*out)


@program
def merge_runs_program(
    policy: Policy, index: str, key: Element, value: Element | None, less: Formula, segmented: bool
) -> Any:
    """Merge each sorted run, of a whole number of tiles, with the next in its segment."""
    n = T.dynamic("n", index)
    sources = pair_parameters(key, value, n)
    out, (tiles, locate) = outputs_like(sources, n), _segments(policy, index, n, segmented)
    run = scalar("run", index)

    def task_of(number: Scalar) -> _Task:
        start, length, offset = locate(number)
        pair = (offset // run & -2) * run
        a_length = T.min(length - pair, run)
        b_length = T.min(length - pair - a_length, run)
        return _Task(start + pair, a_length, start + pair + a_length, b_length, offset - pair, start + offset)

    _merge_tiles(policy, tiles, task_of, sources, sources, out, less, index)
    return results(*out)


def _sorted(pairs: Pairs, policy: Policy, descending: bool, less: Function | None, offsets: Any = None) -> Any:
    kind = (*pairs.types, order(pairs.keys.element, descending, less), offsets is not None)
    sort_tiles = sort_tiles_program(policy, *kind)
    run, longest, layout = sort_tiles.policy.tile, pairs.keys.length, []
    if offsets is not None:
        lengths = np.diff(offsets)
        tiles = -(-lengths // run)
        table = np.stack([offsets[:-1], lengths, np.cumsum(tiles) - tiles], 1).astype(kind[0])
        longest, layout = int(lengths.max(initial=0)), [pairs.keys.upload(table), int(tiles.sum())]
    arrays = sort_tiles(*pairs.data, *layout)
    while run < longest:
        arrays = merge_runs_program(sort_tiles.policy, *kind)(*as_list(arrays), *layout, run)
        run *= 2
    return one_or_all(arrays)


def merge_sort(
    keys: Array,
    values: Array | None = None,
    descending: bool = False,
    *,
    less: Function | None = None,
    policy: PolicyChoice = None,
) -> Any:
    """A stable sort, in the keys' own order or by `less(a, b)`. With values, gives keys and values."""
    pairs = Pairs.take(keys, values)
    return _sorted(pairs, pairs.keys.policy("merge_sort", policy, type_size=pairs.keys.size), descending, less)


def segmented_sort(
    keys: Array,
    offsets: Any,
    values: Array | None = None,
    descending: bool = False,
    *,
    less: Function | None = None,
    policy: PolicyChoice = None,
) -> Any:
    """`merge_sort` each segment `keys[offsets[i] : offsets[i + 1]]`."""
    pairs = Pairs.take(keys, values)
    bounds = segment_offsets(offsets, pairs.keys)
    return _sorted(pairs, pairs.policy("segmented_sort", policy), descending, less, bounds)
