"""Prefixes across blocks in one pass, by decoupled look-back (Merrill and Garland, 2016), and compaction on top."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence

from tegula.primitives.block.scan import Term, block_scan
from tegula.primitives.block.tile import Block, Tile, fill
from tegula.primitives.elements import Columns, Scalar, T, Value, Variable, choose, macro, registers, shared, typed
from tegula.primitives.formulas import Monoid, counting
from tegula.primitives.programs import scratch
from tegula.tilelang.frontend.dtypes import DataType

EMPTY, PARTIAL, INCLUSIVE = range(3)
"""What a tile has published: nothing, its own total, or the total of everything up to its end."""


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


class Chain:
    """What the tiles of one kernel tell each other. Making one adds the kernel that clears it.

    Every 32 bits of a value travel in one 64-bit word with the tile's status. A reader takes a value when all its words
    agree on the status, so values of any size need no fences.
    """

    def __init__(self, monoid: Monoid, tiles: Scalar) -> None:
        self.monoid = monoid
        self._words = sum(-(-DataType(dtype).bits // 32) for dtype in monoid.dtypes)
        self._state = scratch("chain", "uint64", (tiles + 1) * self._words)
        fill(self._state, (tiles + 1) * self._words, 0)

    def ticket(self, block: Block) -> Scalar:
        return take_ticket(block, lambda: self._state[0])

    def _word(self, number: Scalar, word: int) -> Scalar:
        return self._state[(number + 1) * self._words + word]

    def _write(self, number: Scalar, status: int, value: Value) -> None:
        for word, piece in enumerate(_pieces(typed(value, self.monoid.dtypes))):
            T.atomic_store(self._word(number, word), T.cast(piece, "uint64") | status << 32, memory_order="relaxed")

    def _read(self, number: Scalar) -> Value:
        """A tile's status, and then its value."""
        words = [T.atomic_load(self._word(number, word), memory_order="relaxed") for word in range(self._words)]
        status = functools.reduce(operator.and_, (T.cast(word >> 32, "int32") for word in words))
        pieces = iter(words)
        return (status, *(_assemble(pieces, dtype) for dtype in self.monoid.dtypes))

    @macro
    def publish(self, block: Block, number: Scalar, total: Value) -> None:
        if block.thread == 0:
            self._write(number, PARTIAL, total)

    @macro
    def look_back(self, block: Block, number: Scalar, total: Value, seed: Value, first: Scalar = 0) -> Value:
        """All that precedes a tile that has published, starting from `seed` at tile `first`. Ends in a barrier."""
        combine, dtypes, identity = self.monoid.combine, self.monoid.dtypes, self.monoid.identity
        warp, found = block.warp, Columns(shared, "before_tile", dtypes, 1)
        if warp.index == 0:
            gathered, window = Variable("gathered", dtypes, identity), T.alloc_var("int32", number - 1)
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
                self._write(number, INCLUSIVE, combine(gathered.value, typed(total, dtypes)))
                found[0] = gathered.value
        T.sync_threads()
        return found[0]

    @macro
    def scan(
        self, tile: Tile, number: Scalar, term: Term, seed: Value, action: Callable[[Scalar, Value, Value], None]
    ) -> Value:
        """Call `action(item, exclusive prefix, inclusive prefix)` over the whole array. Gives the total so far."""
        prefixes = block_scan(tile.block, self.monoid, term, tile.chunks, tile.vector)
        self.publish(tile.block, number, prefixes.total)
        before = self.look_back(tile.block, number, prefixes.total, seed)
        prefixes.visit(before, action)
        return self.monoid.combine(before, prefixes.total)

    @macro
    def compact(
        self,
        tile: Tile,
        number: Scalar,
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
        self.publish(block, number, prefixes.total)
        starts = typed([sum(prefixes.total[:kind]) for kind in range(classes)], local.dtypes)

        def stage(item: Scalar, before: Value, through: Value) -> None:
            for member, place in zip(term(item), before, strict=True):
                if member:
                    staged[place] = cargo(item)

        prefixes.visit(starts, stage)
        before = self.look_back(block, number, prefixes.total, self.monoid.identity, first)
        for kind, (start, count) in enumerate(zip(starts, prefixes.total, strict=True)):
            for place in block.spread(count):
                emit(kind, before[kind] + place, staged[start + place])
        return self.monoid.combine(before, prefixes.total)
