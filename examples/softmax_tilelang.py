"""The softmax of each row of a matrix, in TileLang. A block holds its row in registers, and reads it once.

python examples/softmax_tilelang.py [ROWS COLUMNS]
"""

import sys

import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T


@tilelang.jit(out_idx=[-1])
def make_softmax(cols):
    rows = T.dynamic("rows")

    @T.prim_func
    def softmax(x: T.Tensor((rows, cols), "float32"), out: T.Tensor((rows, cols), "float32")):
        with T.Kernel(rows, threads=128) as row:
            values = T.alloc_fragment((1, cols), "float32")
            peak = T.alloc_fragment((1,), "float32")
            mass = T.alloc_fragment((1,), "float32")
            T.copy(x[row : row + 1, :], values)
            T.reduce_max(values, peak, dim=1)
            for i, j in T.Parallel(1, cols):
                values[i, j] = T.exp(values[i, j] - peak[i])
            T.reduce_sum(values, mass, dim=1)
            for i, j in T.Parallel(1, cols):
                out[row, j] = values[i, j] / mass[i]

    return softmax


def softmax(x):
    return make_softmax(x.shape[1])(x)


def main(device, rows=64, cols=1000):
    x = 10 * torch.randn(rows, cols, device=device)
    torch.testing.assert_close(softmax(x), torch.softmax(x, dim=1))
    print(f"softmax of {rows} x {cols} on {device}: right")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu", *map(int, sys.argv[1:]))
