"""The k largest or smallest elements, by radix selection.

A byte at a time from the most significant, counting finds the key that comes kth. One compaction then gathers the keys
before it and enough of its equals, and only those are sorted.
"""

from typing import Any

import numpy as np

from tegula.errors import ArgumentError
from tegula.primitives.algorithms.radix import radix_sort, segmented_radix_sort
from tegula.primitives.block.bins import Bins
from tegula.primitives.block.chain import chained
from tegula.primitives.block.rank import DIGIT_BITS, bits_type, digit_of, ordered_bits, scan_digits
from tegula.primitives.block.tile import Tile, blocks, each, fill, sweep, sweepers, tiles_for
from tegula.primitives.elements import Columns, Element, Scalar, T, Value
from tegula.primitives.inputs import Array, Input, PolicyChoice, take, whole_number
from tegula.primitives.operations import counting
from tegula.primitives.programs import output, parameter, program, results, scalar, scratch
from tegula.tuning.policies import RADIX_BINS, Policy

_SORTING = (256, 8)


@program
def select_program(policy: Policy, index: str, key: Element, largest: bool) -> Any:
    """Gives each row's k winners and their indices, with equal keys in the order of their indices."""
    rows, n = T.dynamic("rows", index), T.dynamic("n", index)
    x, k, bits = parameter("x", key, n, rows), scalar("k", index), bits_type(key)
    values, indices = output("values", key, rows * k), output("indices", Element("int64"), rows * k)
    counts = scratch("counts", index, T.cast(rows, "int64") * RADIX_BINS)
    # For each row: the leading bytes of the kth key, and which of the keys that start with them it is.
    progress = Columns(scratch, "progress", (bits, index), rows)
    fill(counts, T.cast(rows, "int64") * RADIX_BINS, 0)
    each(rows, lambda row: progress.__setitem__(row, (0, k)))
    parts = sweepers(n, policy, T.ceildiv(1024, T.max(rows, 1)))

    def narrow(place: int) -> None:
        with blocks(rows * parts, policy) as block:
            row = T.cast(block.index, index) // parts
            bins, (leading, _) = Bins(block, RADIX_BINS, policy.limit // 4), progress[row]

            def count(value: Value) -> None:
                ordered = ordered_bits(value, key, largest)
                if place == key.size - 1 or ordered >> (place + 1) * DIGIT_BITS == leading:
                    bins.add(digit_of(ordered, place))

            sweep(block, x, row * n, (row + 1) * n, count, (block.index % parts, parts), aligned=True)
            bins.drain(lambda digit, total: T.atomic_add(counts[row * RADIX_BINS + digit], T.cast(total, index)))
        with blocks(rows, Policy(min(policy.threads, RADIX_BINS), 1)) as block:
            first, (leading, wanted) = T.cast(block.index, "int64") * RADIX_BINS, progress[block.index]

            def pick(digit: Scalar, total: Scalar, below: Scalar) -> None:
                counts[first + digit] = 0
                if below < wanted and wanted <= below + total:
                    progress[block.index] = leading << DIGIT_BITS | T.cast(digit, bits), wanted - below

            scan_digits(block, index, lambda digit: counts[first + digit], pick)

    for place in reversed(range(key.size)):
        narrow(place)

    tiles = tiles_for(n, policy)
    with chained(policy, counting(index, index), rows * tiles) as chain:
        row, offset = T.cast(chain.number, index) // tiles, T.cast(chain.number, index) % tiles * policy.tile
        tile = Tile(chain.block, row * n + offset, (row + 1) * n, key)
        held, (threshold, ties) = tile.load(x), progress[row]

        def classify(item: Scalar) -> Value:
            ordered = ordered_bits(held[item], key, largest)
            return ordered < threshold, ordered == threshold

        def emit(is_tie: int, place: Scalar, cargo: Value) -> None:
            slot = k - ties + place if is_tie else place
            if slot < k:
                values[row * k + slot], indices[row * k + slot] = x[tile.start + cargo[0]], (offset + cargo[0],)

        chain.compact(tile, classify, lambda item: (tile.offset(item),), ["int32"], emit, row * tiles)
    return results(values, indices)


def sorting_policy(policy: Policy) -> Policy:
    """For the winners, within the same limits."""
    if policy.threads == 1:
        return policy
    return Policy(min(policy.threads, _SORTING[0]), _SORTING[1], limit=policy.limit)


def _select(algorithm: str, flat: Input, rows: Array, k: int, largest: bool, choice: PolicyChoice) -> Any:
    policy = flat.policy(algorithm, choice, key_size=flat.size)
    return *select_program(policy, flat.index, flat.element, largest)(rows, k), sorting_policy(policy)


def topk(x: Array, k: int, largest: bool = True, *, policy: PolicyChoice = None) -> tuple[Array, Array]:
    """The `k` largest (or smallest) values, best first, and their indices. Of equal values the earliest win."""
    given = take("x", x, records=False)
    k = whole_number("k", k, 0, given.length)
    values, indices, sorting = _select("topk", given, given.data[None], k, bool(largest), policy)
    values, indices = radix_sort(values, indices, largest, policy=sorting)
    return values, indices


def batched_topk(x: Array, k: int, largest: bool = True, *, policy: PolicyChoice = None) -> tuple[Array, Array]:
    """`topk` of each row of a matrix."""
    if getattr(x, "ndim", None) != 2:
        raise ArgumentError(f"x must be an array of two dimensions, but has shape {tuple(np.shape(x))}")
    given, (rows, length) = take("x", x.reshape(-1)), x.shape
    k = whole_number("k", k, 0, length)
    values, indices, sorting = _select("batched_topk", given, given.data.reshape(x.shape), k, bool(largest), policy)
    values, indices = segmented_radix_sort(values, np.arange(rows + 1) * k, indices, largest, policy=sorting)
    return values.reshape(rows, k), indices.reshape(rows, k)
