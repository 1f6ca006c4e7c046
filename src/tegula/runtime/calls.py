"""The second half of a generated launcher: handing one compiled kernel to the GPU, the CPU or the emulator."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from tegula import ir
from tegula.compiler import CompiledKernel
from tegula.hardware.devices import Target
from tegula.ir.floats import bits_of, rounded
from tegula.runtime import auditing
from tegula.runtime.arrays import allocation, span
from tegula.runtime.binding import Tensor, is_bare
from tegula.runtime.placement import Place
from tegula.runtime.script import Script, listing
from tegula.toolchain import driver, modules

_SLOT = 8
"""Each scalar argument lies in the low bytes of so many."""
_CODES = {ir.BOOL: "?", ir.FLOAT32: "f", ir.FLOAT64: "d"}
_INTEGER_CODES = {4: "b", 8: "b", 16: "h", 32: "i", 64: "q"}

# From cuda.h. A CUlaunchConfig is the grid, then a block, the stream and its attributes.
_BLOCK, _ATTRIBUTES, _ATTRIBUTE = struct.Struct("<4I4x"), struct.Struct("<QI4x"), struct.Struct("<I4x3I52x")
_COOPERATIVE, _CLUSTER_DIMENSION = 2, 4
_INVALID_CONTEXT = 201


def multiprocessors(place: Place) -> int:
    """The value of `ir.MULTIPROCESSORS`."""
    if place.target.kind == "cuda":
        return 1 if place.index is None else driver.device(place.index).multiprocessors
    if place.target.kind == "cpu":
        from tegula import cpu

        return cpu.thread_count()
    from tegula import emulator

    return emulator.MULTIPROCESSORS


def claimed_multiprocessors(place: Place) -> int:
    """What a program that asks is told."""
    return max(multiprocessors(place), _of_the_served_gpu() if place.target.kind == "cpu" else 1)


def _of_the_served_gpu() -> int:
    """The multiprocessors that PyTorch reports, where "cuda" is served from the CPU."""
    return 1 if auditing.is_on_gpu is None else multiprocessors(Place(Target("emulator")))


def call_cpu(script: Script, kernel: CompiledKernel, grid: Sequence[str]) -> None:
    from tegula import cpu

    layout, values = _slots(script, kernel.arguments)
    module = cpu.Draft(kernel.binary, kernel.source) if kernel.is_draft else cpu.load(kernel.binary)
    module.let_wait(_of_the_served_gpu())
    launch, pack = script.constant("launch", module.launch), struct.Struct(f"<{layout}").pack
    script.line(f"{launch}({listing(grid)}, {script.constant('pack', pack)}({', '.join(values)}))")


def call_emulator(script: Script, kernel: CompiledKernel, grid: Sequence[str], tensors: Iterable[Tensor]) -> None:
    from tegula import emulator

    module, tensors = emulator.load(kernel.binary), list(tensors)
    bounds = [(tensor.buffer.name, allocation if is_bare(tensor.buffer) else span) for tensor in tensors]

    def launch(grid: Any, maps: Sequence[Any], values: Sequence[ir.Number], given: Sequence[Any]) -> None:
        described = [
            emulator.TensorMapValue(each.dtype, address, shape, strides, each.box, each.swizzle)
            for each, (address, shape, strides) in zip(kernel.tensor_maps, maps, strict=True)
        ]
        spans = [(name, *find(tensor)) for (name, find), tensor in zip(bounds, given, strict=True)]
        sizes = kernel.threads, kernel.shared_bytes, kernel.cluster, kernel.cooperative
        module.launch(grid, *sizes, described, values, spans)

    maps = listing(listing(_map_fields(script, tensor_map)) for tensor_map in kernel.tensor_maps)
    values, given = listing(script.names[var] for var in kernel.arguments), listing(t.local for t in tensors)
    script.line(f"{script.constant('launch', launch)}({listing(grid)}, {maps}, {values}, {given})")


def call_gpu(script: Script, kernel: CompiledKernel, grid: Sequence[str], index: int, stream: str) -> None:
    """One `pack_into` fills a prepared frame, and one driver call launches from it."""
    maps = [_encoded_map(script, tensor_map, index) for tensor_map in kernel.tensor_maps]
    layout, values = _slots(script, kernel.arguments)
    is_constant = [size.isdecimal() and int(size) < 1 << 32 for size in grid]
    given = next((axis + 1 for axis in (2, 1, 0) if not is_constant[axis]), 0)
    rest = struct.pack(f"<{3 - given}I", *map(int, grid[given:])) + _BLOCK.pack(
        kernel.threads, 1, 1, kernel.shared_bytes
    )
    head = struct.Struct(f"<{f'{driver.TENSOR_MAP_BYTES}s' * len(maps)}{layout}{given}I{len(rest)}sQ")
    loaded = modules.load_function(index, kernel.binary, kernel.symbol, kernel.shared_bytes, kernel.cluster)
    function = script.constant("function", ctypes.c_void_p.from_param(loaded.handle.value))
    frame = script.constant("frame", _Frame(kernel, head.size))

    script.line(f"memory, config, params = {frame}.parts")
    filling = ", ".join([*maps, *values, *grid[:given], script.constant("sizes", rest), stream])
    script.line(f"{script.constant('pack', head.pack_into)}(memory, 0, {filling})")
    launch = script.constant("launch", _launcher(index))
    with script.block(f"if {launch}(config, {function}, params, None)"):
        retry = script.constant("retry", partial(_retry, kernel.name, index))
        script.line(f"{retry}(config, {function}, params)")
    module = script.constant("module", loaded)
    with script.block(f"if {stream} and {module}.may_unload"):  # the default stream is never captured
        script.line(f"handle, status = {frame}.capture")
        ask = script.constant("is_capturing", driver.library().cuStreamIsCapturing)
        script.line(f"if {ask}(handle, status) or status[0]: {module}.keep()")


class _Frame(threading.local):
    """Each thread's own memory for a launch: the arguments, the configuration, and a pointer to each argument."""

    def __init__(self, kernel: CompiledKernel, head_bytes: int) -> None:
        attributes = [_ATTRIBUTE.pack(_COOPERATIVE, 1, 0, 0)] if kernel.cooperative else []
        attributes += [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, kernel.cluster, 1, 1)] if kernel.cluster > 1 else []
        scalars_at = len(kernel.tensor_maps) * driver.TENSOR_MAP_BYTES
        config_at = scalars_at + len(kernel.arguments) * _SLOT
        offsets = [*range(0, scalars_at, driver.TENSOR_MAP_BYTES), *range(scalars_at, config_at, _SLOT)]
        attributes_at = head_bytes + _ATTRIBUTES.size
        params_at = attributes_at + len(attributes) * _ATTRIBUTE.size

        storage = ctypes.create_string_buffer(params_at + len(offsets) * _SLOT + driver.TENSOR_MAP_ALIGNMENT)
        skip = -ctypes.addressof(storage) % driver.TENSOR_MAP_ALIGNMENT
        start, memory = ctypes.addressof(storage) + skip, memoryview(storage).cast("B")[skip:]
        pointers = struct.pack(f"<{len(offsets)}Q", *(start + offset for offset in offsets))
        tail = _ATTRIBUTES.pack(start + attributes_at if attributes else 0, len(attributes))
        tail += b"".join(attributes) + pointers
        memory[head_bytes : head_bytes + len(tail)] = tail
        params = ctypes.byref(storage, skip + params_at) if offsets else None
        self.parts = memory, ctypes.byref(storage, skip + config_at), params
        self.capture = ctypes.c_void_p.from_buffer(storage, skip + head_bytes - _SLOT), (ctypes.c_int * 1)()
        """The configuration's stream, and room for the driver to say whether that is being captured."""


def _launcher(index: int) -> Callable[..., int]:
    """With one GPU, a launch in a thread without its context fails and is tried again. With more, look first."""
    cuda = driver.library()
    launch, get_current, own = cuda.cuLaunchKernelEx, cuda.cuCtxGetCurrent, driver.primary_context(index).value
    if len(driver.devices()) == 1:
        return launch

    def launch_if_current(config: object, function: object, params: object, extra: None) -> int:
        get_current(ctypes.byref(context := ctypes.c_void_p()))
        status: int = launch(config, function, params, extra) if context.value == own else _INVALID_CONTEXT
        return status

    return launch_if_current


def _retry(name: str, index: int, config: object, function: object, params: object) -> None:
    """A failed launch has done nothing, and drivers differ in which error they give for the wrong context."""
    with driver.current(index):
        driver.check(driver.library().cuLaunchKernelEx(config, function, params, None), f"launching {name}")


def _slots(script: Script, arguments: Sequence[ir.Var]) -> tuple[str, list[str]]:
    """The `struct` format of a kernel's scalar arguments, and the source for each."""
    layout, values = "", []
    for var in arguments:
        dtype, value = var.dtype, script.names[var]
        if dtype.is_integer:
            code = _INTEGER_CODES[dtype.bits] if dtype.is_signed else _INTEGER_CODES[dtype.bits].upper()
        elif (code := _CODES.get(dtype, f"{_SLOT}s")).endswith("s"):
            value = f"{script.constant('bits', partial(_narrow_float, dtype))}({value})"
        layout += f"{code}{_SLOT - struct.calcsize(f'<{code}')}x"
        values.append(value)
    return layout, values


def _narrow_float(dtype: ir.DType, value: float) -> bytes:
    return bits_of(rounded(value, dtype), dtype).to_bytes(dtype.bytes_for(1), "little")


def _map_fields(script: Script, tensor_map: ir.TensorMap) -> list[str]:
    shape, strides = (listing(map(script.value, part)) for part in (tensor_map.shape, tensor_map.strides))
    return [script.value(tensor_map.address), shape, strides]


def _encoded_map(script: Script, tensor_map: ir.TensorMap, index: int) -> str:
    rank, dtype = len(tensor_map.shape), tensor_map.dtype.name

    def encode(values: Sequence[int]) -> bytes:
        address, shape, strides = values[0], values[1 : rank + 1], values[rank + 1 :]
        return driver.encode_tensor_map(index, dtype, address, shape, strides, tensor_map.box, tensor_map.swizzle)

    return script.memoized((tensor_map.address, *tensor_map.shape, *tensor_map.strides), encode)
