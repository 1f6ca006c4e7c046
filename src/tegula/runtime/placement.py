"""Deciding where a launch runs, from the target that was asked for, `TEGULA_TARGET` and the tensors."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache

from tegula.errors import ToolchainError
from tegula.hardware.devices import SM_80, Gpu, Target, gpu_for
from tegula.runtime.arrays import adapt
from tegula.toolchain import driver

VARIABLE = "TEGULA_TARGET"


@dataclass(frozen=True)
class Place:
    """A target whose architecture is settled, and the index of its GPU if it has one."""

    target: Target
    index: int | None = None

    @property
    def device(self) -> str:
        """Where tensors must be, as PyTorch spells it."""
        return f"cuda:{self.index}" if self.target.kind == "cuda" else "cpu"


@contextmanager
def use_target(name: str | None) -> Iterator[None]:
    """Set `TEGULA_TARGET` for a while: in every thread, and for child processes. None or "auto" follows the tensors."""
    _parse(name)
    previous, os.environ[VARIABLE] = os.environ.get(VARIABLE), name or "auto"
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(VARIABLE, None)
        else:
            os.environ[VARIABLE] = previous


def _parse(name: str | None) -> Target | None:
    return None if not name or name == "auto" else Target.parse(name)


def named_target(asked: str | None) -> Target | None:
    """The target that the caller or the environment names.

    The caller wins, except that "cuda" gives way to the CPU or the emulator, so that a GPU script runs there unchanged.
    """
    own, ambient = _parse(asked), _parse(os.environ.get(VARIABLE))
    if own is None or ambient is None:
        return own or ambient
    if own.kind == "cuda" and ambient.kind != "cuda":
        return ambient if ambient.kind == "cpu" else Target("emulator", ambient.gpu or own.gpu)
    return replace(own, gpu=own.gpu or ambient.gpu) if own.kind == ambient.kind else own


def choose(asked: str | None, devices: list[str], running: bool = True) -> Place:
    """The place for tensors on these devices. A kernel that is only being compiled needs no GPU."""
    gpus = [int(device[5:]) for device in devices if device.startswith("cuda:")]
    target = named_target(asked) or Target("cuda" if gpus or (not devices and driver.devices()) else "cpu")
    if target.kind != "cuda":
        return Place(target if target.kind == "cpu" else replace(target, gpu=target.model))
    if not running and not driver.devices():
        return Place(replace(target, gpu=target.model))
    index = gpus[0] if gpus else current_gpu()
    device = driver.device(index)
    if not running and target.gpu and not can_run(device, target.gpu):
        return Place(target)
    if not running and not devices and (own := _parse(asked)) and own.gpu:
        return Place(own, index)  # code that is only to be read or kept is for the architecture that was named
    return Place(Target("cuda", _fit(target.gpu, device)), index)


def locate(*args: object, target: str | None = None) -> Place:
    """Where a launch with these arguments would run. Those that are not usable tensors are passed over."""
    devices = []
    for arg in args:
        with suppress(BufferError):
            devices += [array.device] if (array := adapt(arg)) else []
    return choose(target, devices)


def current_gpu() -> int:
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0


def can_run(device: driver.Device, gpu: Gpu) -> bool:
    own = gpu_for(device.capability, device.shared_per_block)
    return own is not None and gpu.runs_on(own)


@cache
def _fit(asked: Gpu | None, device: driver.Device) -> Gpu:
    """The instructions that were asked for, or the device's own, in a cubin that the device loads."""
    own = gpu_for(device.capability, device.shared_per_block)
    if own is None or (asked and not asked.runs_on(own)):
        wanted = asked.arch if asked else f"{SM_80.arch} or later"
        raise ToolchainError(f"{device.name} is sm_{device.capability}, and cannot run code for {wanted}")
    if asked is None or asked == own:
        return own
    return replace(
        asked,
        arch=own.arch if asked.register_trading else f"sm_{device.capability}",
        shared_per_block=min(asked.shared_per_block, own.shared_per_block),
        blocks_per_cluster=min(asked.blocks_per_cluster, own.blocks_per_cluster),
    )
