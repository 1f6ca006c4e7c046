"""The sum of two vectors of any length, in TileLang.

python examples/add_tilelang.py [LENGTH]
"""

import sys

import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T


@tilelang.jit(out_idx=[-1])
def make_add(tile=1024):
    n = T.dynamic("n")

    @T.prim_func
    def add(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32"), out: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, tile), threads=128) as block:
            for i in T.Parallel(tile):
                out[block * tile + i] = x[block * tile + i] + y[block * tile + i]

    return add


add = make_add()


def main(device, n=100_003):
    x, y = torch.randn(n, device=device), torch.randn(n, device=device)
    torch.testing.assert_close(add(x, y), x + y)
    print(f"add of {n} elements on {device}: right")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu", *map(int, sys.argv[1:]))
