"""Asynchronous copies keep the order that PTX's memory model gives to plain loads and stores."""

import pytest
import torch

import tegula.tilelang.language as T
import tegula.triton.language as tl
from tegula import triton
from tegula.runtime import Launcher, Options

pytestmark = pytest.mark.targets("cuda", "emulator")
TILE, TRIPS = 64, 3
Rows = T.Tensor((TRIPS * TILE, TILE), "float16")


@pytest.fixture(autouse=True)
def with_a_producer(prefer):
    prefer(feeds=True)


def whole(device, seed=0):
    values = torch.randint(-1, 2, (TRIPS * TILE, TILE), generator=torch.Generator().manual_seed(seed))
    return values.half().to(device)


def run(kernel, *args, **options):
    """Launch a kernel, and give what was compiled."""
    launcher = Launcher(kernel.program, Options(**options))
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


@pytest.mark.parametrize("observed", [False, True])
def test_an_acquire_whose_value_nobody_sees_holds_up_no_load(device, observed):
    @triton.jit
    def kernel(source, counts, out, OBSERVED: tl.constexpr):
        rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
        old = tl.atomic_add(counts, 1)
        total = tl.zeros((64, 64), tl.float32)
        for step in range(3):
            tile = tl.load(source + (step * 64 + rows) * 64 + columns)
            total += tl.dot(tl.trans(tile), tile)
        tl.store(out + rows * 64 + columns, total + old if OBSERVED else total)

    source, out = whole(device), torch.zeros(TILE, TILE, device=device)
    compiled = kernel[(1,)](source, torch.zeros(1, dtype=torch.int32, device=device), out, observed)
    assert torch.equal(out, gram(source))
    assert ("cp.async.bulk.tensor.2d.shared" in compiled.asm["ptx"]) != observed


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


def check_gram(device, kernel, **options):
    source, out = whole(device), torch.zeros(TILE, TILE, device=device)
    compiled = run(kernel, source, torch.zeros(1, dtype=torch.int32, device=device), out, **options)
    assert torch.equal(out, gram(source))
    assert "tma_load" in compiled.source
    return compiled


@pytest.mark.parametrize("order", ["relaxed", "release", "acq_rel"])
def test_a_store_is_not_left_running_at_a_release(device, order):
    assert ("tma_store" in check_gram(device, gram_kernel(order)).source) == (order == "relaxed")


@pytest.mark.parametrize("wgmma", [False, True])
def test_threads_that_read_a_ring_themselves_fence_before_they_release_it(device, wgmma):
    source = check_gram(device, gram_kernel(), wgmma=wgmma).source
    fences = source.count("tg_fence_proxy_async();") - ("tma_store" in source)  # one is the streamed store's
    assert fences == (0 if wgmma else 1)


@pytest.mark.parametrize("fenced", [False, True])
def test_a_buffer_that_the_program_refills_gets_one_fence(device, fenced):
    @T.prim_func
    def kernel(source: Rows, out: Rows):
        with T.Kernel(1, threads=128):
            tile, full = T.alloc_shared((TILE, TILE), "float16"), T.alloc_barrier(128)
            for step in T.serial(TRIPS):
                T.tma_copy(source[step * TILE, 0], tile, barrier=full)
                T.barrier_arrive(full)
                T.barrier_wait(full, step % 2)
                T.copy(tile, out[step * TILE, 0])
                if fenced:
                    T.fence_proxy_async()

    source = whole(device)
    compiled = run(kernel, source, out := torch.zeros_like(source))
    assert torch.equal(out, source)
    assert compiled.source.count("tg_fence_proxy_async();") == 1


def test_a_bulk_load_may_take_over_the_bytes_of_another_buffer(device):
    @T.prim_func
    def kernel(source: Rows, out: Rows):
        with T.Kernel(1, threads=128):
            first, second = (T.alloc_shared((TRIPS * TILE, TILE), "float16") for _ in range(2))
            full = T.alloc_barrier(128)
            T.copy(source, first)
            for i, j in T.Parallel(TRIPS * TILE, TILE):
                out[i, j] = first[i, TILE - 1 - j]
            T.tma_copy(source, second, barrier=full)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            for i, j in T.Parallel(TRIPS * TILE, TILE):
                out[i, j] += second[i, j]

    source = whole(device)
    compiled = run(kernel, source, out := torch.zeros_like(source))
    assert torch.equal(out, source + source.flip(1))
    assert compiled.shared_bytes < 2 * source.nbytes


@pytest.mark.parametrize("cleared", [False, True])
def test_a_streamed_store_is_fenced_from_an_earlier_store_by_threads(device, cleared):
    compiled = check_gram(device, gram_kernel(cleared=cleared))
    assert "tma_store" in compiled.source
    assert ("fence.proxy.async.global" in compiled.source) == cleared


@pytest.mark.parametrize("written", [False, True])
def test_a_bulk_load_is_fenced_from_stores_by_threads(device, written):
    @T.prim_func
    def kernel(source: Rows, passed: Rows, out: Rows):
        with T.Kernel(1, threads=128):
            tile, full = T.alloc_shared((TRIPS * TILE, TILE), "float16"), T.alloc_barrier(128)
            T.copy(source, passed)
            T.tma_copy(passed if written else source, tile, barrier=full)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            T.copy(tile, out)

    source = whole(device)
    compiled = run(kernel, source, torch.zeros_like(source), out := torch.zeros_like(source))
    assert torch.equal(out, source)
    assert ("fence.proxy.async.global" in compiled.source) == written


@pytest.mark.parametrize("reads_meanwhile", [False, True])
def test_a_loop_that_only_polls_acquires_once(device, reads_meanwhile):
    @T.prim_func
    def kernel(flag: T.Tensor((1,), "int32"), data: T.Tensor((3,), "int32")):
        with T.Kernel(2, threads=1) as block:
            if block == 0:
                data[0] = 42
                T.atomic_store(flag[0], 1, memory_order="release")
            else:
                while T.atomic_load(flag[0], memory_order="acquire") == 0:
                    if reads_meanwhile:
                        data[2] = data[2] * 2
                data[1] = data[0]

    flag, data = (torch.zeros(size, dtype=torch.int32, device=device) for size in (1, 3))
    source = run(kernel, flag, data).source
    assert data.tolist() == [42, 42, 0]
    assert ("tg_memory_fence_acquire_gpu();" in source) != reads_meanwhile
    assert ("global_acquire_gpu(" in source) == reads_meanwhile


@pytest.mark.parametrize("trips", [1, TRIPS])
@pytest.mark.parametrize(
    ("row", "column", "step", "streams"),
    [(0, TILE, TILE, True), (TILE, 0, 2 * TILE, True), (TILE, 0, TILE, True), (0, 8, TILE, False), (8, 0, TILE, False)],
    ids=["side by side", "one below the other", "overwritten by the next trip", "same columns", "same rows"],
)
def test_two_stores_to_one_tensor_are_streamed_if_they_lie_apart(device, prefer, trips, row, column, step, streams):
    @T.prim_func
    def kernel(source: Rows, out: T.Tensor((2 * TRIPS * TILE, 2 * TILE))):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((TILE, TILE), "float16"), T.alloc_fragment((TILE, TILE), "float32")
            for trip in T.serial(trips):
                T.clear(total)
                for part in T.Pipelined(TRIPS, num_stages=2):
                    T.copy(source[part * TILE, 0], tile)
                    T.gemm(tile, tile, total, transpose_A=True)
                for i, j in T.Parallel(TILE, TILE):
                    out[trip * step + i, j] = total[i, j] + trip
                for i, j in T.Parallel(TILE, TILE):
                    out[trip * step + row + i, column + j] = -total[i, j]

    prefer(feeds=True, staging_slots=2)
    source, out = whole(device), torch.zeros(2 * TRIPS * TILE, 2 * TILE, device=device)
    expected = out.clone()
    for trip in range(trips):
        expected[trip * step :, :TILE][:TILE] = gram(source) + trip
        expected[trip * step + row :, column:][:TILE, :TILE] = -gram(source)
    text = run(kernel, source, out).source
    assert torch.equal(out, expected)
    if streams or trips > 1:
        assert ("tg_tma_store_2d" in text) == streams
    assert ("tg_tma_store_wait_0();" in text) == (trips > 1 and (row, step) == (TILE, TILE))
