"""Plain TileLang kernels, as a user first writes them. Nothing here is scheduled by hand."""

import tilelang
import tilelang.language as T

LOG2_E = 1.4426950408889634
FAST_MATH = {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}


def _name(tensor):
    return str(tensor.dtype).removeprefix("torch.")


@tilelang.jit(out_idx=[-1], pass_configs=FAST_MATH)
def _gemm(m, n, k, dtype, out_dtype, transposed, fused, tile_m, tile_n, tile_k, stages, threads):
    @T.prim_func
    def gemm(
        a: T.Tensor((m, k), dtype),
        b: T.Tensor((n, k) if transposed else (k, n), dtype),
        bias: T.Tensor((n,), out_dtype),
        c: T.Tensor((m, n), out_dtype),
    ):
        with T.Kernel(T.ceildiv(n, tile_n), T.ceildiv(m, tile_m), threads=threads) as (col, row):
            a_tile = T.alloc_shared((tile_m, tile_k), dtype)
            b_tile = T.alloc_shared((tile_n, tile_k) if transposed else (tile_k, tile_n), dtype)
            c_tile = T.alloc_shared((tile_m, tile_n), out_dtype)
            total = T.alloc_fragment((tile_m, tile_n), "float32")
            T.use_swizzle(panel_size=8)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, tile_k), num_stages=stages):
                T.copy(a[row * tile_m, step * tile_k], a_tile)
                if transposed:
                    T.copy(b[col * tile_n, step * tile_k], b_tile)
                else:
                    T.copy(b[step * tile_k, col * tile_n], b_tile)
                T.gemm(a_tile, b_tile, total, transpose_B=transposed)
            if fused:
                for i, j in T.Parallel(tile_m, tile_n):
                    x = total[i, j] + bias[col * tile_n + j]
                    total[i, j] = x / (1 + T.exp(-1.5957691216 * (x + 0.044715 * x * x * x)))
            T.copy(total, c_tile)
            T.copy(c_tile, c[row * tile_m, col * tile_n])

    return gemm


@tilelang.jit(out_idx=[-1])
def _gemm_int4(m, n, k, tile_m, tile_n, tile_k, stages, threads):
    @T.prim_func
    def gemm_int4(a: T.Tensor((m, k), "float16"), b: T.Tensor((n, k // 2), "uint8"), c: T.Tensor((m, n), "float16")):
        with T.Kernel(T.ceildiv(n, tile_n), T.ceildiv(m, tile_m), threads=threads) as (col, row):
            a_tile = T.alloc_shared((tile_m, tile_k), "float16")
            packed = T.alloc_shared((tile_n, tile_k // 2), "uint8")
            b_tile = T.alloc_shared((tile_n, tile_k), "float16")
            total = T.alloc_fragment((tile_m, tile_n), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, tile_k), num_stages=stages):
                T.copy(a[row * tile_m, step * tile_k], a_tile)
                T.copy(b[col * tile_n, step * (tile_k // 2)], packed)
                for i, j in T.Parallel(tile_n, tile_k):
                    b_tile[i, j] = (T.cast(packed[i, j // 2], "int32") >> (j % 2 * 4) & 15) - 8
                T.gemm(a_tile, b_tile, total, transpose_B=True)
            T.copy(total, c[row * tile_m, col * tile_n])

    return gemm_int4


@tilelang.jit(out_idx=[-1], pass_configs=FAST_MATH)
def _attention(shape, key_heads, causal, window, cap, tile_q, tile_k, stages, threads):
    batch, heads, length, dim = shape
    key_shape = (batch, key_heads, length, dim)
    scale = (cap or dim**-0.5) * LOG2_E
    by_rows = T.GemmWarpPolicy.FullRow
    lowest = -1e30 if window else -T.infinity("float32")

    @T.prim_func
    def attention(
        q: T.Tensor(shape, "bfloat16"),
        k: T.Tensor(key_shape, "bfloat16"),
        v: T.Tensor(key_shape, "bfloat16"),
        out: T.Tensor(shape, "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(length, tile_q), heads, batch, threads=threads) as (block, head, item):
            q_tile = T.alloc_shared((tile_q, dim), "bfloat16")
            k_tile = T.alloc_shared((tile_k, dim), "bfloat16")
            v_tile = T.alloc_shared((tile_k, dim), "bfloat16")
            out_tile = T.alloc_shared((tile_q, dim), "bfloat16")
            scores = T.alloc_fragment((tile_q, tile_k), "float32")
            weights = T.alloc_fragment((tile_q, tile_k), "bfloat16")
            total = T.alloc_fragment((tile_q, dim), "float32")
            peak = T.alloc_fragment((tile_q,), "float32")
            old_peak = T.alloc_fragment((tile_q,), "float32")
            decay = T.alloc_fragment((tile_q,), "float32")
            mass = T.alloc_fragment((tile_q,), "float32")
            new_mass = T.alloc_fragment((tile_q,), "float32")

            group = head // (heads // key_heads)
            T.copy(q[item, head, block * tile_q : (block + 1) * tile_q, :], q_tile)
            T.clear(total)
            T.clear(mass)
            T.fill(peak, lowest)
            first = T.max(block * tile_q - window + 1, 0) // tile_k if window else 0
            steps = T.ceildiv((block + 1) * tile_q, tile_k) if causal else T.ceildiv(length, tile_k)
            for step in T.Pipelined(first, steps, num_stages=stages):
                T.copy(k[item, group, step * tile_k : (step + 1) * tile_k, :], k_tile)
                T.clear(scores)
                T.gemm(q_tile, k_tile, scores, transpose_B=True, policy=by_rows)
                for i, j in T.Parallel(tile_q, tile_k):
                    score = T.tanh(scores[i, j] * (dim**-0.5 / cap)) if cap else scores[i, j]
                    behind = block * tile_q + i - (step * tile_k + j)
                    seen = behind >= 0 if causal else step * tile_k + j < length
                    scores[i, j] = T.if_then_else(
                        seen and behind < window if window else seen, score, -T.infinity("float32")
                    )
                T.copy(peak, old_peak)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i in T.Parallel(tile_q):
                    decay[i] = T.exp2((old_peak[i] - peak[i]) * scale)
                for i, j in T.Parallel(tile_q, tile_k):
                    scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                T.reduce_sum(scores, new_mass, dim=1)
                for i in T.Parallel(tile_q):
                    mass[i] = mass[i] * decay[i] + new_mass[i]
                T.copy(scores, weights)
                for i, j in T.Parallel(tile_q, dim):
                    total[i, j] *= decay[i]
                T.copy(v[item, group, step * tile_k : (step + 1) * tile_k, :], v_tile)
                T.gemm(weights, v_tile, total, policy=by_rows)
            for i, j in T.Parallel(tile_q, dim):
                total[i, j] /= mass[i]
            T.copy(total, out_tile)
            T.copy(out_tile, out[item, head, block * tile_q : (block + 1) * tile_q, :])

    return attention


@tilelang.jit(out_idx=[-1])
def _softmax(rows, cols, threads):
    @T.prim_func
    def softmax(x: T.Tensor((rows, cols), "bfloat16"), y: T.Tensor((rows, cols), "bfloat16")):
        with T.Kernel(rows, threads=threads) as row:
            values = T.alloc_fragment((1, cols), "float32")
            peak = T.alloc_fragment((1,), "float32")
            mass = T.alloc_fragment((1,), "float32")
            T.copy(x[row : row + 1, :], values)
            T.reduce_max(values, peak, dim=1)
            for i, j in T.Parallel(1, cols):
                values[i, j] = T.exp2((values[i, j] - peak[i]) * LOG2_E)
            T.reduce_sum(values, mass, dim=1)
            for i, j in T.Parallel(1, cols):
                values[i, j] *= 1 / mass[i]
            T.copy(values, y[row : row + 1, :])

    return softmax


@tilelang.jit(out_idx=[-1])
def _rms_norm(rows, cols, threads):
    @T.prim_func
    def rms_norm(
        x: T.Tensor((rows, cols), "bfloat16"),
        gain: T.Tensor((cols,), "bfloat16"),
        y: T.Tensor((rows, cols), "bfloat16"),
    ):
        with T.Kernel(rows, threads=threads) as row:
            values = T.alloc_fragment((1, cols), "float32")
            squares = T.alloc_fragment((1, cols), "float32")
            power = T.alloc_fragment((1,), "float32")
            T.copy(x[row : row + 1, :], values)
            for i, j in T.Parallel(1, cols):
                squares[i, j] = values[i, j] * values[i, j]
            T.reduce_sum(squares, power, dim=1)
            for i, j in T.Parallel(1, cols):
                y[row, j] = values[i, j] * T.rsqrt(power[i] / cols + 1e-6) * gain[j]

    return rms_norm


@tilelang.jit
def _add(n):
    @T.prim_func
    def add(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32"), out: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 1024), threads=128) as block:
            for i in T.Parallel(1024):
                out[block * 1024 + i] = x[block * 1024 + i] + y[block * 1024 + i]

    return add


# Each entry takes the inputs and one config, and returns a call that computes the result.
def gemm(a, b, bias, fused, config):
    (m, k), n, transposed = a.shape, b.shape[1], not b.is_contiguous()
    kernel = _gemm(m, n, k, _name(a), _name(bias), transposed, fused, *config[:4], config[4] * 32)
    stored = b.T if transposed else b
    return lambda: kernel(a, stored, bias)


def gemm_int4(a, packed, config):
    kernel = _gemm_int4(a.shape[0], packed.shape[0], a.shape[1], *config[:4], config[4] * 32)
    return lambda: kernel(a, packed)


def attention(q, k, v, causal, window, cap, config):
    kernel = _attention(tuple(q.shape), k.shape[1], causal, window, cap, *config[:3], config[3] * 32)
    return lambda: kernel(q, k, v)


def softmax(x, config):
    kernel = _softmax(*x.shape, config[0] * 32)
    return lambda: kernel(x)


def rms_norm(x, gain, config):
    kernel = _rms_norm(*x.shape, config[0] * 32)
    return lambda: kernel(x, gain)


def add(x, y, out):
    kernel = _add(x.numel())
    return lambda: kernel(x, y, out)
