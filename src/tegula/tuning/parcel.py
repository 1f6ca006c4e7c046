"""Sending a trial to another process of the same job: its program, its options and copies of its tensors.

This uses pickle, as Ray itself does between a job's own processes. Nothing of it is ever stored.
"""

from __future__ import annotations

import ctypes
import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tegula import ir
from tegula.errors import NOWHERE, ArgumentError
from tegula.runtime import Launcher, Place
from tegula.runtime.arrays import Array, adapt, default_library, span
from tegula.toolchain import driver
from tegula.tuning.trial import Trial

_SINGLETONS = {"multiprocessors": ir.MULTIPROCESSORS, "nowhere": NOWHERE}
_ALIGNMENT = 256


@dataclass(frozen=True)
class _View:
    """A tensor, as a place in one of the blocks of memory that travel with the trial."""

    block: int
    offset: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Pickler(pickle.Pickler):
    """Variables are set aside, since the other side must make them in the order of their age."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.variables: dict[ir.Var, int] = {}

    def persistent_id(self, obj: object) -> object:
        for name, singleton in _SINGLETONS.items():
            if obj is singleton:
                return name
        return self.variables.setdefault(obj, len(self.variables)) if isinstance(obj, ir.Var) else None

    def reducer_override(self, obj: object) -> Any:
        match obj:
            case ir.Const():
                return ir.Const, (obj.value, obj.dtype)
            case ir.Apply():
                return ir.Apply, (obj.op, obj.args, obj.dtype)
            case ir.Access():
                return type(obj), (obj.buffer, obj.args, obj.hints)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, variables: dict[int, ir.Var]) -> None:
        super().__init__(file)
        self._known: dict[Any, object] = {**_SINGLETONS, **variables}

    def persistent_load(self, pid: Any) -> object:
        return self._known[pid]


class Packer:
    """Packs trials. Memory that several of them use is handed to `share` once, and travels as what that returns."""

    def __init__(self, share: Callable[[Any], Any]) -> None:
        self._share = share
        self._shared: dict[tuple[int, int], Any] = {}

    def pack(self, trial: Trial) -> tuple[bytes, list[Any]]:
        """The trial without its tensors' memory, and that memory. Overlaps and alignments are kept."""
        launcher, args = trial.launcher, list(trial.args)
        arrays: dict[int, Array] = {}
        for place, param in enumerate(launcher.program.params):
            if isinstance(param, ir.Buffer) and args[place] is not None:
                if (array := adapt(args[place])) is None:
                    raise ArgumentError(f"`{param.name}` is a bare address, whose memory cannot be sent to a worker")
                arrays[place] = array
        blocks: list[tuple[int, int]] = []
        devices: list[str] = []
        for place, array in sorted(arrays.items(), key=lambda item: span(item[1])):
            start, end = span(array)
            if blocks and start < blocks[-1][1]:
                blocks[-1] = blocks[-1][0], max(end, blocks[-1][1])
            else:
                blocks.append((start, end))
                devices.append(array.device)
            offset = array.address - blocks[-1][0]
            args[place] = _View(len(blocks) - 1, offset, array.dtype, array.itemsize, array.shape, array.strides)
        for block, device in zip(blocks, devices, strict=True):
            if block not in self._shared:
                self._shared[block] = self._share(_read(*block, device))

        pickler = _Pickler(body := io.BytesIO())
        pickler.dump((launcher.program, launcher.options, args, [start % _ALIGNMENT for start, _ in blocks]))
        by_age = sorted(pickler.variables.items(), key=lambda item: item[0].order)
        table = [(number, var.name, var.dtype, var.range) for var, number in by_age]
        return pickle.dumps((table, body.getvalue())), [self._shared[block] for block in blocks]


def unpack(packed: bytes, memory: Sequence[Any], target: str, place: Place) -> Trial:
    """The trial again, over new memory in this process."""
    table, body = pickle.loads(packed)
    variables = {number: ir.Var(*fields) for number, *fields in table}
    program, options, args, misalignments = _Unpickler(io.BytesIO(body), variables).load()
    library, blocks = default_library(place.device), []
    for data, misalignment in zip(memory, misalignments, strict=True):
        block = library.new_empty((len(data) + _ALIGNMENT,), "uint8")
        start = block.address + (misalignment - block.address) % _ALIGNMENT
        _copy(start, data.ctypes.data, len(data), place.device)
        blocks.append((block.owner, start))

    def tensor(view: _View) -> Array:
        owner, start = blocks[view.block]
        return Array(owner, start + view.offset, view.dtype, view.itemsize, view.shape, view.strides, place.device)

    return Trial(Launcher(program, options, target), [tensor(arg) if isinstance(arg, _View) else arg for arg in args])


def _read(start: int, end: int, device: str) -> Any:
    data = np.empty(end - start, np.uint8)
    _copy(data.ctypes.data, start, end - start, device)
    return data


def _copy(to: int, source: int, count: int, device: str) -> None:
    if device == "cpu":
        ctypes.memmove(to, source, count)
        return
    with driver.current(int(device.removeprefix("cuda:"))):
        driver.call("cuCtxSynchronize")
        driver.call("cuMemcpy", ctypes.c_void_p(to), ctypes.c_void_p(source), ctypes.c_size_t(count))
