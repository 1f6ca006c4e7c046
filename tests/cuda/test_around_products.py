"""What stands beside a product does not cost it its fast path."""

import pytest
import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula import ir
from tegula.hardware.devices import SM_90
from tegula.triton.tools.compile_only import kernel_source


def whole_numbers(*shape, device, dtype=torch.float16):
    return torch.randint(-3, 4, shape, device=device).to(dtype)


@triton.jit
def series(x, out, PRECISION: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    base = tl.load(x + at)
    square = tl.dot(base, base, input_precision=PRECISION)
    tl.store(out + at, tl.dot(square * 0.5, base, input_precision=PRECISION))


@pytest.mark.parametrize(("precision", "error"), [("tf32", 3e-3), ("tf32x3", 2e-6), ("bf16x3", 3e-5), ("ieee", 1e-6)])
def test_chained_float32_products_stay_in_registers(precision, error, launched, device):
    x, out = torch.randn(32, 32, device=device), torch.zeros(32, 32, device=device)
    kernel = launched(lambda: series[(1,)](x, out, precision, num_warps=2))
    exact = torch.linalg.matrix_power(x.double(), 3) / 2
    assert (out - exact).norm() < error * exact.norm()
    assert bool(kernel.calls("mma")) == (precision != "ieee")
    assert "through shared memory" not in kernel.remarks


@triton.jit
def doubled_product(x, y, out, K: tl.constexpr, PRECISION: tl.constexpr):
    i, k = tl.arange(0, 32), tl.arange(0, K)
    left, right = tl.load(x + i[:, None] * K + k[None, :]) * 2, tl.load(y + k[:, None] * 32 + i[None, :])
    tl.store(out + i[:, None] * 32 + i[None, :], tl.dot(left, right, input_precision=PRECISION))


@pytest.mark.parametrize(
    ("precision", "depth", "error"),
    [("tf32x3", 256, 5e-7), ("bf16x3", 32, 2e-5), ("bf16x6", 256, 5e-7), ("bf16x3", 24, 1e-6)],
)
def test_split_products_of_a_computed_operand(precision, depth, error, device):
    x, y, out = (torch.randn(shape, device=device) for shape in ((32, depth), (depth, 32), (32, 32)))
    doubled_product[(1,)](x, y, out, depth, precision, num_warps=1)
    exact = 2 * x.double() @ y.double()
    assert (out - exact).norm() < error * exact.norm()


@pytest.mark.parametrize("precision", ["tf32x3", "bf16x6"])
def test_split_products_keep_an_infinity(precision, device):
    x, out = torch.ones(32, 32, device=device), torch.zeros(32, 32, device=device)
    x[3, 5] = float("inf")
    series[(1,)](x, out, precision, num_warps=2)
    assert torch.equal(out, torch.linalg.matrix_power(x, 3) / 2)


@triton.jit
def paged_sum(weights, pool, table, gates, out, length):
    i, k, d = tl.arange(0, 64), tl.arange(0, 32), tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, length, 32):
        rows = tl.load(table + start + k, mask=start + k < length, other=0)
        values = tl.load(pool + rows[:, None] * 64 + d[None, :])
        left = tl.load(weights + i[:, None] * 160 + (start + k)[None, :], mask=(start + k)[None, :] < length)
        total += tl.dot(left, values) * tl.load(gates + start // 32 * 64 + i)[:, None]
    places = tl.load(table + i)
    tl.store(out + places[:, None] * 64 + d[None, :], total.to(tl.float16))


@pytest.mark.parametrize("length", [0, 32, 144])
def test_gathered_rows_are_pipelined_and_gates_come_early(length, launched, device):
    weights, pool, out = (whole_numbers(*shape, device=device) for shape in ((64, 160), (160, 64), (160, 64)))
    table, gates = torch.randperm(160, device=device).int(), whole_numbers(5, 64, device=device).float().sign()
    kernel = launched(lambda: paged_sum[(1,)](weights, pool, table, gates, out, length))
    scaled = weights.float() * gates.T.repeat_interleave(32, 1)
    assert torch.equal(out[table[:64]].float(), scaled[:, :length] @ pool[table[:length]].float())
    if length:
        assert {call.params for call in kernel.calls("cp_async")} == {(16,)}
        assert {call.args[1].buffer.root.name for call in kernel.calls("cp_async")} >= {"pool"}
        assert kernel.vector_bytes["out"] == {16}
        assert "one trip ahead" in kernel.remarks


@triton.jit
def relay(state, steps):
    j = tl.arange(0, 256)
    for step in range(steps):
        row = tl.load(state + step * 256 + j)
        tl.store(state + step * 256 + 256 + j, row + tl.max(row))


def test_loads_do_not_pass_the_stores_of_an_earlier_trip(device):
    state = torch.ones(4, 256, device=device)
    relay[(1,)](state, 3)
    assert state[:, 7].tolist() == [1, 2, 4, 8]


DOUBLING = "__device__ float doubled(float x) { /* no barrier here */ %s return 2 * x; }"


def decoded(source):
    @T.prim_func
    def kernel(a: T.Tensor((64, 256), "float16"), b: T.Tensor((64, 256), "float16"), c: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            left = T.alloc_shared((64, 64), "float16")
            raw = T.alloc_shared((64, 64), "float16")
            right = T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            t = T.get_thread_binding()
            T.import_source(source)
            T.clear(total)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(a[0, k * 64], left)
                T.copy(b[0, k * 64], raw)
                for r in T.serial(32):
                    value = T.cast(raw[r * 2 + t // 64, t % 64], "float32")
                    right[r * 2 + t // 64, t % 64] = T.call_extern("float32", "doubled", value)
                T.gemm(left, right, total, transpose_B=True)
                T.gemm(left, raw, total, transpose_B=True)
            T.copy(total, c)

    return kernel


@pytest.mark.targets("cuda", "emulator")
@pytest.mark.parametrize("pure", [True, False])
def test_a_pure_function_costs_neither_the_producer_nor_fences(pure, lower, device, prefer):
    prefer(feeds=True)
    function = decoded(DOUBLING % ("" if pure else "__syncthreads();"))
    kernel = lower(function)
    assert ("from a producer warp" in kernel.remarks) == pure
    loops = (stmt for stmt in ir.walk(kernel.kernel.body) if isinstance(stmt, ir.For))
    (decoding,) = (loop for loop in loops if any(isinstance(stmt, ir.Extern) for stmt in loop.body))
    assert any(isinstance(stmt, ir.Call) for stmt in ir.walk(decoding.body)) != pure
    a, b = (whole_numbers(64, 256, device=device) for _ in range(2))
    c = torch.zeros(64, 64, device=device)
    tilelang.compile(function)(a, b, c)
    assert torch.equal(c, 3 * a.float() @ b.float().T)


@pytest.mark.targets("cuda", "emulator")
def test_an_elements_address_keeps_the_swizzle(lower, device):
    @T.prim_func
    def kernel(a: T.Tensor((64, 64), "float16"), c: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            t = T.get_thread_binding()
            for r in T.unroll(4):
                row, column = r * 16 + t // 8, t % 8 * 8
                T.ptx_cp_async(T.access_ptr(tile[row, column], "w", 8), T.access_ptr(a[63 - row, column], "r", 8), 8)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.gemm(tile, tile, total, transpose_B=True, clear_accum=True)
            T.copy(total, c)

    assert lower(kernel).calls("wgmma_ss")
    a, c = whole_numbers(64, 64, device=device), torch.zeros(64, 64, device=device)
    tilelang.compile(kernel)(a, c)
    assert torch.equal(c, a.flip(0).float() @ a.flip(0).float().T)


def test_a_quarter_of_a_result_is_updated_in_registers(lower, device):
    @T.prim_func
    def kernel(a: T.Tensor((64, 64), "float16"), c: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(a, tile)
            T.gemm(tile, tile, total, clear_accum=True)
            for i, j in T.Parallel(32, 24):
                total[i + 32, j + 8] += a[j, i]
            T.copy(total, c)

    assert "through shared memory" not in lower(kernel).remarks
    a, c = whole_numbers(64, 64, device=device), torch.zeros(64, 64, device=device)
    tilelang.compile(kernel)(a, c)
    expected = a.float() @ a.float()
    expected[32:, 8:32] += a[:24, :32].T
    assert torch.equal(c, expected)


@pytest.mark.targets("cuda", "emulator")
def test_a_change_of_layout_goes_in_pieces_when_shared_memory_is_full(lower, device):
    @T.prim_func
    def kernel(x: T.Tensor((416, 128), "float32"), y: T.Tensor((128, 128), "float32")):
        with T.Kernel(1, threads=512):
            held, tile = T.alloc_shared((416, 128), "float32"), T.alloc_fragment((128, 128), "float32")
            both = T.alloc_fragment((128, 128), "float32")
            T.copy(x, held)
            T.copy(x[0, 0], tile)
            for i, j in T.Parallel(128, 128):
                both[i, j] = tile[i, j] - 2 * tile[j, i]
            for i, j in T.Parallel(128, 128):
                y[i, j] = both[i, j] + held[288 + i, j]

    assert lower(kernel).kernel.shared_bytes <= 227 << 10
    x, y = torch.randint(-99, 99, (416, 128), device=device).float(), torch.zeros(128, 128, device=device)
    tilelang.compile(kernel)(x, y)
    assert torch.equal(y, x[:128] - 2 * x[:128].T + x[288:])


@triton.jit
def thin_products(a, b, c, depth, DEPTH: tl.constexpr):
    i, k = tl.arange(0, 16), tl.arange(0, 32)
    total = tl.zeros((16, 16), tl.float32)
    for start in range(0, DEPTH if DEPTH else depth, 32):
        at = (tl.program_id(0) * 16 + i)[:, None] * 64 + (start + k)[None, :]
        total = tl.dot(tl.load(a + at), tl.load(b + at).T, total)
    tl.store(c + (tl.program_id(0) * 16 + i)[:, None] * 16 + i[None, :], total)


@pytest.mark.parametrize("known_depth", [64, 0])
def test_small_products_leave_room_for_many_blocks(known_depth, launched, device):
    a, b = (whole_numbers(3, 16, 64, device=device) for _ in range(2))
    c = torch.zeros(3, 16, 16, device=device)
    kernel = launched(lambda: thin_products[(3,)](a, b, c, 64, known_depth, num_warps=1))
    assert torch.equal(c, a.float() @ b.float().mT)
    assert SM_90.resident_blocks(kernel.kernel.threads, 64, kernel.kernel.shared_bytes) >= 8


@triton.jit
def batched(a, b, c, depth):
    i, k = tl.arange(0, 64), tl.arange(0, 64)
    rows = (tl.program_id(1) * 64 + i)[:, None]
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, depth, 64):
        left = tl.load(a + rows * depth + (start + k)[None, :])
        total = tl.dot(left, tl.load(b + (start + k)[:, None] * 64 + i[None, :]), total)
    tl.store(c + rows * 64 + i[None, :], total)


def test_source_made_without_a_launch_serves_every_grid(prefer):
    prefer(persistent=True)
    source = kernel_source(batched, "*fp16, *fp16, *fp32, i32:16", "cuda:sm_90")
    assert "tma_load" in source and "grid_y" in source


def test_a_vector_that_is_spread_over_a_shared_tile_stays_in_registers(launched, device):
    @T.prim_func
    def kernel(gates: T.Tensor((64,), "float32"), out: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=128):
            spread, held = T.alloc_shared((64, 32), "float32"), T.alloc_fragment((64, 32), "float32")
            for i, j in T.Parallel(64, 32):
                spread[i, j] = gates[i]
            T.copy(spread, held)
            for i, j in T.Parallel(64, 32):
                out[i, j] = held[i, j] * j

    gates, out = torch.randn(64, device=device), torch.zeros(64, 32, device=device)
    assert launched(lambda: tilelang.compile(kernel)(gates, out)).kernel.shared_bytes == 0
    assert torch.equal(out, gates[:, None] * torch.arange(32, device=device))
