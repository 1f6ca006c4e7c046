"""Thread-level kernels written straight in the IR, and run on the emulator or on a GPU."""

import ctypes
import inspect
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tegula import emulator, ir
from tegula.codegen.cuda import cuda_source, symbol
from tegula.errors import Loc
from tegula.toolchain import driver, modules, nvrtc


def aligned_copy(array):
    memory = np.zeros(array.nbytes + 256, np.uint8)
    start = -memory.ctypes.data % 256
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Rig(ir.Builder):
    """Builds one kernel, whose statements carry the lines of the test that emits them, and runs it."""

    EVERY_LANE = ir.Const(0xFFFFFFFF, ir.UINT32)

    def __init__(self, threads=32, blocks=1, target="emulator", **fields):
        super().__init__()
        self.target, self.thread_count, self.block_count, self.fields = target, threads, blocks, fields
        self.tid, self.bid = ir.index_var("tid", threads), ir.index_var("bid", blocks)
        self.module = None
        self.lane, self.warp = self.tid % 32, self.tid // 32
        self.arrays, self.offsets, self.maps, self.scalars, self.shared_bytes = {}, {}, [], {}, 0

    @property
    def loc(self):
        frame = inspect.currentframe()
        while not Path(frame.f_code.co_filename).name.startswith("test_"):
            frame = frame.f_back
        return Loc(frame.f_code.co_filename, frame.f_lineno)

    @loc.setter
    def loc(self, _):
        """The line always comes from the caller."""

    def input(self, name, array):
        buffer = ir.tensor(name, ir.DTYPES[array.dtype.name], array.shape)
        self.arrays[buffer] = array
        return buffer

    def output(self, name, dtype, *shape):
        return self.input(name, np.zeros(shape, dtype))

    def scalar(self, name, dtype, value):
        self.scalars[var := ir.Var(name, dtype)] = value
        return var

    def shared(self, name, dtype, *shape, over=None):
        buffer = self.allocate(name, dtype, shape, ir.Scope.SHARED)
        self.offsets[buffer] = self.offsets[over] if over else -(-self.shared_bytes // 1024) * 1024
        self.shared_bytes = max(self.shared_bytes, self.offsets[buffer] + buffer.nbytes)
        return buffer

    def tensor_map(self, buffer, box, swizzle=0, shape=None):
        """`box` and `shape` run from the outermost axis, as NumPy's do."""
        array = self.arrays[buffer]
        extents, strides = (tuple(map(ir.Const, x)) for x in ((shape or array.shape)[::-1], array.strides[-2::-1]))
        var = ir.Var(f"{buffer.name}_map", ir.ADDRESS)
        self.maps.append(ir.TensorMap(var, buffer.dtype, buffer.base, extents, strides, box[::-1], swizzle))
        return var

    def registers(self, name, array):
        """A local array that each thread fills from its own row of a tensor."""
        source = self.input(f"{name}_in", array)
        local = self.allocate(name, source.dtype, array.shape[1:])
        with self.unrolled("i", local.size) as i:
            self.store(local.at(i), source[self.tid, i])
        return local

    def dump(self, name, local, dtype):
        """Writes a local array to each thread's own row of an output."""
        out = self.output(name, dtype, self.thread_count, local.size)
        with self.unrolled("i", local.size) as i:
            self.store(out.at(self.tid, i), local[i])

    def keep(self, name, value):
        """Writes a value to each thread's own element of an output."""
        out = self.output(name, value.dtype.name, self.block_count * self.thread_count)
        self.store(out.at(self.bid * self.thread_count + self.tid), value)

    def copy(self, target, source):
        """Copies a flat buffer, with the block's threads taking turns."""
        with self.for_("i", math.prod(target.extents), start=self.tid, step=self.thread_count) as i:
            self.store(target.at(i), source[i])

    def barriers(self, *counts):
        barriers = self.shared("barriers", ir.UINT64, len(counts))
        with self.when(ir.equal(self.tid, 0)):
            for index, count in enumerate(counts):
                self.call("mbarrier_init", barriers.at(index), count)
            self.call("fence_barrier_init")
        self.call("cluster_sync" if self.fields.get("cluster") else "sync_threads")
        return [barriers.at(index) for index in range(len(counts))]

    def kernel(self):
        ids = self.bid, ir.index_var("by", 1), ir.index_var("bz", 1)
        kernel = ir.Kernel("test", (ir.Const(self.block_count), ir.ONE, ir.ONE), ids, self.thread_count, self.tid, ())
        lowered = {"shared_offsets": self.offsets, "shared_bytes": self.shared_bytes, "tensor_maps": tuple(self.maps)}
        return replace(kernel, body=self.finish(), **lowered, **self.fields)

    def run(self, checked=True):
        """Every tensor after a run on the emulator, by name."""
        kernel = self.kernel()
        self.results = {buffer.name: aligned_copy(array) for buffer, array in self.arrays.items()}
        addresses = {buffer.base: self.results[buffer.name].ctypes.data for buffer in self.arrays}
        spans = [(name, array.ctypes.data, array.ctypes.data + array.nbytes) for name, array in self.results.items()]
        maps = [emulator.TensorMapValue(each.dtype, *_map_fields(each, addresses)) for each in self.maps]
        args = [(addresses | self.scalars)[var] for var in ir.launch_vars(kernel)]
        sizes = kernel.threads, kernel.shared_bytes, kernel.cluster, kernel.cooperative
        self.module = self.module or emulator.load(emulator.build(kernel, checked))
        self.module.launch((self.block_count, 1, 1), *sizes, maps, args, spans)
        return self.results

    def compare(self):
        """The same, once NVRTC has accepted the kernel and, on the target "cuda", a GPU has given the same bytes."""
        kernel, modelled = self.kernel(), self.run()
        cubin = nvrtc.compile_cuda(cuda_source(kernel), "sm_90a").cubin
        if self.target == "cuda":
            for name, array in self._run_on_gpu(kernel, cubin).items():
                bits = f"u{array.itemsize}"
                np.testing.assert_array_equal(modelled[name].view(bits), array.view(bits), f"the model of `{name}`")
        return modelled

    def _run_on_gpu(self, kernel, cubin):
        import torch

        if driver.device(0).capability != 90:
            pytest.skip("the models are those of Hopper")
        tensors = {
            b: torch.from_numpy(array.copy().reshape(-1).view(np.uint8)).cuda() for b, array in self.arrays.items()
        }
        addresses = {buffer.base: tensor.data_ptr() for buffer, tensor in tensors.items()}
        maps = [driver.encode_tensor_map(0, each.dtype.name, *_map_fields(each, addresses)) for each in self.maps]
        values = [np.frombuffer(each, np.uint8) for each in maps]
        values += [np.array([(addresses | self.scalars)[var]], var.dtype.name) for var in ir.launch_vars(kernel)]
        values = [aligned_copy(value) for value in values]
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        function = modules.load_function(0, cubin, symbol(kernel), kernel.shared_bytes, kernel.cluster)
        launch = function.handle, self.block_count, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes, None, pointers
        with driver.current(0):
            if kernel.cooperative:
                driver.call("cuLaunchCooperativeKernel", *launch)
            else:
                driver.call("cuLaunchKernel", *launch, None)
        return {b.name: tensors[b].cpu().numpy().view(a.dtype).reshape(a.shape) for b, a in self.arrays.items()}


def _map_fields(tensor_map, addresses):
    shape, strides = ([value.value for value in values] for values in (tensor_map.shape, tensor_map.strides))
    return ir.value_of(tensor_map.address, addresses), shape, strides, tensor_map.box, tensor_map.swizzle


@pytest.fixture
def rig(request, monkeypatch):
    """Makes a `Rig`, for the test's target if it has one. Its launches are strict."""
    monkeypatch.setenv("TEGULA_STRICT", "1")
    target = request.getfixturevalue("target") if "target" in request.fixturenames else "emulator"
    return lambda *args, **fields: Rig(*args, target=target, **fields)
