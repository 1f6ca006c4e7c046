"""How the operands of `T.gemm_sp` are grouped."""

from typing import Any

from tegula.tilelang.frontend.dtypes import DataType

GROUP_CONFIG = {
    "float32": (1, 2),
    **dict.fromkeys(("float16", "bfloat16", "int8", "uint8", "float8_e4m3", "float8_e4m3fn", "float8_e5m2"), (2, 4)),
}
"""For each type, how many elements of a group are kept, and how many it has."""


def get_e_factor(a_dtype: Any, meta_dtype: Any) -> int:
    """How many elements of the dense matrix one word of metadata describes."""
    return DataType(meta_dtype).bits // 4 * GROUP_CONFIG[DataType(a_dtype)][1]


def get_e_replicate_factor(a_dtype: Any) -> int:
    """How many threads hold each word of metadata in the GPU's sparse instructions."""
    return 2 if DataType(a_dtype).bits > 8 else 1
