"""Causal attention with an online softmax, in TileLang. The matrix of scores is never stored.

python examples/attention_tilelang.py [HEADS LENGTH DIM]
"""

import sys

import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T


@tilelang.jit(out_idx=[-1], pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def make_attention(heads, length, dim, tile=128):
    scale = dim**-0.5 * 1.442695  # times log2(e), since the hardware's exponential is in base 2
    Heads = T.Tensor((heads, length, dim), "float16")

    @T.prim_func
    def attention(q: Heads, k: Heads, v: Heads, out: Heads):
        with T.Kernel(T.ceildiv(length, tile), heads, threads=256) as (block, head):
            queries = T.alloc_shared((tile, dim), "float16")
            keys = T.alloc_shared((tile, dim), "float16")
            values = T.alloc_shared((tile, dim), "float16")
            scores = T.alloc_fragment((tile, tile), "float32")
            weights = T.alloc_fragment((tile, tile), "float16")
            total = T.alloc_fragment((tile, dim), "float32")
            peak = T.alloc_fragment((tile,), "float32")
            decay = T.alloc_fragment((tile,), "float32")
            mass = T.alloc_fragment((tile,), "float32")

            T.copy(q[head, block * tile, 0], queries)
            T.fill(peak, -T.infinity("float32"))
            T.clear(mass)
            T.clear(total)
            for step in T.Pipelined(block + 1, num_stages=2):
                T.copy(k[head, step * tile, 0], keys)
                T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(tile, tile):
                    seen = step * tile + j <= block * tile + i
                    scores[i, j] = T.if_then_else(seen, scores[i, j], -T.infinity("float32"))
                T.copy(peak, decay)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i in T.Parallel(tile):
                    decay[i] = T.exp2((decay[i] - peak[i]) * scale)
                    mass[i] *= decay[i]
                for i, j in T.Parallel(tile, tile):
                    scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                T.reduce_sum(scores, mass, dim=1, clear=False)
                T.copy(scores, weights)
                for i, j in T.Parallel(tile, dim):
                    total[i, j] *= decay[i]
                T.copy(v[head, step * tile, 0], values)
                T.gemm(weights, values, total)
            for i, j in T.Parallel(tile, dim):
                total[i, j] /= mass[i]
            T.copy(total, out[head, block * tile, 0])

    return attention


def attention(q, k, v):
    return make_attention(*q.shape)(q, k, v)


def main(device, heads=2, length=300, dim=64):
    q, k, v = (torch.randn(heads, length, dim, device=device, dtype=torch.float16) for _ in range(3))
    result = attention(q, k, v)
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    torch.testing.assert_close(result.float(), expected, rtol=1e-2, atol=1e-2)
    print(f"causal attention of {heads} x {length} x {dim} on {device}: right")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu", *map(int, sys.argv[1:]))
