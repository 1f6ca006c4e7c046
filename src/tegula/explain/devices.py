"""The device that a kernel is explained for, and how many blocks one of its multiprocessors holds."""

from __future__ import annotations

from dataclasses import dataclass

from tegula.compiler import Target
from tegula.runtime import Place, calls
from tegula.targets import SHARED_RESERVED, SM_90, WARP, Gpu
from tegula.toolchain import driver

_TYPICAL = {80: ("A100", 108), 86: ("RTX 3090", 82), 89: ("RTX 4090", 128), 90: ("H100 SXM", 132)}
"""For each architecture, the GPU that stands for it where none is present, and its multiprocessors."""
_MOST_BLOCKS = {80: 32, 86: 16, 89: 24, 90: 32}
_SCHEDULERS = 4
"""Each has its own share of a multiprocessor's registers."""
_REGISTER_GRAIN = 256
_SHARED_GRAIN = 128


@dataclass(frozen=True)
class Device:
    target: Target
    name: str
    multiprocessors: int


def device_for(asked: Target, place: Place) -> Device:
    """What was asked for, with whatever that leaves open taken from where the launch runs."""
    if asked.kind == "cpu":
        return Device(asked, "this CPU", calls.multiprocessors(Place(asked)))
    gpu = asked.gpu or place.target.gpu or SM_90
    if place.index is not None and gpu == place.target.gpu:
        present = driver.device(place.index)
        return Device(place.target, present.name, present.multiprocessors)
    return Device(Target("cuda", gpu), *_TYPICAL[gpu.capability])


def block_limits(gpu: Gpu, threads: int, registers: int, shared_bytes: int) -> dict[str, int]:
    """The blocks that each resource of a multiprocessor has room for. The least of these are resident."""
    warps = -(-threads // WARP)
    limits = {"threads": gpu.threads_per_multiprocessor // (warps * WARP)}
    if registers:
        per_warp = _rounded(registers * WARP, _REGISTER_GRAIN)
        limits["registers"] = gpu.registers_per_multiprocessor // _SCHEDULERS // per_warp * _SCHEDULERS // warps
    limits["shared memory"] = gpu.shared_per_multiprocessor // _rounded(shared_bytes + SHARED_RESERVED, _SHARED_GRAIN)
    return limits | {"block slots": _MOST_BLOCKS[gpu.capability]}


def _rounded(number: int, grain: int) -> int:
    return -(-number // grain) * grain
