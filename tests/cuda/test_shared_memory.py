"""Shared memory is reused where lifetimes allow, and barriers stand only where threads exchange data."""

import pytest
import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
from tegula.errors import ResourceError

pytestmark = pytest.mark.targets("emulator", "cuda")


def neighbours(shift, trips):
    @T.prim_func
    def kernel(x: T.Tensor((128,), "int32"), y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            tx = T.get_thread_binding()
            board = T.alloc_shared((128,), "int32")
            value = T.alloc_var("int32")
            value = x[tx]
            for _ in T.serial(trips):
                board[tx] = value
                value = value + board[(tx + shift) % 128]
            y[tx] = value

    return kernel


@pytest.mark.parametrize(("shift", "trips", "barriers"), [(0, 3, 0), (1, 1, 1), (1, 3, 2)])
def test_thread_level_code_gets_the_barriers_that_it_needs(shift, trips, barriers, lower, device):
    function = neighbours(shift, trips)
    assert lower(function).barriers == barriers
    x = expected = torch.arange(128, dtype=torch.int32, device=device)
    for _ in range(trips):
        expected = expected + expected.roll(-shift)
    assert torch.equal(tilelang.compile(function, out_idx=[1])(x), expected)


def test_a_barrier_for_what_precedes_a_loop_stays_outside_it(lower):
    @T.prim_func
    def kernel(x: T.Tensor((128,), "int32"), y: T.Tensor((64, 128), "int32")):
        with T.Kernel(1, threads=128):
            table = T.alloc_shared((128,), "int32")
            T.copy(x, table)
            for k in T.serial(64):
                for i in T.Parallel(128):
                    y[k, i] = table[(i + k) % 128]

    lowered = lower(kernel)
    assert lowered.barriers == 1
    assert lowered.calls("sync_threads")[0] in lowered.kernel.body


def test_a_continue_does_not_skip_the_barrier_between_trips(device):
    @T.prim_func
    def kernel(x: T.Tensor((6, 128), "int32"), y: T.Tensor((6, 128), "int32")):
        with T.Kernel(1, threads=128):
            row = T.alloc_shared((128,), "int32")
            for k in T.serial(6):
                T.copy(x[k, :], row)
                for i in T.Parallel(128):
                    y[k, i] = row[127 - i]
                if k % 2 == 0:
                    continue
                T.sync_threads()

    x = torch.arange(6 * 128, dtype=torch.int32, device=device).reshape(6, 128)
    assert torch.equal(tilelang.compile(kernel, out_idx=[1])(x), x.flip(1))


def test_a_tensor_that_is_read_and_then_overwritten_gets_a_barrier(lower, device):
    @T.prim_func
    def kernel(z: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            first = T.alloc_fragment((64,), "float32")
            T.copy(z[0, :], first)
            for i, j in T.Parallel(64, 64):
                z[i, j] = first[j] + i

    assert lower(kernel).barriers == 1
    z = torch.randn(64, 64, device=device)
    expected = z[0] + torch.arange(64, device=device)[:, None]
    tilelang.compile(kernel)(z)
    assert torch.equal(z, expected)


def test_softmax_takes_one_barrier_for_each_reduction(lower):
    @T.prim_func
    def kernel(x: T.Tensor((8, 4096), "bfloat16")):
        with T.Kernel(8, threads=256) as row:
            values = T.alloc_fragment((4096,), "float32")
            peak = T.alloc_fragment((1,), "float32")
            mass = T.alloc_fragment((1,), "float32")
            T.copy(x[row, :], values)
            T.reduce_max(values, peak, dim=0)
            for j in T.Parallel(4096):
                values[j] = T.exp(values[j] - peak[0])
            T.reduce_sum(values, mass, dim=0)
            for j in T.Parallel(4096):
                x[row, j] = values[j] / mass[0]

    lowered = lower(kernel)
    assert lowered.barriers == 2
    assert lowered.vector_bytes == {"x": {16}}
    assert len(lowered.calls("convert_pair")) == 1


def test_the_consumers_of_a_producer_still_get_their_barriers(lower, device, prefer):
    prefer(feeds=True)

    @T.prim_func
    def kernel(a: T.Tensor((64, 256), "float16"), b: T.Tensor((256, 64), "float16"), c: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            left = T.alloc_shared((64, 64), "float16")
            right = T.alloc_shared((64, 64), "float16")
            flipped = T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(a[0, k * 64], left)
                T.copy(b[k * 64, 0], right)
                for i, j in T.Parallel(64, 64):
                    flipped[i, j] = right[63 - i, j]
                T.gemm(left, flipped, total)
            T.copy(total, c)

    assert len(lower(kernel).calls("barrier_sync")) == 2
    a, b = (torch.randint(-3, 4, shape, device=device).half() for shape in [(64, 256), (256, 64)])
    expected = a.float() @ b.reshape(4, 64, 64).flip(1).reshape(256, 64).float()
    assert torch.equal(tilelang.compile(kernel, out_idx=[2])(a, b), expected)


def test_no_barrier_comes_between_branches_that_wait_for_each_other(device):
    @T.prim_func
    def kernel(x: T.Tensor((64,), "int32"), y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=128):
            tx = T.get_thread_binding()
            table = T.alloc_shared((64,), "int32")
            mailbox = T.alloc_shared((64,), "int32")
            filled = T.alloc_barrier(64)
            T.copy(x, table)
            if tx < 64:
                T.mbarrier_wait_parity(filled, 0)
                y[tx] = mailbox[63 - tx]
            if tx >= 64:
                for i in T.Parallel(64):
                    mailbox[i] = table[(i + 1) % 64]
                T.mbarrier_arrive(filled)

    x = torch.arange(64, dtype=torch.int32, device=device)
    assert torch.equal(tilelang.compile(kernel, out_idx=[1])(x), x.roll(-1).flip(0))


def test_an_update_that_all_threads_come_to_is_made_once(device):
    @T.prim_func
    def kernel(x: T.Tensor((5,), "int32"), y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            total = T.alloc_shared((1,), "int32")
            total[0] = 0
            for k in T.serial(5):
                total[0] = total[0] + x[k]
            y[T.get_thread_binding()] = total[0]

    x = torch.arange(5, dtype=torch.int32, device=device)
    assert tilelang.compile(kernel, out_idx=[1])(x).tolist() == [10] * 128


def two_stages(size, overlapping):
    @T.prim_func
    def kernel(x: T.Tensor((size,), "float32"), y: T.Tensor((size,), "float32"), z: T.Tensor((size,), "float32")):
        with T.Kernel(1, threads=128):
            first = T.alloc_shared((size,), "float32")
            second = T.alloc_shared((size,), "float32")
            T.copy(x, first)
            for i in T.Parallel(size):
                y[i] = first[size - 1 - i]
            for i in T.Parallel(size):
                second[i] = x[i] * 2
            for i in T.Parallel(size):
                z[i] = second[size - 1 - i] + (first[i] if overlapping else 0)

    return kernel


@pytest.mark.parametrize("overlapping", [False, True])
def test_a_dead_buffer_gives_up_its_bytes(overlapping, lower, device):
    function = two_stages(1024, overlapping)
    assert lower(function).kernel.shared_bytes == 4096 * (1 + overlapping)
    x = torch.randn(1024, device=device)
    y, z = tilelang.compile(function, out_idx=[1, 2])(x)
    assert torch.equal(y, x.flip(0))
    assert torch.equal(z, x.flip(0) * 2 + x * overlapping)


def test_too_much_shared_memory_is_refused_with_a_table(lower):
    with pytest.raises(ResourceError, match="needs 262144 bytes of shared memory") as refusal:
        lower(two_stages(32768, overlapping=True))
    assert "second  float32  32768  131072" in str(refusal.value)
    assert "T.alloc_shared" in str(refusal.value)


@pytest.mark.parametrize("own_rows", [True, False])
def test_a_buffer_is_swizzled_if_its_lanes_would_meet_in_one_bank(own_rows, launched, device):
    @T.prim_func
    def kernel(x: T.Tensor((32, 32), "float32"), y: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=32):
            lane, board = T.get_thread_binding(), T.alloc_shared((32, 32), "float32")
            T.copy(x, board)
            for k in T.serial(32):
                y[k, lane] = board[lane, k] if own_rows else board[k, lane]

    x, y = torch.randn(32, 32, device=device), torch.zeros(32, 32, device=device)
    planned = launched(lambda: tilelang.compile(kernel)(x, y)).planned
    assert torch.equal(y, x.T if own_rows else x)
    assert [buffer.tiling is not None for buffer in planned.shared_offsets] == [own_rows]


@pytest.mark.parametrize(("size", "shares"), [(256, False), (16384, True)])
def test_buffers_take_turns_in_a_loop_only_to_make_room_for_a_block(size, shares, lower):
    @T.prim_func
    def kernel(x: T.Tensor((8, size), "float32"), y: T.Tensor((8, size), "float32")):
        with T.Kernel(1, threads=256):
            first, second = T.alloc_shared((size,), "float32"), T.alloc_shared((size,), "float32")
            held = T.alloc_fragment((size,), "float32")
            for k in T.serial(8):
                T.copy(x[k, :], first)
                for i in T.Parallel(size):
                    held[i] = first[size - 1 - i]
                T.copy(held, second)
                for i in T.Parallel(size):
                    y[k, i] = second[size - 1 - i]

    lowered = lower(kernel)
    assert lowered.kernel.shared_bytes == size * (4 if shares else 8)
    assert lowered.barriers == (4 if shares else 2)


def early_load(writes_between):
    """Three tiles of 80 KiB, of which only two need be live at once."""

    @T.prim_func
    def kernel(x: T.Tensor((2, 160, 128), "int32"), y: T.Tensor((160, 128), "int32")):
        with T.Kernel(1, threads=128):
            early = T.alloc_shared((160, 128), "int32")
            packed = T.alloc_shared((160, 128), "int32")
            unpacked = T.alloc_shared((160, 128), "int32")
            T.copy(x[0, :, :], early)
            T.copy(x[1, :, :], packed)
            for i, j in T.Parallel(160, 128):
                unpacked[i, j] = packed[159 - i, j] >> 4
            if writes_between:
                T.copy(unpacked, y)
            for i, j in T.Parallel(160, 128):
                y[i, j] = early[159 - i, j] + unpacked[i, 127 - j]

    return kernel


def test_a_tile_is_loaded_late_if_that_makes_it_fit(lower, device):
    x = torch.randint(1000, (2, 160, 128), dtype=torch.int32, device=device)
    assert "early is loaded at its first use" in lower(early_load(False)).remarks
    assert torch.equal(tilelang.compile(early_load(False), out_idx=[1])(x), x[0].flip(0) + (x[1].flip(0, 1) >> 4))
    with pytest.raises(ResourceError):
        lower(early_load(True))
