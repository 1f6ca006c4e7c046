"""The softmax of each row of a matrix, in Triton. A block holds its row in registers, and reads it once.

python examples/softmax_triton.py [ROWS COLUMNS]
"""

import sys

import torch

import tegula.triton as triton
import tegula.triton.language as tl


@triton.jit
def softmax_kernel(x, out, cols, WIDTH: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * cols + tl.arange(0, WIDTH)
    inside = tl.arange(0, WIDTH) < cols
    values = tl.load(x + at, mask=inside, other=float("-inf"))
    weights = tl.exp(values - tl.max(values, axis=0))
    tl.store(out + at, weights / tl.sum(weights, axis=0), mask=inside)


def softmax(x):
    (rows, cols), out = x.shape, torch.empty_like(x)
    softmax_kernel[(rows,)](x, out, cols, WIDTH=triton.next_power_of_2(cols))
    return out


def main(device, rows=64, cols=1000):
    x = 10 * torch.randn(rows, cols, device=device)
    torch.testing.assert_close(softmax(x), torch.softmax(x, dim=1))
    print(f"softmax of {rows} x {cols} on {device}: right")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu", *map(int, sys.argv[1:]))
