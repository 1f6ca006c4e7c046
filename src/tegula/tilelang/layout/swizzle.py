"""Ready-made layouts for shared buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tegula.tilelang.frontend.buffers import flatten, region_of
from tegula.tilelang.frontend.dtypes import DataType
from tegula.tilelang.frontend.lending import SWIZZLES
from tegula.tilelang.layout.layout import Layout, as_indices

__all__ = [
    "make_full_bank_swizzled_layout", "make_half_bank_swizzled_layout", "make_linear_layout",
    "make_quarter_bank_swizzled_layout", "make_swizzled_layout", "make_wgmma_swizzled_layout",
]  # fmt: skip


def get_swizzle_layout(row_idx: Any, col_idx: Any, row_size: int, dtype: Any, swizzle_bytes: int | None = None) -> Any:
    """An element's row and column once the 16-byte chunks of each row are permuted by the row's number."""
    bits = DataType(dtype).bits
    span = swizzle_bytes or next((size for size in (128, 64, 32) if row_size * bits % (size * 8) == 0), 16)
    chunk = 128 // bits
    return row_idx, (col_idx // chunk ^ row_idx // (128 // span) % (span // 16)) * chunk + col_idx % chunk


def make_linear_layout(buffer: Any) -> Layout:
    """Row-major order."""
    whole = region_of(buffer, "the operand").buffer
    return Layout(whole.shape, lambda *indices: flatten(as_indices(indices), whole.extents))


def _swizzled(span: int | None) -> Callable[..., Layout]:
    def make(buffer: Any, k_major: Any = True, *hints: Any, **more_hints: Any) -> Layout:
        whole = region_of(buffer, "the operand").buffer
        if len(whole.shape) < 2:
            return make_linear_layout(whole)
        layout = Layout(
            whole.shape, lambda *i: (*i[:-2], *get_swizzle_layout(i[-2], i[-1], whole.shape[-1], whole.dtype, span))
        )
        if k_major is not False or whole.dtype.bits == 16:  # TileLang pads the others
            layout.swizzles = (span,) if span else SWIZZLES
        return layout

    make.__doc__ = f"A swizzle of {f'{span} bytes' if span else 'the widest span that divides the rows'}."
    return make


make_swizzled_layout = make_wgmma_swizzled_layout = _swizzled(None)
make_full_bank_swizzled_layout = _swizzled(128)
make_half_bank_swizzled_layout = _swizzled(64)
make_quarter_bank_swizzled_layout = _swizzled(32)
