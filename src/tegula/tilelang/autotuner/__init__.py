"""Choosing a kernel's compile-time arguments by timing them."""

from tegula.tilelang.autotuner.param import AutotuneResult
from tegula.tilelang.autotuner.tuner import AutoTuner, autotune, get_autotune_inputs, set_autotune_inputs

__all__ = ["AutoTuner", "AutotuneResult", "autotune", "get_autotune_inputs", "set_autotune_inputs"]
