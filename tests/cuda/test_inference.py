"""Layouts serve what they can in registers, and go through shared memory for the rest."""

import pytest
import torch

import tegula
import tegula.tilelang as tilelang
import tegula.tilelang.language as T

pytestmark = pytest.mark.targets("emulator", "cuda")


def reindexed(rows, columns, index, threads=128):
    """A tile that is used twice, so that it must be held, and is read through an index function."""

    @T.prim_func
    def kernel(
        x: T.Tensor((32, 128), "float32"), y: T.Tensor((rows, columns), "float32"), z: T.Tensor((32,), "float32")
    ):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_fragment((32, 128), "float32")
            sums = T.alloc_fragment((32,), "float32")
            T.copy(x, tile)
            T.reduce_sum(tile, sums, dim=1)
            for i, j in T.Parallel(rows, columns):
                y[i, j] = tile[index(i, j)]
            T.copy(sums, z)

    return kernel


INDEXINGS = {
    "same": (32, 128, lambda i, j: (i, j), True),
    "transposed": (128, 32, lambda i, j: (j, i), True),
    "repeated": (32, 512, lambda i, j: (i, j // 4), True),
    "odd columns": (32, 64, lambda i, j: (i, 2 * j + 1), True),
    "second half": (32, 64, lambda i, j: (i, j + 64), True),
    "reshaped": (64, 64, lambda i, j: (i // 2, i % 2 * 64 + j), True),
    "neighbours swapped": (32, 128, lambda i, j: (i, j ^ 5), True),
    "rotated": (32, 128, lambda i, j: (i, (j + 1) % 128), False),
    "one row": (1, 128, lambda i, j: (5 + i, j), True),
}


@pytest.mark.parametrize("name", INDEXINGS)
def test_an_indexing_is_served_in_registers_or_through_shared_memory(name, lower, device):
    rows, columns, index, in_registers = INDEXINGS[name]
    function = reindexed(rows, columns, index)
    assert ("passes through shared memory" not in lower(function).remarks) == in_registers
    x = torch.arange(32 * 128.0, device=device).reshape(32, 128)
    y, z = tilelang.compile(function, out_idx=[1, 2])(x)
    i, j = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    assert torch.equal(y, x[index(i, j)])
    assert torch.equal(z, x.sum(1))


@pytest.mark.parametrize(("rows", "columns", "threads"), [(8, 256, 128), (3, 1000, 96), (1, 4096, 384), (5, 7, 1)])
def test_row_and_column_vectors_are_replicated(rows, columns, threads, lower, device):
    @T.prim_func
    def kernel(
        x: T.Tensor((rows, columns), "float32"),
        bias: T.Tensor((columns,), "float32"),
        y: T.Tensor((rows, columns), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_fragment((rows, columns), "float32")
            shift = T.alloc_fragment((columns,), "float32")
            peak = T.alloc_fragment((rows,), "float32")
            T.copy(bias, shift)
            T.copy(x, tile)
            T.reduce_max(tile, peak, dim=1)
            for i, j in T.Parallel(rows, columns):
                y[i, j] = tile[i, j] - peak[i] + shift[j]

    assert "shared memory" not in lower(kernel).remarks
    x, bias = torch.randn(rows, columns, device=device), torch.randn(columns, device=device)
    assert torch.equal(tilelang.compile(kernel, out_idx=[2])(x, bias), x - x.amax(1, keepdim=True) + bias)


def test_an_atomic_happens_once_and_all_copies_see_its_result(device):
    @T.prim_func
    def kernel(counts: T.Tensor((2,), "int32"), out: T.Tensor((2, 256), "int32")):
        with T.Kernel(1, threads=128):
            tickets = T.alloc_fragment((2,), "int32")
            for i in T.Parallel(2):
                tickets[i] = T.atomic_add(counts[i], 5, return_prev=True)
            for i, j in T.Parallel(2, 256):
                out[i, j] = tickets[i] + j

    counts = torch.tensor([10, 20], dtype=torch.int32, device=device)
    out = tilelang.compile(kernel, out_idx=[1])(counts)
    assert counts.tolist() == [15, 25]
    assert out.tolist() == [list(range(10, 266)), list(range(20, 276))]


def test_a_replicated_loop_adds_and_stores_once(lower, device):
    @T.prim_func
    def kernel(counts: T.Tensor((2,), "int32"), out: T.Tensor((2, 256), "int32")):
        with T.Kernel(1, threads=128):
            level = T.alloc_fragment((2,), "int32")
            for i in T.Parallel(2):
                level[i] = i + 3
                T.atomic_add(counts[i], level[i])
            for i, j in T.Parallel(2, 256):
                out[i, j] = level[i]

    assert lower(kernel).kernel.shared_bytes == 0
    counts = torch.zeros(2, dtype=torch.int32, device=device)
    assert tilelang.compile(kernel, out_idx=[1])(counts).tolist() == [[3] * 256, [4] * 256]
    assert counts.tolist() == [3, 4]


def test_a_reduced_value_can_steer_a_loop(device):
    @T.prim_func
    def kernel(x: T.Tensor((200,), "int32"), y: T.Tensor((200,), "int32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_fragment((200,), "int32")
            peak = T.alloc_fragment((1,), "int32")
            T.copy(x, tile)
            T.reduce_max(tile, peak, dim=0)
            while peak[0] > 10:
                for i in T.Parallel(200):
                    tile[i] = tile[i] // 2
                T.reduce_max(tile, peak, dim=0)
            T.copy(tile, y)

    x = torch.arange(200, dtype=torch.int32, device=device)
    assert torch.equal(tilelang.compile(kernel, out_idx=[1])(x), x // 32)


def test_branches_on_the_thread_give_each_group_its_own_tile_ops(lower, device):
    @T.prim_func
    def kernel(x: T.Tensor((3, 512), "float32"), y: T.Tensor((3,), "float32")):
        with T.Kernel(1, threads=192):
            tile = T.alloc_fragment((512,), "float32")
            total = T.alloc_fragment((1,), "float32")
            role = T.get_thread_binding() // 64
            if role == 1:
                T.copy(x[role, :], tile)
                T.reduce_max(tile, total, dim=0)
                T.copy(total, y[1:2])
            elif role == 0:
                T.copy(x[role, :], tile)
                T.reduce_sum(tile, total, dim=0)
                T.copy(total, y[0:1])
            else:
                T.copy(x[role, :], tile)
                T.reduce_min(tile, total, dim=0)
                T.copy(total, y[2:3])

    lowered = lower(kernel)
    assert lowered.barriers == 0
    assert len({call.args[0] for call in lowered.calls("barrier_sync")}) == 3
    x = torch.randint(-99, 99, (3, 512), device=device).float()
    assert tilelang.compile(kernel, out_idx=[1])(x).tolist() == [x[0].sum(), x[1].max(), x[2].min()]


def test_a_fragment_that_the_block_only_clears_lives_with_the_group_that_uses_it(lower, device):
    @T.prim_func
    def kernel(x: T.Tensor((4, 256), "float32"), y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=128):
            total = T.alloc_fragment((256,), "float32")
            T.clear(total)
            if T.get_thread_binding() >= 64:
                for k in T.serial(4):
                    for j in T.Parallel(256):
                        total[j] += x[k, j]
                T.copy(total, y)

    assert lower(kernel).kernel.shared_bytes == 0
    x = torch.randint(-99, 99, (4, 256), device=device).float()
    assert torch.equal(tilelang.compile(kernel, out_idx=[1])(x), x.sum(0))


def test_part_of_a_group_can_work_on_the_result_of_its_product(device):
    @T.prim_func
    def kernel(a: T.Tensor((64, 64), "float16"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            peak = T.alloc_fragment((64,), "float32")
            T.copy(a, tile)
            T.gemm(tile, tile, total, clear_accum=True)
            if T.get_thread_binding() < 32:
                T.reduce_max(total, peak, dim=1)
                for i, j in T.Parallel(64, 64):
                    total[i, j] -= peak[i]
            T.copy(total, y)

    a = torch.randint(-2, 3, (64, 64), device=device).half()
    product = a.float() @ a.float()
    assert torch.equal(tilelang.compile(kernel, out_idx=[1])(a), product - product.amax(1, keepdim=True))


def test_a_tile_op_that_only_some_threads_reach_is_refused(lower):
    @T.prim_func
    def kernel(x: T.Tensor((256,), "float32"), y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=128):
            if T.get_thread_binding() % 2 == 0:
                T.copy(x, y)

    with pytest.raises(tegula.CompileError, match="all threads must reach") as refusal:
        lower(kernel)
    assert "T.copy(x, y)" in str(refusal.value)
