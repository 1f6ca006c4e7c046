"""Loops use wide accesses where contiguity, alignment and masks allow them, and are right where they do not."""

import re

import pytest
import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula import ir
from tegula.codegen.cuda import cuda_source
from tegula.cuda.layouts.coalescing import Wish, coalesced

pytestmark = pytest.mark.targets("emulator", "cuda")


def doubled(offset=0, step=1, dtype="float16"):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(x: T.Tensor((n,), dtype), y: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, 1024), threads=128) as block:
            for i in T.Parallel(1024):
                y[block * 1024 + i] = x[(block * 1024 + i) * step + offset] * 2

    return kernel


@pytest.mark.parametrize(
    ("offset", "step", "expected"),
    [(0, 1, {"x": {16}, "y": {16}}), (2, 1, {"x": {4}, "y": {16}}), (1, 1, {"y": {16}}), (0, 2, {"y": {16}})],
)
def test_each_access_is_as_wide_as_its_own_addresses_allow(offset, step, expected, lower):
    assert lower(doubled(offset, step)).vector_bytes == expected


@pytest.mark.parametrize(("size", "start"), [(2048, 0), (1027, 0), (1500, 1)])
def test_ragged_and_misaligned_tensors_are_right(size, start, device):
    x = torch.randn(size + 1, device=device).half()[start:][:size]
    y = torch.full((size + 8,), 7.0, device=device).half()
    tilelang.compile(doubled(offset=8))(x, y[:size])
    assert torch.equal(y[: size - 8], x[8:] * 2)
    assert y[size - 8 :].tolist() == [0] * 8 + [7] * 8


@pytest.mark.parametrize(("dtype", "other"), [(torch.bfloat16, -torch.inf), (torch.int8, -3), (torch.float16, 1.5)])
def test_a_masked_load_of_narrow_elements_fills_whole_words(device, dtype, other):
    @triton.jit
    def kernel(x, y, n, OTHER: tl.constexpr):
        at = tl.arange(0, 2048)
        tl.store(y + at, tl.load(x + at, mask=at < n, other=OTHER))

    x, y = (torch.arange(2048, device=device) % 100).to(dtype), torch.zeros(2048, dtype=dtype, device=device)
    compiled = kernel[(1,)](x, y, 1040, other)
    assert torch.equal(y[:1040], x[:1040]) and y[1040:].eq(other).all()
    assert "ld.global.v4" in compiled.asm["ptx"] and "prmt" not in compiled.asm["ptx"]


def test_a_transposition_is_wide_on_both_sides(lower, device):
    @T.prim_func
    def kernel(x: T.Tensor((64, 128), "float32"), y: T.Tensor((128, 64), "float32")):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(64, 128):
                y[j, i] = x[i, j]

    assert lower(kernel).vector_bytes == {"x": {16}, "y": {16}}
    x = torch.randn(64, 128, device=device)
    assert torch.equal(tilelang.compile(kernel, out_idx=[1])(x), x.T)


@pytest.mark.parametrize(("shape", "threads"), [((32, 32), 128), ((64, 64), 256), ((256, 16), 256), ((16, 256), 256)])
def test_a_warp_of_a_transposition_fills_sectors_both_ways(shape, threads):
    layout = coalesced(shape, threads, [Wish(0, 8, 16, True, False), Wish(1, 8, 16, True, True)])
    held = [layout.element(lane, register) for lane in range(32) for register in range(layout.register_count)]
    assert all(set(range(16)) <= set(coordinates) for coordinates in zip(*held, strict=True))


def test_packed_elements_are_loaded_once_and_wide(lower, device):
    @T.prim_func
    def kernel(packed: T.Tensor((32, 64), "uint8"), y: T.Tensor((32, 128), "float16")):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(32, 128):
                y[i, j] = T.cast((packed[i, j // 2] >> (j % 2 * 4)) & 15, "float16")

    # A thread takes the 8 elements of one store, so that a warp's stores fill whole sectors. They lie in 4 bytes.
    assert lower(kernel).vector_bytes == {"packed": {4}, "y": {16}}
    packed = torch.randint(0, 256, (32, 64), dtype=torch.uint8, device=device)
    expected = torch.stack([packed & 15, packed >> 4], -1).reshape(32, 128).half()
    assert torch.equal(tilelang.compile(kernel, out_idx=[1])(packed), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_four_bit_stores_keep_their_neighbours(transposed, device):
    @T.prim_func
    def kernel(x: T.Tensor((16, 16), "int32"), y: T.Tensor((16, 16), "int4")):
        with T.Kernel(1, threads=256):
            for i, j in T.Parallel(16, 16):
                y[i, (j * 5) % 16 if transposed else j] = T.cast(x[i, j], "int4")

    x = torch.randint(-8, 8, (16, 16), dtype=torch.int32, device=device)
    y = torch.full((16, 8), 0x55, dtype=torch.uint8, device=device)
    tilelang.compile(kernel)(x, y)
    placed = x[:, torch.arange(16) * 13 % 16] if transposed else x
    assert torch.equal(y.int(), placed[:, ::2] & 15 | (placed[:, 1::2] & 15) << 4)


def test_a_vectorized_loop_is_one_access(lower, device):
    @T.prim_func
    def kernel(x: T.Tensor((1022,), "float32"), y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=256):
            tx = T.get_thread_binding()
            own = T.alloc_local((4,), "float32")
            for j in T.vectorized(4):
                own[j] = x[tx * 4 + j]
            y[tx] = own[0] + own[3]

    assert lower(kernel).vector_bytes == {"x": {16}}
    x = torch.randn(1022, device=device)
    padded = torch.nn.functional.pad(x, (0, 2))
    assert torch.equal(tilelang.compile(kernel, out_idx=[1])(x), padded[::4] + padded[3::4])


def test_a_vectorized_loop_inside_a_parallel_one_is_wide(lower, device):
    @T.prim_func
    def kernel(x: T.Tensor((100, 8), "float16"), y: T.Tensor((100,), "float16")):
        with T.Kernel(1, threads=64):
            own = T.alloc_local((8,), "float16")
            for i in T.Parallel(100):
                for j in T.vectorized(8):
                    own[j] = x[i, j]
                y[i] = own[1] * own[6]

    assert lower(kernel).vector_bytes == {"x": {16}}
    x = torch.randn(100, 8, device=device).half()
    assert torch.equal(tilelang.compile(kernel, out_idx=[1])(x), x[:, 1] * x[:, 6])


@pytest.mark.parametrize("transposed", [False, True])
def test_an_accumulator_meets_shared_memory_in_whole_matrices(transposed, lower, device):
    @T.prim_func
    def kernel(a: T.Tensor((64, 64), "float16"), y: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            out = T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(a, tile)
            T.gemm(tile, tile, total, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                out[(j, i) if transposed else (i, j)] = total[i, j] + tile[(j, i) if transposed else (i, j)]
            for i, j in T.Parallel(64, 64):
                y[i, j] = out[63 - i, j]

    lowered = lower(kernel)
    assert [call.params for name in ("ldmatrix", "stmatrix") for call in lowered.calls(name)] == [(4, transposed)] * 2
    a = torch.randint(-2, 3, (64, 64), device=device).half()
    product = a.float() @ a.float()
    expected = ((product.T if transposed else product) + a).flip(0).half()
    assert torch.equal(tilelang.compile(kernel, out_idx=[1])(a), expected)


def test_a_thread_sees_what_its_warp_stored_for_it(device):
    @T.prim_func
    def kernel(a: T.Tensor((64, 64), "float16"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            kept = T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(a, tile)
            T.gemm(tile, tile, total, clear_accum=True)
            for _ in T.serial(2):
                T.copy(total, kept)
                for i, j in T.Parallel(64, 64):
                    if j < 5:
                        total[i, j] += kept[i, j]
            T.copy(total, y)

    a = torch.randint(-2, 3, (64, 64), device=device).half()
    expected = a.float() @ a.float() * torch.where(torch.arange(64, device=device) < 5, 4, 1)
    assert torch.equal(tilelang.compile(kernel, out_idx=[1])(a), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_atomic_additions_go_in_vectors(dtype, lower, device):
    @T.prim_func
    def kernel(x: T.Tensor((3, 1002), dtype), y: T.Tensor((1002,), dtype)):
        with T.Kernel(3, threads=128) as row:
            for i in T.Parallel(1024):
                T.atomic_add(y[i], x[row, i])

    assert [call.params for call in lower(kernel).calls("reduce_add")] == [(4 if dtype == "float32" else 8,)]
    x = torch.randint(-9, 9, (3, 1002), device=device).to(getattr(torch, dtype))
    y = torch.zeros_like(x[0])
    tilelang.compile(kernel)(x, y)
    assert torch.equal(y, x.sum(0))


@triton.jit
def wrapped_rows(table, keys, out, shift, width, BLOCK: tl.constexpr):
    rows = tl.load(keys + tl.arange(0, 16))
    columns = (shift + tl.arange(0, BLOCK)) % width
    values = tl.load(table + width + rows[:, None] * width + columns[None, :], mask=rows[:, None] >= 0, other=-1.0)
    tl.store(out + tl.arange(0, 16)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], values)


@pytest.mark.parametrize(("shift", "width"), [(16, 48), (-64, 48), (16, 50)])
def test_a_gather_of_wrapping_rows(shift, width, device):
    table = torch.randn(21, width, device=device)
    keys = torch.randint(-2, 20, (16,), dtype=torch.int32, device=device)
    out = torch.empty(16, 64, device=device)
    wrapped_rows[(1,)](table, keys, out, shift, width, 64)
    places = width + keys[:, None] * width + torch.fmod(shift + torch.arange(64, device=device), width)
    assert torch.equal(out, torch.where(keys[:, None] >= 0, table.flatten()[places], -1.0))
    source = triton.jit(wrapped_rows.fn).warmup(table, keys, out, shift, width, 64, grid=(1,)).asm["source"]
    assert f"tg_move_{16 if width % 4 == 0 else 8}_in(&table" in source


@pytest.mark.parametrize("runs", [11, 13, 26])
def test_a_count_with_few_divisors_still_keeps_many_loads_in_flight(runs, lower, device):
    size = runs * 512

    @T.prim_func
    def kernel(x: T.Tensor((size,), "float32"), y: T.Tensor((size,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(size):
                y[i] = x[i] + 1

    held = [buffer.size for buffer in ir.buffers(lower(kernel).kernel.body) if buffer.scope is ir.Scope.LOCAL]
    assert max(held) >= 11 * 4
    x, y = torch.randn(size, device=device), torch.zeros(size, device=device)
    tilelang.compile(kernel)(x, y)
    assert torch.equal(y, x + 1)


@pytest.mark.parametrize(("trips", "unrolled"), [(32, True), (4096, False)])
def test_a_short_loop_that_only_loads_and_adds_is_unrolled(trips, unrolled, lower):
    @T.prim_func
    def kernel(x: T.Tensor((trips, 32), "float32"), y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            lane, total = T.get_thread_binding(), T.alloc_var("float32", 0)
            for k in T.serial(trips):
                total += x[k, lane]
            y[lane] = total

    assert (not lower(kernel).in_loops()) == unrolled


@pytest.mark.parametrize(("columns", "stride", "flat"), [(40, 40, True), (40, 48, True), (32, 32, False)])
def test_rows_that_do_not_divide_among_the_threads_go_as_one(columns, stride, flat, launched, device):
    @T.prim_func
    def kernel(x: T.Tensor((61, stride), "float32"), y: T.Tensor((64, columns), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((64, columns), "float32")
            T.copy(x[0, 0], tile)
            for i, j in T.Parallel(64, columns):
                y[i, j] = tile[63 - i, j]

    x, y = torch.randn(61, stride, device=device), torch.ones(64, columns, device=device)
    lowered = launched(lambda: tilelang.compile(kernel)(x, y))
    assert torch.equal(y.flip(0)[:61], x[:, :columns]) and not y[:3].any()
    assert lowered.vector_bytes == {"x": {16}, "y": {16}, "tile": {16}}
    loops = [stmt for stmt in lowered.planned.body if isinstance(stmt, ir.Parallel)]
    assert [len(loop.shape) for loop in loops] == [1 if flat else 2] * 2


@triton.jit
def masked_rows(x, y, rows, stride):
    row = tl.arange(0, 64)[:, None]
    at = row * stride + tl.arange(0, 64)
    tl.store(y + at, tl.load(x + at, row < rows) + 1, row < rows)


def test_masked_addresses_are_computed_before_their_branches(device, launched):
    x, y = torch.randn(64, 80, device=device), torch.zeros(64, 80, device=device)
    source = cuda_source(launched(lambda: masked_rows[(1,)](x, y, 37, 80)).kernel, line_directives=False)
    assert len(re.findall(r"= tg_computed_here\(&[xy]\[.*\n *if ", source)) == 2
    assert torch.equal(y[:37, :64], x[:37, :64] + 1)
    assert not y[37:].any()


@pytest.mark.parametrize("in_place", [False, True])
def test_an_unrolled_loop_loads_first_unless_it_may_write_what_it_loads(in_place, device, launched):
    @T.prim_func
    def shifted(x: T.Tensor((32, 9), "int32"), y: T.Tensor((32, 9), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            for r in T.unroll(8):
                y[t, r + 1] = x[t, r] + 1

    x = torch.zeros(32, 9, dtype=torch.int32, device=device)
    y = x if in_place else x.clone()
    lowered = launched(lambda: tilelang.compile(shifted)(x, y))
    assert ("x_early" in {buffer.name for buffer in ir.buffers(lowered.kernel.body)}) != in_place
    assert y[5].tolist() == ([*range(9)] if in_place else [0] + [1] * 8)


@triton.jit
def strided_by_memory(x, y, strides):
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 64)
    tl.store(y + rows * 64 + columns, tl.load(x + rows * tl.load(strides) + columns))


@pytest.mark.parametrize("stride", [72, 67])
def test_a_stride_from_memory_is_tested_by_the_kernel(stride, device, launched):
    x, y = torch.randn(32, stride, device=device).half(), torch.zeros(32, 64, device=device).half()
    strides = torch.tensor([stride], dtype=torch.int32, device=device)
    assert launched(lambda: strided_by_memory[(1,)](x, y, strides)).vector_bytes["x"] == {16}
    assert torch.equal(y, x[:, :64])
