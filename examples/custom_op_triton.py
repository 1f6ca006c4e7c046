"""silu(gate) * up as a PyTorch op, in Triton: it has a gradient, and torch.compile traces through it.

python examples/custom_op_triton.py [LENGTH]
"""

import sys

import torch

import tegula.triton as triton
import tegula.triton.language as tl
from tegula.runtime import torch_op


@triton.jit
def forward(gate, up, out, n, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    g, u = tl.load(gate + at, mask=at < n), tl.load(up + at, mask=at < n)
    tl.store(out + at, g * tl.sigmoid(g) * u, mask=at < n)


@triton.jit
def backward(d_out, gate, up, d_gate, d_up, n, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    d, g, u = tl.load(d_out + at, mask=at < n), tl.load(gate + at, mask=at < n), tl.load(up + at, mask=at < n)
    opening = tl.sigmoid(g)
    tl.store(d_gate + at, d * u * opening * (1 + g * (1 - opening)), mask=at < n)
    tl.store(d_up + at, d * g * opening, mask=at < n)


@torch_op("triton_example::swiglu_backward")
def swiglu_backward(d_out: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    d_gate, d_up, n = gate.new_empty(gate.shape), up.new_empty(up.shape), gate.numel()
    backward[(triton.cdiv(n, 1024),)](d_out, gate.contiguous(), up.contiguous(), d_gate, d_up, n, TILE=1024)
    return d_gate, d_up


@torch_op("triton_example::swiglu", backward=swiglu_backward)
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    out, n = gate.new_empty(gate.shape), gate.numel()
    forward[(triton.cdiv(n, 1024),)](gate.contiguous(), up.contiguous(), out, n, TILE=1024)
    return out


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
