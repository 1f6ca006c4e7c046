"""Choosing the layouts. Larger loops go first, since they can give the smaller fragments the copies that they need."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tegula import ir
from tegula.cuda.coalescing import Wish, coalesced, wishes_of
from tegula.cuda.inference.sites import Site, fitted
from tegula.cuda.ownership import TINY, Use, image, preimage, replicated, serves, serves_by_shuffle
from tegula.layout import FragmentLayout
from tegula.passes.context import Context

_SPARE_REGISTERS = 128
"""Copies of a fragment may take up so many registers, where that saves a trip through shared memory."""


def solve(sites: list[Site], context: Context) -> dict[ir.Buffer, FragmentLayout]:
    """Set the layout of each site, and give that of each fragment that the sites use."""
    solver = _Solver(sites, context)
    solver.run()
    return solver.layouts


def _is_whole(use: Use, site: Site) -> bool:
    """Whether each trip has an element of its own, so that the fragment's layout settles the loop's."""
    return not use.free_axes and use.fragment.size >= site.size


class _Solver:
    def __init__(self, sites: list[Site], context: Context) -> None:
        self.context = context
        self.sites = sorted(sites, key=lambda site: (site.is_thread_level, -site.size))
        self.layouts: dict[ir.Buffer, FragmentLayout] = {}
        self.users: dict[ir.Buffer, list[tuple[int, Use]]] = defaultdict(list)
        self.ready: list[int] = []
        """A heap of the sites that a laid-out fragment settles."""
        self.done: set[Site] = set()
        for rank, site in enumerate(self.sites):
            for use in site.uses:
                self.users[use.fragment].append((rank, use))

    def run(self) -> None:
        for buffer, users in self.users.items():
            group = self.sites[users[0][0]].group
            awkward = any(self.sites[rank].is_thread_level or len(use.known) < len(use.indices) for rank, use in users)
            if preset := fitted(buffer.layout, group):
                self.lay(buffer, preset)
            elif buffer.size == 1 or (buffer.size <= TINY and awkward):
                self.lay(buffer, replicated(buffer.extents, group.count))
        for site in self.sites:
            if site.layout and not site.is_thread_level:
                self.visit(site)
        for seed in self.sites:
            while self.ready:
                self.visit(self.sites[heapq.heappop(self.ready)])
            self.visit(seed)
        for buffer, users in self.users.items():
            if buffer not in self.layouts:
                self.layouts[buffer] = coalesced(buffer.extents, self.sites[users[0][0]].group.count)

    def lay(self, buffer: ir.Buffer, layout: FragmentLayout) -> None:
        self.layouts[buffer] = layout
        for rank, use in self.users[buffer]:
            site = self.sites[rank]
            if not site.is_thread_level and _is_whole(use, site):
                heapq.heappush(self.ready, rank)

    def visit(self, site: Site) -> None:
        if site in self.done:
            return
        self.done.add(site)
        layout = site.layout = site.layout or self.choose(site)
        for use in site.uses:
            if use.fragment not in self.layouts and (guess := image(layout, use)):
                share = -(-use.fragment.size // site.group.count)
                affordable = guess.register_count <= max(_SPARE_REGISTERS, 2 * share) or use.axes is not None
                if affordable and serves(layout, guess, use):
                    self.lay(use.fragment, guess)

    def choose(self, site: Site) -> FragmentLayout:
        laid = [use for use in site.uses if use.fragment in self.layouts]

        def cost(layout: FragmentLayout) -> int:
            """Roughly, the bytes that would pass through shared memory. A shuffle counts for less."""
            moved: dict[ir.Buffer, int] = {}
            for use in laid:
                if not serves(layout, held := self.layouts[use.fragment], use):
                    weight = 1 if serves_by_shuffle(layout, held, use) else 4
                    moved[use.fragment] = max(moved.get(use.fragment, 0), weight)
            return sum(buffer.nbytes * weight for buffer, weight in moved.items())

        anchored = list(dict.fromkeys(self.guesses(site, [use for use in laid if _is_whole(use, site)])))
        if anchored:
            return anchored[0] if len(anchored) == 1 else min(anchored, key=cost)
        default = coalesced(site.shape, site.group.count, *self.wishes_around(site))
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

    def wishes_around(self, seed: Site) -> tuple[list[Wish], set[int]]:
        """The wishes of all that will inherit the seed's layout, and the axes that they combine, in its terms."""
        wishes: list[Wish] = []
        combined: set[int] = set()
        axes_of = {seed: {axis: axis for axis in range(len(seed.shape))}}
        pending, seen = [seed], set[ir.Buffer]()
        for site in pending:
            axes = axes_of[site]
            if isinstance(site.stmt, ir.Parallel):
                wishes += [replace(w, axis=axes[w.axis]) for w in wishes_of(site.stmt, self.context) if w.axis in axes]
            elif isinstance(site.stmt, ir.Reduce | ir.Scan) and site.stmt.axis in axes:
                combined.add(axes[site.stmt.axis])
            for use in site.uses:
                if use.axes is None or use.free_axes or use.fragment in seen:
                    continue
                seen.add(use.fragment)
                seed_axes = {held: axes[own] for own, held in use.axes.items() if own in axes}
                for rank, other in self.users[use.fragment]:
                    neighbour = self.sites[rank]
                    if neighbour not in axes_of and other.axes is not None and not other.free_axes:
                        axes_of[neighbour] = {own: seed_axes[h] for own, h in other.axes.items() if h in seed_axes}
                        pending.append(neighbour)
        return wishes, combined
