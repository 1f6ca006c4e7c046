"""Which CUDA stream a launch goes on, and keeping it in order with other libraries' streams."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tegula.runtime import dlpack
from tegula.runtime.arrays import Array
from tegula.toolchain import driver


def torch_getter() -> Callable[[int], int]:
    """PyTorch's quickest way from a device's index to the handle of this thread's current stream."""
    getter: Callable[[int], int] = sys.modules["torch"]._C._cuda_getCurrentRawStream
    return getter


def current(index: int) -> int:
    """PyTorch's current stream if PyTorch is using the GPU, and otherwise the default stream."""
    torch = sys.modules.get("torch")
    return torch_getter()(index) if torch and torch.cuda.is_initialized() else 0


@contextmanager
def ordered(index: int | None, arrays: Sequence[Array]) -> Iterator[int]:
    """The stream to launch on. It comes after the arrays' own streams' work so far, and before their work to come."""
    if index is None:
        yield 0
        return
    stream, borrowed = current(index), any(array.capsule is not None for array in arrays)
    others = {array.stream for array in arrays if array.stream} | ({dlpack.LEGACY_STREAM} if borrowed else set())
    others.discard(stream or dlpack.LEGACY_STREAM)
    for other in others:
        driver.wait_for_stream(index, stream, other)
    yield stream
    for other in others:
        driver.wait_for_stream(index, other, stream)
    if borrowed:  # DLPack has no way to make the producer wait
        with driver.current(index):
            driver.call("cuStreamSynchronize", ctypes.c_void_p(stream))
