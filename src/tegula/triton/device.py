"""What programs may ask about the device, in Triton's terms."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tegula.hardware.devices import DEFAULT_GPU, WARP
from tegula.runtime import locate, streams
from tegula.runtime.calls import claimed_multiprocessors
from tegula.toolchain import driver

# From cuda.h: the attributes that only a real GPU has.
_ATTRIBUTES = {"sm_clock_rate": 13, "mem_clock_rate": 36, "mem_bus_width": 37}


@dataclass(frozen=True)
class GPUTarget:
    """A kind of device, and its architecture: for "cuda", the compute capability."""

    backend: str
    arch: int
    warp_size: int = WARP


def _torch_has_cuda() -> bool:
    """True as well where `tegula run` serves "cuda" tensors from the CPU."""
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_available())


class Driver:
    """The device that a launch would run on. The CPU answers as a GPU if it is standing in for one."""

    @property
    def utils(self) -> Driver:
        return self

    @staticmethod
    def is_active() -> bool:
        """Whether there is a GPU, or something that stands in for one."""
        return active.get_current_target().backend == "cuda"

    def get_current_target(self) -> GPUTarget:
        """The device's kind and compute capability."""
        gpu = locate().target.gpu or (DEFAULT_GPU if _torch_has_cuda() else None)
        return GPUTarget("cuda", gpu.capability) if gpu else GPUTarget("cpu", 0)

    def get_current_device(self) -> int:
        """The index of the current GPU."""
        return locate().index or 0

    def get_current_stream(self, device: int | None = None) -> int:
        """The handle of the stream that a launch would use."""
        index = locate().index
        return 0 if index is None else streams.current(index if device is None else device)

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        """The compute capability, as (major, minor)."""
        return divmod(self.get_current_target().arch, 10)

    def get_active_torch_device(self) -> Any:
        """Where a kernel's tensors belong."""
        import torch

        is_served = _torch_has_cuda() and not driver.devices()
        return torch.device("cuda:0" if is_served else locate().device)

    def get_device_interface(self) -> Any:
        """The module `torch.cuda`."""
        import torch

        return torch.cuda

    def get_benchmarker(self) -> Callable[..., Any]:
        """The function that times kernels."""
        from tegula.triton.testing import do_bench

        return do_bench

    def get_device_properties(self, device: int | None = None) -> dict[str, int]:
        """The device's limits, and for a real GPU its clocks in kHz and the width of its memory bus."""
        place = locate()
        gpu = place.target.model
        limits = {"max_shared_mem": gpu.shared_per_block, "max_num_regs": gpu.registers_per_multiprocessor}
        if place.index is None:
            return {**limits, "warpSize": WARP, "multiprocessor_count": claimed_multiprocessors(place)}
        index = device if isinstance(device, int) else place.index
        limits |= {name: driver.attribute(index, number) for name, number in _ATTRIBUTES.items()}
        return {**limits, "warpSize": WARP, "multiprocessor_count": driver.device(index).multiprocessors}


active = Driver()
