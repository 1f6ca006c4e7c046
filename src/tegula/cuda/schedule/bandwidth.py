"""The cost of a kernel whose loops have no product. Those wait for memory, so what counts is the bytes in flight.

By Little's law a multiprocessor reaches its share of the bandwidth only with so many. A launch with few blocks gets
them from a ring. One with many blocks of few trips has them anyway, unless the rings leave no room for its blocks.
"""

from __future__ import annotations

from math import hypot, prod

from tegula import ir
from tegula.cuda.schedule.choices import Schedule
from tegula.cuda.schedule.cost import CONSTANTS, Estimate, Loop, Profile
from tegula.cuda.schedule.launches import shares_rows
from tegula.cuda.schedule.work import likely
from tegula.hardware.devices import Gpu

_IN_FLIGHT = 16 << 10
"""Bytes, with which a multiprocessor has 0.7 of its bandwidth."""
_LOADING = 0.25
"""The share of a trip for which its loads are under way, if they do not run ahead."""
_USUAL_REGISTERS = 48
"""The count of live fragments says little here, since ptxas does not hold a tile that only passes through."""
_STAGING = 1.1
"""A factor for the way through shared memory, and its barrier."""
_CROWDING = 0.2
"""The share of time that is added if one block takes all of shared memory."""
_USUAL_LAUNCHES = ((2, 32), (8, 8), (32, 2), (32, 1))
"""A multiprocessor's blocks, and a loop's trips."""
_SHARING_LAUNCHES = ((1, 64), (2, 64), (4, 32))
"""Where the blocks share out rows among themselves, which is done to have few of them."""


def estimate_streaming(kernel: ir.Kernel, tile: Profile, schedule: Schedule, shared_bytes: int, gpu: Gpu) -> Estimate:
    resident = max(gpu.resident_blocks(kernel.threads, _USUAL_REGISTERS, shared_bytes), 1)
    launches = _SHARING_LAUNCHES if any(shares_rows(loop.stmt, kernel) for loop in tile.loops) else _USUAL_LAUNCHES

    def cycles(loop: Loop, blocks: int, usual_trips: int) -> float:
        size, trips = max(loop.work.loaded, 1), max(likely(loop.counts, usual_trips), 1)
        ahead = loop.prefetched * min(schedule.slots - 1.5, trips - 1)
        lack = _IN_FLIGHT / (min(blocks, resident) * (size * _LOADING + ahead))
        return trips * size / CONSTANTS.load_rate * hypot(1, lack) * (_STAGING if loop.prefetched else 1)

    times = [sum(loop.runs * cycles(loop, *launch) for loop in tile.loops) for launch in launches]
    crowding = 1 + _CROWDING * shared_bytes / gpu.shared_per_multiprocessor
    return Estimate(prod(times) ** (1 / len(times)) * crowding, "global memory")
