"""Prefixes across blocks in one pass, by decoupled look-back (Merrill and Garland, 2016), and compaction on top."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tegula.primitives.block.scan import Term, block_scan
from tegula.primitives.block.tile import Block, Tile, blocks, fill, tiles_for
from tegula.primitives.elements import (
    Columns,
    Records,
    Scalar,
    T,
    Value,
    Variable,
    choose,
    macro,
    registers,
    shared,
    typed,
)
from tegula.primitives.operations import Monoid, counting
from tegula.primitives.programs import scratch
from tegula.tilelang.frontend.buffers import Buffer
from tegula.tilelang.frontend.dtypes import DataType
from tegula.tuning.policies import Policy

EMPTY, PARTIAL, INCLUSIVE = range(3)
"""What a tile has published: nothing, its own total, or the total of everything up to its end."""
_LINE_WORDS = 16
"""Each tile's words start a cache line of their own. Where tiles share one, those that poll it hold up the writers."""


@macro
def take_ticket(block: Block, counter: Callable[[], Scalar]) -> Scalar:
    """Number the blocks as they start, so that those which a block waits for are sure to be running."""
    ticket = shared("ticket", "int32", 1)
    if block.thread == 0:
        ticket[0] = T.atomic_add(counter(), 1, return_prev=True)
    T.sync_threads()
    return T.max(ticket[0], 0)


def _pieces(value: Value) -> Iterator[Scalar]:
    """A value's bits, 32 at a time."""
    for field in value:
        bits = field if field.dtype == "bool" else T.reinterpret(field, f"uint{field.dtype.bits}")
        for shift in range(0, field.dtype.bits, 32):
            yield T.cast(T.cast(bits, "uint64") >> shift, "uint32")


def _assemble(pieces: Iterator[Scalar], dtype: str) -> Scalar:
    width = DataType(dtype).bits
    parts = (T.cast(T.cast(next(pieces), "uint32"), "uint64") << shift for shift in range(0, width, 32))
    bits = functools.reduce(operator.or_, parts)
    return bits != 0 if dtype == "bool" else T.reinterpret(T.cast(bits, f"uint{width}"), dtype)


def _words(monoid: Monoid) -> int:
    return sum(-(-DataType(dtype).bits // 32) for dtype in monoid.dtypes)


def _stride(monoid: Monoid) -> int:
    return -(-_words(monoid) // _LINE_WORDS) * _LINE_WORDS


@contextmanager
def chained(policy: Policy, monoid: Monoid, tiles: Scalar) -> Iterator[Chain]:
    """A kernel of so many tiles that pass on a value, after the kernel that clears their state."""
    length = T.cast(tiles + 1, "int64") * _stride(monoid)  # the first line counts tickets
    state = scratch("chain", "uint64", length)
    fill(state, length, 0)
    with blocks(tiles, policy) as block:
        yield Chain(block, monoid, state, tiles)


@contextmanager
def chained_over(policy: Policy, monoid: Monoid, n: Scalar, sources: Sequence[Records]) -> Iterator[tuple[Chain, Tile]]:
    """`chained`, for the tiles that cover some arrays. The tile's loads suit the first."""
    with chained(policy, monoid, tiles_for(n, policy)) as chain:
        yield chain, Tile.numbered(chain.block, chain.number, n, sources[0].element)


class Chain:
    """What the tiles of one kernel tell each other, as one of their blocks sees it.

    Every 32 bits of a value travel in one 64-bit word with the tile's status. A reader takes a value when all its words
    agree on the status, so values of any size need no fences.
    """

    def __init__(self, block: Block, monoid: Monoid, state: Buffer, tiles: Scalar) -> None:
        self.block, self.monoid, self._state, self._tiles = block, monoid, state, tiles
        self.number = take_ticket(block, lambda: state[0])
        """Of the block's tile."""

    @macro
    def report(self, target: Records, value: Value) -> None:
        """Write the value that the last tile has."""
        if self.number == self._tiles - 1 and self.block.thread == 0:
            target[0] = value

    def _word(self, number: Scalar, word: int) -> Scalar:
        return self._state[T.cast(number + 1, "int64") * _stride(self.monoid) + word]

    def _write(self, status: int, value: Value) -> None:
        for word, piece in enumerate(_pieces(typed(value, self.monoid.dtypes))):
            packed = T.cast(piece, "uint64") | status << 32
            T.atomic_store(self._word(self.number, word), packed, memory_order="relaxed")

    def _read(self, number: Scalar) -> Value:
        """A tile's status, and then its value."""
        words = [T.atomic_load(self._word(number, word), memory_order="relaxed") for word in range(_words(self.monoid))]
        status = functools.reduce(operator.and_, (T.cast(word >> 32, "int32") for word in words))
        pieces = iter(words)
        return (status, *(_assemble(pieces, dtype) for dtype in self.monoid.dtypes))

    @macro
    def _publish(self, total: Value) -> None:
        if self.block.thread == 0:
            self._write(PARTIAL, total)

    @macro
    def _look_back(self, total: Value, seed: Value, first: Scalar = 0) -> Value:
        """All that precedes a tile that has published, starting from `seed` at tile `first`. Ends in a barrier."""
        combine, dtypes, identity = self.monoid.combine, self.monoid.dtypes, self.monoid.identity
        warp, found = self.block.warp, Columns(shared, "before_tile", dtypes, 1)
        if warp.index == 0:
            gathered, window = Variable("gathered", dtypes, identity), T.alloc_var("int32", self.number - 1)
            while True:
                seen = Variable("seen", ("int32", *dtypes), (INCLUSIVE, *seed))
                if window - warp.lane >= first:
                    while True:
                        seen.value = self._read(window - warp.lane)
                        if seen.value[0] != EMPTY:
                            break
                ends = warp.ballot(seen.value[0] == INCLUSIVE)
                past_an_end = (ends & warp.lanes_below) != 0
                part = choose(past_an_end, identity, seen.value[1:])
                span = warp.scan(lambda later, earlier: combine(earlier, later), part)
                gathered.value = combine(warp.from_last(span), gathered.value)
                if ends != 0:
                    break
                window -= warp.lanes
            if warp.lane == 0:
                self._write(INCLUSIVE, combine(gathered.value, typed(total, dtypes)))
                found[0] = gathered.value
        T.sync_threads()
        return found[0]

    @macro
    def scan(self, tile: Tile, term: Term, seed: Value, action: Callable[[Scalar, Value, Value], None]) -> Value:
        """Call `action(item, exclusive prefix, inclusive prefix)` over the whole array. Gives the total so far."""
        prefixes = block_scan(tile.block, self.monoid, term, tile.chunks, tile.vector)
        self._publish(prefixes.total)
        before = self._look_back(prefixes.total, seed)
        prefixes.visit(before, action)
        return self.monoid.combine(before, prefixes.total)

    @macro
    def compact(
        self,
        tile: Tile,
        classify: Term,
        cargo: Term,
        dtypes: Sequence[str],
        emit: Callable[[int, Scalar, Value], None],
        first: Scalar = 0,
    ) -> Value:
        """Deal items into classes, in order, and give each class's count so far. The chain counts one field for each.

        `classify(item)` gives a bool for each class, of which at most one holds. `emit(class, place in it, cargo)` is
        called with neighbouring places in neighbouring threads, since the cargo is first gathered in shared memory.
        """
        block, classes = tile.block, len(self.monoid.dtypes)
        local, staged = counting(*["int32"] * classes), Columns(shared, "staged", dtypes, block.size)

        words = -(-block.items // 32)
        members = Columns(registers, "members", ["uint32"] * classes, words)  # a bit for each item, to save registers
        for word in T.unroll(words):
            members[word] = [0] * classes

        def enter(item: Scalar) -> None:
            bits = [T.cast(member, "uint32") << item % 32 for member in classify(item)]
            members[item // 32] = list(map(operator.or_, members[item // 32], bits))

        def term(item: Scalar) -> Value:
            return tuple(bits >> item % 32 & 1 != 0 for bits in members[item // 32])

        tile.each_item(enter)
        prefixes = block_scan(block, local, term, tile.chunks, tile.vector)
        self._publish(prefixes.total)
        starts = typed([sum(prefixes.total[:kind]) for kind in range(classes)], local.dtypes)

        def stage(item: Scalar, before: Value, through: Value) -> None:
            for member, place in zip(term(item), before, strict=True):
                if member:
                    staged[place] = cargo(item)

        prefixes.visit(starts, stage)
        before = self._look_back(prefixes.total, self.monoid.identity, first)
        for kind, (start, count) in enumerate(zip(starts, prefixes.total, strict=True)):
            for place in block.spread(count):
                emit(kind, before[kind] + place, staged[start + place])
        return self.monoid.combine(before, prefixes.total)
