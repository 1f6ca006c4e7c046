"""Radix sorts, a byte at a time from the least significant.

The sort of a whole array is Onesweep (Adinets and Merrill, 2022): one pass counts every byte's digits, and each
further pass reads and writes the keys once, with a look-back for each digit.
"""

import functools
from dataclasses import replace
from typing import Any

from tegula.primitives.block.bins import Bins
from tegula.primitives.block.chain import INCLUSIVE, PARTIAL, take_ticket
from tegula.primitives.block.rank import digit_of, distribute, ordered_bits, scan_digits
from tegula.primitives.block.tile import Tile, blocks, fill, sweep, sweepers
from tegula.primitives.elements import Element, Scalar, T, Value, shared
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
from tegula.tuning.policies import RADIX_BINS, Policy

_WINDOW = 4
"""The earlier tiles whose counts a thread asks for at once."""
_COUNTING_BYTES = 64


def _word(index: str) -> Element:
    """A count, below two bits of status."""
    return Element("u" + index)


@program
def count_digits_program(policy: Policy, index: str, key: Element, descending: bool) -> Any:
    """Gives where each digit starts in each pass, and the cleared state of the look-back."""
    n = T.dynamic("n", index)
    keys, tiles = parameter("keys", key, n), scalar("tiles", "int64")
    starts = output("starts", Element(index), key.size * RADIX_BINS)
    state = output("state", _word(index), (tiles + 1) * RADIX_BINS)
    fill(starts.flat, key.size * RADIX_BINS, 0)
    fill(state.flat, (tiles + 1) * RADIX_BINS, 0)
    with blocks(sweepers(n, policy, 1024), policy) as block:
        bins = Bins(block, key.size * RADIX_BINS, policy.limit)

        def count(value: Value) -> None:
            for place in tuple(range(key.size)):
                bins.add(place * RADIX_BINS + digit_of(ordered_bits(value, key, descending), place))

        sweep(block, keys, 0, n, count, (block.index, sweepers(n, policy, 1024)), aligned=True)
        bins.drain(lambda number, total: T.atomic_add(starts.flat[number], T.cast(total, index)))
    with blocks(key.size, Policy(min(policy.threads, RADIX_BINS), 1)) as block:
        row = block.index * RADIX_BINS

        def settle(digit: Scalar, total: Scalar, below: Scalar) -> None:
            starts.flat[row + digit] = below

        scan_digits(block, index, lambda digit: starts.flat[row + digit], settle)
    return results(starts, state)


@program
def onesweep_program(policy: Policy, index: str, key: Element, value: Element | None, descending: bool) -> Any:
    """One pass. A status counts on from pass to pass, modulo 4, so the last pass's INCLUSIVE is this one's EMPTY."""
    n, word = T.dynamic("n", index), _word(index).dtype
    sources = pair_parameters(key, value, n)
    starts = parameter("starts", Element(index), key.size * RADIX_BINS).flat
    state = parameter("state", _word(index), T.dynamic("words", "int64")).flat  # tickets, and then a row for each tile
    place, out, count_bits = scalar("place", "int32"), outputs_like(sources, n), _word(index).size * 8 - 2
    with blocks(T.ceildiv(n, policy.tile), policy) as block:
        number = take_ticket(block, lambda: state[place])

        def publish(digit: Scalar, status: int, count: Scalar) -> None:
            packed = T.cast(2 * place + status, word) << count_bits | T.cast(count, word)
            T.atomic_store(state[(number + 1) * RADIX_BINS + digit], packed, memory_order="relaxed")

        def locate(digit: Scalar, count: Scalar) -> Scalar:
            before, row = T.alloc_var(index, 0), T.alloc_var("int32", number)
            while row > 0:
                rows = [T.max(row - back, 1) for back in tuple(range(_WINDOW))]
                usable = T.alloc_var("bool", True)
                for seen in [T.atomic_load(state[r * RADIX_BINS + digit], memory_order="relaxed") for r in rows]:
                    status = T.cast(seen >> count_bits, "int32") - 2 * place & 3
                    usable = usable & (row > 0) & (status != 0)
                    if usable:
                        before += T.cast(seen << 2 >> 2, index)
                        row = 0 if status == INCLUSIVE else row - 1
            publish(digit, INCLUSIVE, before + count)
            return starts[place * RADIX_BINS + digit] + before

        distribute(
            Tile.numbered(block, number, n),
            sources,
            out,
            lambda held: digit_of(ordered_bits(held, key, descending), place),
            lambda digit, count: publish(digit, PARTIAL, count),
            locate,
        )
    return results(*out)


@functools.lru_cache(maxsize=256)
def counting_policy(policy: Policy, key: Element) -> Policy:
    """The pass that only counts keeps no tile, so it takes one that suits wide loads."""
    return policy if policy.threads == 1 else replace(policy, items=_COUNTING_BYTES // max(key.size, 2))


def radix_sort(
    keys: Array, values: Array | None = None, descending: bool = False, *, policy: PolicyChoice = None
) -> Any:
    """A stable sort of numbers, with NaN as the largest. With values, gives keys and values."""
    pairs = Pairs.take(keys, values, records=False)
    (index, key, value), length = pairs.types, pairs.keys.length
    index = max(index, index_type(2 * length))  # a count shares its word with a status
    chosen = pairs.policy("radix_sort", policy, keys_only=value is None)
    one_pass = onesweep_program(chosen, index, key, value, bool(descending))
    count = count_digits_program(counting_policy(chosen, key), index, key, bool(descending))
    arrays, shared_state = pairs.data, count(pairs.keys.data, -(-length // one_pass.policy.tile))
    for place in range(key.size):
        arrays = as_list(one_pass(*arrays, *shared_state, place))
    return one_or_all(arrays)


@program
def segmented_pass_program(policy: Policy, index: str, key: Element, value: Element | None, descending: bool) -> Any:
    """One pass, in which a block counts its segment's digits and then walks its tiles in order."""
    n, bounds = T.dynamic("n", index), T.dynamic("bounds")
    sources, offsets = pair_parameters(key, value, n), parameter("offsets", Element(index), bounds)
    place, out = scalar("place", "int32"), outputs_like(sources, n)

    def digit(held: Value) -> Scalar:
        return digit_of(ordered_bits(held, key, descending), place)

    with blocks(T.max(bounds - 1, 0), policy) as block:
        (start,), (stop,) = offsets[block.index], offsets[block.index + 1]
        following = shared("following", index, RADIX_BINS)  # each digit's count, and then where its next key goes
        for number in block.spread(RADIX_BINS):
            following[number] = 0
        T.sync_threads()
        sweep(block, sources[0], start, stop, lambda held: block.increment(following, digit(held)))
        T.sync_threads()

        def settle(number: Scalar, total: Scalar, below: Scalar) -> None:
            following[number] = start + below

        def locate(number: Scalar, count: Scalar) -> Scalar:
            first = following[number]
            following[number] = first + count
            return first

        scan_digits(block, index, lambda number: following[number], settle)
        for first in T.serial(start, stop, block.size):
            distribute(Tile(block, first, stop), sources, out, digit, lambda number, count: None, locate)
    return results(*out)


def segmented_radix_sort(
    keys: Array, offsets: Any, values: Array | None = None, descending: bool = False, *, policy: PolicyChoice = None
) -> Any:
    """`radix_sort` each segment `keys[offsets[i] : offsets[i + 1]]`, with one block for each."""
    pairs = Pairs.take(keys, values, records=False)
    bounds = pairs.keys.upload(segment_offsets(offsets, pairs.keys).astype(pairs.types[0]))
    one_pass = segmented_pass_program(pairs.policy("segmented_radix_sort", policy), *pairs.types, bool(descending))
    arrays = pairs.data
    for place in range(pairs.keys.size):
        arrays = as_list(one_pass(*arrays, bounds, place))
    return one_or_all(arrays)
