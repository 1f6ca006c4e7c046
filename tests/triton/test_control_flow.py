"""Branches, loops, jumps and calls."""

import collections

import pytest
import torch

import tegula.triton as triton
import tegula.triton.language as tl
from tegula import ir


def zeros(device, *shape):
    return torch.zeros(shape, dtype=torch.int32, device=device)


def scalar_loops(n, step):
    """Python and Triton give this the same meaning, since no operand of `%` is negative."""
    total, a, b, cursor, last = 0, 0, 1, 5, -1
    for i in range(n):
        a, b = b, (a + b) % 1000
        cursor += 3
        if i % 3 == 1:
            continue
        if i > 6:
            break
        last = i
        for j in range(i, -1, -2):
            total += j
    for i in range(2, n, step):
        total += i
    for i in range(n, 1, -step):
        total += 100 * i
    countdown = n
    while True:
        countdown -= 4
        if countdown < 0:
            break
        total += 1000
    return total, a, b, cursor, last, countdown


def test_scalar_loops_do_what_python_does(device):
    jitted = triton.jit(scalar_loops)

    @triton.jit
    def kernel(out, step):
        n = tl.program_id(0)
        for place, value in enumerate(jitted(n, step)):
            tl.store(out + 6 * n + place, value)

    kernel[(12,)](out := zeros(device, 12, 6), 3)
    assert out.tolist() == [list(scalar_loops(n, 3)) for n in range(12)]


def test_carried_tiles_swap_transpose_and_survive_a_break(device):
    @triton.jit
    def kernel(x, out):
        trips, at = tl.program_id(0), tl.arange(0, 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
        a, b, c = tl.load(x + at), at, at.to(tl.float32)
        for i in range(trips):
            a, b = b, a + b
            if i == 3:
                break
            c = tl.trans(c) + a
        tl.store(out + trips * 64 + at, a + 2 * b + c)

    x = torch.arange(64, dtype=torch.int32).flip(0).view(8, 8) % 7
    kernel[(6,)](x.to(device), out := zeros(device, 6, 8, 8))
    for trips in range(6):
        a, b, c = x, *[torch.arange(64).view(8, 8)] * 2
        for i in range(min(trips, 4)):
            a, b = b, a + b
            c = c if i == 3 else c.T + a
        assert out[trips].tolist() == (a + 2 * b + c).tolist()


@triton.jit
def walk(x, steps, out, n, EVEN: tl.constexpr):
    pointers, total = x + tl.arange(0, 4), tl.zeros((4,), tl.int32)
    for i in range(0, n, 2):
        total += tl.load(pointers)
        if EVEN:
            pointers += 3
        elif i != 2:
            pointers += tl.load(steps + i)
    tl.store(out + tl.arange(0, 4), total * 100 + tl.load(pointers))


@pytest.mark.parametrize("even", [True, False])
def test_pointers_that_a_loop_advances(device, even):
    x = torch.arange(64, dtype=torch.int32, device=device)
    for n in (0, 7):
        walk[(1,)](x, x, out := zeros(device, 4), n, even)
        starts = [0] if n == 0 else [0, 3, 6, 9, 12] if even else [0, 0, 0, 4, 10]
        assert out.tolist() == [sum(start + i for start in starts[:-1]) * 100 + starts[-1] + i for i in range(4)]


@pytest.mark.parametrize(("even", "mutable_scalars"), [(True, False), (False, True)])
def test_advanced_pointers_take_no_fragment(even, mutable_scalars):
    x = zeros("cpu", 4)
    buffers = ir.buffers(walk.trial(x, x, x, 7, even, grid=(1,)).launcher.program.kernels[0].body)
    assert not any(buffer.scope is ir.Scope.FRAGMENT and buffer.dtype is ir.INT64 for buffer in buffers)
    assert any(buffer.scope is ir.Scope.LOCAL for buffer in buffers) == mutable_scalars


def test_pointers_that_move_between_tensors(device):
    @triton.jit
    def kernel(first, second, table, trips):
        at = tl.arange(0, 4)
        source, target = first, second
        for _ in range(trips):
            tl.store(target + at, tl.load(source + at) + 1)
            tl.debug_barrier()
            source, target = target, source
        mixed = tl.where(at % 2 == 0, first + at, second + at)
        tl.store(tl.load(table).to(tl.pointer_type(tl.int32)) + 4 + at, tl.load(mixed))

    first, second = zeros(device, 8), zeros(device, 8)
    kernel[(1,)](first, second, torch.tensor([first.data_ptr()], device=device), 5)
    assert (first.tolist(), second[:4].tolist()) == ([4] * 4 + [4, 5, 4, 5], [5] * 4)


def test_branches_merge_tiles_scalars_and_tuples(device):
    @triton.jit
    def kernel(x, out):
        pid, at = tl.program_id(0), tl.arange(0, 4)
        if pid == 3:
            return
        values, pair = tl.load(x + at), (1, at)
        if pid == 0:
            values, scale = values * 2, tl.sum(values)
        elif tl.load(x + pid) > 1:
            scale, pair = 7, (2, at * at)
        else:
            scale = tl.load(x + 3)
        tl.store(out + 4 * pid + at, values * scale + pair[0] * pair[1] + (100 if pid > 1 else 0))

    kernel[(4,)](torch.arange(4, dtype=torch.int32, device=device), out := zeros(device, 4, 4))
    assert out.tolist() == [[0, 13, 26, 39], [0, 4, 8, 12], [100, 109, 122, 139], [0] * 4]


def unrolled_jumps(n):
    total = 0
    for i in (0, 1, 2, 3, 4):
        if i == n:
            continue
        if i == n + 2:
            break
        if i + n == 7:
            return -total
        total += 1 << i
    if n == 0:
        return 50
    return total


def test_jumps_out_of_unrolled_loops_and_inlined_calls(device):
    jitted = triton.jit(unrolled_jumps)

    @triton.jit
    def scaled(x, row, factor=2):
        if row % 2:
            return tl.load(x + tl.arange(0, 2)) * factor
        return tl.full((2,), 5, tl.int32)

    @triton.jit
    def kernel(x, out):
        n = tl.program_id(0)
        tl.store(out + 2 * n + tl.arange(0, 2), jitted(n) * 100 + scaled(x, row=n))

    kernel[(9,)](torch.tensor([3, 4], dtype=torch.int32, device=device), out := zeros(device, 9, 2))
    assert out.tolist() == [[unrolled_jumps(n) * 100 + low for low in ([6, 8] if n % 2 else [5, 5])] for n in range(9)]


def test_while_with_a_reduction_for_its_condition(device):
    @triton.jit
    def kernel(x, rounds):
        values, count = tl.load(x + tl.arange(0, 40)), 0
        while tl.max(values) > 0:
            values //= 3
            count += 1
        tl.store(rounds, count)

    kernel[(1,)](torch.arange(40, dtype=torch.int32, device=device), rounds := zeros(device, 1))
    assert rounds.item() == 4


def test_compile_time_python(device):
    Span = collections.namedtuple("Span", "start size")

    @triton.constexpr_function
    def halved(n):
        return n // 2

    @triton.jit
    def power(x, N: tl.constexpr):
        return x if N == 1 else x * power(x, N - 1)

    @triton.jit
    def kernel(outs, span, absent, SIZE: tl.constexpr, MODE: tl.constexpr = "cube"):
        HALF: tl.constexpr = halved(SIZE)
        first, *others = outs
        if absent is not None and absent.dtype == tl.int8:
            tl.static_assert(False)
        at = tl.arange(0, HALF)
        if MODE in ("cube", "square") and 0 < HALF <= 2**2:
            tl.store(first + at, power(at + span.start, 3), mask=at < span.size)
        for index in range(2):
            SIZE += index
        tl.store(others[0], SIZE + len(f"{MODE}!"))

    kernel[(1,)]((a := zeros(device, 4), b := zeros(device, 1)), Span(1, 3), None, SIZE=8)
    assert (a.tolist(), b.item()) == ([1, 8, 27, 0], 14)


@tl.core._aggregate
class Window:
    start: tl.tensor
    total: tl.tensor
    SIZE: tl.constexpr

    def __init__(self, start, total, SIZE):
        self.start, self.total, self.SIZE = start, total, tl.constexpr(SIZE)

    @triton.jit
    def moved(self):
        values = tl.load(self.start + tl.arange(0, self.SIZE))
        return Window(self.start + self.SIZE, self.total + values, self.SIZE)


def test_aggregates_have_methods_and_are_carried(device):
    @triton.jit
    def kernel(x, out, n):
        window = Window(x, tl.zeros([8], tl.int32), 8)
        for step in range(n):
            if step != 1:
                window = window.moved()
        tl.store(out + tl.arange(0, window.SIZE), window.total)

    x, out = torch.arange(32, dtype=torch.int32, device=device), zeros(device, 8)
    kernel[(1,)](x, out, 4)
    assert out.tolist() == x[:24].view(3, 8).sum(0).tolist()
