"""A product of float16 matrices of any size, in TileLang. Nothing in it is scheduled by hand.

python examples/matmul_tilelang.py [M N K]
"""

import sys

import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T


@tilelang.jit(out_idx=[-1])
def make_matmul(m, n, k, tile_m=128, tile_n=256, tile_k=64):
    @T.prim_func
    def matmul(a: T.Tensor((m, k), "float16"), b: T.Tensor((k, n), "float16"), c: T.Tensor((m, n), "float16")):
        with T.Kernel(T.ceildiv(n, tile_n), T.ceildiv(m, tile_m), threads=256) as (col, row):
            a_tile = T.alloc_shared((tile_m, tile_k), "float16")
            b_tile = T.alloc_shared((tile_k, tile_n), "float16")
            total = T.alloc_fragment((tile_m, tile_n), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, tile_k), num_stages=3):
                T.copy(a[row * tile_m, step * tile_k], a_tile)
                T.copy(b[step * tile_k, col * tile_n], b_tile)
                T.gemm(a_tile, b_tile, total)
            T.copy(total, c[row * tile_m, col * tile_n])

    return matmul


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    return make_matmul(m, n, k)(a, b)


def main(device, m=200, n=264, k=328):
    a = torch.randn(m, k, device=device, dtype=torch.float16)
    b = torch.randn(k, n, device=device, dtype=torch.float16)
    torch.testing.assert_close(matmul(a, b).float(), a.float() @ b.float(), rtol=1e-2, atol=1e-2)
    print(f"matmul of {m} x {n} x {k} on {device}: right")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu", *map(int, sys.argv[1:]))
