"""The 8-bit float types of the device."""

from typing import Any

from tegula.tilelang.frontend.dtypes import DataType


def determine_fp8_type(fp8_format: str = "e4m3") -> DataType:
    """The type for "e4m3" or "e5m2"."""
    if fp8_format not in ("e4m3", "e5m2"):
        raise ValueError(f"an fp8 format is 'e4m3' or 'e5m2', not {fp8_format!r}")
    return DataType("float8_e4m3fn" if fp8_format == "e4m3" else "float8_e5m2")


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> Any:
    """PyTorch's type for "e4m3" or "e5m2"."""
    return determine_fp8_type(fp8_format).as_torch()
