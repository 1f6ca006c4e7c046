"""What is particular to NVIDIA GPUs. Releases have moved these names about, so each answers to all its paths."""

import sys

from tegula.tilelang import language
from tegula.tilelang.cuda import intrinsics

__all__ = ["intrinsics", "language"]

sys.modules[f"{__name__}.language"] = language
