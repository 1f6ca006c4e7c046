"""The layout of loops that nothing anchors: neighbouring threads touch neighbouring vectors of memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from math import gcd, prod

from tegula import ir
from tegula.cuda.layouts.vectors import VECTOR_BITS, in_memory, runs_along, widest_run
from tegula.hardware.devices import WARP
from tegula.ir.simplify import simplify
from tegula.layout import Digit, FragmentLayout
from tegula.layout.fragment import copies
from tegula.passes.context import Context
from tegula.passes.tiles import repeats

_GLOBAL_WEIGHT, _MANY_LOADS = 4, 4
_CACHE_LINE_BITS, _SECTOR_BITS = 1024, 256


@dataclass(frozen=True)
class Wish:
    """One access would like each thread to hold `width` neighbours along an axis."""

    axis: int
    width: int
    bits: int
    is_global: bool
    is_store: bool
    recurs: bool = False
    """Whether the second half of the axis has the same elements as the first."""


def wishes_of(loop: ir.Parallel, context: Context) -> list[Wish]:
    """What the loop's accesses to memory would like of its layout."""
    found = []
    for access in dict.fromkeys(a for stmt in ir.walk(loop.body) for a in ir.accesses(stmt) if in_memory(a)):
        axes = (axis for axis in reversed(range(len(loop.shape))) if loop.shape[axis] > 1)
        axis = next((axis for axis in axes if runs_along(access, loop.vars[axis], context)), None)
        if axis is not None:
            count, var, (coarse,) = repeats([access], loop.vars[axis], loop.shape[axis]) or (
                1,
                loop.vars[axis],
                [access],
            )
            assert isinstance(coarse, ir.Access)
            run = widest_run(coarse, ir.TRUE, var, loop.shape[axis] // count, context)
            width, buffer = count * (run.width if run else 1), access.buffer
            bits, is_global = max(buffer.dtype.bits // count, 4), buffer.scope is ir.Scope.GLOBAL
            is_store = isinstance(access, ir.Address)
            found.append(Wish(axis, width, bits, is_global, is_store, _recurs(access, loop, axis)))
    return found


def _recurs(access: ir.Access, loop: ir.Parallel, axis: int) -> bool:
    if not any(isinstance(node, ir.Apply) and node.op.endswith("mod") for node in ir.nodes(access)):
        return False
    var, half = loop.vars[axis], loop.shape[axis] // 2
    place = ir.index_var(var.name, half)
    return simplify(ir.substitute(access, {var: place})) is simplify(ir.substitute(access, {var: place + half}))


def coalesced(
    shape: tuple[int, ...],
    threads: int,
    wishes: Sequence[Wish] = (),
    combined: Collection[int] = (),
    whole_vectors: bool = False,
) -> FragmentLayout:
    """A layout that meets the wishes as well as the shape allows. Threads that it has no work for hold copies.

    Few threads go along the axes that are `combined` by a reduction or a scan, since those must talk to each other.
    With `whole_vectors`, as `cp.async` needs them, a small tile leaves threads idle rather than be cut finer.
    """
    votes: Counter[int] = Counter()
    for wish in wishes:
        votes[wish.axis] += _GLOBAL_WEIGHT if wish.is_global else 1
    favourites = [axis for axis, _ in votes.most_common(2)]
    if len(favourites) == 2 and not any(w.is_global or w.bits < 32 for w in wishes if w.axis == favourites[1]):
        del favourites[1]
    order = [*favourites, *(axis for axis in reversed(range(len(shape))) if axis not in favourites)]
    if not favourites:
        order.sort(key=lambda axis: axis in combined)
    if not order:
        return FragmentLayout(shape, (copies(threads),), ())

    widths, share = [1] * len(order), -(-prod(shape) // threads)
    if whole_vectors and wishes:
        share = max(share, VECTOR_BITS // min(wish.bits for wish in wishes))
    for place, axis in enumerate(favourites):
        widths[place] = _width([wish for wish in wishes if wish.axis == axis], share)
        share //= widths[place]
    if not favourites:
        widths[0] = gcd(shape[order[0]], share, 4)
    units = tuple(shape[axis] // width for axis, width in zip(order, widths, strict=True))
    enough = threads
    if len(favourites) == 2 or order[0] in combined:
        bits = min((wish.bits for wish in wishes if wish.axis == order[0]), default=32)
        enough = min(max(_CACHE_LINE_BITS // (widths[0] * bits), 1), WARP)
    counts = _share_out(units, threads, widths[0], enough)

    lanes = [Digit(count, axis, width) for count, axis, width in zip(counts, order, widths, strict=True)]
    runs = [Digit(width, axis, 1) for axis, width in zip(order, widths, strict=True)]
    rounds = [Digit(-(-shape[axis] // (n * width)), axis, n * width) for n, axis, width in lanes if axis is not None]
    if len(favourites) == 2 and {wish.axis for wish in wishes if wish.is_global} >= set(favourites):
        lanes[:2] = _in_patches(lanes[0], lanes[1], wishes)
    return FragmentLayout(shape, (*lanes, copies(threads // prod(counts))), (*runs, *rounds))


def _in_patches(first: Digit, second: Digit, wishes: Sequence[Wish]) -> list[Digit]:
    """For a transposition: each warp takes a patch whose rows and whose columns both fill sectors of memory."""
    along, across = (d.stride * min(wish.bits for wish in wishes if wish.axis == d.axis) for d in (first, second))
    most = min(_CACHE_LINE_BITS // along, WARP * across // _SECTOR_BITS)
    near = gcd(first.extent, max(most, _SECTOR_BITS // along, 1))
    return [first._replace(extent=near), second, Digit(first.extent // near, first.axis, first.stride * near)]


def splits_lines(layout: FragmentLayout, wishes: Sequence[Wish]) -> bool:
    """Whether all accesses run along the rows, but neighbouring lanes take only a part of a row and of a cache line."""
    last, bits = len(layout.shape) - 1, [wish.bits for wish in wishes if wish.is_global]
    if last < 1 or not bits or layout.shape[-2] == 1 or any(wish.axis != last for wish in wishes):
        return False
    lanes = next((digit.extent for digit in layout.threads[:1] if digit.axis == last), 1)
    taken = lanes * layout.run_along(last)
    return lanes < WARP and taken < layout.shape[-1] and taken * min(bits) < _CACHE_LINE_BITS


def _width(wishes: Sequence[Wish], share: int) -> int:
    """The widest vector that any access can use, short of idling threads or striding the widest type too far."""
    deciding = [wish for wish in wishes if wish.is_global] or wishes
    width = min(max(wish.width for wish in deciding), 2 * VECTOR_BITS // max(wish.bits for wish in deciding))
    # Two loads may share a sector through the cache, but two stores that each fill half of one are slow.
    width = min([width, *(VECTOR_BITS // wish.bits for wish in wishes if wish.is_global and wish.is_store)])
    # With narrower runs a thread's next one has the same channels, and needs none of their values loaded again.
    wide = [wish.bits for wish in deciding if wish.recurs and width * wish.bits > VECTOR_BITS]
    if len(wide) >= max(_MANY_LOADS, len(deciding) - len(wide)):
        width = min(width, VECTOR_BITS // min(wide))
    least = 2 if any(wish.bits == 4 and wish.width > 1 for wish in wishes) else 1
    return max(least, min(width, 1 << max(share, 1).bit_length() - 1))


@cache
def _share_out(units: tuple[int, ...], threads: int, width: int, enough: int) -> tuple[int, ...]:
    """How many threads go along each axis: for few registers, then for `enough` of them along the first axis."""

    def plans(rest: tuple[int, ...], spare: int) -> list[tuple[int, ...]]:
        counts = [count for count in range(1, spare + 1) if spare % count == 0]
        covering = next((count for count in counts if count >= rest[0]), spare)
        return [(count, *best(rest[1:], spare // count)) for count in counts if count <= covering]

    def registers(rest: tuple[int, ...], plan: tuple[int, ...]) -> int:
        return prod(-(-extent // count) for extent, count in zip(rest, plan, strict=True))

    @cache
    def best(rest: tuple[int, ...], spare: int) -> tuple[int, ...]:
        return min(plans(rest, spare), key=lambda plan: (registers(rest, plan), prod(plan), -plan[0])) if rest else ()

    def cost(plan: tuple[int, ...]) -> tuple[float, int]:
        scattered = 0 if plan[0] >= min(units[0], enough) else 4 / (plan[0] * width)
        excess = (plan[0] // enough).bit_length() / 64
        return registers(units, plan) * (1 + scattered + excess), prod(plan)

    return min(plans(units, threads), key=cost)
