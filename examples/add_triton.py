"""The sum of two vectors of any length, in Triton.

python examples/add_triton.py [LENGTH]
"""

import sys

import torch

import tegula.triton as triton
import tegula.triton.language as tl


@triton.jit
def add_kernel(x, y, out, n, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = at < n
    total = tl.load(x + at, mask=inside) + tl.load(y + at, mask=inside)
    tl.store(out + at, total, mask=inside)


def add(x, y):
    out = torch.empty_like(x)
    add_kernel[(triton.cdiv(len(x), 1024),)](x, y, out, len(x), TILE=1024)
    return out


def main(device, n=100_003):
    x, y = torch.randn(n, device=device), torch.randn(n, device=device)
    torch.testing.assert_close(add(x, y), x + y)
    print(f"add of {n} elements on {device}: right")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu", *map(int, sys.argv[1:]))
