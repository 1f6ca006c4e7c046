"""Kernels that are written for another compiler's habits still get a schedule."""

import pytest
import torch

import tegula.tilelang.language as T
from tegula.runtime import Launcher

pytestmark = pytest.mark.targets("cuda", "emulator")
TILE, TRIPS = 64, 5
Rows = T.Tensor((TRIPS * TILE, TILE), "float16")


@pytest.fixture(autouse=True)
def with_a_producer(prefer):
    prefer(feeds=True)


def run(kernel, *args):
    """Launch a kernel. Gives its source, and the codes of its remarks."""
    (launcher := Launcher(kernel.program))(*args)
    (compiled,) = launcher.compiled(*args)
    return compiled.source, {remark.code for remark in compiled.remarks}


def whole(device, *shape):
    return torch.randint(-2, 3, shape or (TRIPS * TILE, TILE), device=device).half()


@pytest.mark.parametrize("how", ["a serial loop", "own waits", "a cluster"])
def test_a_loop_of_products_gets_a_producer_in_spite_of(device, how):
    @T.prim_func
    def kernel(source: Rows, out: T.Tensor((2, TILE, TILE))):
        with T.ClusterKernel(2, threads=128, cluster_dims=2) if how == "a cluster" else T.Kernel(2, threads=128) as b:
            tile, total = T.alloc_shared((TILE, TILE), "float16"), T.alloc_fragment((TILE, TILE), "float32")
            T.fill(total, b)
            for step in T.serial(TRIPS) if how == "a serial loop" else T.Pipelined(TRIPS, num_stages=2):
                T.copy(source[step * TILE, 0], tile)
                if how == "own waits":
                    T.wgmma_gemm(tile, tile, total, transpose_A=True)
                    T.wait_wgmma(0)
                else:
                    T.gemm(tile, tile, total, transpose_A=True)
            T.copy(total, out[b, :, :])

    source, out = whole(device), torch.zeros(2, TILE, TILE, device=device)
    assert "tma-load" in run(kernel, source, out)[1]
    assert all(torch.equal(out[block], source.float().T @ source.float() + block) for block in range(2))


def test_bytes_that_are_read_through_a_view_get_a_ring(device):
    size = TILE * TILE * 2

    @T.prim_func
    def kernel(pages: T.Tensor((TRIPS, size + 4 * TILE), "uint8"), out: T.Tensor((TILE, TILE))):
        with T.Kernel(1, threads=128):
            raw, rest = T.alloc_shared((1, size), "uint8"), T.alloc_shared((1, 4 * TILE), "uint8")
            tile, shifts = T.view(raw, (TILE, TILE), "float16"), T.view(rest, (TILE,), "float32")
            total = T.alloc_fragment((TILE, TILE), "float32")
            T.clear(total)
            for step in T.Pipelined(TRIPS + 1, num_stages=2):  # the last page lies outside, and is zero
                T.copy(pages[step : step + 1, :size], raw)
                T.copy(pages[step : step + 1, size:], rest)
                T.gemm(tile, tile, total, transpose_A=True)
                for i, j in T.Parallel(TILE, TILE):
                    total[i, j] += shifts[j]
            T.copy(total, out)

    source, shifts, out = whole(device), whole(device, TRIPS, TILE).float(), torch.zeros(TILE, TILE, device=device)
    pages = torch.cat([each.view(TRIPS, -1).view(torch.uint8) for each in (source, shifts)], 1)
    assert {"tma-load", "wgmma"} <= run(kernel, pages, out)[1]
    assert torch.equal(out, source.float().T @ source.float() + shifts.sum(0))


@pytest.mark.parametrize("sentinel", [False, True])
def test_a_block_with_nothing_to_do(device, prefer, sentinel):
    @T.prim_func
    def kernel(source: Rows, marks: T.Tensor((9,), "int32"), out: T.Tensor((9, TILE, TILE))):
        with T.Kernel(9, threads=128) as block:
            tile, total = T.alloc_shared((TILE, TILE), "float16"), T.alloc_fragment((TILE, TILE), "float32")
            mark = marks[block]
            if mark != -1 if sentinel else mark >= 0:
                T.fill(total, mark)
                for step in T.Pipelined(TRIPS, num_stages=2):
                    T.copy(source[step * TILE, 0], tile)
                    T.gemm(tile, tile, total, transpose_A=True)
                T.copy(total, out[block, :, :])

    prefer(feeds=True, in_rounds=False, persistent=True)
    source, out = whole(device), torch.zeros(9, TILE, TILE, device=device)
    marks = torch.tensor([3, -1, -1, 0, 5, -1, 1, 2, -1], dtype=torch.int32, device=device)
    text, codes = run(kernel, source, marks, out)
    assert torch.equal(out, (source.float().T @ source.float() + marks[:, None, None]) * (marks >= 0)[:, None, None])
    assert ("persistent" in codes) == sentinel
    assert sentinel or text.rindex("return;") < text.rindex("tg_mbarrier_init")


@pytest.mark.parametrize("read_back", [False, True])
def test_a_warp_that_only_stores_hands_its_tiles_to_tma(device, read_back):
    @T.prim_func
    def kernel(source: Rows, out: Rows, seen: T.Tensor((TRIPS,), "float16")):
        with T.Kernel(1, threads=160):
            tile, full, free = T.alloc_shared((TILE, TILE), "float16"), T.alloc_barrier(128), T.alloc_barrier(32)
            if T.get_thread_binding() < 128:
                for step in T.serial(TRIPS):
                    T.copy(source[step * TILE, 0], tile)
                    T.barrier_arrive(full)
                    T.barrier_wait(free, step % 2)
                    if read_back:
                        seen[step] = out[step * TILE + 5, 7]
            else:
                for step in T.serial(TRIPS):
                    T.barrier_wait(full, step % 2)
                    T.copy(tile, out[step * TILE, 0])
                    T.barrier_arrive(free)
                for i in T.Parallel(TILE):
                    out[TRIPS * TILE - 1, i] = 9

    source, seen = whole(device), whole(device, TRIPS)
    text, codes = run(kernel, source, out := torch.zeros_like(source), seen)
    assert torch.equal(out[:-1], source[:-1]) and (out[-1] == 9).all()
    assert not read_back or torch.equal(seen, source[5::TILE, 7])
    assert "tma-store" in codes and ("tg_tma_store_wait_read_0();" in text) != read_back


def test_a_tile_that_tma_fills_is_swizzled_for_threads_that_each_read_a_row(device):
    @T.prim_func
    def kernel(source: Rows, out: T.Tensor((TILE,))):
        with T.Kernel(1, threads=2 * TILE):
            tile, full = T.alloc_shared((TILE, TILE), "float16"), T.alloc_barrier(TILE)
            row, total = T.get_thread_binding(), T.alloc_var("float32")
            if row >= TILE:
                T.tma_copy(source[TILE : 2 * TILE, :], tile, barrier=full)
                T.barrier_arrive(full)
            else:
                T.barrier_wait(full, 0)
                for column in T.serial(TILE):
                    total += tile[row, column] * column
                out[row] = total

    source, out = whole(device), torch.zeros(TILE, device=device)
    assert " ^ " in run(kernel, source, out)[0].partition("__global__")[2]
    assert torch.equal(out, source[TILE : 2 * TILE].float() @ torch.arange(TILE, device=device).float())


@pytest.mark.parametrize("gap", [2, 4, 32])
def test_two_runs_of_one_tensor_are_stored_whole_if_they_never_meet(device, gap):
    @T.prim_func
    def kernel(out: T.Tensor((32, 64))):
        with T.Kernel(1, threads=32):
            row = T.get_thread_binding()
            for i in T.vectorized(4):
                out[row, i] = i + 1
                out[row, gap + i] = -i - 1

    text, _ = run(kernel, out := torch.zeros(32, 64, device=device))
    expected = [0] * 64
    for i in range(4):
        expected[i], expected[gap + i] = i + 1, -i - 1
    assert out.tolist() == [expected] * 32
    assert ("tg_move_16_to_global" in text) == (gap >= 4)
