"""A map from a fragment's indices to the threads and registers that hold its elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from tegula import ir
from tegula.deferred import np
from tegula.layout import Digit, FragmentLayout
from tegula.tilelang.frontend.buffers import flatten
from tegula.tilelang.frontend.trace import current
from tegula.tilelang.frontend.values import constant, plain, wrap
from tegula.tilelang.layout.layout import Layout, as_indices

__all__ = [
    "Fragment", "make_fully_replicated_layout_fragment", "make_gemm_fragment_8x8", "make_gemm_fragment_8x8_transposed",
]  # fmt: skip


def _runs(line: Any) -> list[tuple[int, int, int]] | None:
    """Cut a coordinate into digits along which a number grows evenly: (extent, stride, growth) for each."""
    digits, stride = [], 1
    while stride < len(line):
        picks = line[::stride]
        uneven = np.flatnonzero(picks != np.arange(len(picks)) * picks[1])
        extent = int(uneven[0]) if len(uneven) else len(picks)
        if extent < 2 or len(picks) % extent:
            return None
        digits.append((extent, stride, int(picks[1])))
        stride *= extent
    return digits


class Fragment(Layout):
    """Element `indices` is held by thread `forward_thread_fn(*indices)`, in register `forward_index_fn(*indices)`.

    `forward_fn` gives both at once. With `replicate`, the thread's function takes the number of the copy as well.
    """

    def __init__(
        self,
        shape: Sequence[Any],
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        self.copies = constant(replicate, "replicate")
        self.copy = ir.index_var("copy", self.copies)
        extra = [wrap(self.copy)] if self.copies > 1 else []

        def register(*indices: Any) -> Any:
            if forward_fn is not None:
                thread, place = forward_fn(*indices, *extra)
            else:
                assert forward_thread_fn is not None, "T.Fragment needs forward_fn or forward_thread_fn"
                thread, place = (
                    forward_thread_fn(*indices, *extra),
                    forward_index_fn(*indices) if forward_index_fn else (),
                )
            (self.holder,) = as_indices(thread)
            return place

        super().__init__(shape, register)

    def get_thread_size(self) -> int:
        """How many threads hold it."""
        return self.holder.range.high + 1

    def _thread_of(self, indices: Sequence[Any], copy: Any) -> Any:
        values = dict(zip((*self.vars, self.copy), as_indices([*indices, copy]), strict=True))
        return wrap(ir.substitute(self.holder, values))

    def repeat(self, repeats: Sequence[int], repeat_on_thread: bool = False, lower_dim_first: bool = True) -> Fragment:
        """A larger tile made of such tiles, which take further threads or else further registers."""
        shape, order = self.get_input_shape(), slice(None, None, 1 if lower_dim_first else -1)

        def thread(*indices: Any) -> Any:
            pairs = list(zip(indices, shape, strict=False))
            tile = flatten(as_indices([i // n for i, n in pairs])[order], as_indices(repeats)[order])
            own = self._thread_of([i % n for i, n in pairs], indices[-1] if self.copies > 1 else 0)
            return own + wrap(tile) * self.get_thread_size() if repeat_on_thread else own

        larger = [size * count for size, count in zip(shape, repeats, strict=True)]
        return Fragment(larger, forward_thread_fn=thread, replicate=self.copies)

    def replicate(self, replicate: int) -> Fragment:
        """The same tile held so many times, by further threads."""

        def thread(*indices: Any) -> Any:
            *place, copy = indices
            return self._thread_of(place, copy % self.copies) + copy // self.copies * self.get_thread_size()

        return Fragment(self.get_input_shape(), None, thread, self.copies * replicate) if replicate > 1 else self

    def map_forward_thread(self, indices: Sequence[Any]) -> list[Any]:
        """The thread that holds an element's first copy."""
        return [plain(self._thread_of(indices, 0).expr)]

    def for_block(self, extents: Sequence[ir.Expr]) -> FragmentLayout | None:
        """The same threads as digits, for a tile of the open kernel; None if digits cannot say it."""
        from tegula.passes.tables import can_tabulate, tabulate

        known = (*self.vars, self.copy)
        if tuple(extents) != self.extents or any(n.vars for n in extents) or not can_tabulate(self.holder, known):
            return None
        shape = (*(extent.range.low for extent in extents), self.copies)
        grids = np.indices(shape, sparse=True)
        table = np.broadcast_to(tabulate(self.holder, dict(zip(known, grids, strict=True))), shape)
        threads: list[tuple[int, Digit]] = []
        registers: list[tuple[int, Digit]] = []
        rebuilt: Any = 0
        for axis in reversed(range(len(shape))):
            runs = _runs(table[tuple(slice(None) if other == axis else 0 for other in range(len(shape)))])
            if runs is None:
                return None
            for extent, stride, growth in runs:
                digit = Digit(extent, axis, stride) if axis < len(extents) else Digit(extent, None, 0)
                (threads if growth else registers).append((growth, digit))
                rebuilt = rebuilt + grids[axis] // stride % extent * growth
        threads.sort(key=lambda pair: pair[0])
        dense = all(growth == prod(d.extent for _, d in threads[:place]) for place, (growth, _) in enumerate(threads))
        layout = FragmentLayout(shape[:-1], tuple(d for _, d in threads), tuple(d for _, d in registers))
        block = prod(current().open_kernel("a fragment's layout").thread_shape)
        fits = dense and bool(np.all(rebuilt == table)) and layout.is_valid and layout.thread_count == block
        return layout if fits and all(nest.kind != "threads" for nest in current().nests) else None


def make_fully_replicated_layout_fragment(buffer: Any, threads: int) -> Fragment:
    """Every thread holds every element."""
    extents = as_indices(buffer.shape)

    def place(*indices: Any) -> Any:
        return indices[-1] if threads > 1 else 0, flatten(as_indices(indices[: len(extents)]), extents)

    return Fragment(buffer.shape, place, replicate=threads)


def make_gemm_fragment_8x8() -> Fragment:
    """The block that a warp's matrix instructions are made of: each thread holds two neighbours in a row."""
    return Fragment((8, 8), lambda i, j: (i * 4 + j // 2, j % 2))


def make_gemm_fragment_8x8_transposed() -> Fragment:
    """As `make_gemm_fragment_8x8`, with the two neighbours in a column."""
    return Fragment((8, 8), lambda i, j: (j * 4 + i // 2, i % 2))
