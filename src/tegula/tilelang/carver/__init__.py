"""Facts about the device. TileLang's search for tile sizes, which has this name too, is refused: use the autotuner."""

from tegula.tilelang import refusals
from tegula.tilelang.carver import arch

__all__ = ["arch"]

for _name in ("template", "roller", "roller.rasterization"):
    refusals.module(f"{__name__}.{_name}", "is not supported", "list the candidates for tilelang.autotune")
