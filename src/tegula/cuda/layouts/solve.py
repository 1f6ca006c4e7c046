"""Choosing the layouts, by spreading them from site to fragment and from fragment to site.

Larger loops go first, since they can give the smaller fragments the copies that they need. If that leaves conversions,
the accesses that would cost most to convert go first instead. Where two layouts meet is then the cheapest place.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from math import prod

from tegula import ir
from tegula.cuda.layouts.coalescing import Wish, coalesced, wishes_of
from tegula.cuda.layouts.ownership import TINY, Use, image, preimage, replicated, serves, serves_by_shuffle
from tegula.cuda.layouts.sites import Site, fitted
from tegula.cuda.matmul.shapes import in_result_order
from tegula.layout import Digit, FragmentLayout
from tegula.passes.context import Context

_SPARE_REGISTERS = 128
"""Copies of a fragment may take up so many registers, where that saves a trip through shared memory."""
_LONG, _FEW = 4, 32
"""The elements for each thread from which on a row is long, and the most rows that are few."""
_MANY_LOADS, _MANY_COPIES = 16, 4
_SHARED_WEIGHT, _BARRIER = 4, 4096
"""What a byte through shared memory, and the barrier that goes with it, count for beside a byte that is shuffled."""


@dataclass(frozen=True)
class Solution:
    """A layout for each site, and for each fragment that the sites use."""

    sites: dict[Site, FragmentLayout]
    fragments: dict[ir.Buffer, FragmentLayout]
    makers: dict[ir.Buffer, Site]
    """The loops that run again for each further layout of their fragment."""
    costs: dict[Site, int]
    """Of the conversions at each site that has any, over all its runs."""

    @property
    def cost(self) -> int:
        return sum(self.costs.values())


def solve(sites: list[Site], makers: dict[ir.Buffer, Site], context: Context) -> Solution:
    by_size = _Solver(sites, makers, context, by_cost=False).run()
    if not by_size.cost:
        return by_size
    return min(by_size, _Solver(sites, makers, context, by_cost=True).run(), key=lambda solution: solution.cost)


def wishes_of_largest(sites: list[Site], context: Context) -> list[Wish]:
    """What the largest loop, and all that will inherit its layout, would like of that."""
    solver = _Solver(sites, {}, context, by_cost=False)
    return solver.wishes_around(solver.sites[0])[0] if sites else []


def _is_whole(use: Use, site: Site) -> bool:
    """Whether each trip has an element of its own, so that the fragment's layout settles the loop's."""
    if site.is_join and use.free_axes == [len(site.shape) - 1]:
        return 2 * use.fragment.size >= site.size
    return not use.free_axes and use.fragment.size >= site.size


def _is_a_partner(index: ir.Expr) -> bool:
    """As in a sorting network or a butterfly."""
    return isinstance(index, ir.Apply) and index.op == "xor"


def _is_producers(site: Site) -> bool:
    """A producer has time for more loads, and none for barriers."""
    return isinstance(site.stmt, ir.Parallel) and site.stmt.asynchronous


class _Solver:
    def __init__(self, sites: list[Site], makers: dict[ir.Buffer, Site], context: Context, by_cost: bool) -> None:
        self.makers, self.context, self.by_cost = dict(makers), context, by_cost
        self.cheap = frozenset(makers)
        self.sites = sorted(
            sites, key=lambda s: (s.is_thread_level, -s.size // (1 + s.is_join) * (s.runs if by_cost else 1))
        )
        self.layouts: dict[ir.Buffer, FragmentLayout] = {}
        self.chosen: dict[Site, FragmentLayout] = {}
        self.users: dict[ir.Buffer, list[tuple[int, Use]]] = defaultdict(list)
        self.ready: list[tuple[int, int, int]] = []
        """A heap of the accesses with a layout on one side: their urgency, their site's rank, their place in it."""
        for rank, site in enumerate(self.sites):
            for use in site.uses:
                self.users[use.fragment].append((rank, use))

    def run(self) -> Solution:
        for buffer, users in self.users.items():
            group = self.sites[users[0][0]].group
            awkward = any(self.sites[rank].is_thread_level or len(use.known) < len(use.indices) for rank, use in users)
            if preset := fitted(buffer.layout, group):
                self.lay(buffer, preset)
            elif buffer.size == 1 or (buffer.size <= TINY and awkward):
                self.lay(buffer, replicated(buffer.extents, group.count))
        for rank, site in enumerate(self.sites):
            if site.layout and not site.is_thread_level:
                self.visit(rank)
        for seed in range(len(self.sites)):
            self.spread()
            self.visit(seed)
        self.spread()
        for buffer, users in self.users.items():
            if buffer not in self.layouts:
                self.layouts[buffer] = coalesced(buffer.extents, self.sites[users[0][0]].group.count)
        costs = {site: site.runs * self.cost(site, layout, site.uses, True) for site, layout in self.chosen.items()}
        return Solution(self.chosen, self.layouts, self.makers, {site: cost for site, cost in costs.items() if cost})

    def spread(self) -> None:
        while self.ready:
            _, rank, place = heapq.heappop(self.ready)
            self.visit(rank)
            self.pass_on(self.sites[rank], self.sites[rank].uses[place])

    def queue(self, rank: int, use: Use) -> None:
        site = self.sites[rank]
        urgency = site.runs * use.fragment.nbytes if self.by_cost else 0
        heapq.heappush(self.ready, (-urgency, rank, site.uses.index(use)))

    def lay(self, buffer: ir.Buffer, layout: FragmentLayout) -> None:
        self.layouts[buffer] = layout
        for rank, use in self.users[buffer]:
            site = self.sites[rank]
            if not site.is_thread_level and _is_whole(use, site):
                self.queue(rank, use)

    def visit(self, rank: int) -> None:
        if (site := self.sites[rank]) in self.chosen:
            return
        layout = site.layout or self.choose(site)
        only_stores = not site.layout and not any(use.writes for use in site.uses)
        self.chosen[site] = in_result_order(layout) if only_stores else layout
        for use in site.uses:
            if self.by_cost:
                self.queue(rank, use)
            else:
                self.pass_on(site, use)

    def pass_on(self, site: Site, use: Use) -> None:
        """Give a fragment that has no layout yet the one that serves this access."""
        if use.fragment not in self.layouts and (guess := image(self.chosen[site], use)):
            share = -(-use.fragment.size // site.group.count)
            affordable = guess.register_count <= max(_SPARE_REGISTERS, 2 * share) or use.axes is not None
            if not _is_producers(site) and self.is_gathered_again(use, guess):
                del self.makers[use.fragment]
                self.lay(use.fragment, coalesced(use.fragment.extents, site.group.count))
            elif affordable and serves(self.chosen[site], guess, use):
                self.lay(use.fragment, guess)

    def cost(self, site: Site, layout: FragmentLayout, uses: list[Use], is_final: bool = False) -> int:
        """Of one run's conversions, in bytes that a shuffle would move in the same time.

        While layouts are still being chosen, a fragment that can be made again counts too, to keep such copies few.
        """
        moved: dict[ir.Buffer, int] = {}
        for use in uses:
            held, maker, size = self.layouts[use.fragment], self.makers.get(use.fragment), use.fragment.nbytes
            remade = maker and not use.writes and (use.free_axes or not ir.effects(maker.stmt).reads)
            if not (is_final and remade) and not serves(layout, held, use):
                cost = size if serves_by_shuffle(layout, held, use) else _SHARED_WEIGHT * size + _BARRIER * is_final
                moved[use.fragment] = max(moved.get(use.fragment, 0), cost)
        effects = ir.effects(site.stmt)
        return sum(cost * (1 + (tile in effects.reads and tile in effects.writes)) for tile, cost in moved.items())

    def is_gathered_again(self, use: Use, layout: FragmentLayout) -> bool:
        """Whether many threads would each load the same elements one by one. Shared memory spreads them for less."""
        maker = self.makers.get(use.fragment)
        if maker is None or use.writes or layout.register_count < _MANY_LOADS or layout.copy_count < _MANY_COPIES:
            return False
        assert isinstance(maker.stmt, ir.Parallel)
        loads = any(buffer.scope is ir.Scope.GLOBAL for buffer in ir.effects(maker.stmt).reads)
        return loads and all(wish.width == 1 for wish in wishes_of(maker.stmt, self.context))

    def choose(self, site: Site) -> FragmentLayout:
        laid = [use for use in site.uses if use.fragment in self.layouts]

        def cost(layout: FragmentLayout) -> int:
            return self.cost(site, layout, laid)

        inherited = dict.fromkeys(self.guesses(site, [use for use in laid if _is_whole(use, site)]))
        # One that leaves half of the threads idle is worth that only if it saves every conversion.
        anchored = [layout for layout in inherited if prod(layout.padded_shape) < 2 * site.size or not cost(layout)]
        if anchored:
            return anchored[0] if len(anchored) == 1 else min(anchored, key=cost)
        default = self.coalesced(site)
        if isinstance(site.stmt, ir.Parallel) and any(wish.is_global for wish in wishes_of(site.stmt, self.context)):
            # Rows or columns that are cheaply made again, such as indices, must not cost a tile its wide accesses.
            laid = [use for use in laid if use.writes or not use.free_axes or use.fragment not in self.cheap]
        if not cost(default):
            return default
        guesses = self.guesses(site, [use for use in laid if self.layouts[use.fragment].copy_count > 1 or use.serial])
        fair = (guess for guess in guesses if guess.register_count <= 2 * default.register_count)
        alike = (self.layouts[use.fragment] for use in laid if use.fragment.extents == site.shape)
        return min(dict.fromkeys((default, *fair, *alike)), key=cost)

    def guesses(self, site: Site, uses: list[Use]) -> Iterator[FragmentLayout]:
        for use in uses:
            held = self.layouts[use.fragment]
            if (guess := preimage(held, use)) and serves(guess, held, use):
                yield guess

    def coalesced(self, seed: Site) -> FragmentLayout:
        """The layout that suits all that will inherit it, with no threads along the axes that serial loops index."""
        wishes, combined, serial = self.wishes_around(seed)
        if not wishes and not serial:
            wishes, serial = self.wishes_of_a_long_operand(seed)
        if seed.is_join:  # threads along these axes would each compute all of the tiles that are stacked
            serial.update(takewhile(lambda axis: seed.shape[axis] == 2, reversed(range(len(seed.shape)))))
        shape = tuple(1 if axis in serial else extent for axis, extent in enumerate(seed.shape))
        if not serial or prod(shape) < seed.group.count or any(wish.axis in serial for wish in wishes):
            return coalesced(seed.shape, seed.group.count, wishes, combined)
        part = coalesced(shape, seed.group.count, wishes, combined)
        rounds = (Digit(seed.shape[axis], axis, 1) for axis in sorted(serial, reverse=True))
        return FragmentLayout(seed.shape, part.threads, (*part.registers, *rounds))

    def wishes_of_a_long_operand(self, seed: Site) -> tuple[list[Wish], set[int]]:
        """If a long row is spread over a few others, each thread takes a piece of it, and computes only that."""
        for site, axes in self.heirs(seed).items():
            for use in site.uses if site.size == seed.size else ():
                long = use.fragment.size >= _LONG * seed.group.count and seed.size <= _FEW * use.fragment.size
                if long and use.axes and use.free_axes and use.fragment not in self.layouts:
                    back = {held: axes[own] for own, held in use.axes.items() if own in axes}
                    sources = (self.sites[rank] for rank, other in self.users[use.fragment] if other.writes)
                    if source := next((each for each in sources if each.shape == use.fragment.extents), None):
                        wishes = self.wishes_around(source)[0]
                        spread = {axes[axis] for axis in use.free_axes if axis in axes}
                        return [replace(wish, axis=back[wish.axis]) for wish in wishes if wish.axis in back], spread
        return [], set()

    def wishes_around(self, seed: Site) -> tuple[list[Wish], set[int], set[int]]:
        """Of all that will inherit the seed's layout, in its terms: their wishes, the axes that they combine, and
        those along which other loops take one slice at a time."""
        wishes: list[Wish] = []
        combined: set[int] = set()
        serial: set[int] = set()
        seen: set[ir.Buffer] = set()
        for site, axes in self.heirs(seed).items():
            if isinstance(site.stmt, ir.Parallel):
                wishes += [replace(w, axis=axes[w.axis]) for w in wishes_of(site.stmt, self.context) if w.axis in axes]
            elif isinstance(site.stmt, ir.Reduce | ir.Scan) and site.stmt.axis in axes:
                combined.add(axes[site.stmt.axis])
            for neighbour, other, seed_axes in self.neighbours(site, axes, seen):
                if other.axes is None and not neighbour.is_thread_level:
                    sliced = (held for held, index in other.known.items() if index.vars.isdisjoint(other.vars))
                    serial.update(seed_axes[held] for held in sliced if held in seed_axes)
                    paired = (held for held, index in other.known.items() if _is_a_partner(index))
                    combined.update(seed_axes[held] for held in paired if held in seed_axes)
        return wishes, combined, serial

    def heirs(self, seed: Site) -> dict[Site, dict[int, int]]:
        """The sites that will inherit the seed's layout, each with the seed's axis for each of its own."""
        axes_of = {seed: {axis: axis for axis in range(len(seed.shape))}}
        pending, seen = [seed], set[ir.Buffer]()
        for site in pending:
            for neighbour, other, seed_axes in self.neighbours(site, axes_of[site], seen):
                if neighbour not in axes_of and other.axes is not None:
                    axes_of[neighbour] = {own: seed_axes[h] for own, h in other.axes.items() if h in seed_axes}
                    pending.append(neighbour)
        return axes_of

    def neighbours(
        self, site: Site, axes: dict[int, int], seen: set[ir.Buffer]
    ) -> Iterator[tuple[Site, Use, dict[int, int]]]:
        """The other uses of the fragments that a site sweeps, with the seed's axis for each of the fragment's."""
        for use in site.uses:
            if use.axes is not None and not use.free_axes and use.fragment not in seen:
                seen.add(use.fragment)
                seed_axes = {held: axes[own] for own, held in use.axes.items() if own in axes}
                others = self.users[use.fragment]
                yield from ((self.sites[rank], other, seed_axes) for rank, other in others if not other.free_axes)
