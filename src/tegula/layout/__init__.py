"""Layout algebra: where a tile's elements live, in registers and in shared memory."""

from tegula.layout.fragment import Digit, FragmentLayout

__all__ = ["Digit", "FragmentLayout"]
