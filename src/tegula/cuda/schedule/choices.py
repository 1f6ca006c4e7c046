"""A schedule as a value: every choice that `search.py` weighs and `apply.py` carries out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from tegula import ir
from tegula.cuda.schedule.feeds import Feed
from tegula.cuda.schedule.modulo import TripOrder
from tegula.cuda.schedule.prefetch import Prefetch


@dataclass(frozen=True)
class Schedule:
    """With the defaults, the kernel as it was written."""

    form: ir.Block = ()
    """The statements that the rest is about, where they are not the kernel's own."""
    doubles: bool = False
    """Whether a trip of those stands for two of the kernel's."""

    # Which role runs each statement, in which stage, and in what order.
    feeds: tuple[Feed, ...] = ()
    """The loads that a producer makes."""
    prefetches: tuple[Prefetch, ...] = ()
    """The loops whose threads start their own loads, some trips early."""
    orders: tuple[TripOrder, ...] = ()
    """For the loops whose other statements do not run as written."""
    overlaps: bool = True
    """Whether the threads go on while a product runs. That product holds on to its operands' memory."""

    # How shared memory is spent.
    slots: int = 1
    """In the ring of each load of a pipelined loop."""
    outer_slots: int = 1
    """For what is loaded once for a tile. With two, the next tile's load need not wait for this tile's end."""
    alternates: bool = False
    """Whether an operand that the threads compute has two slots."""
    staging_slots: int = 0
    """For each warp's stores by TMA."""
    rearranges: bool = False
    """Whether the other stores of results pass through a shared tile."""

    # How a multiprocessor is shared.
    blocks: int = 0
    """With a producer, its registers and shared memory are divided among so many."""
    persistent: bool = False
    in_rounds: bool = False
    """Whether persistent blocks make way for others, a few times, so that the hardware can even out their work."""
    paired: bool = False
    """Whether two blocks form a cluster, and fetch once what both want."""

    halves: bool = False
    """Whether two blocks share each tile of a last wave that is at most half full."""

    @cached_property
    def gathers(self) -> bool:
        """Whether the producer needs a whole warpgroup for its loads."""
        return not all(feed.by_tma for feed in self.feeds)

    @cached_property
    def is_rotated(self) -> bool:
        return any(order.put_off for order in self.orders)

    @cached_property
    def loops(self) -> list[ir.For]:
        """Those whose loads run ahead."""
        fed = [feed.loop for feed in self.feeds if feed.loop]
        return list(dict.fromkeys(fed + [prefetch.loop for prefetch in self.prefetches]))

    @property
    def early_loads(self) -> set[ir.Stmt]:
        return {feed.load for feed in self.feeds} | {load for each in self.prefetches for load in each.loads}

    def formed(self, kernel: ir.Kernel) -> ir.Kernel:
        return replace(kernel, body=self.form or kernel.body)

    def __str__(self) -> str:
        if self.feeds:
            ways = dict.fromkeys(way for feed in self.feeds for way in feed.ways)
            parts = [f"a producer with {' and '.join(sorted(ways))}", f"{self.slots} slot{'s' * (self.slots > 1)}"]
        else:
            parts = [f"cp.async in {self.slots} stages" if self.prefetches else "as written"]
        parts += ["two trips at once"] * self.doubles
        late = [product.loc.line for order in self.orders for product in order.put_off[:1]]
        parts += [f"rotated at line {late[0]}" if late else "reordered"] * bool(self.orders)
        parts += ["operands in two slots"] * self.alternates
        parts += [f"{self.blocks} block{'s' * (self.blocks > 1)} to a multiprocessor"] * bool(self.blocks)
        return ", ".join(
            [*parts, *["persistent" + " in rounds" * self.in_rounds] * self.persistent, *["in pairs"] * self.paired]
        )
