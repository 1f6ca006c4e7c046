"""The layout of loops that nothing anchors: neighbouring threads touch neighbouring vectors of memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from math import gcd, prod

from tegula import ir
from tegula.cuda.vectors import VECTOR_BITS, in_memory, runs_along, widest_run
from tegula.layout import Digit, FragmentLayout
from tegula.layout.fragment import copies
from tegula.passes.context import Context

_GLOBAL_WEIGHT = 4
_LANES_BESIDE_A_SECOND_AXIS = 8
"""Eight vectors fill a cache line, and leave a warp enough lanes to fill sectors along another axis."""


@dataclass(frozen=True)
class Wish:
    """One access would like each thread to hold `width` neighbours along an axis."""

    axis: int
    width: int
    bits: int
    is_global: bool


def wishes_of(loop: ir.Parallel, context: Context) -> list[Wish]:
    """What the loop's accesses to memory would like of its layout."""
    found = []
    for access in dict.fromkeys(a for stmt in ir.walk(loop.body) for a in ir.accesses(stmt) if in_memory(a)):
        axes = (axis for axis in reversed(range(len(loop.shape))) if loop.shape[axis] > 1)
        axis = next((axis for axis in axes if runs_along(access, loop.vars[axis], context)), None)
        if axis is not None:
            run = widest_run(access, ir.TRUE, loop.vars[axis], loop.shape[axis], context)
            buffer = access.buffer
            found.append(Wish(axis, run.width if run else 1, buffer.dtype.bits, buffer.scope is ir.Scope.GLOBAL))
    return found


def coalesced(shape: tuple[int, ...], threads: int, wishes: Iterable[Wish] = ()) -> FragmentLayout:
    """A layout that meets the wishes as well as the shape allows. Threads that it has no work for hold copies."""
    wishes = list(wishes)
    votes: Counter[int] = Counter()
    for wish in wishes:
        votes[wish.axis] += _GLOBAL_WEIGHT if wish.is_global else 1
    favourites = [axis for axis, _ in votes.most_common(2)]
    if len(favourites) == 2 and not any(wish.is_global for wish in wishes if wish.axis == favourites[1]):
        del favourites[1]
    order = [*favourites, *(axis for axis in reversed(range(len(shape))) if axis not in favourites)]

    widths, share = [1] * len(order), -(-prod(shape) // threads)
    for place, axis in enumerate(favourites):
        widths[place] = _width([wish for wish in wishes if wish.axis == axis], share)
        share //= widths[place]
    if not favourites and order:
        widths[0] = gcd(gcd(shape[order[0]], share), 4)
    units = tuple(shape[axis] // width for axis, width in zip(order, widths, strict=True))
    most = _LANES_BESIDE_A_SECOND_AXIS if len(favourites) == 2 and units[0] % _LANES_BESIDE_A_SECOND_AXIS == 0 else 0
    counts = _share_out(units, threads, widths[0], most) if order else ()

    lanes = [Digit(count, axis, width) for count, axis, width in zip(counts, order, widths, strict=True)]
    runs = [Digit(width, axis, 1) for axis, width in zip(order, widths, strict=True)]
    rounds = [Digit(-(-shape[axis] // (n * width)), axis, n * width) for n, axis, width in lanes if axis is not None]
    return FragmentLayout(shape, (*lanes, copies(threads // prod(counts))), (*runs, *rounds))


def _width(wishes: Sequence[Wish], share: int) -> int:
    """The widest vector that any access can use, short of idling threads or striding the widest type too far."""
    deciding = [wish for wish in wishes if wish.is_global] or wishes
    width = min(max(wish.width for wish in deciding), 2 * VECTOR_BITS // max(wish.bits for wish in deciding))
    least = 2 if any(wish.bits == 4 and wish.width > 1 for wish in wishes) else 1
    return max(least, min(width, 1 << max(share, 1).bit_length() - 1))


@cache
def _share_out(units: tuple[int, ...], threads: int, width: int, most: int) -> tuple[int, ...]:
    """How many threads go along each axis: for few registers, and long stretches along the first axis."""

    def plans(rest: tuple[int, ...], spare: int) -> list[tuple[int, ...]]:
        counts = [count for count in range(1, spare + 1) if spare % count == 0]
        enough = next((count for count in counts if count >= rest[0]), spare)
        return [(count, *best(rest[1:], spare // count)) for count in counts if count <= enough]

    def registers(rest: tuple[int, ...], plan: tuple[int, ...]) -> int:
        return prod(-(-extent // count) for extent, count in zip(rest, plan, strict=True))

    @cache
    def best(rest: tuple[int, ...], spare: int) -> tuple[int, ...]:
        return min(plans(rest, spare), key=lambda plan: (registers(rest, plan), prod(plan), -plan[0])) if rest else ()

    def cost(plan: tuple[int, ...]) -> tuple[float, int]:
        scattered = 0 if plan[0] >= units[0] or plan[0] == most else 4 / (plan[0] * width)
        too_wide = 0.5 if most and plan[0] > most else 0
        return registers(units, plan) * (1 + scattered + too_wide), prod(plan)

    return min(plans(units, threads), key=cost)
