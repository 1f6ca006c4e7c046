"""Asynchronous copies keep the order that PTX's memory model gives to plain loads and stores."""

import pytest
import torch

import tegula.tilelang.language as T
from tegula.runtime import Launcher

pytestmark = pytest.mark.targets("cuda", "emulator")
TILE, TRIPS = 64, 3
Rows = T.Tensor((TRIPS * TILE, TILE), "float16")


def whole(device, seed=0):
    values = torch.randint(-1, 2, (TRIPS * TILE, TILE), generator=torch.Generator().manual_seed(seed))
    return values.half().to(device)


def run(kernel, *args):
    """Launch a kernel, and give what was compiled."""
    launcher = Launcher(kernel.program)
    launcher(*args)
    return launcher.compiled(*args)[0]


def gram(rows):
    return rows.float().T @ rows.float()


@pytest.mark.targets("cuda", "cuda:sm_80", "emulator", "emulator:sm_80")
@pytest.mark.parametrize("each_trip", [False, True])
def test_a_load_does_not_run_ahead_of_the_wait_for_another_block(device, each_trip):
    @T.macro
    def wait(flag):
        if T.get_thread_binding() == 0:
            while T.atomic_load(flag[0], memory_order="acquire") == 0:
                pass
        T.sync_threads()

    @T.prim_func
    def kernel(source: Rows, passed: Rows, flag: T.Tensor((1,), "int32"), out: T.Tensor((TILE, TILE))):
        with T.Kernel(2, threads=128) as block:
            tile, total = T.alloc_shared((TILE, TILE), "float16"), T.alloc_fragment((TILE, TILE), "float32")
            if block == 0:
                T.clear(total)
                if not each_trip:
                    wait(flag)
                for step in T.Pipelined(TRIPS, num_stages=2):
                    if each_trip:
                        wait(flag)
                    T.copy(passed[step * TILE, 0], tile)
                    T.gemm(tile, tile, total, transpose_A=True)
                T.copy(total, out)
            else:
                T.copy(source, passed)
                T.sync_threads()
                if T.get_thread_binding() == 0:
                    T.atomic_store(flag[0], 1, memory_order="release")

    source, out = whole(device), torch.zeros(TILE, TILE, device=device)
    run(kernel, source, torch.zeros_like(source), torch.zeros(1, dtype=torch.int32, device=device), out)
    assert torch.equal(out, gram(source))


def gram_kernel(order=None, cleared=False):
    @T.prim_func
    def kernel(source: Rows, flag: T.Tensor((1,), "int32"), out: T.Tensor((TILE, TILE))):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((TILE, TILE), "float16"), T.alloc_fragment((TILE, TILE), "float32")
            if cleared:
                T.clear(out)
            T.clear(total)
            for step in T.Pipelined(TRIPS, num_stages=2):
                T.copy(source[step * TILE, 0], tile)
                T.gemm(tile, tile, total, transpose_A=True)
            T.copy(total, out)
            if order is not None:
                T.sync_threads()
                T.atomic_add(flag[0], 1, memory_order=order)

    return kernel


def check_gram(device, kernel):
    source, out = whole(device), torch.zeros(TILE, TILE, device=device)
    compiled = run(kernel, source, torch.zeros(1, dtype=torch.int32, device=device), out)
    assert torch.equal(out, gram(source))
    assert "tma_load" in compiled.source
    return compiled


@pytest.mark.parametrize("order", ["relaxed", "release", "acq_rel"])
def test_a_store_is_not_left_running_at_a_release(device, order):
    assert ("tma_store" in check_gram(device, gram_kernel(order)).source) == (order == "relaxed")
