"""Plain GPU-style kernels on the CPU, beside PyTorch on the same threads. Every result is checked.

    python benchmarks/cpu.py [--threads N] [--seconds S] [WORD ...]

With one thread the clock is that thread's own CPU time, which other load on the machine disturbs least.
"""

import argparse
import os
import platform
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula import cpu

TILE_M, TILE_N, TILE_K = 128, 256, 64
EPSILON = 1e-6
TURN_SECONDS = 0.05
"""Long enough for the idle threads of the other side to stop spinning."""


@triton.jit
def _gemm(a, b, c, m, n, k, b_down, b_across, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    rows = tl.program_id(1) * TILE_M + tl.arange(0, TILE_M)
    cols = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)
    inner = tl.arange(0, TILE_K)
    a_tile = a + rows[:, None] * k + inner[None, :]
    b_tile = b + inner[:, None] * b_down + cols[None, :] * b_across
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, k, TILE_K):
        live = inner < k - start
        lhs = tl.load(a_tile, mask=(rows[:, None] < m) & live[None, :], other=0.0)
        rhs = tl.load(b_tile, mask=live[:, None] & (cols[None, :] < n), other=0.0)
        total = tl.dot(lhs, rhs, total)
        a_tile += TILE_K
        b_tile += TILE_K * b_down
    tl.store(c + rows[:, None] * n + cols[None, :], total, mask=(rows[:, None] < m) & (cols[None, :] < n))


@triton.jit
def _softmax(x, y, cols, WIDTH: tl.constexpr):
    at = tl.program_id(0) * cols + tl.arange(0, WIDTH)
    inside = tl.arange(0, WIDTH) < cols
    values = tl.load(x + at, mask=inside, other=float("-inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values, 0))
    tl.store(y + at, weights / tl.sum(weights, 0), mask=inside)


@triton.jit
def _rms_norm(x, gain, y, cols, epsilon, WIDTH: tl.constexpr):
    at, row = tl.arange(0, WIDTH), tl.program_id(0) * cols
    values = tl.load(x + row + at, mask=at < cols, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 0) / cols + epsilon)
    tl.store(y + row + at, values * scale * tl.load(gain + at, mask=at < cols), mask=at < cols)


@triton.jit
def _gelu(x, y, count, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(x + at, mask=at < count).to(tl.float32)
    tl.store(y + at, 0.5 * values * (1 + tl.erf(values * 0.7071067811865476)), mask=at < count)


@triton.jit
def _attention(q, k, v, out, length, DIM: tl.constexpr, TILE: tl.constexpr):
    head = tl.program_id(1) * length * DIM + tl.arange(0, DIM)[None, :]
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    queries = tl.load(q + head + rows[:, None] * DIM)
    peak, mass = tl.full((TILE,), float("-inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, DIM), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        cols = start + tl.arange(0, TILE)
        scores = tl.dot(queries, tl.trans(tl.load(k + head + cols[:, None] * DIM))) * DIM**-0.5
        scores = tl.where(rows[:, None] >= cols[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        mass, peak = mass * decay + tl.sum(weights, 1), new_peak
        values = tl.load(v + head + cols[:, None] * DIM)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
    tl.store(out + head + rows[:, None] * DIM, total / mass[:, None])


def triton_gemm(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    _gemm[triton.cdiv(n, TILE_N), triton.cdiv(m, TILE_M)](a, b, c, m, n, k, *b.stride(), TILE_M, TILE_N, TILE_K)
    return c


def triton_softmax(x):
    y = torch.empty_like(x)
    _softmax[len(x),](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y


def triton_rms_norm(x, gain):
    y = torch.empty_like(x)
    _rms_norm[len(x),](x, gain, y, x.shape[1], EPSILON, triton.next_power_of_2(x.shape[1]))
    return y


def triton_gelu(x):
    y = torch.empty_like(x)
    _gelu[triton.cdiv(x.numel(), 1024),](x, y, x.numel(), 1024)
    return y


def triton_attention(q, k, v):
    out, (batch, heads, length, dim) = torch.empty_like(q), q.shape
    _attention[length // 128, batch * heads](q, k, v, out, length, dim, 128)
    return out


@tilelang.jit(out_idx=[-1])
def _tiled_gemm(m, n, k, dtype):
    @T.prim_func
    def gemm(a: T.Tensor((m, k), dtype), b: T.Tensor((k, n), dtype), c: T.Tensor((m, n), dtype)):
        with T.Kernel(T.ceildiv(n, TILE_N), T.ceildiv(m, TILE_M), threads=256) as (col, row):
            a_tile, b_tile = T.alloc_shared((TILE_M, TILE_K), dtype), T.alloc_shared((TILE_K, TILE_N), dtype)
            total = T.alloc_fragment((TILE_M, TILE_N), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, TILE_K), num_stages=3):
                T.copy(a[row * TILE_M, step * TILE_K], a_tile)
                T.copy(b[step * TILE_K, col * TILE_N], b_tile)
                T.gemm(a_tile, b_tile, total)
            T.copy(total, c[row * TILE_M, col * TILE_N])

    return gemm


@tilelang.jit(out_idx=[-1])
def _tiled_softmax(rows, cols, dtype):
    @T.prim_func
    def softmax(x: T.Tensor((rows, cols), dtype), y: T.Tensor((rows, cols), dtype)):
        with T.Kernel(rows, threads=128) as row:
            values = T.alloc_fragment((1, cols), "float32")
            peak, mass = T.alloc_fragment((1,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(x[row : row + 1, :], values)
            T.reduce_max(values, peak, dim=1)
            for i, j in T.Parallel(1, cols):
                values[i, j] = T.exp(values[i, j] - peak[i])
            T.reduce_sum(values, mass, dim=1)
            for i, j in T.Parallel(1, cols):
                values[i, j] *= 1 / mass[i]
            T.copy(values, y[row : row + 1, :])

    return softmax


@tilelang.jit(out_idx=[-1])
def _tiled_rms_norm(rows, cols, dtype):
    @T.prim_func
    def rms_norm(x: T.Tensor((rows, cols), dtype), gain: T.Tensor((cols,), dtype), y: T.Tensor((rows, cols), dtype)):
        with T.Kernel(rows, threads=128) as row:
            values, squares = T.alloc_fragment((1, cols), "float32"), T.alloc_fragment((1, cols), "float32")
            total = T.alloc_fragment((1,), "float32")
            T.copy(x[row : row + 1, :], values)
            for i, j in T.Parallel(1, cols):
                squares[i, j] = values[i, j] * values[i, j]
            T.reduce_sum(squares, total, dim=1)
            for i, j in T.Parallel(1, cols):
                y[row, j] = values[i, j] * T.rsqrt(total[i] / cols + EPSILON) * gain[j]

    return rms_norm


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def cases():
    """Each is a name, the operands' shapes and type, PyTorch's function, and for each language a maker of Tegula's."""
    single, half = torch.float32, torch.bfloat16
    for m, n, k, dtype in [(1024,) * 3 + (single,), (2048,) * 3 + (single,), (1000,) * 3 + (single,)]:
        makers = {"Triton": lambda: triton_gemm, "TileLang": partial(_tiled_gemm, m, n, k, name_of(dtype))}
        yield f"GEMM {m}x{n}x{k}", [(m, k), (k, n)], dtype, torch.matmul, makers
    makers = {"Triton": lambda: lambda a, b: triton_gemm(a, b.T)}
    yield "GEMM 1024x1024x1024, B transposed", [(1024, 1024)] * 2, single, F.linear, makers
    for rows, cols, dtype in [(1024, 1024, single), (4096, 4096, single), (1024, 1000, single), (1024, 4096, half)]:
        makers = {"Triton": lambda: triton_softmax, "TileLang": partial(_tiled_softmax, rows, cols, name_of(dtype))}
        yield f"softmax {rows}x{cols}", [(rows, cols)], dtype, partial(torch.softmax, dim=1), makers
        makers = {"Triton": lambda: triton_rms_norm, "TileLang": partial(_tiled_rms_norm, rows, cols, name_of(dtype))}
        yield f"RMSNorm {rows}x{cols}", [(rows, cols), (cols,)], dtype, eager_rms_norm, makers
    for dtype in (single, torch.float16):
        yield "GELU 1024x1024", [(1024, 1024)], dtype, F.gelu, {"Triton": lambda: triton_gelu}
    causal = partial(F.scaled_dot_product_attention, is_causal=True)
    yield "causal attention 8x1024x64", [(1, 8, 1024, 64)] * 3, single, causal, {"Triton": lambda: triton_attention}


def eager_rms_norm(x, gain):
    return F.rms_norm(x, gain.shape, gain, EPSILON)


def best_times(calls, clock, seconds):
    """The least time of each call. They take turns, so that all meet the same load."""
    best, end = [float("inf")] * len(calls), time.perf_counter() + seconds
    while time.perf_counter() < end:
        for place, call in enumerate(calls):
            turn_end = time.perf_counter() + TURN_SECONDS
            while time.perf_counter() < turn_end:
                start = clock()
                call()
                best[place] = min(best[place], clock() - start)
    return best


def processor():
    lines = info.read_text().splitlines() if (info := Path("/proc/cpuinfo")).exists() else []
    return next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="run only the cases whose names hold one of these")
    parser.add_argument("--threads", type=int, default=cpu.thread_count())
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each case")
    options = parser.parse_args()
    os.environ.update(TEGULA_NUM_THREADS=str(options.threads), TEGULA_TARGET="cpu")
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    clock = time.thread_time if options.threads == 1 else time.perf_counter
    print(f"{processor()}, {options.threads} thread(s), PyTorch {torch.__version__}. Speeds are over PyTorch's.\n")
    print("| Case | Type | PyTorch, ms | Triton | TileLang |\n|---|---|---|---|---|")
    for name, shapes, dtype, reference, makers in cases():
        if options.words and not any(word in name for word in options.words):
            continue
        operands = [torch.randn(shape).to(dtype) for shape in shapes]
        kernels, expected = [make() for make in makers.values()], reference(*(each.double() for each in operands))
        slack = max(2 * torch.finfo(dtype).eps, 1e-5)
        for kernel in kernels:
            found = kernel(*operands).double()
            torch.testing.assert_close(found, expected, rtol=slack, atol=slack * expected.std().item())
        theirs, *ours = best_times([partial(f, *operands) for f in (reference, *kernels)], clock, options.seconds)
        speeds = {language: f"{theirs / mine:.2f}" for language, mine in zip(makers, ours, strict=True)}
        cells = name, name_of(dtype), f"{theirs * 1e3:.2f}", speeds.get("Triton", ""), speeds.get("TileLang", "")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
