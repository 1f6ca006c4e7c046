"""One small TileLang kernel for each kind of slowdown, and one for a wrong result."""

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[1], pass_configs={"tl.disable_thread_storage_sync": True, "tl.disable_warp_specialized": True})
def async_copy_layout(blocks, steps):
    """With loop_layout, each thread copies what it later reads, so it needs a wait and no barrier."""

    @T.prim_func
    def main(x: T.Tensor((blocks, steps, 4, 512), "float32"), out: T.Tensor((blocks, 128), "float32")):
        with T.Kernel(blocks, threads=128) as b:
            stage = T.alloc_shared((4, 512), "float32")
            total = T.alloc_local((1,), "float32")
            t = T.get_thread_binding()
            warp_per_row = T.Fragment((4, 512), forward_fn=lambda i, j: (i * 32 + j // 4 % 32, j // 128 * 4 + j % 4))
            total[0] = 0
            for step in T.serial(steps):
                T.async_copy(x[b, step, :, :], stage, loop_layout=warp_per_row)
                T.ptx_wait_group(0)
                for k in T.serial(16):
                    total[0] += stage[t // 32, k // 4 * 128 + t % 32 * 4 + k % 4]
            out[b, t] = total[0]

    return main


WIDEN = """
__device__ __forceinline__ void widen(const void* from, void* to) {
  unsigned bits = *(const unsigned*)from;
  for (int k = 0; k < 4; ++k) ((unsigned*)to)[k] = ((bits >> (4 * k)) & 0x000f000fu) << 6 | 0x3c003c00u;
}
"""


@tilelang.jit(out_idx=[3])
def extern_in_pipeline(n):
    """Threads decode an operand with a pure C function. That must cost neither the producer nor a fence per store."""

    @T.prim_func
    def main(
        a: T.Tensor((n, n), "float16"),
        packed: T.Tensor((n, n // 8), "int32"),
        scale: T.Tensor((n, n // 32), "float16"),
        c: T.Tensor((n, n), "float16"),
    ):
        with T.Kernel(n // 128, n // 256, threads=256) as (x, y):
            left = T.alloc_shared((256, 128), "float16")
            words = T.alloc_shared((128, 16), "int32")
            right = T.alloc_shared((128, 128), "float16")
            total = T.alloc_fragment((256, 128), "float32")
            word = T.alloc_local((1,), "int32")
            wide = T.alloc_local((8,), "float16")
            t = T.get_thread_binding()
            T.import_source(WIDEN)
            T.clear(total)
            for k in T.Pipelined(n // 128, num_stages=2):
                T.copy(a[y * 256, k * 128], left)
                T.copy(packed[x * 128, k * 16], words)
                for i in T.serial(8):
                    word[0] = words[i * 16 + t // 16, t % 16]
                    factor = scale[x * 128 + i * 16 + t // 16, k * 4 + t % 16 // 4]
                    T.call_extern("handle", "widen", T.access_ptr(word, "r"), T.access_ptr(wide, "w"))
                    for v in T.vectorized(8):
                        right[i * 16 + t // 16, t % 16 * 8 + v] = wide[v] * factor
                T.gemm(left, right, total, transpose_B=True)
            T.copy(total, c[y * 256, x * 128])

    return main


@tilelang.jit(out_idx=[3], pass_configs={"tl.disable_warp_specialized": True})
def gathered_operand(blocks, rows, picks):
    """Rows gathered by cp.async feed a product. Taking an element's address must not cost the swizzle and wgmma."""

    @T.prim_func
    def main(
        a: T.Tensor((blocks * 64, 256), "float16"),
        table: T.Tensor((rows, 256), "float16"),
        index: T.Tensor((blocks, picks), "int32"),
        out: T.Tensor((blocks * 64, 64), "float32"),
    ):
        with T.Kernel(blocks, threads=128) as b:
            left = T.alloc_shared((64, 256), "float16")
            right = T.alloc_shared((64, 256), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            t = T.get_thread_binding()
            T.copy(a[b * 64, 0], left)
            T.clear(total)
            for step in T.serial(picks // 64):
                T.sync_threads()
                for r in T.unroll(16):
                    row = index[b, step * 64 + r * 4 + t // 32]
                    T.ptx_cp_async(
                        T.access_ptr(right[r * 4 + t // 32, t % 32 * 8], "w", 8),
                        T.access_ptr(table[row, t % 32 * 8], "r", 8),
                        8,
                    )
                T.ptx_commit_group()
                T.ptx_wait_group(0)
                T.fence_proxy_async()
                T.sync_threads()
                T.gemm(left, right, total, transpose_B=True)
            T.copy(total, out[b * 64, 0])

    return main


@T.macro
def score(left, right, scores, ready):
    for j in T.unroll(16):
        T.barrier_wait(ready, 0)
        T.wgmma_gemm(left[j % 8, :, :], right[j, :, :], scores, transpose_B=True, clear_accum=j == 0)
    T.wait_wgmma(0)


@tilelang.jit(out_idx=[2, 3], pass_configs={"tl.disable_warp_specialized": True})
def hoisted_descriptors(blocks):
    """The same products stand before a loop and in it. Their 64-bit descriptors must not be kept in registers."""

    @T.prim_func
    def main(
        a: T.Tensor((3, 64, 512), "float16"),
        trips: T.Tensor((1,), "int32"),
        out: T.Tensor((blocks, 64, 256), "float32"),
        peaks: T.Tensor((blocks, 64, 64), "float32"),
    ):
        with T.Kernel(blocks, threads=256) as b:
            left = T.alloc_shared((8, 64, 64), "float16")
            right = T.alloc_shared((16, 64, 64), "float16")
            wide = T.alloc_shared((64, 256), "float16")
            ready = T.alloc_barrier(arrive_count=256)
            scores = T.alloc_fragment((64, 64), "float32")
            peak = T.alloc_fragment((64, 64), "float32")
            narrow = T.alloc_fragment((64, 64), "float16")
            total = T.alloc_fragment((64, 256), "float32")
            for j in T.serial(8):
                T.copy(a[0, :, j * 64 : j * 64 + 64], left[j, :, :])
            for j in T.serial(16):
                T.copy(a[1 + j // 8, :, j % 8 * 64 : j % 8 * 64 + 64], right[j, :, :])
            T.copy(a[0, :, :256], wide)
            T.fence_proxy_async()
            T.barrier_arrive(ready)
            if T.get_thread_binding() < 128:
                T.clear(total)
                T.clear(peak)
                score(left, right, scores, ready)
                for _ in T.serial(trips[0]):
                    for i, j in T.Parallel(64, 64):
                        peak[i, j] = T.max(peak[i, j], scores[i, j])
                    T.copy(scores, narrow)
                    T.wgmma_gemm(narrow, wide, total)
                    score(left, right, scores, ready)
                T.copy(total, out[b, :, :])
                T.copy(peak, peaks[b, :, :])

    return main


@tilelang.jit(out_idx=[2])
def integer_to_bfloat16(n):
    """An int32 is cast to bfloat16. That must not go through float64."""

    @T.prim_func
    def main(x: T.Tensor((n,), "bfloat16"), shifts: T.Tensor((n // 32,), "uint8"), out: T.Tensor((n,), "bfloat16")):
        with T.Kernel(n // 4096, threads=128) as b:
            for i in T.Parallel(4096):
                out[b * 4096 + i] = x[b * 4096 + i] * T.cast(
                    1 << T.cast(shifts[b * 128 + i // 32], "int32"), "bfloat16"
                )

    return main


@tilelang.jit(out_idx=[1])
def private_partials(tiles):
    """Each thread folds its elements into its own slot, at a computed index. The loop must not run on one thread."""

    @T.prim_func
    def main(x: T.Tensor((tiles * 64, 128), "float32"), out: T.Tensor((tiles,), "float32")):
        with T.Kernel(tiles, threads=128) as b:
            tile = T.alloc_fragment((64, 128), "float32")
            slots = T.alloc_fragment((128,), "float32")
            top = T.alloc_fragment((1,), "float32")
            T.annotate_layout(
                {
                    tile: T.Fragment((64, 128), forward_fn=lambda i, j: (i % 4 * 32 + j // 4, i // 4 * 4 + j % 4)),
                    slots: T.Fragment((128,), forward_fn=lambda s: (s, 0)),
                }
            )
            T.copy(x[b * 64, 0], tile)
            T.clear(slots)
            for i, j in T.Parallel(64, 128):
                slots[(i % 4 * 128 + j) // 4] = T.max(slots[(i % 4 * 128 + j) // 4], tile[i, j])
            T.reduce_max(slots, top, dim=0)
            if T.get_thread_binding() == 0:
                out[b] = top[0]

    return main


@tilelang.jit(out_idx=[2])
def recurrence_gather(heads, steps):
    """One small broadcast load in a recurrence. It must not cost the other loads their producer warp and TMA."""

    @T.prim_func
    def main(
        x: T.Tensor((steps * 64, heads, 128), "bfloat16"),
        gate: T.Tensor((steps * 64, heads), "float32"),
        out: T.Tensor((heads, 64, 32), "float32"),
    ):
        with T.Kernel(heads, threads=128) as h:
            tile = T.alloc_shared((64, 128), "bfloat16")
            ones = T.alloc_shared((128, 32), "bfloat16")
            spread = T.alloc_shared((64, 32), "float32")
            state = T.alloc_fragment((64, 32), "float32")
            T.fill(ones, 1)
            T.clear(state)
            for step in T.Pipelined(steps, num_stages=2):
                T.copy(x[step * 64 : step * 64 + 64, h, :], tile)
                T.gemm(tile, ones, state)
                for i, j in T.Parallel(64, 32):
                    spread[i, j] = gate[step * 64 + i, h]
                for i, j in T.Parallel(64, 32):
                    state[i, j] *= spread[i, j]
            T.copy(state, out[h, :, :])

    return main


@tilelang.jit
def rotated_local():
    """A small local array is read at a row that depends on the thread. It must stay in registers."""
    rows, blocks = T.dynamic("rows"), T.dynamic("blocks")

    @T.prim_func
    def main(x: T.Tensor((rows, 256, 4), "bfloat16"), out: T.Tensor((blocks, 256, 16, 4), "bfloat16")):
        with T.Kernel(blocks, threads=256) as b:
            square = T.alloc_local((4, 4), "bfloat16")
            line = T.alloc_local((4,), "bfloat16")
            stage = T.alloc_shared((256, 68), "bfloat16")
            t = T.get_thread_binding()
            for part in T.unroll(4):
                for i in T.unroll(4):
                    for j in T.vectorized(4):
                        line[j] = x[b * 16 + part * 4 + i, t, j]
                    for j in T.unroll(4):
                        square[j, i] = line[j]
                for i in T.unroll(4):
                    row = (i + t // 4) % 4
                    for j in T.vectorized(4):
                        stage[t, (part * 4 + row) * 4 + j] = square[row, j]
            T.sync_threads()
            for i, j in T.Parallel(256, 64):
                out[b, i, j // 4, j % 4] = stage[i, j]

    return main


@tilelang.jit(out_idx=[2])
def two_slots(blocks, length, staged):
    """Both products read one ring of two slots. Rotating the loop holds both at once, so that no load runs ahead.

    With `staged`, the output leaves through a buffer. Neither that nor persistence may take the ring's second slot.
    """

    @T.prim_func
    def main(
        q: T.Tensor((blocks * 64, 512), "float16"),
        k: T.Tensor((blocks, length, 512), "float16"),
        out: T.Tensor((blocks * 64, 512), "float16"),
    ):
        with T.Kernel(2, blocks // 2, threads=256) as (half, pair):
            left = T.alloc_shared((64, 512), "float16")
            right = T.alloc_shared((64, 512), "float16")
            left_tail = T.alloc_shared((64, 64), "float16")
            right_tail = T.alloc_shared((64, 64), "float16")
            middle = T.alloc_shared((64, 64), "float16")
            scores = T.alloc_fragment((64, 64), "float32")
            total = T.alloc_fragment((64, 512), "float32")
            T.copy(q[(pair * 2 + half) * 64, 0], left)
            T.copy(q[(pair * 2 + half) * 64, 0], left_tail)
            T.clear(total)
            for step in T.Pipelined(length // 64, num_stages=2):
                T.copy(k[pair, step * 64 : step * 64 + 64, :], right)
                T.copy(k[pair, step * 64 : step * 64 + 64, :64], right_tail)
                T.gemm(left, right, scores, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullCol)
                T.gemm(left_tail, right_tail, scores, transpose_B=True, policy=T.GemmWarpPolicy.FullCol)
                T.copy(scores, middle)
                T.gemm(middle, right, total, policy=T.GemmWarpPolicy.FullCol)
            if staged:
                stage = T.alloc_shared((64, 512), "float16")
                T.copy(total, stage)
                T.copy(stage, out[(pair * 2 + half) * 64, 0])
            else:
                T.copy(total, out[(pair * 2 + half) * 64, 0])

    return main


@tilelang.jit(out_idx=[1], pass_configs={"tl.disable_warp_specialized": True, "tl.disable_tma_lower": True})
def row_mixing(tokens, width):
    """A reducer is updated in many short parallel loops. Threads should meet once, at the end."""

    @T.prim_func
    def main(x: T.Tensor((tokens, 4, width), "bfloat16"), out: T.Tensor((tokens, 4, 4), "float32")):
        with T.Kernel(tokens, threads=64) as b:
            stage = T.alloc_shared((4, 512), "bfloat16")
            rows = T.alloc_fragment((4, 512), "float32")
            others = T.alloc_fragment((4, 512), "float32")
            sums = T.alloc_reducer((4, 4), "float32", op="sum")
            result = T.alloc_fragment((4, 4), "float32")
            T.reducer_init(sums)
            for step in T.Pipelined(width // 512, num_stages=3):
                T.copy(x[b, 0, step * 512], stage)
                T.copy(stage, rows)
                T.copy(stage, others)
                for i in T.serial(4):
                    for k in T.serial(4):
                        for j in T.Parallel(512):
                            T.reducer_update(sums[i, k], rows[i, j] * others[k, j])
            T.finalize_reducer(sums, result)
            T.copy(result, out[b, 0, 0])

    return main
