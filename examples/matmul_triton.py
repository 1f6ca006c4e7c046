"""A product of float16 matrices of any size, in Triton. Nothing in it is scheduled by hand.

python examples/matmul_triton.py [M N K]
"""

import sys

import torch

import tegula.triton as triton
import tegula.triton.language as tl


@triton.jit
def matmul_kernel(a, b, c, m, n, k, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    rows = tl.program_id(1) * TILE_M + tl.arange(0, TILE_M)[:, None]
    cols = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)[None, :]
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, k, TILE_K):
        inner = start + tl.arange(0, TILE_K)
        a_tile = tl.load(a + rows * k + inner[None, :], mask=(rows < m) & (inner[None, :] < k), other=0.0)
        b_tile = tl.load(b + inner[:, None] * n + cols, mask=(inner[:, None] < k) & (cols < n), other=0.0)
        total = tl.dot(a_tile, b_tile, total)
    tl.store(c + rows * n + cols, total.to(tl.float16), mask=(rows < m) & (cols < n))


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    c, grid = a.new_empty((m, n)), (triton.cdiv(n, 256), triton.cdiv(m, 128))
    matmul_kernel[grid](a, b, c, m, n, k, TILE_M=128, TILE_N=256, TILE_K=64, num_warps=8, num_stages=3)
    return c


def main(device, m=200, n=264, k=328):
    a = torch.randn(m, k, device=device, dtype=torch.float16)
    b = torch.randn(k, n, device=device, dtype=torch.float16)
    torch.testing.assert_close(matmul(a, b).float(), a.float() @ b.float(), rtol=1e-2, atol=1e-2)
    print(f"matmul of {m} x {n} x {k} on {device}: right")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu", *map(int, sys.argv[1:]))
