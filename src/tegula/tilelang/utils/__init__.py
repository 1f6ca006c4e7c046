"""Helpers for the host side of a program."""

from tegula.tilelang.utils.tensor import TensorSupplyType, map_torch_type, torch_assert_close

__all__ = ["TensorSupplyType", "map_torch_type", "torch_assert_close"]
