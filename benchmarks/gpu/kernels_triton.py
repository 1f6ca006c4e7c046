"""Plain Triton kernels, as a user first writes them: pointer arithmetic, no descriptors."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

LOG2_E = 1.4426950408889634


@triton.jit
def _place(m, n, TILE_M: tl.constexpr, TILE_N: tl.constexpr):
    """The rows and columns of this program's tile, in bands of 8 tile rows."""
    tiles_n = tl.cdiv(n, TILE_N)
    band = tl.program_id(0) // (8 * tiles_n)
    within = tl.program_id(0) % (8 * tiles_n)
    height = tl.minimum(tl.cdiv(m, TILE_M) - band * 8, 8)
    rows = (band * 8 + within % height) * TILE_M + tl.arange(0, TILE_M)
    return rows, (within // height) * TILE_N + tl.arange(0, TILE_N)


@triton.jit
def _gemm(a, b, bias, c, m, n, k, b_down, b_across, FUSED: tl.constexpr, WRAP: tl.constexpr,
          TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):  # fmt: skip
    rows, cols = _place(m, n, TILE_M, TILE_N)
    inner = tl.arange(0, TILE_K)
    a_tile = a + (rows % m if WRAP else rows)[:, None] * k + inner[None, :]
    b_tile = b + inner[:, None] * b_down + (cols % n if WRAP else cols)[None, :] * b_across
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, k, TILE_K):
        live = inner < k - start
        lhs = tl.load(a_tile, mask=live[None, :] if WRAP else (rows[:, None] < m) & live[None, :], other=0.0)
        rhs = tl.load(b_tile, mask=live[:, None] if WRAP else live[:, None] & (cols[None, :] < n), other=0.0)
        total = tl.dot(lhs, rhs, total)
        a_tile += TILE_K
        b_tile += TILE_K * b_down
    if FUSED:
        x = total + tl.load(bias + cols, mask=cols < n)[None, :]
        total = x * tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
    inside = (rows[:, None] < m) & (cols[None, :] < n)
    tl.store(c + rows[:, None] * n + cols[None, :], total.to(c.dtype.element_ty), mask=inside)


@triton.jit
def _gemm_int4(a, b, c, m, n, k, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    rows, cols = _place(m, n, TILE_M, TILE_N)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(k // TILE_K):
        inner = step * TILE_K + tl.arange(0, TILE_K)
        pairs = step * (TILE_K // 2) + tl.arange(0, TILE_K // 2)
        lhs = tl.load(a + rows[:, None] * k + inner[None, :], mask=rows[:, None] < m, other=0.0)
        packed = tl.load(b + cols[:, None] * (k // 2) + pairs[None, :], mask=cols[:, None] < n, other=0)
        weights = tl.interleave(packed & 15, packed >> 4).to(tl.float16) - 8
        total = tl.dot(lhs, tl.trans(weights), total)
    inside = (rows[:, None] < m) & (cols[None, :] < n)
    tl.store(c + rows[:, None] * n + cols[None, :], total.to(tl.float16), mask=inside)


@triton.jit
def _rows(x, at, length, DIM: tl.constexpr, RAGGED: tl.constexpr):
    where = x + at[:, None] * DIM + tl.arange(0, DIM)[None, :]
    return tl.load(where, mask=at[:, None] < length, other=0.0) if RAGGED else tl.load(where)


@triton.jit
def _attention(q, k, v, out, length, scale, DIM: tl.constexpr, GROUP: tl.constexpr, CAUSAL: tl.constexpr,
               WINDOW: tl.constexpr, CAP: tl.constexpr, RAGGED: tl.constexpr,
               TILE_Q: tl.constexpr, TILE_K: tl.constexpr):  # fmt: skip
    base = tl.program_id(1).to(tl.int64) * length * DIM
    key_base = (tl.program_id(1) // GROUP).to(tl.int64) * length * DIM
    rows = tl.program_id(0) * TILE_Q + tl.arange(0, TILE_Q)
    queries = _rows(q + base, rows, length, DIM, RAGGED)
    peak = tl.full((TILE_Q,), -1e30 if WINDOW else float("-inf"), tl.float32)
    mass = tl.zeros((TILE_Q,), tl.float32)
    total = tl.zeros((TILE_Q, DIM), tl.float32)
    first = tl.maximum(tl.program_id(0) * TILE_Q - WINDOW + 1, 0) // TILE_K * TILE_K if WINDOW else 0
    end = (tl.program_id(0) + 1) * TILE_Q if CAUSAL else length
    for start in range(first, end, TILE_K):
        cols = start + tl.arange(0, TILE_K)
        scores = tl.dot(queries, tl.trans(_rows(k + key_base, cols, length, DIM, RAGGED)))
        if CAP > 0:
            scores = libdevice.tanh(scores * (DIM**-0.5 / CAP))
        if CAUSAL:
            scores = tl.where(rows[:, None] >= cols[None, :], scores, float("-inf"))
        elif RAGGED:
            scores = tl.where(cols[None, :] < length, scores, float("-inf"))
        if WINDOW:
            scores = tl.where(rows[:, None] - cols[None, :] < WINDOW, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        values = _rows(v + key_base, cols, length, DIM, RAGGED)
        total = tl.dot(weights.to(tl.bfloat16), values, total * decay[:, None])
        peak = new_peak
    where = out + base + rows[:, None] * DIM + tl.arange(0, DIM)[None, :]
    tl.store(where, (total / mass[:, None]).to(tl.bfloat16), mask=rows[:, None] < length if RAGGED else None)


@triton.jit
def _key_gradients(q, k, v, d_out, log_mass, drift, d_k, d_v, length, scale, DIM: tl.constexpr,
                   OWN: tl.constexpr, OTHER: tl.constexpr):  # fmt: skip
    head = tl.program_id(1).to(tl.int64) * length
    cols = tl.program_id(0) * OWN + tl.arange(0, OWN)
    keys, values = _rows(k + head * DIM, cols, length, DIM, False), _rows(v + head * DIM, cols, length, DIM, False)
    d_keys, d_values = tl.zeros((OWN, DIM), tl.float32), tl.zeros((OWN, DIM), tl.float32)
    for start in range(0, length, OTHER):
        rows = start + tl.arange(0, OTHER)
        queries = _rows(q + head * DIM, rows, length, DIM, False)
        flows = _rows(d_out + head * DIM, rows, length, DIM, False)
        scores = tl.dot(keys, tl.trans(queries))
        weights = tl.exp2(scores * (scale * 1.4426950408889634) - tl.load(log_mass + head + rows)[None, :])
        d_values = tl.dot(weights.to(tl.bfloat16), flows, d_values)
        d_scores = weights * (tl.dot(values, tl.trans(flows)) - tl.load(drift + head + rows)[None, :])
        d_keys = tl.dot(d_scores.to(tl.bfloat16), queries, d_keys)
    where = head * DIM + cols[:, None] * DIM + tl.arange(0, DIM)[None, :]
    tl.store(d_k + where, (d_keys * scale).to(tl.bfloat16))
    tl.store(d_v + where, d_values.to(tl.bfloat16))


@triton.jit
def _query_gradients(q, k, v, d_out, log_mass, drift, d_q, length, scale, DIM: tl.constexpr,
                     OWN: tl.constexpr, OTHER: tl.constexpr):  # fmt: skip
    head = tl.program_id(1).to(tl.int64) * length
    rows = tl.program_id(0) * OWN + tl.arange(0, OWN)
    queries, flows = (
        _rows(q + head * DIM, rows, length, DIM, False),
        _rows(d_out + head * DIM, rows, length, DIM, False),
    )
    level, shift = tl.load(log_mass + head + rows), tl.load(drift + head + rows)
    d_queries = tl.zeros((OWN, DIM), tl.float32)
    for start in range(0, length, OTHER):
        cols = start + tl.arange(0, OTHER)
        keys, values = _rows(k + head * DIM, cols, length, DIM, False), _rows(v + head * DIM, cols, length, DIM, False)
        weights = tl.exp2(tl.dot(queries, tl.trans(keys)) * (scale * 1.4426950408889634) - level[:, None])
        d_scores = weights * (tl.dot(flows, tl.trans(values)) - shift[:, None])
        d_queries = tl.dot(d_scores.to(tl.bfloat16), keys, d_queries)
    where = head * DIM + rows[:, None] * DIM + tl.arange(0, DIM)[None, :]
    tl.store(d_q + where, (d_queries * scale).to(tl.bfloat16))


@triton.jit
def _softmax(x, y, cols, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)
    row = tl.program_id(0).to(tl.int64) * cols
    values = tl.load(x + row + at, mask=at < cols, other=float("-inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values, 0))
    tl.store(y + row + at, weights / tl.sum(weights, 0), mask=at < cols)


@triton.jit
def _rms_norm(x, gain, y, cols, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)
    row = tl.program_id(0).to(tl.int64) * cols
    values = tl.load(x + row + at, mask=at < cols, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 0) / cols + 1e-6)
    tl.store(y + row + at, values * scale * tl.load(gain + at, mask=at < cols), mask=at < cols)


@triton.jit
def _add(x, y, out, n, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)


# Each entry takes the inputs and one config, and returns a call that computes the result.
def gemm(a, b, bias, fused, config, wrap=False):
    (m, k), n, (*tile, stages, warps) = a.shape, b.shape[1], config
    launch = _gemm[(triton.cdiv(m, tile[0]) * triton.cdiv(n, tile[1]),)]

    def call():
        c = bias.new_empty((m, n))
        launch(a, b, bias, c, m, n, k, *b.stride(), fused, wrap, *tile, num_stages=stages, num_warps=warps)
        return c

    return call


def gemm_wrapped(*args):
    """With `% m` and `% n` in place of masks, as in Triton's tutorial."""
    return gemm(*args, wrap=True)


def gemm_int4(a, packed, config):
    (m, k), n, (*tile, stages, warps) = a.shape, packed.shape[0], config
    launch = _gemm_int4[(triton.cdiv(m, tile[0]) * triton.cdiv(n, tile[1]),)]

    def call():
        c = a.new_empty((m, n))
        launch(a, packed, c, m, n, k, *tile, num_stages=stages, num_warps=warps)
        return c

    return call


def attention(q, k, v, causal, window, cap, config):
    (batch, heads, length, dim), (tile_q, tile_k, stages, warps) = q.shape, config
    launch = _attention[(triton.cdiv(length, tile_q), batch * heads)]
    scale, ragged = (cap or dim**-0.5) * LOG2_E, length % max(tile_q, tile_k) != 0
    constants = dim, heads // k.shape[1], causal, window, cap, ragged, tile_q, tile_k

    def call():
        out = torch.empty_like(q)
        launch(q, k, v, out, length, scale, *constants, num_stages=stages, num_warps=warps)
        return out

    return call


def attention_backward(q, k, v, d_out, log_mass, drift, config):
    (batch, heads, length, dim), (own, other, stages, warps) = q.shape, config
    grid, inputs = (length // own, batch * heads), (q, k, v, d_out, log_mass, drift)
    rest, options = (length, dim**-0.5, dim, own, other), {"num_stages": stages, "num_warps": warps}

    def call():
        gradients = q.new_empty((3, *q.shape))
        _query_gradients[grid](*inputs, gradients[0], *rest, **options)
        _key_gradients[grid](*inputs, gradients[1], gradients[2], *rest, **options)
        return gradients

    return call


def _by_rows(kernel, x, *more, warps):
    def call():
        y = torch.empty_like(x)
        kernel[(x.shape[0],)](x, *more, y, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=warps)
        return y

    return call


def softmax(x, config):
    return _by_rows(_softmax, x, warps=config[0])


def rms_norm(x, gain, config):
    return _by_rows(_rms_norm, x, gain, warps=config[0])


def add(x, y, out):
    n = x.numel()
    grid = (triton.cdiv(n, 1024),)
    return lambda: _add[grid](x, y, out, n, 1024)
