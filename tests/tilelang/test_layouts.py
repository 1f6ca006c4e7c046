"""What a program may rely on when it says which thread does what."""

import pytest
import torch

import tegula
import tegula.tilelang as tilelang
import tegula.tilelang.language as T

ON_THREADS = pytest.mark.targets("cuda", "emulator")
UNSYNCHRONIZED = {"tl.disable_thread_storage_sync": True}


def numbers(*shape, device):
    return torch.randint(-8, 8, shape, generator=torch.Generator().manual_seed(0)).float().to(device)


@ON_THREADS
@pytest.mark.parametrize(
    ("shape", "thread"),
    [
        ((8, 32), lambda i, j: j % 8 * 8 + i),
        ((100, 1), lambda i, j: i % 32),
        ((6, 24), lambda i, j: (i * 24 + j) // 2 % 64),
        ((4, 24), lambda i, j: j + i % 2 * 24),
        ((2, 32), lambda i, j: 32 + j),
        ((8, 8), lambda i, j: i * 8 + (i ^ j)),
    ],
    ids=["digits", "padded", "flattened", "some threads", "later threads", "no digits"],
)
def test_each_trip_runs_on_the_thread_that_the_layout_names(device, shape, thread):
    @T.prim_func
    def who(flat: T.Tensor(shape, "int32"), nested: T.Tensor(shape, "int32")):
        with T.Kernel(1, threads=64):
            layout = T.Fragment(shape, forward_thread_fn=thread)
            for i, j in T.Parallel(*shape, loop_layout=layout):
                flat[i, j] = T.get_thread_binding()
            for i in T.Parallel(shape[0], annotations={"parallel_loop_layout": layout}):
                for j in T.Parallel(shape[1]):
                    nested[i, j] = T.get_thread_binding()

    outputs = torch.full((2, *shape), -1, dtype=torch.int32, device=device)
    tilelang.compile(who)(*outputs)
    assert outputs.tolist() == [[[thread(i, j) for j in range(shape[1])] for i in range(shape[0])]] * 2


@ON_THREADS
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_thread_reads_what_it_copied_with_no_barrier(device, asynchronous):
    @T.prim_func
    def own_columns(x: T.Tensor((3, 8, 256), "float32"), out: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=128):
            stage, total = T.alloc_shared((2, 8, 256), "float32"), T.alloc_var("float32")
            layout = T.Fragment((8, 256), lambda i, j: (63 - j // 4 if not asynchronous else j // 4, i * 4 + j % 4))
            with T.ws(0):
                t = T.get_thread_binding()
                (T.async_copy if asynchronous else T.copy)(x[2, :, :], stage[1, :, :], loop_layout=layout)
                T.ptx_wait_group(0)
                if t < 64:
                    own = t if asynchronous else 63 - t
                    for i, j in T.grid(8, 4):
                        total += stage[1, i, own * 4 + j]
                    out[own] = total

    kernel = tilelang.compile(own_columns, pass_configs=UNSYNCHRONIZED)
    kernel(x := numbers(3, 8, 256, device=device), out := torch.zeros(64, device=device))
    assert torch.equal(out, x[2].view(8, 64, 4).sum((0, 2)))
    assert ("tg_cp_async_16" in kernel.get_kernel_source()) == asynchronous


@ON_THREADS
def test_a_fragment_is_laid_out_among_some_threads(device):
    @T.prim_func
    def who(out: T.Tensor((32, 4), "int32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_fragment((32, 4), "int32")
            if T.get_thread_binding() >= 32:
                T.annotate_layout({tile: T.Fragment((32, 4), lambda i, j: (32 + i // 4 + j * 8, i % 4))})
                for i, j in T.Parallel(32, 4):
                    tile[i, j] = T.get_thread_binding()
                T.copy(tile, out)

    tilelang.compile(who)(out := torch.zeros(32, 4, dtype=torch.int32, device=device))
    assert out.tolist() == [[32 + i // 4 + j * 8 for j in range(4)] for i in range(32)]


def test_layouts_that_cannot_be_followed_are_refused():
    def kernel(shape, thread, on_fragment=False):
        @T.prim_func
        def who(out: T.Tensor((64,), "int32")):
            with T.Kernel(1, threads=32):
                layout, tile = T.Fragment(shape, forward_thread_fn=thread), T.alloc_fragment((64,), "int32")
                T.annotate_layout({tile: layout} if on_fragment else {})
                for i in T.Parallel(64, loop_layout=None if on_fragment else layout):
                    tile[i] = T.get_thread_binding()
                T.copy(tile, out)

        return tilelang.lower(who, target="cuda")

    with pytest.raises(tegula.CompileError, match=r"has shape \(32,\), and is given for shape \(64,\)"):
        kernel((32,), lambda i: i)
    with pytest.raises(tegula.CompileError, match="names 64 threads, and 32 run it"):
        kernel((64,), lambda i: i)
    with pytest.raises(tegula.CompileError, match="depends on which thread holds tile"):
        kernel((64,), lambda i: (i ^ i // 2) % 32, on_fragment=True)


def clipping(transposed=False):
    @T.prim_func
    def clip(x: T.Tensor((64, 64), "float32"), out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, top = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64,), "float32")
            large = T.alloc_var("int32")
            T.copy(x, tile)
            T.reduce_max(tile, top, dim=1)
            for i in T.Parallel(64):
                if top[i] > 8:
                    large = 1
            if large == 1:
                for i, j in T.Parallel(64, 64):
                    tile[i, j] = T.if_then_else(top[i] > 8, tile[i, j] - top[j if transposed else i], tile[i, j])
            T.copy(tile, out)

    return tilelang.compile(clip)


def test_a_thread_works_on_its_own_elements_under_its_own_condition(device):
    x, out = numbers(64, 64, device=device), torch.zeros(64, 64, device=device)
    x[5, 63], x[42, 0] = 20, 30
    clipping()(x, out)
    x[5] -= 20
    x[42] -= 30
    assert torch.equal(out, x)


def test_such_a_condition_is_tested_once_and_needs_the_elements_at_hand():
    with tegula.runtime.use_target("cuda"):
        assert clipping().get_kernel_source().count("if (holds") == 1
        with pytest.raises(tegula.CompileError, match="other threads hold"):
            clipping(transposed=True).get_kernel_source()


@ON_THREADS
def test_each_leader_makes_its_own_bulk_copy(device):
    @T.prim_func
    def by_warps(x: T.Tensor((4, 64), "float32"), out: T.Tensor((4, 64), "float32")):
        with T.Kernel(1, threads=128):
            rows, landed = T.alloc_shared((4, 64), "float32"), T.alloc_barrier([32] * 4)
            warp, lane = T.get_thread_binding() // 32, T.get_thread_binding() % 32
            T.tma_copy(x[warp, :], rows[warp, :], barrier=landed[warp], leader_scope_threads=32)
            T.barrier_arrive(landed[warp])
            T.barrier_wait(landed[warp], 0)
            for k in T.serial(2):
                out[warp, lane + 32 * k] = rows[warp, lane + 32 * k]

    x, out = numbers(4, 64, device=device), torch.zeros(4, 64, device=device)
    tilelang.compile(by_warps, pass_configs=UNSYNCHRONIZED)(x, out)
    assert torch.equal(out, x)


@ON_THREADS
def test_a_bulk_copy_may_start_where_memory_says(device):
    @T.prim_func
    def window(x: T.Tensor((256,), "float32"), start: T.Tensor((1,), "int32"), out: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=32):
            part, landed = T.alloc_shared((64,), "float32"), T.alloc_barrier(32)
            T.tma_copy(x[start[0]], part, barrier=landed)
            T.barrier_arrive(landed)
            T.barrier_wait(landed, 0)
            T.copy(part, out)

    x, out = numbers(256, device=device), torch.zeros(64, device=device)
    tilelang.compile(window)(x, torch.tensor([36], dtype=torch.int32, device=device), out)
    assert torch.equal(out, x[36:100])
