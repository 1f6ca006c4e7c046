"""Single instructions, pointers, and the arguments and annotations that decide a result."""

import math
import re

import pytest
import torch

import tegula
import tegula.tilelang as tilelang
import tegula.tilelang.language as T
from tegula.tilelang.tvm import tirx

ON_THREADS = pytest.mark.targets("cuda", "emulator")


@ON_THREADS
def test_a_product_of_single_instructions(device):
    @T.prim_func
    def product(x: T.Tensor((24, 16), "float16"), out: T.Tensor((16, 8), "float32")):
        with T.Kernel(1, threads=32):
            tile, lane = T.alloc_shared((24, 16), "float16"), T.get_thread_binding()
            held, c = T.alloc_local((12,), "float16"), T.alloc_local((4,), "float32")
            T.copy(x, tile)
            T.clear(c)
            row = T.tvm_access_ptr(T.type_annotation("float16"), tile.data, lane % 16 * 16 + lane // 16 * 8, 8, 1)
            T.ptx_ldmatrix(False, 4, row, T.access_ptr(held[0], "w"))
            T.ptx_ldmatrix(False, 2, T.access_ptr(tile[16 + lane % 8, lane // 8 % 2 * 8]), T.access_ptr(held[8], "w"))
            T.ptx_mma(
                "float32", "m16n8k16", "row", "col", "fp16", "fp16", "fp32", held.data, 0, held.data, 8, c.data, 0
            )
            with T.unroll(4) as slot:
                T.buffer_store(out, c[slot], [lane // 4 + slot // 2 * 8, lane % 4 * 2 + slot % 2])

    x, out = torch.randint(9, (24, 16), device=device).half(), torch.zeros(16, 8, device=device)
    tilelang.compile(product)(x, out)
    assert torch.equal(out, x[:16].float() @ x[16:].float().T)


def test_a_nan_is_kept_where_an_intrinsic_or_an_annotation_says_so(device):
    @T.prim_func
    def greatest(x: T.Tensor((2,), "float16"), out: T.Tensor((3,), "float16")):
        with T.Kernel(1, threads=32):
            top = T.alloc_fragment((1,), "float16")
            T.reduce_max(x, top, annotations={"nan_propagate": True})
            out[0], out[1] = top[0], tirx.call_intrin("float16", tirx.op.Op.get("tl.max_nan"), x[0], x[1])
            out[2] = T.call_intrin("float16", "tirx.max", x[0], x[1])

    out = torch.zeros(3, dtype=torch.float16, device=device)
    tilelang.compile(greatest)(torch.tensor([math.nan, 2], device=device).half(), out)
    assert out.nan_to_num(-1).tolist() == [-1, -1, 2]


@ON_THREADS
def test_where_pointers_point(device):
    @T.prim_func
    def mark(out: T.Tensor((3, 4), "int32")):
        with T.Kernel(1, threads=1, prelude="__device__ void put(int* to, int value) { *to = value; }"):
            T.call_extern("void", "put", T.access_ptr(out[1, 2], "w", ignore_last_ndim=1), 1)
            T.call_extern("void", "put", out.access_ptr("w", "handle", 1, 9), 2)

    tilelang.compile(mark)(out := torch.zeros(3, 4, dtype=torch.int32, device=device))
    assert out.tolist() == [[0, 0, 0, 0], [1, 0, 0, 0], [0, 2, 0, 0]]


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda x: T.copy(x, T.alloc_shared((4,), "int32"), annotations={"dst_block": 1}), "dst_block"),
        (lambda x: T.atomic_add(x[0], 1, annotations={"memory_order": 3}), "memory_order"),
        (lambda x: T.alloc_var("int32", scope="shared"), "the scope 'shared'"),
        (lambda x: T.call_intrin("handle", tirx.Op.get("tl.tma_store")), "tl.tma_store"),
        (lambda x: x.access_ptr("r", content_lanes=2), "content_lanes"),
    ],
)
def test_what_would_change_a_result_is_not_passed_over(misuse, words):
    with pytest.raises(tegula.CompileError, match=words):

        @T.prim_func
        def kernel(x: T.Tensor((4,), "int32")):
            with T.Kernel(1, threads=1):
                misuse(x)


@ON_THREADS
def test_a_warp_may_loop_on_what_one_lane_shares(device):
    @T.prim_func
    def queue(x: T.Tensor((5, 32), "float32"), next_row: T.Tensor((1,), "int32"), out: T.Tensor((5, 32), "float32")):
        with T.Kernel(2, threads=64):
            row = T.alloc_var("int32", init=-1)
            if T.get_thread_binding() >= 32:
                while row < 5:
                    if row >= 0:
                        T.copy(x[row, :], out[row, :])
                    if T.get_thread_binding() == 32:
                        row = T.atomic_add(next_row[0], 1, return_prev=True)
                    row = T.shfl_sync(row, 0)

    x, out = torch.rand(5, 32, device=device), torch.zeros(5, 32, device=device)
    tilelang.compile(queue)(x, torch.zeros(1, dtype=torch.int32, device=device), out)
    assert torch.equal(out, x)


@ON_THREADS
@pytest.mark.parametrize("meets", [False, True])
def test_a_cluster_meets_once_before_its_barriers_are_used(device, meets):
    @T.prim_func
    def greet(out: T.Tensor((2,), "int32")):
        with T.ClusterKernel(2, threads=32, cluster_dims=2) as block:
            greeted = T.alloc_barrier(32)
            if meets:
                T.cluster_sync()
            T.mbarrier_arrive(greeted, 1 - block)
            T.barrier_wait(greeted, 0)
            out[block] = 1
            T.cluster_sync()

    (kernel := tilelang.compile(greet))(out := torch.zeros(2, dtype=torch.int32, device=device))
    assert out.tolist() == [1, 1] and kernel.get_kernel_source().count("  tg_cluster_sync();") == 2


def test_let_binds_a_variable_in_an_expression(device):
    @T.prim_func
    def square(x: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=1):
            value = tirx.Var("value", "float32")
            x[0] = tirx.Let(value, x[0] + 1, value * value)

    tilelang.compile(square)(x := torch.tensor([2.0], device=device))
    assert x.item() == 9


@ON_THREADS
def test_a_wait_holds_only_the_products_that_may_end_there(device):
    @T.prim_func
    def twice(x: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 96), "float32")):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 64), "float16")
            wide, narrow = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 32), "float32")
            T.copy(x, a)
            for trip in T.serial(3):
                T.wgmma_gemm(a, a, wide, transpose_B=True, clear_accum=True)
                T.wgmma_gemm(a, a[:32, :], narrow, transpose_B=True, clear_accum=trip == 0)
                T.wait_wgmma(1)
                T.copy(wide, out[:, :64])
                T.wait_wgmma(0)
            T.copy(narrow, out[:, 64:])

    x, out = torch.randint(4, (64, 64), device=device).half(), torch.zeros(64, 96, device=device)
    (kernel := tilelang.compile(twice))(x, out)
    product = x.float() @ x.float().T
    assert torch.equal(out, torch.cat([product, 3 * product[:, :32]], 1))
    waits = re.findall(r"wait_(\d)\(\);((?:\s*(?:#line.*|tg_pin.*))*)", kernel.get_kernel_source())
    assert [(count, re.findall(r"&(\w+)", pins)) for count, pins in waits] == [("1", ["wide"]), ("0", ["narrow"])]


@ON_THREADS
@pytest.mark.parametrize("shape", [(1, 2), (2, 1, 2), (2, 2, 2)])
def test_clusters_along_any_axes(device, shape):
    across, down, deep = (*shape, 1)[:3]

    @T.prim_func
    def ranks(out: T.Tensor((4, 6, 2), "int32")):
        with T.ClusterKernel(4, 6, 2, threads=32, cluster_dims=shape) as (x, y, z):
            greeted, rank = T.alloc_barrier(32), T.block_rank_in_cluster()
            T.mbarrier_arrive(greeted, (rank + 1) % math.prod(shape))
            T.barrier_wait(greeted, 0)
            out[x, y, z] = rank
            T.cluster_sync()

    tilelang.compile(ranks)(out := torch.full((4, 6, 2), -1, dtype=torch.int32, device=device))
    x, y, z = torch.meshgrid(*map(torch.arange, out.shape), indexing="ij")
    assert out.tolist() == (x % across + across * (y % down + down * (z % deep))).tolist()


def test_a_grid_must_be_whole_clusters():
    with pytest.raises(tegula.CompileError, match="extent 3 is not known to be a multiple"):

        @T.prim_func
        def ragged(out: T.Tensor((2, 3), "int32")):
            with T.ClusterKernel(2, 3, cluster_dims=(1, 2)) as (x, y):
                out[x, y] = 1


@ON_THREADS
def test_a_tma_copy_that_its_condition_aligns(device):
    @T.prim_func
    def fours(x: T.Tensor((8, 16), "float32"), out: T.Tensor((8, 16), "float32")):
        with T.Kernel(1, threads=32):
            tile, full = T.alloc_shared((8, 4), "float32"), T.alloc_barrier(32)
            for group in T.serial(4):
                for within in T.unroll(4):
                    column = group * 4 + within
                    if within == 0:
                        T.tma_copy(x[:, column : column + 4], tile, barrier=full)
                        T.barrier_arrive(full)
                        T.barrier_wait(full, group % 2)
                    for row in T.Parallel(8):
                        out[row, column] = tile[row, within]
                T.sync_threads()

    x = torch.arange(128.0, device=device).view(8, 16)
    tilelang.compile(fours)(x, out := torch.zeros_like(x))
    assert torch.equal(out, x)


@ON_THREADS
def test_a_cluster_mask_counts_ranks_along_all_axes(device):
    @T.prim_func
    def spread(x: T.Tensor((4, 2, 32), "float32"), out: T.Tensor((4, 2, 32), "float32")):
        with T.ClusterKernel(4, 2, threads=32, cluster_dims=(2, 2)) as (i, j):
            row, full = T.alloc_shared((32,), "float32"), T.alloc_barrier(32)
            T.tma_copy(x[i, j, :], row, barrier=full, cluster_mask=0b0110)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            T.copy(row, out[i, j, :])

    x = torch.arange(256.0, device=device).view(4, 2, 32)
    tilelang.compile(spread)(x, out := torch.zeros_like(x))
    x[0::2, 1] = x[1::2, 0]
    assert torch.equal(out, x)
