"""Binary search, the merge path, and merging and sorting a tile in shared memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tegula.primitives.block.scan import Term
from tegula.primitives.block.tile import Block
from tegula.primitives.elements import Element, Scalar, T, Variable, choose, macro, records, registers, shared
from tegula.primitives.formulas import Formula


@macro
def search(start: Scalar, stop: Scalar, passed: Callable[[Scalar], Scalar]) -> Scalar:
    """The first place from `start` at which `passed` is false, or else `stop`. It must be false from there on."""
    dtype = (T.cast(0, "int32") + start + stop).dtype
    low, high = T.alloc_var(dtype, start), T.alloc_var(dtype, stop)
    while low < high:
        middle = low + ((high - low) >> 1)
        onward = passed(middle)
        low = middle + 1 if onward else low
        high = high if onward else middle
    return Variable("found", [dtype], [low]).value[0]


def merge_path(a: Term, a_length: Scalar, b: Term, b_length: Scalar, taken: Scalar, less: Formula) -> Scalar:
    """How many of the first `taken` elements of a stable merge come from `a`."""
    low, high = T.max(taken - b_length, 0), T.min(taken, a_length)
    return search(low, high, lambda i: ~less.holds(b(taken - 1 - i), a(i)))


class MergeTile:
    """Up to a tile of keys in shared memory, to be put in order. If `tracked`, each remembers where it was loaded."""

    def __init__(self, block: Block, key: Element, less: Formula, count: Scalar, tracked: bool) -> None:
        self.block, self.less, self.count, self.tracked = block, less, T.cast(count, "int32"), tracked
        self.keys = records(shared, "keys", key, block.size)
        self._held = records(registers, "held", key, block.items)
        self._first = block.thread * block.items
        if tracked:
            self._origins = shared("origins", "uint16" if block.size <= 1 << 16 else "int32", block.size)
            self._held_origins = registers("held_origins", "int32", block.items)

    def _clamped(self, place: Scalar) -> Scalar:
        return T.min(place, self.count - 1)

    @macro
    def load(self, source: Term) -> None:
        for item in T.unroll(self.block.items):  # every load is issued before the first store waits for one
            self._held[item] = source(self._clamped(item * self.block.threads + self.block.thread))
        for item in T.unroll(self.block.items):
            place = item * self.block.threads + self.block.thread
            self.keys[place] = self._held[item]
            if self.tracked:
                self._origins[place] = place
        T.sync_threads()

    @macro
    def _put_back(self) -> None:
        T.sync_threads()
        for item in T.unroll(self.block.items):
            self.keys[self._first + item] = self._held[item]
            if self.tracked:
                self._origins[self._first + item] = self._held_origins[item]
        T.sync_threads()

    @macro
    def _take(self, items: Iterator[Scalar], a_first: Scalar, middle: Scalar, b_first: Scalar, stop: Scalar) -> None:
        """Fill some of the thread's items from two sorted runs, which end at `middle` and at `stop`."""
        keys, dtypes = self.keys, self.keys.dtypes
        a, b = T.alloc_var("int32", a_first), T.alloc_var("int32", b_first)
        a_key, b_key = Variable("a", dtypes, keys[self._clamped(a)]), Variable("b", dtypes, keys[self._clamped(b)])
        for item in items:
            from_b = (b < stop) & ((a >= middle) | self.less.holds(b_key.value, a_key.value))
            place = b if from_b else a
            self._held[item] = choose(from_b, b_key.value, a_key.value)
            if self.tracked:
                self._held_origins[item] = self._origins[self._clamped(place)]
            following = keys[self._clamped(place + 1)]
            a_key.value, b_key.value = choose(from_b, a_key.value, following), choose(from_b, following, b_key.value)
            a, b = (a if from_b else a + 1), (b + 1 if from_b else b)

    def merge(self, start: Scalar, middle: Scalar, stop: Scalar) -> None:
        """Merge two sorted runs that lie side by side. Each thread names the pair in which its own items fall."""
        keys, taken = self.keys, T.min(self._first, stop) - start
        split = merge_path(
            lambda i: keys[start + i], middle - start, lambda i: keys[middle + i], stop - middle, taken, self.less
        )
        self._take(T.unroll(self.block.items), start + split, middle, middle + taken - split, stop)
        self._put_back()

    def sort(self) -> None:
        """A stable sort."""
        if self.block.is_lone:
            self._sort_alone()
        else:
            self._sort_together()

    @macro
    def _sort_alone(self) -> None:
        run = T.alloc_var("int32", 1)
        while run < self.count:
            for start in T.serial(0, self.count, 2 * run):
                middle, stop = T.min(start + run, self.count), T.min(start + 2 * run, self.count)
                self._take(T.serial(start, stop), start, middle, middle, stop)
            self._put_back()
            run *= 2

    @macro
    def _sort_together(self) -> None:
        """Odd-even transposition in each thread's registers, and then merges of ever longer runs."""
        held, items = self._held, self.block.items
        for item in T.unroll(items):
            held[item] = self.keys[self._first + item]
            if self.tracked:
                self._held_origins[item] = self._first + item
        for _ in T.serial(T.ceildiv(items, 2)):
            for parity in (0, 1)[: items - 1]:
                for pair in T.unroll((items - parity) // 2):
                    self._order_pair(2 * pair + parity)
        self._put_back()
        threads = T.alloc_var("int32", 1)
        while threads * items < self.count:
            start, run = T.min((self.block.thread & -2 * threads) * items, self.count), threads * items
            self.merge(start, T.min(start + run, self.count), T.min(start + 2 * run, self.count))
            threads *= 2

    @macro
    def _order_pair(self, item: Scalar) -> None:
        left, right = self._held[item], self._held[item + 1]
        swap = (self._first + item + 1 < self.count) & self.less.holds(right, left)
        self._held[item], self._held[item + 1] = choose(swap, right, left), choose(swap, left, right)
        if self.tracked:
            origins = self._held_origins
            one, other = origins[item], origins[item + 1]
            origins[item], origins[item + 1] = (other if swap else one), (one if swap else other)

    def origin(self, place: Scalar) -> Scalar:
        """Where the key that is now at a place, or past the end the last key, was loaded."""
        return T.cast(self._origins[self._clamped(place)], "int32")
