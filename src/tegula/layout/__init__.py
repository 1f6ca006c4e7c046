"""Layout algebra: where a tile's elements live, in registers and in shared memory."""

from tegula.layout.fragment import Digit, FragmentLayout
from tegula.layout.shared import SharedLayout

__all__ = ["Digit", "FragmentLayout", "SharedLayout"]
