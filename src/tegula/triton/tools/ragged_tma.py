"""Descriptors of a tensor that holds sequences of different lengths, one after another along an axis.

As in Triton, such a descriptor has two more axes than its tensor, in front.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tegula.triton.frontend import types
from tegula.triton.frontend.arithmetic import convert
from tegula.triton.frontend.tile import tensor
from tegula.triton.language.blocks import tensor_descriptor
from tegula.triton.language.shapes import replaced
from tegula.triton.tools.tensor_descriptor import TensorDescriptor

_EXTRA_AXES = 2


def create_ragged_descriptor(T: Any, block_shape: Sequence[int], ragged_dim: int = 0) -> TensorDescriptor:
    """A descriptor for `load_ragged`, `store_ragged` and `atomic_add_ragged`."""
    ones = [1] * _EXTRA_AXES
    return TensorDescriptor(T, [*ones, *T.shape], [*ones, *T.stride()], [*ones, *block_shape])


def _sequence(whole: tensor_descriptor, start: Any, length: Any, axis: int) -> tensor_descriptor:
    shape, strides, block = (
        types.Tuple(part[_EXTRA_AXES:]) for part in (whole.shape, whole.strides, whole.block_shape)
    )
    shape = types.Tuple(replaced(shape, axis % len(shape), convert(length, types.int32)))
    return replace(whole, base=whole.base + start * strides[axis], shape=shape, strides=strides, block_shape=block)


def load_ragged(TMA: tensor_descriptor, batch_offset: Any, batch_size: Any, coords: Any, ragged_dim: int = 0) -> tensor:
    """A block of the sequence that starts at `batch_offset` and has `batch_size` rows. Past its end are zeros."""
    return _sequence(TMA, batch_offset, batch_size, ragged_dim).load(coords)


def store_ragged(
    TMA: tensor_descriptor, batch_offset: Any, batch_size: Any, coords: Any, data: tensor, ragged_dim: int = 0
) -> None:
    """Write a block of one sequence, and nothing of its neighbours."""
    _sequence(TMA, batch_offset, batch_size, ragged_dim).store(coords, data)


def atomic_add_ragged(
    TMA: tensor_descriptor, batch_offset: Any, batch_size: Any, coords: Any, data: tensor, ragged_dim: int = 0
) -> None:
    """Add to a block of one sequence, and to nothing of its neighbours."""
    _sequence(TMA, batch_offset, batch_size, ragged_dim).atomic_add(coords, data)
