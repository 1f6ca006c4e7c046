"""Facts about the device. TileLang's search for tile sizes, which has this name too, is refused: use the autotuner."""

from tegula.tilelang.carver import arch

__all__ = ["arch"]
