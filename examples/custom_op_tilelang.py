"""silu(gate) * up as a PyTorch op, in TileLang: it has a gradient, and torch.compile traces through it.

python examples/custom_op_tilelang.py [LENGTH]
"""

import sys

import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
from tegula.runtime import torch_op

n = T.dynamic("n")
Vector = T.Tensor((n,), "float32")
TILE = 1024


@T.prim_func
def forward(gate: Vector, up: Vector, out: Vector):
    with T.Kernel(T.ceildiv(n, TILE), threads=128) as block:
        for i in T.Parallel(TILE):
            at = block * TILE + i
            out[at] = gate[at] * T.sigmoid(gate[at]) * up[at]


@T.prim_func
def backward(d_out: Vector, gate: Vector, up: Vector, d_gate: Vector, d_up: Vector):
    with T.Kernel(T.ceildiv(n, TILE), threads=128) as block:
        for i in T.Parallel(TILE):
            at = block * TILE + i
            opening = T.sigmoid(gate[at])
            d_gate[at] = d_out[at] * up[at] * opening * (1 + gate[at] * (1 - opening))
            d_up[at] = d_out[at] * gate[at] * opening


swiglu_backward = torch_op("tilelang_example::swiglu_backward", tilelang.compile(backward, out_idx=[3, 4]))
swiglu = torch_op("tilelang_example::swiglu", tilelang.compile(forward, out_idx=[2]), backward=swiglu_backward)


def main(device, n=5000):
    gate, up = (torch.randn(n, device=device, requires_grad=True) for _ in range(2))
    # Any backend will do. This one traces both passes and generates no code, so it starts quickly.
    model = torch.compile(lambda gate, up: swiglu(gate, up).square(), fullgraph=True, backend="aot_eager")
    result, expected = model(gate, up), (torch.nn.functional.silu(gate) * up).square()
    torch.testing.assert_close(result, expected)
    gradients = [torch.autograd.grad(output.sum(), (gate, up)) for output in (result, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    print(f"swiglu of {n} elements and its gradients, under torch.compile on {device}: right")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu", *map(int, sys.argv[1:]))
