"""Loops that are written another way for the producer's sake."""

import linecache

import pytest
import torch

import tegula.triton as triton
import tegula.triton.language as tl

pytestmark = pytest.mark.targets("cuda", "emulator")


def whole(device, *shape):
    return torch.randint(-2, 3, shape, device=device).float()


@triton.jit
def scaled(a, b, scales, out, first, last, STRIDE: tl.constexpr):
    at, total, weight = tl.arange(0, 64), tl.zeros((64, 64), tl.float32), 1.0
    for start in range(first, last, STRIDE):
        tile = (start + at)[:, None] * 64 + at
        total += tl.dot(tl.load(a + tile), tl.load(b + tile)) * (tl.load(scales + start) * weight)
        weight = -weight
    tl.store(out + at[:, None] * 64 + at, total)


@pytest.mark.parametrize("stride", [64, 48])
def test_two_trips_at_once_at_any_count(device, prefer, stride):
    prefer(doubles=True, orders=True)
    a, b, scales, out = whole(device, 640, 64), whole(device, 640, 64), whole(device, 640), whole(device, 64, 64)
    for first, last in [(0, 0), (0, 1), (0, 2 * stride), (0, 2 * stride + 1), (0, 570), (0, -64)]:
        compiled = scaled[(1,)](a.half(), b.half(), scales, out, first, last, stride).binary
        parts = (a[n : n + 64] @ b[n : n + 64] * scales[n] * (-1) ** (n // stride) for n in range(first, last, stride))
        assert torch.equal(out, sum(parts, torch.zeros_like(out)))
        assert last < 570 or any("two trips at once" in each.text for each in compiled.remarks if each.code == "chosen")


@triton.jit
def shifted(a, b, shifts, gains, out, first, length):
    at, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    left = tl.load(a + at[:, None] * 64 + at)
    for start in range(0, length, 64):
        rows = start + at
        right = tl.load(b + rows[:, None] * 64 + at, mask=rows[:, None] < length, other=0.0)
        shift = tl.load(shifts + first + rows, mask=rows < length, other=0.0)
        total += (tl.dot(left, tl.trans(right)) - shift[None, :]) * tl.load(gains + rows, mask=rows < length)[None, :]
    tl.store(out + at[:, None] * 64 + at, total)


@pytest.mark.parametrize("first", [0, 3])
def test_vectors_for_each_column_get_a_ring_if_tma_can_load_them(device, prefer, first):
    prefer(feeds=True)
    a, b, out = whole(device, 64, 64), whole(device, 192, 64), whole(device, 64, 64)
    shifts, gains = whole(device, 195), whole(device, 192)
    expected = (a @ b.T - shifts[first : first + 192]) * gains * (torch.arange(192, device=device) < 150)
    shifts[first + 150 :] = gains[150:] = torch.nan
    compiled = shifted[(1,)](a.half(), b.half(), shifts, gains, out, first, 150).binary
    assert torch.equal(out, expected.view(64, 3, 64).sum(1))
    assert ("ld.global" in compiled.ptx) == (first == 3)


@triton.jit
def among_equals(a, b, groups, jumps, out, count):
    """The loop carries its place along, and a mask compares a value for each row with one for each column."""
    at, total, start = tl.arange(0, 64), tl.zeros((64, 64), tl.float32), 0
    left, own = tl.load(a + at[:, None] * 64 + at), tl.load(groups + at)
    for step in range(count):
        start += tl.load(jumps + step) * 64
        right = tl.load(b + (start + at)[:, None] * 64 + at)
        same = own[:, None] == tl.load(groups + (start + at))[None, :]
        total += tl.where(same, tl.where(same, tl.dot(left, tl.trans(right)), -1.0) * 2, 0.0)
    tl.store(out + at[:, None] * 64 + at, total)


def test_a_vector_gets_a_ring_where_memory_decides_its_place(device, prefer):
    prefer(feeds=True)
    a, b, out = whole(device, 64, 64), whole(device, 384, 64), whole(device, 64, 64)
    groups, jumps = whole(device, 384).long(), torch.tensor([3, -4, 2, 0, -3], dtype=torch.int32, device=device)
    compiled = among_equals[(1,)](a.half(), b.half()[128:], groups[128:], jumps, out, 5).binary
    parts = (2 * a @ b.T * (groups[128:192, None] == groups)).view(64, 6, 64)
    assert torch.equal(out, parts[:, 2 + jumps.cumsum(0)].sum(1))
    lines = (linecache.getline(__file__, each.loc.line) for each in compiled.remarks if each.code == "tma-load")
    assert any("same = " in line for line in lines)
    assert "whole_vectors" not in compiled.source


@triton.jit
def both_ways(a, b, out, length):
    """A computed tile is one product's first operand, and its transpose another's."""
    i, j = tl.arange(0, 128), tl.arange(0, 64)
    own = tl.load(a + i[:, None] * 64 + j)
    down, across = tl.zeros((128, 64), tl.float32), tl.zeros((64, 64), tl.float32)
    for start in range(0, length, 64):
        other = tl.load(b + (start + j)[:, None] * 64 + j)
        signs = tl.clamp(tl.dot(own, other.T), -1.0, 1.0).to(tl.float16)
        down, across = tl.dot(signs, other, down), tl.dot(signs.T, own, across)
    tl.store(out + i[:, None] * 64 + j, down)
    tl.store(out + (128 + j)[:, None] * 64 + j, across)


@pytest.mark.parametrize("reordered", [False, True])
def test_an_operand_of_one_product_among_several_gets_two_slots(device, prefer, reordered):
    prefer(alternates=True, orders=reordered)
    a, b, out = whole(device, 128, 64), whole(device, 5, 64, 64), whole(device, 192, 64)
    compiled = triton.jit(both_ways.fn)[(1,)](a.half(), b.half(), out, 320, num_warps=8).binary
    signs = (a @ b.mT).clamp(-1, 1)
    assert torch.equal(out, torch.cat([(signs @ b).sum(0), (signs.mT @ a).sum(0)]))
    assert "alternated" in {remark.code for remark in compiled.remarks} and "tg_wgmma_rs_" in compiled.source
