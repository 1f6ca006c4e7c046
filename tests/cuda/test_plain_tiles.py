"""Kernels with no product, in the forms that Inductor writes."""

import pytest
import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula import ir
from tegula.triton.language.extra import libdevice

pytestmark = pytest.mark.targets("emulator", "cuda")


@triton.jit
def summed_powers(x, out, LENGTH: tl.constexpr):
    at, total = tl.arange(0, 1024), tl.zeros((1024,), tl.float32)
    for start in range(0, LENGTH, 1024):
        inside = start + at < LENGTH
        values = tl.load(x + start + at, inside, 0.0).to(tl.float32)
        total = tl.where(inside, total + tl.where(values < -9, 1.0, libdevice.exp(values)), total)
    tl.store(out, tl.sum(total))


@pytest.mark.parametrize("length", [768, 4096 + 768, 5001])
def test_a_masked_update_takes_no_branch_for_each_element(device, launched, length):
    x, out = torch.randn(length, device=device).half(), torch.zeros(1, device=device)
    x[::7] = -10
    kernel = launched(lambda: summed_powers[(1,)](x, out, length))
    torch.testing.assert_close(out[0], torch.where(x < -9, 1.0, x.float().exp()).sum())
    nodes = [node for stmt in ir.walk(kernel.kernel.body) for node in ir.nodes(*ir.expressions(stmt))]
    arms = [arm for node in nodes if isinstance(node, ir.Apply) and node.op == "select" for arm in node.args[1:]]
    assert not any(isinstance(node, ir.Apply) and node.op == "exp" for node in ir.nodes(*arms))
    assert ("without the masks" in kernel.remarks) == (length > 1024)


@triton.jit
def merged(mean, count, other_mean, other_count):
    total = count + other_count
    return mean + (other_mean - mean) * tl.where(total == 0, 0.0, other_count / total), total


@triton.jit
def running_mean(x, out, LENGTH: tl.constexpr, SKIPS: tl.constexpr):
    at, mean, count = tl.arange(0, 2048), tl.zeros((2048,), tl.float32), tl.zeros((2048,), tl.float32)
    for start in range(0, LENGTH, 2048):
        counts = start + at < LENGTH
        values = tl.load(x + start + at, counts, 0.0)
        counts = counts & (values > 0) if SKIPS else counts
        more = count + 1
        mean, count = tl.where(counts, mean + (values - mean) / more, mean), tl.where(counts, more, count)
    mean, count = tl.reduce((mean, count), 0, merged)
    tl.store(out + at, tl.where(at % 2 == 0, mean, count))


@pytest.mark.parametrize(("length", "skips"), [(8192, False), (7000, False), (7000, True)])
def test_counts_that_are_all_alike_are_one_scalar(device, launched, length, skips):
    x, out = torch.randn(length, device=device) + 1, torch.zeros(1024, 2, device=device)
    kernel = launched(lambda: running_mean[(1,)](x, out, length, skips, num_warps=16))
    counted = x[x > 0] if skips else x
    torch.testing.assert_close(out[0].tolist(), [counted.mean().item(), float(len(counted))], rtol=1e-5, atol=0)
    assert torch.equal(out, out[:1].expand(1024, 2))  # all threads have the same bits
    scalars = [buffer for buffer in ir.buffers(kernel.planned.body) if buffer.name == "count" and not buffer.shape]
    assert bool(scalars) != skips


@triton.jit
def looked_up(ids, table, out):
    at = tl.program_id(0) % 1024 * 1024 + tl.arange(0, 1024)
    tl.store(out + at, tl.load(table + tl.load(ids + at // 96) * 96 + at % 96))


def test_rows_that_a_table_names_are_loaded_in_vectors_from_a_flat_index(device, launched):
    ids, table = torch.randint(50, (32,), device=device), torch.randn(50, 96, device=device).half()
    out = torch.zeros(32, 96, device=device).half()
    kernel = launched(lambda: looked_up[(3,)](ids, table, out))
    assert torch.equal(out, table[ids])
    assert kernel.vector_bytes["table"] == {16}


@triton.jit
def by_channel(x, a, b, c, d, out, CHANNELS: tl.constexpr):
    at = tl.program_id(0) % 1024 * 1024 + tl.arange(0, 1024)
    own = at % CHANNELS
    tl.store(out + at, (tl.load(x + at) - tl.load(a + own)) * tl.load(b + own) * tl.load(c + own) + tl.load(d + own))


@pytest.mark.parametrize(("channels", "vector"), [(256, 8), (96, 16)])
def test_a_thread_keeps_to_a_few_channels_where_they_recur_in_its_tile(device, launched, channels, vector):
    x, out = (torch.randint(9, (3072 // channels, channels), device=device).half() for _ in range(2))
    a, b, c, d = (torch.randint(9, (channels,), device=device).float() for _ in range(4))
    kernel = launched(lambda: by_channel[(3,)](x, a, b, c, d, out, channels))
    assert torch.equal(out.float(), (x - a) * b * c + d)
    assert kernel.vector_bytes["x"] == {vector}


@triton.jit
def turned(x, out, SIDE: tl.constexpr):
    i, j = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[:, None], tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    tl.store(out + j * 128 + i, tl.load(x + i * 128 + j))


@pytest.mark.parametrize(
    ("dtype", "side", "threads"), [(torch.half, 32, 32), (torch.half, 64, 128), (torch.float32, 32, 128)]
)
def test_a_transposition_has_vectors_on_both_sides(device, launched, dtype, side, threads):
    x, out = (torch.randn(128, 128, device=device).to(dtype) for _ in range(2))
    kernel = launched(lambda: turned[(128 // side, 128 // side)](x, out, side))
    assert torch.equal(out, x.T)
    assert kernel.kernel.threads == threads
    assert min(kernel.vector_bytes["x"] | kernel.vector_bytes["out"]) >= 8


def decays(filled):
    @T.prim_func
    def kernel(g: T.Tensor((64,), "float32"), out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            held = T.alloc_shared((64,), "float32")
            T.copy(g[:filled], held[:filled])
            for i, j in T.Parallel(64, 64):
                out[i, j] = T.if_then_else((j <= i) & (i < filled), held[i] - held[j], 0)

    return kernel


@pytest.mark.parametrize("filled", [64, 40])
def test_a_shared_vector_is_read_past_a_mask_only_if_all_of_it_has_values(device, launched, filled):
    g, out = torch.randn(64, device=device), torch.ones(64, 64, device=device)
    kernel = launched(lambda: tilelang.compile(decays(filled))(g, out))
    assert torch.equal(out, (g[:, None] - g).tril() * (torch.arange(64, device=device) < filled)[:, None])
    assert bool(kernel.calls("vote")) == (filled < 64)


def test_what_a_choice_has_loaded_for_its_test_is_not_loaded_again(device, launched):
    @T.prim_func
    def floored(x: T.Tensor((1024,), "float32"), out: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                out[i] = T.if_then_else(x[i] < 0, 1, x[i])

    x, out = torch.randn(1024, device=device), torch.zeros(1024, device=device)
    kernel = launched(lambda: tilelang.compile(floored)(x, out))
    assert torch.equal(out, torch.where(x < 0, 1, x))
    assert sum(call.args[1].buffer.name == "x" for call in kernel.calls("move")) == 1
