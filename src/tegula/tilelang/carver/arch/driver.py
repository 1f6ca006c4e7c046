"""How much the device that kernels run on has. Without a GPU, the answers are those of the one that is imitated."""

from __future__ import annotations

import enum
from dataclasses import replace
from typing import Any

from tegula.hardware.devices import WARP
from tegula.runtime import calls
from tegula.runtime.placement import Place, choose
from tegula.toolchain import driver

_UNITS = {"bytes": 1, "kb": 1 << 10, "mb": 1 << 20}
_STATIC_SHARED = 48 << 10
"""What a block may have on any GPU without asking for more."""


class cudaDeviceAttrNames(enum.IntEnum):
    """Numbers of attributes, from cuda.h."""

    cudaDevAttrMaxThreadsPerBlock = 1
    cudaDevAttrMaxSharedMemoryPerBlock = 8
    cudaDevAttrWarpSize = 10
    cudaDevAttrMaxRegistersPerBlock = 12
    cudaDevAttrMultiProcessorCount = 16
    cudaDevAttrL2CacheSize = 38
    cudaDevAttrMaxThreadsPerMultiProcessor = 39
    cudaDevAttrComputeCapabilityMajor = 75
    cudaDevAttrComputeCapabilityMinor = 76
    cudaDevAttrMaxSharedMemoryPerMultiprocessor = 81
    cudaDevAttrMaxRegistersPerMultiprocessor = 82
    cudaDevAttrMaxSharedMemoryPerBlockOptin = 97
    cudaDevAttrMaxPersistingL2CacheSize = 108


_Names = cudaDeviceAttrNames


def _place(device_id: int | None) -> Place:
    place = choose(None, [], running=False)
    return place if place.index is None or device_id is None else replace(place, index=device_id)


def get_device_attribute(attr: int, device_id: int | None = 0) -> int | None:
    """An attribute by its number, or None where only a real GPU has it."""
    place = _place(device_id)
    if place.index is not None:
        return driver.attribute(place.index, attr)
    model = place.target.model
    known: dict[int, int] = {
        _Names.cudaDevAttrMaxThreadsPerBlock: model.threads_per_block,
        _Names.cudaDevAttrMaxSharedMemoryPerBlock: _STATIC_SHARED,
        _Names.cudaDevAttrWarpSize: WARP,
        _Names.cudaDevAttrMaxRegistersPerBlock: model.registers_per_multiprocessor,
        _Names.cudaDevAttrMultiProcessorCount: calls.claimed_multiprocessors(place),
        _Names.cudaDevAttrMaxThreadsPerMultiProcessor: model.threads_per_multiprocessor,
        _Names.cudaDevAttrComputeCapabilityMajor: model.capability // 10,
        _Names.cudaDevAttrComputeCapabilityMinor: model.capability % 10,
        _Names.cudaDevAttrMaxSharedMemoryPerMultiprocessor: model.shared_per_multiprocessor,
        _Names.cudaDevAttrMaxRegistersPerMultiprocessor: model.registers_per_multiprocessor,
        _Names.cudaDevAttrMaxSharedMemoryPerBlockOptin: model.shared_per_block,
    }
    return known.get(attr)


def amount(attr: int, device_id: int | None = 0, format: str = "bytes") -> int:
    """An attribute in "bytes", "kb" or "mb", with zero for what the device does not have."""
    if format not in _UNITS:
        raise ValueError(f"format must be one of {', '.join(_UNITS)}, not {format!r}")
    return (get_device_attribute(attr, device_id) or 0) // _UNITS[format]


def get_cuda_device_properties(device_id: int = 0) -> Any:
    """PyTorch's description of a GPU, or None if it has none."""
    import torch

    return torch.cuda.get_device_properties(device_id) if torch.cuda.is_available() else None


def get_device_name(device_id: int = 0) -> str | None:
    """The GPU's name, or None if there is none."""
    if (index := _place(device_id).index) is not None:
        return driver.device(index).name
    return getattr(get_cuda_device_properties(device_id), "name", None)


def get_num_sms(device_id: int = 0) -> int:
    """The number of multiprocessors, or on the CPU of threads."""
    return amount(_Names.cudaDevAttrMultiProcessorCount, device_id)


def get_registers_per_block(device_id: int = 0) -> int:
    """The most registers that a block's threads can have together."""
    return amount(_Names.cudaDevAttrMaxRegistersPerBlock, device_id)


def get_shared_memory_per_block(device_id: int = 0, format: str = "bytes") -> int:
    """The most static shared memory of a block."""
    return amount(_Names.cudaDevAttrMaxSharedMemoryPerBlock, device_id, format)


def get_max_dynamic_shared_size_bytes(device_id: int = 0, format: str = "bytes") -> int:
    """The shared memory of a multiprocessor, as in TileLang. One block can have 1 KiB less."""
    return amount(_Names.cudaDevAttrMaxSharedMemoryPerMultiprocessor, device_id, format)


def get_persisting_l2_cache_max_size(device_id: int = 0) -> int:
    """The most bytes of the L2 cache that can be set aside for data that persists."""
    return amount(_Names.cudaDevAttrMaxPersistingL2CacheSize, device_id)
