"""Shapes, reductions, scans, sorting and matrix products."""

import math

import pytest
import torch

import tegula.triton as triton
import tegula.triton.language as tl
from tegula import ir


@triton.jit
def places(shape):
    return tl.reshape(tl.arange(0, math.prod(shape)), shape)


@triton.jit
def apply(inputs, outputs, FUNCTION: tl.constexpr, SHAPES: tl.constexpr):
    results = FUNCTION(*[tl.load(x + places(shape)) for x, shape in zip(inputs, SHAPES, strict=True)])
    for out, result in zip(outputs, results, strict=True):
        tl.store(out + places(result.shape), result)


def check(function, inputs, expected, device, **tolerances):
    outputs = [torch.zeros(want.shape, dtype=want.dtype, device=device) for want in expected]
    shapes = [tuple(x.shape) for x in inputs]
    apply[(1,)](tuple(x.contiguous().to(device) for x in inputs), tuple(outputs), triton.jit(function), shapes)
    for out, want in zip(outputs, expected, strict=True):
        torch.testing.assert_close(out.cpu(), want, equal_nan=True, **{"rtol": 0, "atol": 0} | tolerances)


def whole(*shape, dtype=torch.float32, seed=0):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def test_rearranging(device):
    def results(x, y):
        even, odd = tl.split(x.reshape(6, 5, 2))
        return (
            *(x.T, tl.permute(x.reshape(2, 3, 10), 2, 0, 1), even - odd, tl.join(x, y), tl.interleave(x, y)),
            *(tl.flip(x, 0), tl.cat(x.ravel(), y.ravel()), tl.broadcast_to(x[:, None, :], (6, 2, 10))),
            tl.gather(x, tl.abs(y).to(tl.int32), 0),
        )

    x, y = whole(6, 10), whole(6, 10, seed=1)
    pairs = torch.stack([x, y], -1)
    expected = [x.T, x.view(2, 3, 10).permute(2, 0, 1), x[:, ::2] - x[:, 1::2], pairs, pairs.view(6, 20), x.flip(0)]
    expected += [torch.cat([x, y]).flatten(), x[:, None].expand(6, 2, 10), x.gather(0, y.abs().long())]
    check(results, [x, y], expected, device)


def test_reductions(device):
    @triton.jit
    def spread(low, high, other_low, other_high):
        if other_low < low:
            low = other_low
        return low, max(high, other_high)

    def results(x):
        low, high = tl.reduce((x, x), 1, spread)
        return (
            *(tl.sum(x), x.sum(0), tl.max(x, 1, keep_dims=True), *tl.min(x, 0, return_indices=True), high - low),
            *(tl.argmax(x, 1), tl.argmax(x, None), tl.sum(x > 0, 1), tl.sum(x[None], 0)),
            tl.xor_sum(tl.arange(0, 7)),
        )

    x = whole(5, 48)
    expected = [x.sum(), x.sum(0), x.amax(1, keepdim=True), *x.min(0), x.amax(1) - x.amin(1), x.argmax(1), x.argmax()]
    check(results, [x], [*expected, (x > 0).sum(1), x, torch.tensor(7)], device)


def test_a_float16_sum_is_rounded_once(device):
    def results(x):
        return (tl.sum(x, 0),)

    x = torch.tensor([2048.0] + [1.0] * 254, dtype=torch.float16)
    check(results, [x], [torch.tensor(2302.0)], device)


def test_scans_and_histograms(device):
    @triton.jit
    def then(scale, shift, next_scale, next_shift):
        return scale * next_scale, shift * next_scale + next_shift

    def results(x):
        signs = tl.where(x < 0, -1, 1)
        counts = tl.histogram(x.ravel(), 3, mask=tl.arange(0, 120) < 100)
        return tl.cumsum(x, 1), x.cumsum(0, reverse=True), tl.associative_scan((signs, x), 1, then)[1], counts

    x = whole(3, 40, dtype=torch.int32)
    states = [x[:, 0]]
    for column in x.T[1:]:
        states.append(states[-1] * torch.where(column < 0, -1, 1) + column)
    counts = torch.tensor([(x.flatten()[:100] == n).sum() for n in range(3)])
    check(results, [x], [x.cumsum(1), x.flip(0).cumsum(0).flip(0), torch.stack(states, 1), counts], device)


def test_sorting_any_length(device):
    def results(x):
        return tl.sort(x), tl.topk(x, 2, 0)

    x = whole(4, 11)
    x[1, 3] = math.nan
    check(results, [x], [x.sort().values, x.topk(2, 0).values], device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.uint8, torch.int64])
def test_the_best_few_of_a_row(device, dtype):
    def results(x):
        return tl.topk(x, 1), tl.topk(x, 5), tl.topk(x, 8, descending=False), tl.topk(x[:, :32], 32)

    x = (torch.randn(3, 43, generator=torch.Generator().manual_seed(0)) * 90).long().to(dtype)
    if dtype.is_floating_point:
        x[1, 40], x[1, 2], x[2, 7], x[2, 9] = -math.nan, math.inf, -math.inf, -0.0
    expected = [x.topk(1), x.topk(5), x.topk(8, largest=False), x[:, :32].topk(32)]
    check(results, [x], [each.values for each in expected], device)


@pytest.mark.parametrize(
    ("m", "k", "n", "dtype"),
    [(64, 32, 48, torch.float16), (3, 5, 7, torch.float32), (1, 16, 16, torch.bfloat16), (32, 32, 32, torch.int8)],
)
def test_products_of_any_size(device, m, k, n, dtype):
    def results(a, b):
        first = tl.dot(a, b.T)
        return first, first + tl.dot(a, tl.trans(b)), tl.dot(a, b.T, first)

    a, b = whole(m, k), whole(n, k, seed=1)
    check(results, [a.to(dtype), b.to(dtype)], [a @ b.T, 2 * a @ b.T, 2 * a @ b.T], device)


@pytest.mark.targets("emulator", "cuda")
def test_an_integer_product_by_mma_sync_saturates(device):
    def results(a, start):
        return (tl.dot(a, a, start, out_dtype=tl.int32),)

    a, start = torch.ones(32, 32, dtype=torch.int8), torch.full((32, 32), 2**31 - 5, dtype=torch.int32)
    check(results, [a, start], [start + 4], device)


def test_batched_and_exact_products(device):
    def results(a, b):
        return (tl.dot(a, b, input_precision="ieee"),)

    a, b = whole(2, 16, 16) + 2.0**-12, whole(2, 16, 8, seed=1)
    check(results, [a, b], [a @ b], device)


def test_a_loop_with_a_product_is_pipelined_and_a_transpose_is_no_copy():
    @triton.jit
    def kernel(x, n):
        total = tl.zeros((16, 16), tl.float32)
        for i in range(n):
            tile = tl.load(x + i + places((16, 16)))
            total += tl.dot(tile, tile.T)
        tl.store(x + places((16, 16)), total)

    body = kernel.trial(torch.zeros(1), 2, grid=(1,), num_stages=5).launcher.program.kernels[0].body
    (loop,), (matmul,) = ([stmt for stmt in ir.walk(body) if isinstance(stmt, kind)] for kind in (ir.For, ir.Matmul))
    assert (loop.stages, matmul.b) == (5, matmul.a.transposed())


def test_a_sum_of_broadcast_products_is_a_matrix_product(device):
    def results(a, b):
        return tl.sum(a[:, :, None] * b[None], 1), tl.sum(b.T[None] * a[:, None], -1, keep_dims=True)

    def twin(a, b):
        return (tl.sum(a[:, :, None] * (b[None] + a[:, :, None]), 1),)

    a, b = whole(16, 32), whole(32, 24, seed=1)
    check(results, [a, b], [a @ b, (a @ b)[..., None]], device)
    check(twin, [a, b], [a @ b + (a * a).sum(1, keepdim=True)], device)
    for function, count in ((results, 2), (twin, 0)):
        inputs, outputs = (a.to(device), b.to(device)), (torch.zeros(1, device=device),) * (count or 1)
        kernel = apply.warmup(inputs, outputs, triton.jit(function), [(16, 32), (32, 24)], grid=(1,))
        assert sum(isinstance(stmt, ir.Matmul) for stmt in ir.walk(kernel.program.kernels[0].body)) == count
