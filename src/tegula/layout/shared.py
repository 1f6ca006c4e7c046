"""How a shared buffer is laid out so that neither its rows nor its columns fall into one bank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tegula.layout.fragment import Index

CHUNK_BYTES = 16
"""A swizzle moves pieces of this size, so an aligned access up to it stays whole."""


@dataclass(frozen=True)
class SharedLayout:
    """The layout that the copy engine and the tensor cores call a swizzle of `swizzle` (32, 64 or 128) bytes.

    The last axis is cut into panels `swizzle` bytes wide. A panel holds all rows (the axis before the last), and
    within it the 16-byte chunks of each row are permuted by the row's number. Leading axes number such matrices.
    The rows must be a multiple of 8, and the last axis a whole number of panels.
    """

    swizzle: int
    bits: int
    """Of one element."""

    @property
    def panel_width(self) -> int:
        return self.swizzle * 8 // self.bits

    @property
    def alignment(self) -> int:
        """The pattern repeats every eight rows, and is tied to the address."""
        return 8 * self.swizzle

    def offset(self, shape: Sequence[int], indices: Sequence[Index], permuted: bool = True) -> Index:
        """An element's place, in elements. Descriptors take it unpermuted, since the hardware does that."""
        *_, rows, columns = shape
        *outer, row, column = indices
        matrix = row * 0
        for extent, index in zip(shape, outer, strict=False):
            matrix = matrix * extent + index
        width, chunk = self.panel_width, CHUNK_BYTES * 8 // self.bits
        within = column % width
        if permuted:
            within = (within // chunk ^ row // (128 // self.swizzle) % (width // chunk)) * chunk + column % chunk
        place: Index = matrix * (rows * columns) + column // width * (rows * width) + row * width + within
        return place
