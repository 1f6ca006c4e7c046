"""Facts about the device."""

from typing import Any

from tegula.tilelang import refusals
from tegula.tilelang.carver.arch import driver

__all__ = ["CDNA", "CUDA", "driver"]

CDNA = refusals.Refused("tilelang.carver.arch.CDNA", "describes AMD GPUs, which Tegula does not compile for")


class CUDA:
    """The GPU that kernels run on."""

    def __init__(self, target: Any = "cuda") -> None:
        self.compute_max_core = driver.get_num_sms()
        self.smem_cap = driver.get_max_dynamic_shared_size_bytes()
        self.sm_version = driver.gpu().capability
        self.warp_size = 32
