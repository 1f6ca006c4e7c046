"""Integer arithmetic for the host."""

from typing import Any


def cdiv(a: Any, b: Any) -> Any:
    """The quotient rounded up."""
    return (a + b - 1) // b


def next_power_of_2(x: int) -> int:
    """The least power of two that is not below `x`."""
    return 1 << max(int(x) - 1, 0).bit_length()
