"""What each device can do and how much it has."""

from __future__ import annotations

import os
from dataclasses import dataclass

WARP = 32
WARPGROUP = 128
SHARED_RESERVED = 1024
"""The shared memory that the driver keeps for each block."""
STRICT = "TEGULA_STRICT"
RAW_ENVIRONMENT: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
"""`os.environ.get` would add a tenth to the cost of a launch."""


def is_strict() -> bool:
    """Whether races in global memory are to be reported, which only the emulator can do."""
    return os.environ.get(STRICT, "") not in ("", "0")


@dataclass(frozen=True)
class Gpu:
    """An NVIDIA architecture. Passes ask what it can do, never what it is called."""

    arch: str
    """The name that NVRTC knows it by."""
    capability: int
    shared_per_block: int
    shared_per_multiprocessor: int
    fp8_mma: bool = False
    tma: bool = False
    """The bulk copy engine, and with it transaction barriers, `stmatrix` and clusters."""
    wgmma: bool = False
    """Asynchronous warpgroup products, and with them `setmaxnreg`."""
    registers_per_multiprocessor: int = 65536
    threads_per_block: int = 1024
    threads_per_multiprocessor: int = 2048
    named_barriers: int = 16
    blocks_per_cluster: int = 1


SM_80 = Gpu("sm_80", 80, 163 << 10, 164 << 10)
SM_86 = Gpu("sm_86", 86, 99 << 10, 100 << 10, threads_per_multiprocessor=1536)
SM_89 = Gpu("sm_89", 89, 99 << 10, 100 << 10, fp8_mma=True, threads_per_multiprocessor=1536)
SM_90 = Gpu("sm_90a", 90, 227 << 10, 228 << 10, fp8_mma=True, tma=True, wgmma=True, blocks_per_cluster=16)
GPUS = {gpu.capability: gpu for gpu in (SM_80, SM_86, SM_89, SM_90)}


@dataclass(frozen=True)
class Cpu:
    """The host processor, as far as generated code depends on it."""

    vector_bytes: int
    vector_registers: int
    features: tuple[str, ...] = ()
