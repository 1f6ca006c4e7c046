"""Programs whose meaning depends on which thread holds an element, or on how many threads do a step."""

import pytest
import torch

import tegula
import tegula.tilelang as tilelang
import tegula.tilelang.language as T


@pytest.fixture
def x(device):
    return torch.randint(-9, 10, (64, 64), generator=torch.Generator().manual_seed(0)).to(device, torch.float32)


def run(body, x):
    """Trace `body(x, out)` in a block of 64 threads, with 64 zeros in `out`."""

    @T.prim_func
    def kernel(x: T.Tensor((64, 64), T.float32), out: T.Tensor((64,), T.float32)):
        with T.Kernel(1, threads=64):
            T.macro(body)(x, out)

    out = torch.zeros_like(x[0])
    tilelang.compile(kernel)(x, out)
    return out.tolist()


@pytest.mark.parametrize("allocate", [T.alloc_fragment, T.alloc_shared, lambda *args: T.alloc_reducer(*args, op="max")])
def test_trips_that_add_to_one_element_all_count(x, allocate):
    def body(x, out):
        total = allocate((64,), T.float32)
        T.clear(total)
        for i, j in T.Parallel(64, 64):
            more = total[i] + x[i, j]
            total[i] = more
        T.copy(total, out)

    assert run(body, x) == x.sum(1).tolist()


def test_trips_that_meet_through_a_formula_all_count(x):
    def body(x, out):
        for i in T.Parallel(4096):
            out[i // 64] += x[i // 64, i % 64]

    assert run(body, x) == x.sum(1).tolist()


def test_a_maximum_kept_by_a_branch(x):
    def body(x, out):
        peak = T.alloc_fragment((64,), T.float32)
        T.fill(peak, -100)
        for i, j in T.Parallel(64, 64):
            if x[i, j] + i > peak[j]:
                peak[j] = x[i, j] + i
        T.copy(peak, out)

    assert run(body, x) == (x + torch.arange(64, device=x.device)[:, None]).amax(0).tolist()


def test_updates_that_never_meet_leave_the_loop_parallel():
    @T.prim_func
    def kernel(x: T.Tensor((64, 64), T.float32)):
        with T.Kernel(1):
            total = T.alloc_fragment((64,), T.float32)
            for i, j in T.Parallel(64, 64):
                if j == 0:
                    total[i] += x[i, j]
                if j % 2 == 0:
                    x[63 - i, j // 2] += 1

    assert [stmt.shape for stmt in kernel.program.kernels[0].body] == [(64, 64)]


def test_a_fragment_indexed_outside_parallel_loops_keeps_each_threads_values(x):
    def body(x, out):
        thread = T.get_thread_binding()
        sums, last, found = (T.alloc_fragment((n,), T.float32) for n in (32, 1, 1))
        T.copy(x[0, 0:32], sums)
        T.clear(found)
        for k in T.serial(64):
            sums[k % 32] += x[thread, k]
            if x[thread, k] == 9:
                found[0] = 1000
        for k in T.Parallel(32):
            sums[k] *= 2
        last[0] = sums[31]
        out[thread] = last[0] + found[0]

    assert run(body, x) == (2 * (x[0, 31] + x[:, 31] + x[:, 63]) + 1000 * (x == 9).any(1)).tolist()


def test_a_threads_own_fragment_can_start_from_the_blocks_reduction(x):
    def body(x, out):
        row, total = T.alloc_fragment((64,), T.float32), T.alloc_fragment((1,), T.float32)
        T.copy(x[0, :], row)
        T.reduce_sum(row, total, dim=0)
        total[0] += x[1, T.get_thread_binding()]
        out[T.get_thread_binding()] = total[0]

    assert run(body, x) == (x[0].sum() + x[1]).tolist()


def test_a_threads_own_fragment_is_copied_and_reduced_by_that_thread(x):
    def body(x, out):
        thread, row, total = (
            T.get_thread_binding(),
            T.alloc_fragment((8,), T.float32),
            T.alloc_fragment((1,), T.float32),
        )
        T.copy(x[thread, 0:8], row)
        T.reduce_sum(row, total, dim=0)
        out[thread] = total[0] - row[0]

    assert run(body, x) == x[:, 1:8].sum(1).tolist()


def test_a_fragment_written_at_each_threads_own_index_stays_one_tile(x):
    def body(x, out):
        thread, row = T.get_thread_binding(), T.alloc_fragment((64,), T.float32)
        row[63 - thread] = x[0, thread]
        T.copy(row, out)

    assert run(body, x) == x[0].flip(0).tolist()


def test_a_slice_that_follows_the_thread_is_that_threads_own(x):
    def body(x, out):
        thread = T.get_thread_binding()
        if thread < 8:
            T.copy(x[1, thread * 4 : thread * 4 + 4], out[thread * 4 : thread * 4 + 4])
        T.atomic_add(out[63:64], x[0, thread])

    assert run(body, x) == [*x[1, :32].tolist(), *[0] * 31, x[0].sum().item()]


def test_a_copy_that_the_threads_share_cannot_follow_the_thread(x):
    def body(x, out):
        row = T.alloc_fragment((64,), T.float32)
        T.copy(x[T.get_thread_binding(), :], row)
        T.copy(row, out)

    with pytest.raises(tegula.CompileError, match="its slices depend on the thread"):
        run(body, x)


def test_a_tile_atomic_from_a_local_buffer_happens_once_for_each_slice(x):
    def body(x, out):
        own, thread = T.alloc_local((2,), T.float32), T.get_thread_binding()
        T.copy(x[0, 0:2], own)
        T.atomic_add(out[0:2], own)
        T.atomic_add(out[2 + thread % 2 * 2 : 4 + thread % 2 * 2], own)

    first = x[0, :2]
    assert run(body, x)[:7] == [*first.tolist(), *(first * 32).tolist() * 2, 0]


def test_a_shared_buffer_is_indexed_by_its_own_shape_whatever_its_layout(x):
    def body(x, out):
        row = T.alloc_shared((64,), T.float32)
        T.annotate_layout({row: T.Layout((64,), lambda i: i % 2)})
        T.copy(x[0, :], row)
        T.copy(row, out)

    assert run(body, x) == x[0].tolist()


@pytest.mark.parametrize("threads", [8, 32])
def test_allreduce_rounds_as_a_tree_does(device, threads):
    @tilelang.jit
    def kernel(x: T.Tensor((threads,), T.bfloat16)):
        out = T.empty((threads,), T.bfloat16)
        with T.Kernel(1, threads=threads), T.launch_thread("threadIdx.x", threads) as i:
            with T.attr(T.comm_reducer(lambda a, b: a + b, [0]), "reduce_scope", None):
                T.tvm_thread_allreduce(1, x[i], True, out[i], i)
        return out

    x = torch.tensor([256] + [1] * (threads - 1), dtype=torch.bfloat16, device=device)
    assert kernel(x).tolist() == [256 + threads - 2] * threads  # one by one, every 1 would be lost


def test_a_numbered_barrier_with_no_count_awaits_the_whole_block(x):
    def body(x, out):
        thread, row = T.get_thread_binding(), T.alloc_shared((32,), T.float32)
        if thread >= 32:
            row[thread - 32] = x[0, thread]
            T.named_barrier_arrive(3, 64)
        else:
            T.sync_threads(3)
            out[thread] = row[thread]

    assert run(body, x)[:32] == x[0, 32:].tolist()
