"""relu(a @ b + bias) as one plain TileLang kernel, checked against PyTorch and timed beside it.

It runs on the GPU if there is one, and on the CPU if not: python examples/demo.py
"""

import statistics
import time

import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T


@tilelang.jit(out_idx=[-1])
def linear_relu(m, n, k, dtype, tile_m=128, tile_n=256, tile_k=64):
    @T.prim_func
    def kernel(
        a: T.Tensor((m, k), dtype), b: T.Tensor((k, n), dtype), bias: T.Tensor((n,), dtype), c: T.Tensor((m, n), dtype)
    ):
        with T.Kernel(T.ceildiv(n, tile_n), T.ceildiv(m, tile_m), threads=256) as (col, row):
            a_tile = T.alloc_shared((tile_m, tile_k), dtype)
            b_tile = T.alloc_shared((tile_k, tile_n), dtype)
            total = T.alloc_fragment((tile_m, tile_n), "float32")
            T.use_swizzle(panel_size=8)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, tile_k), num_stages=3):
                T.copy(a[row * tile_m, step * tile_k], a_tile)
                T.copy(b[step * tile_k, col * tile_n], b_tile)
                T.gemm(a_tile, b_tile, total)
            for i, j in T.Parallel(tile_m, tile_n):
                total[i, j] = T.max(total[i, j] + bias[col * tile_n + j], 0)
            T.copy(total, c[row * tile_m, col * tile_n])

    return kernel


def median_seconds(calls, wait, batch, rounds=9):
    """The time of each call, taken in alternation because clocks drift under load."""
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, spans in zip(calls, times, strict=True):
            wait()
            start = time.perf_counter()
            for _ in range(batch):
                call()
            wait()
            spans.append((time.perf_counter() - start) / batch)
    return [statistics.median(spans) for spans in times]


def main():
    if torch.cuda.is_available():
        device, dtype, size, batch, wait = "cuda", "bfloat16", 4096, 20, torch.cuda.synchronize
        print(f"On the GPU, {torch.cuda.get_device_name()}")
    else:
        device, dtype, size, batch, wait = "cpu", "float32", 1024, 2, torch.cpu.synchronize
        print(f"On the CPU, with {torch.get_num_threads()} threads, since no GPU was found")
    shapes = (size, size), (size, size), (size,)
    a, b, bias = (torch.randn(shape, device=device, dtype=getattr(torch, dtype)) for shape in shapes)
    print(f"relu(a @ b + bias) at {size} x {size} x {size} in {dtype}")

    start = time.perf_counter()
    kernel = linear_relu(size, size, size, dtype)
    result = kernel(a, b, bias)
    wait()
    print(f"  first call   {time.perf_counter() - start:.2f} s, with compilation unless the kernel was in the cache")

    expected = torch.addmm(bias.double(), a.double(), b.double()).relu()
    error = float((result - expected).norm() / expected.norm())
    if not error < (1e-2 if dtype == "bfloat16" else 1e-5):
        raise SystemExit(f"  wrong result: the relative error is {error:.2g}")
    print(f"  result       right, with a relative error of {error:.1e}")

    calls = {"Tegula": lambda: kernel(a, b, bias), "PyTorch": lambda: torch.addmm(bias, a, b).relu_()}
    ours, theirs = times = median_seconds(calls.values(), wait, batch)
    for name, seconds in zip(calls, times, strict=True):
        print(f"  {name:12} {seconds * 1e3:.3f} ms  {2 * size**3 / seconds / 1e9:10,.0f} GFLOP/s")
    print(f"  speed        {theirs / ours:.2f} of PyTorch's")


if __name__ == "__main__":
    main()
