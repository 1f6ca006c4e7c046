"""The device that made-up tensors go on, and how much it has."""

import os
from typing import Any

from tegula.tilelang.carver.arch import driver

IS_NPU = IS_MPS = False


def get_current_device() -> Any:
    """PyTorch's current GPU if it has one, and otherwise the CPU."""
    import torch

    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def get_max_dynamic_shared_memory(device: Any = None) -> int:
    """The most bytes of shared memory that a block can have on a device, given by its index or as PyTorch's."""
    index = device if isinstance(device, int) else getattr(device, "index", None)
    return driver.amount(driver.cudaDeviceAttrNames.cudaDevAttrMaxSharedMemoryPerBlockOptin, index)


def device_synchronize(device: Any = None) -> None:
    """Wait for a GPU's work. Kernels that run elsewhere have ended when their call returns."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize(device)


def get_available_cpu_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def __getattr__(name: str) -> Any:
    if name not in ("IS_CUDA", "Event"):
        raise AttributeError(f"tilelang.utils.device has no {name} in Tegula")
    import torch

    return torch.cuda.Event if name == "Event" else torch.cuda.is_available()
