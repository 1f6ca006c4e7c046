"""Counting in shared memory."""

from __future__ import annotations

from collections.abc import Callable

from tegula.primitives.block.tile import Block
from tegula.primitives.elements import Scalar, T, macro, shared

_COUNTER = 4
_ROOM_FOR_COPIES = 32 << 10


class Bins:
    """A block's counters. Lanes use different copies of each, as room allows, so that they meet in fewer banks."""

    def __init__(self, block: Block, count: int, room: int) -> None:
        fitting = min(room, _ROOM_FOR_COPIES) // (count * _COUNTER)
        self.block, self.count = block, count
        self.copies = min(block.warp.lanes, 1 << max(fitting.bit_length() - 1, 0))
        self._counters = shared("bins", "uint32", count * self.copies)
        self._clear()

    @staticmethod
    def fit(count: int, room: int) -> bool:
        return count * _COUNTER <= room // 128 * 128

    @macro
    def _clear(self) -> None:
        for place in self.block.spread(self.count * self.copies):
            self._counters[place] = 0
        T.sync_threads()

    def add(self, number: Scalar) -> None:
        self.block.increment(self._counters, T.cast(number, "int32") * self.copies + self.block.warp.lane % self.copies)

    @macro
    def drain(self, action: Callable[[Scalar, Scalar], None]) -> None:
        """Wait for the block, and call `action(bin, count)` once for each bin that is not empty."""
        T.sync_threads()
        for number in self.block.spread(self.count):
            total = T.alloc_var("uint32", 0)
            for copy in T.unroll(self.copies):  # each lane starts at a copy of its own, and so in a bank of its own
                total += self._counters[number * self.copies + (copy + number) % self.copies]
            if total != 0:
                action(number, total)
