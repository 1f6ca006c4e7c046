"""Thread-level code, and kernels that schedule themselves."""

import pytest
import torch
from tegula.tilelang.intrinsics import TensorCoreIntrinEmitter

import tegula.tilelang as tilelang
import tegula.tilelang.language as T


def whole(*shape, device, dtype, seed=0):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def test_shuffles_votes_and_warp_reductions(device):
    @tilelang.jit
    def kernel(x: T.Tensor((64,), T.int32)):
        out = T.empty((6, 64), T.int32)
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            value = x[thread]
            out[0, thread] = T.shfl_xor(value, 5)
            out[1, thread] = T.shfl_sync(value, 3, width=8)
            out[2, thread] = T.warp_reduce_sum(value)
            out[3, thread] = T.popcount(T.ballot(value > 0))
            out[4, thread] = T.syncthreads_count(value == 1)
            out[5, thread] = T.get_warp_idx() * 100 + T.get_lane_idx()
        return out

    x = whole(64, device=device, dtype=torch.int32)
    values = x.tolist()
    warps = [values[t // 32 * 32 :][:32] for t in range(64)]
    assert kernel(x).tolist() == [
        [values[t ^ 5] for t in range(64)],
        [values[t // 8 * 8 + 3] for t in range(64)],
        [sum(warp) for warp in warps],
        [sum(value > 0 for value in warp) for warp in warps],
        [values.count(1)] * 64,
        [t // 32 * 100 + t % 32 for t in range(64)],
    ]


@pytest.mark.parametrize("shape", [(8, 4), (12, 8)], ids=["within a warp", "across warps"])
def test_allreduce_over_one_dimension_of_the_block(device, shape):
    across, down = shape

    @tilelang.jit
    def kernel(x: T.Tensor((down, across), T.int32)):
        out = T.empty((down, across), T.int32)
        with T.Kernel(1, threads=shape):
            i = T.thread_binding(0, down, thread="threadIdx.y")
            j = T.get_thread_binding(0)
            with T.attr(T.comm_reducer(lambda a, b: a + b, [0]), "reduce_scope", None):
                T.tvm_thread_allreduce(1, x[i, j], True, out[i, j], i)
        return out

    x = whole(down, across, device=device, dtype=torch.int32)
    assert kernel(x).tolist() == [x.sum(0).tolist()] * down


def test_loops_bound_to_threads_make_a_kernel(device):
    @T.prim_func
    def kernel(out: T.Tensor((3, 40), T.int32)):
        for block in T.thread_binding(3, thread="blockIdx.x"):
            for thread in T.thread_binding(40, thread="threadIdx.x"):
                out[block, thread] = block * 40 + thread

    assert tilelang.compile(kernel, out_idx=0)().flatten().tolist() == list(range(120))


def test_a_c_function_gets_pointers_in_row_major_order(device):
    @tilelang.jit(compile_flags=["-DSCALE=3"])
    def kernel(x: T.Tensor((4, 32), T.int32)):
        out = T.empty((4,), T.int32)
        source = "__device__ int ends(const int* row) { return (row[0] + row[31]) * SCALE; }"
        with T.Kernel(1, threads=32, prelude=source):
            staged = T.alloc_shared((4, 32), T.int32)
            T.copy(x, staged)
            for i in T.Parallel(4):
                out[i] = T.call_extern("int32", "ends", T.address_of(staged[i, 0]))
        return out

    x = whole(4, 32, device=device, dtype=torch.int32)
    assert kernel(x).tolist() == ((x[:, 0] + x[:, 31]) * 3).tolist()


@pytest.mark.targets("cuda", "emulator")
def test_a_producer_and_a_consumer_written_by_hand(device):
    @tilelang.jit
    def kernel(a: T.Tensor((64, 160), T.float16), b: T.Tensor((160, 64), T.float16)):
        c = T.empty((64, 64), T.float32)
        with T.Kernel(1, threads=256):
            a_ring = T.alloc_shared((2, 64, 32), T.float16)
            b_ring = T.alloc_shared((2, 32, 64), T.float16)
            total = T.alloc_fragment((64, 64), T.float32)
            full, free = T.alloc_barrier([128, 128]), T.alloc_barrier([128, 128])
            with T.ws(1):
                for step in T.serial(5):
                    slot = step % 2
                    T.barrier_wait(free[slot], step // 2 % 2 ^ 1)
                    T.tma_copy(a[0, step * 32], a_ring[slot, :, :], barrier=full[slot])
                    T.tma_copy(b[step * 32, 0], b_ring[slot, :, :], barrier=full[slot])
                    T.barrier_arrive(full[slot])
            if T.get_thread_binding() < 128:
                T.clear(total)
                for step in T.serial(5):
                    T.barrier_wait(full[step % 2], step // 2 % 2)
                    T.wgmma_gemm(a_ring[step % 2, :, :], b_ring[step % 2, :, :], total)
                    T.wait_wgmma(0)
                    T.barrier_arrive(free[step % 2])
                T.copy(total, c)
        return c

    a, b = (
        whole(64, 160, device=device, dtype=torch.float16),
        whole(160, 64, device=device, dtype=torch.float16, seed=1),
    )
    assert torch.equal(kernel(a, b), a.float() @ b.float())


@pytest.mark.targets("cuda", "emulator")
@pytest.mark.parametrize(("dtype", "total_dtype"), [("float16", "float32"), ("int8", "int32")])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_from_warp_level_instructions(device, dtype, total_dtype, transposed):
    emitter = TensorCoreIntrinEmitter(dtype, dtype, total_dtype, transposed, transposed, 2, 2, 32, 32, 64)

    @tilelang.jit
    def kernel(a: T.Tensor((64, 64), dtype), b: T.Tensor((64, 64), dtype)):
        c = T.empty((64, 64), total_dtype)
        with T.Kernel(1, threads=128):
            a_tile, b_tile = T.alloc_shared((64, 64), dtype), T.alloc_shared((64, 64), dtype)
            a_own, b_own = (
                T.alloc_local(2 * emitter.local_size_a, dtype),
                T.alloc_local(2 * emitter.local_size_b, dtype),
            )
            total = T.alloc_local(4 * emitter.local_size_out, total_dtype)
            T.copy(a, a_tile)
            T.copy(b, b_tile)
            T.clear(total)
            for step in T.serial(64 // emitter.micro_size_k):
                emitter.ldmatrix_a(a_own, a_tile, step)
                emitter.ldmatrix_b(b_own, b_tile, step)
                emitter.mma(a_own, b_own, total)
            emitter.stmatrix(total, c)
        return c

    a, b = (whole(64, 64, device=device, dtype=getattr(torch, dtype), seed=seed) for seed in range(2))
    assert torch.equal(kernel(a, b).float(), a.float().T @ b.float().T if transposed else a.float() @ b.float())


@pytest.mark.targets("cuda", "emulator")
@pytest.mark.parametrize("width", [1, 8])
def test_asynchronous_copies_of_each_thread_fill_with_zeros(device, width):
    @tilelang.jit
    def kernel(x: T.Tensor((256,), T.float16)):
        out = T.empty((256,), T.float16)
        with T.Kernel(1, threads=32):
            staged = T.alloc_shared((256,), T.float16)
            for piece in T.vectorized(8 // width):
                at = T.get_thread_binding() * 8 + piece
                T.ptx_cp_async(T.access_ptr(staged[at], "w"), T.access_ptr(x[at]), width, at < 200)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.sync_threads()
            T.copy(staged, out)
        return out

    assert kernel(torch.arange(256, dtype=torch.float16, device=device)).tolist() == [*range(200), *[0] * 56]


def test_random_numbers_are_philox(device):
    @tilelang.jit
    def kernel():
        bits, normal = T.empty((4,), T.uint32), T.empty((2000,), T.float32)
        with T.Kernel(1, threads=1):
            T.rng_init(0, 0)
            for i in T.serial(4):
                bits[i] = T.rng_rand()
            for i in T.serial(2000):
                normal[i] = T.rng_rand_float(dist="normal")
        return bits, normal

    bits, normal = kernel()
    assert bits.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # Philox4x32-10 of all zeros
    assert abs(normal.mean()) < 0.1 and abs(normal.std() - 1) < 0.1


@pytest.mark.targets("cpu", "emulator")
def test_print_shows_a_fragment_once(device, capfd):
    @tilelang.jit
    def kernel(x: T.Tensor((2,), T.int32)):
        with T.Kernel(1, threads=32):
            values = T.alloc_fragment((2,), T.int32)
            T.copy(x, values)
            T.print(values, msg="100%")

    kernel(torch.tensor([4, -5], dtype=torch.int32))
    assert capfd.readouterr().out == "100% block (0, 0, 0): values[0] = 4\n100% block (0, 0, 0): values[1] = -5\n"


def test_a_kernel_given_as_cuda_source(device, tmp_path):
    path = tmp_path / "scale.cu"
    path.write_text("""
        extern "C" __global__ void __launch_bounds__(32) scale(const float* x, float factor, float* out, int n) {
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i < n) out[i] = x[i] * factor;
        }""")

    def traced(threads=32, entry="scale"):
        n = T.dynamic("n")

        @T.prim_func
        def kernel(x: T.Tensor((n,), T.float32), factor: T.float32, out: T.Tensor((n,), T.float32)):
            T.CUDASourceCodeKernel(T.ceildiv(n, 32), threads=threads, source_code_or_path=path, entry_name=entry)

        return kernel

    x = whole(70, device=device, dtype=torch.float32)
    assert tilelang.compile(traced(), out_idx=-1)(x, 3).tolist() == (x * 3).tolist()
    with pytest.raises(ValueError, match="set entry_name to one of: scale"):
        traced(entry="main")
    with pytest.raises(ValueError, match="needs a block of one dimension"):
        traced(threads=(8, 4))


def test_older_and_rarer_spellings(device):
    @T.macro
    def flip(own: T.LocalBuffer, into: T.FragmentBuffer, thread):
        own[0] = T.bitwise_xor(T.bitwise_or(own[0], 8), T.bitwise_and(thread, 3))
        into[0] = T.shfl_down(own[0], 1)

    @tilelang.jit
    def kernel(x: T.Tensor((32,), T.int32), out: T.Tensor((32,), T.int32)):
        with T.Kernel(1, threads=32):
            thread, own, next_one = T.get_thread_binding(), T.alloc_local(1, T.int32), T.alloc_fragment(1, T.int32)
            own[0] = x[thread]
            flip(own, next_one, thread)
            if thread == 31:
                T.thread_return()
            with T.If(T.And(thread > 3, thread < 20)):
                with T.Then():
                    out[thread] = next_one[0]
                with T.Else():
                    out[thread] = T.max_value(T.int16)

    x = whole(32, device=device, dtype=torch.int32)
    out, flipped = torch.zeros_like(x), [(value | 8) ^ (t & 3) for t, value in enumerate(x.tolist())]
    kernel(x, out)
    assert out.tolist() == [*(flipped[t + 1] if 3 < t < 20 else 32767 for t in range(31)), 0]


def test_four_neighbours_are_added_by_one_instruction(device):
    @T.prim_func
    def kernel(x: T.Tensor((128,), T.float32), out: T.Tensor((8,), T.float32)):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            T.atomic_addx4(out[thread % 2 * 4], x[thread * 4])

    x, out = whole(128, device=device, dtype=torch.float32), torch.zeros(8, device=device)
    tilelang.compile(kernel)(x, out)
    assert out.tolist() == x.view(16, 8).sum(0).tolist()
    assert "tg_reduce_add_f32_x4" in tilelang.lower(kernel, "cuda -arch=sm_90").kernel_source
