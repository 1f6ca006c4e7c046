"""What each hardware instruction does, as far as a pass must know. No pass looks at an instruction's name.

An `ir.Call` names a row. `codegen/intrinsics.py` has its PTX, and the emulator a model of it.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import partial
from typing import Literal

from tegula.hardware.devices import Feature, Gpu


class Unit(enum.Enum):
    """The part of a multiprocessor that an instruction keeps busy."""

    ALU = "arithmetic"
    SHUFFLE = "exchanges between lanes"
    MEMORY = "loads and stores"
    TENSOR = "tensor cores"
    COPY_ENGINE = "copy engine"
    CONTROL = "barriers, fences and clocks"


class Among(enum.IntEnum):
    """A set of threads, from the narrowest to the widest."""

    THREAD = enum.auto()
    LANES = enum.auto()
    """Those of a warp that the first argument names."""
    WARP = enum.auto()
    WARPGROUP = enum.auto()
    COUNTED = enum.auto()
    """The warps at a numbered barrier. The arguments are its number and their count of threads."""
    BLOCK = enum.auto()
    CLUSTER = enum.auto()
    GRID = enum.auto()
    STREAM = enum.auto()
    """Those of the kernels that are launched before and after this one."""


class Queue(enum.Enum):
    """Work that a thread has issued and that finishes in order.

    A *commit* makes a group of what was issued since the last one. A *wait* returns once no more groups are unfinished
    than its first parameter says. A commit that has an mbarrier makes no group: it arrives there when all is finished.
    """

    COPIES = "cp.async loads"
    STORES = "TMA stores"
    PRODUCTS = "products"


@dataclass(frozen=True)
class Operation:
    """One row. Arguments are named by their positions in the call."""

    name: str
    unit: Unit
    cycles: int
    """Roughly, from its issue until its result can be used, when nothing else is running."""
    together: Among = Among.THREAD
    """Who must run it together."""
    needs: Feature | None = None

    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    """The pointers and tensor maps through which it does so. An mbarrier is in neither."""
    proxy: Literal["generic", "async"] = "generic"
    """The way that its accesses take to memory. Only a fence orders an "async" one after the threads' own."""
    within_chunk: bool = False
    """Whether each pointer stands for at most 16 aligned bytes, which a swizzle keeps together."""
    hinted: Literal["load", "store"] | None = None
    """For an access to global memory whose parameters, after the first, are its hints."""

    completes: Literal["at once", "mbarrier"] | Queue = "at once"
    commits: Queue | None = None
    awaits: Queue | None = None
    mbarrier: int | None = None
    """The mbarrier that it works on, or that it tells of its completion."""
    expects_bytes: int | None = None
    """The count of bytes that it makes the mbarrier await."""

    arrives: bool = False
    """Whether it tells other threads that the thread's earlier accesses are done."""
    waits: bool = False
    """Whether it waits for such arrivals."""
    reach: Among | None = None
    """Whom it may tell or wait for, if not just those that run it together."""
    fences: Literal["memory", "mbarriers", "registers", "shared proxy", "global proxy"] | None = None

    agreed: Among = Among.THREAD
    """Who all get the same result. For a shuffle, that is its usual use."""
    copies_lane: bool = False
    """Whether its result is the second argument of another lane."""
    tells_time: bool = False
    """Whether it only reads a clock, or lets time pass."""

    @property
    def is_barrier(self) -> bool:
        """Whether those that run it together wait for each other, and see each other's writes."""
        return self.arrives and self.waits

    @property
    def concerns(self) -> Among:
        """The widest set of threads that it involves."""
        return self.reach or self.together

    @property
    def is_asynchronous(self) -> bool:
        return self.completes != "at once"

    @property
    def is_plain(self) -> bool:
        """Whether it only computes or moves data, is done at once, and tells no other thread or unit to go ahead."""
        at_once = not self.is_asynchronous and self.proxy == "generic"
        return self.unit is not Unit.CONTROL and at_once and self.hinted is None

    @property
    def is_scheduling(self) -> bool:
        """Whether a program that uses it has taken charge of warp roles or of asynchronous work."""
        queues = self.is_asynchronous or self.commits or self.awaits or self.mbarrier is not None
        roles = self.together is Among.COUNTED or self.needs in ("clusters", "register_trading", "tma", "wgmma")
        return bool(queues or roles)


_alu = partial(Operation, unit=Unit.ALU, cycles=4)
_lanes = partial(Operation, unit=Unit.SHUFFLE, cycles=24, together=Among.LANES)
_control = partial(Operation, unit=Unit.CONTROL, cycles=20)
_barrier = partial(_control, arrives=True, waits=True)
_move = partial(Operation, unit=Unit.MEMORY, cycles=30, writes=(0,), reads=(1,))
_mbarrier = partial(_control, needs="mbarriers", mbarrier=0, reach=Among.BLOCK)
_bulk = partial(Operation, unit=Unit.COPY_ENGINE, cycles=800, needs="tma", proxy="async")
_warpgroup = partial(Operation, together=Among.WARPGROUP, needs="wgmma")
_product = partial(_warpgroup, unit=Unit.TENSOR, cycles=128, proxy="async", completes=Queue.PRODUCTS, writes=(0,))

PRESENT_LANES = _lanes("present_lanes", together=Among.WARP)
"""The mask of the lanes that take the same way through the program to it. Lowering works that out, so it has no PTX."""
_ROWS = (
    # Arithmetic, and the lanes of a warp.
    _alu("dp4a"),
    _alu("byte_permute"),
    _alu("and_xor"),
    _alu("widen_e4m3"),
    _alu("to_tf32"),
    _alu("convert_pair", writes=(0,)),
    _alu("pin", cycles=0, reads=(0,), writes=(0,)),
    _alu("cluster_rank", needs="clusters", agreed=Among.BLOCK),
    _lanes("shuffle", agreed=Among.WARP, copies_lane=True),
    _lanes("vote", agreed=Among.WARP),
    _lanes("ballot", agreed=Among.WARP),
    _lanes("match_any"),
    _lanes("reduce_lanes", agreed=Among.WARP),
    _control("active_mask"),
    PRESENT_LANES,
    _control("elect", together=Among.WARP),
    _control("clock", tells_time=True),
    _control("global_timer", tells_time=True),
    _control("nanosleep", tells_time=True),
    _control("set_max_registers", together=Among.WARPGROUP, needs="register_trading"),
    # Barriers and fences.
    _barrier("sync_warp", together=Among.LANES, cycles=4),
    _barrier("sync_threads", together=Among.BLOCK),
    _barrier("sync_threads_and", together=Among.BLOCK, agreed=Among.BLOCK),
    _barrier("sync_threads_or", together=Among.BLOCK, agreed=Among.BLOCK),
    _barrier("sync_threads_count", together=Among.BLOCK, agreed=Among.BLOCK),
    _barrier("barrier_sync", together=Among.COUNTED),
    _control("barrier_arrive", together=Among.COUNTED, arrives=True),
    _barrier("cluster_sync", together=Among.CLUSTER, needs="clusters", cycles=200),
    _control("cluster_arrive", together=Among.CLUSTER, needs="clusters", arrives=True),
    _control("cluster_wait", together=Among.CLUSTER, needs="clusters", waits=True, cycles=200),
    _barrier("grid_sync", together=Among.GRID, cycles=2000),
    _control("grid_dependency_launch", arrives=True, reach=Among.STREAM),
    _control("grid_dependency_wait", waits=True, reach=Among.STREAM),
    _control("memory_fence", fences="memory", cycles=500),
    _control("fence_barrier_init", fences="mbarriers"),
    _control("fence_proxy_async", fences="shared proxy"),
    _control("fence_proxy_async_global", fences="global proxy"),
    # Wide accesses.
    _move("move", within_chunk=True),
    _move("zero", reads=()),
    _move("load_global", hinted="load", cycles=600),
    _move("store_global", hinted="store"),
    _control("prefetch"),
    _move("reduce_add", reads=(0, 1)),
    _move("ldmatrix", together=Among.WARP, within_chunk=True),
    _move("stmatrix", together=Among.WARP, within_chunk=True, needs="stmatrix"),
    # Asynchronous copies by threads.
    _move("cp_async", within_chunk=True, completes=Queue.COPIES, cycles=600),
    _control("cp_async_commit", commits=Queue.COPIES),
    _control("cp_async_wait", awaits=Queue.COPIES),
    _mbarrier("cp_async_arrive", commits=Queue.COPIES),
    # Barriers in shared memory.
    _mbarrier("mbarrier_init"),
    _mbarrier("mbarrier_arrive", arrives=True),
    _mbarrier("mbarrier_arrive_remote", arrives=True, needs="clusters", reach=Among.CLUSTER, cycles=200),
    _mbarrier("mbarrier_expect", needs="counted_bytes", expects_bytes=1),
    _mbarrier("mbarrier_arrive_expect", arrives=True, needs="counted_bytes", expects_bytes=1),
    _mbarrier("mbarrier_wait", waits=True),
    # The copy engine.
    _bulk("tma_prefetch", cycles=20),
    _bulk("tma_load", writes=(0,), reads=(1,), completes="mbarrier", mbarrier=2),
    _bulk("tma_load_multicast", writes=(0,), reads=(1,), completes="mbarrier", mbarrier=2, reach=Among.CLUSTER),
    _bulk("tma_store", writes=(0,), reads=(1,), completes=Queue.STORES),
    _bulk("tma_add", writes=(0,), reads=(0, 1), completes=Queue.STORES),
    _control("tma_store_commit", needs="tma", commits=Queue.STORES),
    _control("tma_store_wait", needs="tma", awaits=Queue.STORES),
    # The tensor cores. A descriptor stands for the reads of the products that it is passed to.
    Operation("mma", Unit.TENSOR, 32, Among.WARP, reads=(0, 1, 2), writes=(0,)),
    _product("wgmma_ss", reads=(0,)),
    _product("wgmma_rs", reads=(0, 1)),
    _alu("wgmma_descriptor", needs="wgmma", proxy="async", reads=(0,)),
    _warpgroup("wgmma_fence", Unit.CONTROL, 4, fences="registers"),
    _warpgroup("wgmma_commit", Unit.CONTROL, 4, commits=Queue.PRODUCTS),
    _warpgroup("wgmma_wait", Unit.CONTROL, 4, awaits=Queue.PRODUCTS),
)
OPERATIONS = {row.name: row for row in _ROWS}

ProductUnit = Literal["wgmma", "mma"]
PRODUCTS: dict[ProductUnit, Operation] = {"wgmma": OPERATIONS["wgmma_ss"], "mma": OPERATIONS["mma"]}
"""The row that stands for an `ir.Matmul`, by its unit."""
_MMA_BESIDE_WGMMA = 0.6
"""Roughly the share of the tensor cores' rate that `mma.sync` reaches where they are built for `wgmma`."""


def product_flops(gpu: Gpu, unit: ProductUnit | None, operand_bits: int) -> float:
    """The dense FLOPs that one multiprocessor can do in a cycle. With no unit, a product is made of multiply-adds."""
    if unit is None:
        return gpu.fma_flops
    share = _MMA_BESIDE_WGMMA if gpu.wgmma and unit == "mma" else 1.0
    return gpu.tensor_flops * share * 16 / operand_bits
