"""Causal attention with an online softmax, in Triton. The matrix of scores is never stored.

python examples/attention_triton.py [HEADS LENGTH DIM]
"""

import sys

import torch

import tegula.triton as triton
import tegula.triton.language as tl


@triton.jit
def load_rows(x, rows, length, DIM: tl.constexpr):
    return tl.load(x + rows[:, None] * DIM + tl.arange(0, DIM)[None, :], mask=rows[:, None] < length, other=0.0)


@triton.jit
def attention_kernel(q, k, v, out, length, DIM: tl.constexpr, TILE: tl.constexpr):
    scale = DIM**-0.5 * 1.442695  # times log2(e), since the hardware's exponential is in base 2
    head = tl.program_id(1).to(tl.int64) * length * DIM
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    queries = load_rows(q + head, rows, length, DIM)
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, DIM), tl.float32)
    for step in range(tl.program_id(0) + 1):
        cols = step * TILE + tl.arange(0, TILE)
        keys = load_rows(k + head, cols, length, DIM)
        scores = tl.where(cols[None, :] <= rows[:, None], tl.dot(queries, tl.trans(keys)), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, axis=1)
        values = load_rows(v + head, cols, length, DIM)
        total = tl.dot(weights.to(tl.float16), values, total * decay[:, None])
        peak = new_peak
    at = head + rows[:, None] * DIM + tl.arange(0, DIM)[None, :]
    tl.store(out + at, (total / mass[:, None]).to(tl.float16), mask=rows[:, None] < length)


def attention(q, k, v):
    (heads, length, dim), out = q.shape, torch.empty_like(q)
    grid = (triton.cdiv(length, 128), heads)
    attention_kernel[grid](q, k, v, out, length, DIM=dim, TILE=128, num_warps=8, num_stages=2)
    return out


def main(device, heads=2, length=300, dim=64):
    q, k, v = (torch.randn(heads, length, dim, device=device, dtype=torch.float16) for _ in range(3))
    result = attention(q, k, v)
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    torch.testing.assert_close(result.float(), expected, rtol=1e-2, atol=1e-2)
    print(f"causal attention of {heads} x {length} x {dim} on {device}: right")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu", *map(int, sys.argv[1:]))
