"""Where older releases keep `tilelang.backend.target`."""

from tegula.tilelang.backend.target import Target, determine_target, target_is_cuda, target_is_hopper

__all__ = ["Target", "determine_target", "target_is_cuda", "target_is_hopper"]
