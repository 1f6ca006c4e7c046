"""Counting the trips of the loops and comprehensions that run while a kernel is traced."""

from __future__ import annotations

import operator
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tegula.errors import CompileError

_T = TypeVar("_T")

_FEW_TRIPS, _FEW_STEPS = 1 << 8, 1 << 10
"""Until so many trips have run, or so many steps are certain, a nest is not judged by the trips that are to come."""


class Unrolling:
    """The steps of one kernel.

    A nest is refused as soon as its loops' lengths show that it will pass the limit, if each trip that is left of an
    outer loop does as much as this one. So nobody waits for the limit to be reached.
    """

    def __init__(self, limit: int, hint: str) -> None:
        self._limit, self._hint = limit, hint
        self._steps = self._trips = 0
        self._copies = 1
        self._loops: list[list[int]] = []
        """For each open loop: the trips that are left after this one, and the steps before this one."""

    def trips(self, items: Iterable[_T], once: bool = False) -> Generator[_T, None, None]:
        """With `once` they count as often as they are traced, however many copies the compiler will make of them."""
        copies = 1 if once else self._copies
        try:
            length = operator.length_hint(iterator := iter(items))
        except OverflowError:
            length = self._limit + 1
        self._add(length * copies)
        self._loops.append(loop := [0, 0])
        try:
            for done, item in enumerate(iterator, 1):
                loop[:] = max(length - done, 0), self._steps
                self._trips += 1
                if done > length:
                    self._add(copies)
                yield item
        finally:
            self._loops[:] = [other for other in self._loops if other is not loop]

    @contextmanager
    def repeated(self, copies: int) -> Iterator[None]:
        """Around a body that is traced once, and that the compiler will unroll. It checks nests of those itself."""
        if self._loops:
            self._add(copies * self._copies)
        outer, self._copies = self._copies, self._copies * max(copies, 1)
        try:
            yield
        finally:
            self._copies = outer

    def _add(self, steps: int) -> None:
        expected = self._steps = self._steps + steps
        for left, before in reversed(self._loops) if self._trips > _FEW_TRIPS or expected > _FEW_STEPS else ():
            expected += left * (expected - before)
        if expected > self._limit:
            raise CompileError(f"this unrolls more than {self._limit:,} steps", hint=self._hint)
