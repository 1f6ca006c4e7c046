"""No thread is launched for nothing, and lanes do not part where all could go on together."""

import pytest
import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula import ir

pytestmark = pytest.mark.targets("emulator", "cuda")


@triton.jit
def swapped_halves(x, SIZE: tl.constexpr):
    at = x + tl.arange(0, SIZE)
    low, high = tl.load(at), tl.load(at + SIZE)
    tl.store(at, high)
    tl.store(at + SIZE, low)


@pytest.mark.parametrize(("size", "threads"), [(8, 32), (64, 64), (256, 128)])
def test_a_block_has_no_more_threads_than_elements(size, threads, launched, device):
    x = torch.arange(2.0 * size, device=device)
    assert launched(lambda: swapped_halves[(1,)](x, size)).kernel.threads == threads
    assert torch.equal(x.cpu(), torch.arange(2.0 * size).roll(size))


def test_a_kernel_that_can_count_its_threads_keeps_them(launched, device):
    @T.prim_func
    def kernel(x: T.Tensor((2,), "int32"), y: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=128):
            T.atomic_add(x[0], 1)
            for i in T.Parallel(8):
                y[i] = i

    x, y = (torch.zeros(n, dtype=torch.int32, device=device) for n in (2, 8))
    assert launched(lambda: tilelang.compile(kernel)(x, y)).kernel.threads == 128
    assert x[0] == 128


@triton.jit
def decoded(x):
    code = tl.load(x + tl.arange(0, 256))
    a, b, c = code & 1 != 0, code & 2 != 0, code & 4 != 0
    low = tl.where(b, tl.where(a, 7, 5), tl.where(a, 3, 2))
    tl.store(x + tl.arange(0, 256), tl.where(c, tl.where(b, tl.where(a, 19, 17), tl.where(a, 13, 11)), low))


def test_no_choice_of_a_table_stands_inside_another(launched, device):
    x = torch.arange(256, dtype=torch.int32, device=device)
    body = launched(lambda: decoded[(1,)](x)).kernel.body
    for stmt in ir.walk(body):
        assert sum(isinstance(node, ir.Apply) and node.op == "select" for node in ir.nodes(*ir.expressions(stmt))) <= 1
    assert x.tolist() == [2, 3, 5, 7, 11, 13, 17, 19] * 32


@triton.jit
def then(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def recurrence(signs, x, REVERSE: tl.constexpr):
    at = tl.arange(0, 256)
    tl.store(x + at, tl.associative_scan((tl.load(signs + at), tl.load(x + at)), 0, then, REVERSE)[1])


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_with_no_identity_moves_only_its_values(reverse, launched, device):
    signs, x = torch.randint(0, 2, (256,)).int() * 2 - 1, torch.randint(-9, 9, (256,)).int()
    expected, state = x.clone(), 0
    for place in range(256)[:: -1 if reverse else 1]:
        expected[place] = state = state * signs[place] + x[place]
    signs, x = signs.to(device), x.to(device)
    kernel = launched(lambda: recurrence[(1,)](signs, x, reverse))
    assert {call.result.dtype for call in kernel.calls("shuffle")} == {ir.INT32}
    assert torch.equal(x.cpu(), expected)
