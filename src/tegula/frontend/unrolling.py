"""Counting the trips of the loops and comprehensions that run while a kernel is traced."""

from __future__ import annotations

import operator
from collections.abc import Generator, Iterable
from typing import TypeVar

from tegula.errors import CompileError

_T = TypeVar("_T")

_FEW = 1 << 10
"""Steps that take well under a second. Up to here, a nest is not judged by the trips that are still to come."""


class Unrolling:
    """The steps of one kernel.

    A nest is refused as soon as its loops' lengths show that it will pass the limit, if each trip that is left of an
    outer loop does as much as this one. So nobody waits for the limit to be reached.
    """

    def __init__(self, limit: int, hint: str) -> None:
        self._limit, self._hint = limit, hint
        self._steps = 0
        self._loops: list[list[int]] = []
        """For each open loop: the trips that are left after this one, and the steps before this one."""

    def trips(self, items: Iterable[_T]) -> Generator[_T, None, None]:
        try:
            length = operator.length_hint(iterator := iter(items))
        except OverflowError:
            length = self._limit + 1
        self._add(length)
        self._loops.append(loop := [0, 0])
        try:
            for done, item in enumerate(iterator, 1):
                loop[:] = max(length - done, 0), self._steps
                if done > length:
                    self._add(1)
                yield item
        finally:
            self._loops[:] = [other for other in self._loops if other is not loop]

    def _add(self, steps: int) -> None:
        expected = self._steps = self._steps + steps
        for left, before in reversed(self._loops) if expected > _FEW else ():
            expected += left * (expected - before)
        if expected > self._limit:
            raise CompileError(f"this unrolls more than {self._limit:,} steps", hint=self._hint)
