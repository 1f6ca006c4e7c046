"""Scheduling, arguments, launches that are refused, and code that the user wrote in C++ or PTX."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from tegula import emulator, ir
from tegula.codegen.cuda import cuda_source
from tegula.errors import CompileError, LaunchError
from tegula.toolchain import nvrtc

same = np.testing.assert_array_equal
on_both = pytest.mark.targets("emulator", "cuda")


def atomic(k, op, target, *operands, **fields):
    k.emit(ir.Atomic(op, target, tuple(map(ir.as_expr, operands)), old := ir.Var("old"), **fields))
    return old


def test_threads_run_in_order_unless_a_seed_shuffles_them(rig, monkeypatch):
    k = rig(40, blocks=6)
    k.keep("ticket", atomic(k, "add", k.output("counter", np.int32, 1).at(0), 1))
    orders = []
    for seed in ("", "1", "1", "2"):
        monkeypatch.setenv("TEGULA_EMULATOR_SEED", seed)
        orders.append(list(k.run()["ticket"]))
    assert orders[0] == sorted(orders[1]) == list(range(240))
    assert orders[0] != orders[1] == orders[2] != orders[3]


@pytest.mark.parametrize("checked", [True, False])
def test_a_block_may_wait_for_a_later_one(rig, checked):
    k = rig(64, blocks=20)
    chain, seen = k.input("chain", np.eye(21, dtype=np.int32)[20]), k.shared("seen", ir.INT32, 1)
    with k.while_(ir.TRUE):
        with k.when(ir.equal(k.tid, 0)):
            k.store(seen.at(0), atomic(k, "load", chain.at(k.bid + 1), order="acquire"))
        k.call("sync_threads")
        value = k.let("value", seen[0])
        k.call("sync_threads")
        with k.when(value > 0):
            k.store(ir.Address(chain, (k.bid,), ("volatile",)), value + 1)
            k.emit(ir.Break())
    same(k.run(checked)["chain"], np.arange(21, 0, -1))


def test_a_lock_in_shared_memory_orders_what_it_guards(rig, monkeypatch):
    k = rig(64)
    lock, total = k.shared("lock", ir.INT32, 1), k.shared("total", ir.INT32, 1)
    k.store(lock.at(0), 0)
    k.store(total.at(0), 0)
    k.call("sync_threads")
    with k.while_(ir.TRUE), k.when(ir.equal(atomic(k, "cas", lock.at(0), 0, 1, order="acquire"), 0)):
        k.store(total.at(0), total[0] + k.tid)
        atomic(k, "exchange", lock.at(0), 0, order="release")
        k.emit(ir.Break())
    k.call("sync_threads")
    k.keep("total", total[0])
    for seed in ("", "3"):
        monkeypatch.setenv("TEGULA_EMULATOR_SEED", seed)
        assert set(k.run()["total"]) == {sum(range(64))}


def test_a_loop_of_plain_loads_and_fences_lets_others_run(rig, monkeypatch):
    monkeypatch.delenv("TEGULA_STRICT")  # to which it is a race
    k = rig(2)
    flag = k.output("flag", np.int32, 1)
    with k.while_(flag[0] + k.tid < 1):
        k.call("memory_fence", params=("gpu",))
    k.store(flag.at(0), 1)
    assert k.run()["flag"][0] == 1


def test_an_endless_loop_can_be_interrupted(rig):
    k = rig(1)
    flags = k.output("flags", np.int32, 2)
    with k.while_(flags[0] < 1):
        k.store(flags.at(1), 1)

    def interrupt():
        while not (hasattr(k, "results") and "flags" in k.results and k.results["flags"][1]):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        k.run()
    signal.signal(signal.SIGINT, earlier)


def test_a_long_loop_of_volatile_loads_is_no_deadlock(rig):
    k = rig(1)
    data, total = k.input("data", np.ones(200_000, np.int32)), k.allocate("total", ir.INT32)
    k.store(total.at(), 0)
    with k.for_("i", data.size) as i:
        k.store(total.at(), total[()] + ir.Load(data, (i,), ("volatile",)))
    k.keep("total", total[()])
    assert k.run()["total"][0] == data.size


def test_threads_may_write_neighbouring_halves_of_a_byte(rig):
    k = rig(64)
    tile = k.shared("tile", ir.UINT4, 64)
    k.store(tile.at(k.tid), k.tid % 16)
    k.keep("own", ir.cast(tile[k.tid], ir.INT32))
    same(k.run()["own"], np.arange(64) % 16)


def test_a_large_local_array_fits_the_stack(rig):
    k = rig(4)
    held = k.allocate("held", ir.INT32, [120_000])
    k.store(held.at(k.tid * 39_999), k.tid)
    k.call("sync_threads")
    k.keep("out", held[k.tid * 39_999])
    same(k.run()["out"], np.arange(4))


@on_both
def test_scalar_arguments_of_every_width(rig, target):
    values = {"bool": True, "int8": -7, "uint16": 65535, "int32": -(2**31), "uint64": 2**64 - 1, "int64": -5}
    values |= {"float16": 0.1, "bfloat16": -3.3, "float32": 1e-40, "float64": 0.1}
    k = rig(1)
    for name, value in values.items():
        k.keep(f"out_{name}", k.scalar(f"in_{name}", ir.DTYPES[name], value))
    results = k.compare()
    for name, value in values.items():
        assert results[f"out_{name}"][0] == np.array(value, getattr(ml_dtypes, name, name))


def test_print(rig, capfd):
    k = rig(2)
    k.emit(ir.Print(("thread ", k.tid, " has 100% of ", k.input("data", np.array([0.5, 2], "f"))[k.tid])))
    k.run()
    assert capfd.readouterr().out == "thread 0 has 100% of 0.500000\nthread 1 has 100% of 2.000000\n"


def test_launches_from_several_threads(rig):
    rigs = [rig(64, blocks=50) for _ in range(4)]
    for number, k in enumerate(rigs):
        k.call("sync_threads")
        k.keep("out", k.scalar("number", ir.INT32, number))
    with ThreadPoolExecutor(4) as pool:
        assert [set(results["out"]) for results in pool.map(lambda k: k.run(), rigs)] == [{0}, {1}, {2}, {3}]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"address": 1032}, "address that is a multiple of 16"),
        ({"strides": (72,)}, "strides that are multiples of 16"),
        ({"shape": (64, 0)}, "extents from 1"),
        ({"box": (32, 512)}, "box with extents from 1 to 256"),
        ({"box": (4, 8), "swizzle": 0}, "rows are a multiple of 16"),
        ({"box": (64, 8)}, "swizzle"),
    ],
)
def test_a_tensor_map_that_the_driver_would_refuse(rig, change, words):
    module = emulator.load(emulator.build(rig().kernel()))
    good = emulator.TensorMapValue(ir.FLOAT16, 1024, (64, 64), (128,), (32, 8), 64)
    module.launch((1, 1, 1), 32, 0, 1, False, [good], [], [])
    with pytest.raises(LaunchError, match=words):
        module.launch((1, 1, 1), 32, 0, 1, False, [good._replace(**change)], [], [])


@pytest.mark.parametrize(("grid", "cluster"), [((3, 1, 1), 2), ((1, 65536, 1), 1)])
def test_a_grid_that_the_driver_would_refuse(rig, grid, cluster):
    with pytest.raises(LaunchError, match="grid"):
        emulator.load(emulator.build(rig().kernel())).launch(grid, 32, 0, cluster, False, [], [], [])


USER_SOURCE = """
#include <cuda_fp16.h>
#include <stdint.h>

TL_DEVICE float warp_sum(float value) {
  for (int step = warpSize / 2; step; step /= 2) value += __shfl_xor_sync(0xffffffff, value, step);
  return value;
}

template <typename T> TL_DEVICE void fill(T* tile, const half_t* from, int32_t* count) {
  tile[threadIdx.x] = from[threadIdx.x] * 2.0f;
  atomicAdd(count, __popc(threadIdx.x));
  __syncthreads();
}

extern "C" __device__ half_t halve(half_t value) { return __float2half(max(__half2float(value), 1.0f) / 2); }
"""


@on_both
def test_the_users_cpp(rig, target):
    k, data = rig(64, sources=(USER_SOURCE,)), np.arange(64, dtype=np.float16)
    source, tile = k.input("data", data), k.shared("tile", ir.BFLOAT16, 64)
    k.emit(ir.Extern("fill", (tile.at(0), source.at(0), k.output("count", np.int32, 1).at(0))))
    k.emit(ir.Extern("warp_sum", (ir.cast(tile[63 - k.tid], ir.FLOAT32),), total := ir.Var("total", ir.FLOAT32)))
    k.emit(ir.Extern("halve", (source[k.tid],), half := ir.Var("half", ir.FLOAT16)))
    k.emit(ir.Extern("__float_as_uint", (total,), bits := ir.Var("bits", ir.UINT32)))
    k.keep("sums", bits)
    k.keep("halves", half)
    results = k.compare()
    same(results["sums"].view("f"), np.repeat(2 * data[::-1].astype("f").reshape(2, 32).sum(1), 32))
    same(results["halves"], np.maximum(data, 1) / 2)
    assert results["count"][0] == 64 * 3


def test_inline_ptx_compiles_for_the_gpu_and_is_refused_here(rig):
    k = rig()
    results = ir.Var("sum", ir.FLOAT32), ir.Var("narrow", ir.FLOAT16)
    text = "add.rz.f32 %0, %2, %3; cvt.rn.f16.f32 %1, %2;"
    k.emit(ir.Asm(text, ("=r", "=h", "f", "r"), (ir.cast(k.tid, ir.FLOAT32), ir.as_expr(1.5)), results, pure=True))
    for result in results:
        k.keep(result.name, result)
    assert "cvt.rn.f16.f32" in nvrtc.compile_cuda(cuda_source(k.kernel()), "sm_80").ptx
    with pytest.raises(CompileError, match=r"test_machine\.py:\d+: inline PTX runs only on a GPU(.|\n)*ir\.Asm"):
        k.run()


def test_inline_ptx_in_the_users_cpp_is_refused_at_the_call(rig):
    k = rig(sources=('TL_DEVICE int lane() { int n; asm("mov.u32 %0, %%laneid;" : "=r"(n)); return n; }',))
    k.emit(ir.Extern("lane", (), lane := ir.Var("number")))
    k.keep("out", lane)
    with pytest.raises(CompileError, match=r"test_machine\.py:\d+: the source of `lane` has inline PTX"):
        k.run()


def test_the_fibers_of_other_processors(request):
    """They are built on `ucontext`, which this processor has too."""
    compiler = os.environ.get("CXX", "c++")
    tests = f"{request.path.with_name('test_faults.py')}", "-k", "wild_pointer or read_without_a_barrier"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    result = subprocess.run(command, env=os.environ | {"CXX": f"{compiler} -DTG_PORTABLE_FIBERS"}, capture_output=True)
    assert result.returncode == 0, result.stdout.decode()
