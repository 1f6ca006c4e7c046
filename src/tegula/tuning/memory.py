"""The memory behind a launch's tensors, as runs of bytes that can be copied with their overlaps and alignments."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tegula import ir
from tegula.runtime import streams
from tegula.runtime.arrays import Array, adapt, allocation, is_torch, span
from tegula.runtime.binding import is_bare
from tegula.toolchain import driver

ALIGNMENT = 256


@dataclass
class Block:
    """A run of bytes, and the tensors in it by their places among the arguments."""

    start: int
    end: int
    arrays: dict[int, Array] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def device(self) -> str:
        return next(iter(self.arrays.values())).device


def blocks_of(program: ir.Program, args: Sequence[Any]) -> list[Block]:
    """The blocks that hold all that the kernels can reach of their tensors. One of unknown extent is in none."""
    found = []
    for place, (param, arg) in enumerate(zip(program.params, args, strict=True)):
        if isinstance(param, ir.Buffer) and (array := adapt(arg)):
            bounds = _range_of_pointer(array) if is_bare(param) else span(array)
            found += [Block(*bounds, {place: array})] if bounds else []
    blocks: list[Block] = []
    for block in sorted(found, key=lambda block: block.start):
        if blocks and block.start < blocks[-1].end:
            blocks[-1].end = max(blocks[-1].end, block.end)
            blocks[-1].arrays.update(block.arrays)
        else:
            blocks.append(block)
    return blocks


def _range_of_pointer(array: Array) -> tuple[int, int] | None:
    """All the memory that a view is part of, which a pointer may wander through, if its library tells."""
    if not (is_torch(array.owner) or hasattr(array.owner, "base")):
        return None
    starts, ends = zip(span(array), allocation(array), strict=True)
    return min(starts), max(ends)


def aligned_room(like: Array, size: int, misalignment: int) -> tuple[Array, int]:
    """New bytes from a tensor's library, and an address among them so far past a boundary, with `size` after it."""
    room = like.new_empty((size + ALIGNMENT,), "uint8")
    return room, room.address + (misalignment - room.address) % ALIGNMENT


def copy(to: int, source: int, count: int, device: str) -> None:
    """Copy bytes within a device, or between it and the host. A GPU does so in the order of the current stream."""
    if device == "cpu":
        ctypes.memmove(to, source, count)
        return
    with driver.current(index := int(device.removeprefix("cuda:"))):
        handles = map(ctypes.c_uint64, (to, source, count, streams.current(index)))
        driver.call("cuMemcpyAsync", *handles)
