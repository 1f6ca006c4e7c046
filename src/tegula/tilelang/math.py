"""Integer arithmetic for the host."""

from tegula.tilelang.language.math_intrinsics import ceildiv

cdiv = ceildiv


def next_power_of_2(x: int) -> int:
    """The least power of two that is not below `x`."""
    return 1 << max(int(x) - 1, 0).bit_length()
