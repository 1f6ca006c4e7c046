"""Region recovery on real kernels: what becomes a copy, what must stay a gather, and that both are right."""

import pytest
import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula import ir

pytestmark = pytest.mark.targets("cpu")


def banded_gemm(a, b, c, m, n, k, TILE: tl.constexpr):
    tiles_n = tl.cdiv(n, TILE)
    band = tl.program_id(0) // (8 * tiles_n)
    within = tl.program_id(0) % (8 * tiles_n)
    height = tl.minimum(tl.cdiv(m, TILE) - band * 8, 8)
    rows = (band * 8 + within % height) * TILE + tl.arange(0, TILE)
    cols = (within // height) * TILE + tl.arange(0, TILE)
    inner = tl.arange(0, TILE)
    a_tile = a + rows[:, None] * k + inner[None, :]
    b_tile = b + inner[:, None] * n + cols[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        live = inner < k - start
        lhs = tl.load(a_tile, mask=(rows[:, None] < m) & live[None, :], other=0.0)
        rhs = tl.load(b_tile, mask=live[:, None] & (cols[None, :] < n), other=0.0)
        total = tl.dot(lhs, rhs, total)
        a_tile += TILE
        b_tile += TILE * n
    tl.store(c + rows[:, None] * n + cols[None, :], total.to(tl.float16), (rows[:, None] < m) & (cols[None, :] < n))


def wrapping_gemm(a, b, c, m, n, k, a_row, a_col, b_row, b_col, TILE: tl.constexpr, CASE: tl.constexpr):
    tiles_m, per_band = tl.cdiv(m, TILE), 4 * tl.cdiv(n, TILE)
    first = tl.program_id(0) // per_band * 4
    height = min(tiles_m - first, 4)
    tile_m = first + tl.program_id(0) % per_band % height
    tile_n = tl.program_id(0) % per_band // height
    tl.assume(tile_m >= 0)
    tl.assume(a_row > 0)
    rows, cols, inner = tile_m * TILE + tl.arange(0, TILE), tile_n * TILE + tl.arange(0, TILE), tl.arange(0, TILE)
    clamped = tl.where(rows < m, rows, 0) if "where" in CASE else rows % m
    a_tile = a + (clamped[:, None] * a_row + inner[None, :] * a_col)
    b_tile = b + (inner[:, None] * b_row + (cols % n)[None, :] * b_col)
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(tl.cdiv(k, TILE)):
        lhs = tl.load(a_tile, mask=inner[None, :] < k - step * TILE, other=0.0)
        rhs = tl.load(b_tile, mask=inner[:, None] < k - step * TILE, other=0.0)
        total += tl.dot(lhs, rhs)
        a_tile += TILE * a_col
        b_tile += TILE * b_row
    if "summed" in CASE:
        total += tl.sum(total, 0)[None, :]
    if "turned" in CASE:
        total = total.T
    tl.store(c + n * rows[:, None] + cols[None, :], tl.maximum(total, 0), (rows[:, None] < m) & (cols[None, :] < n))


def small_integers(*shape):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).half()


def loop_kinds(result):
    (loop,) = result.all(ir.For)
    return [type(stmt).__name__ for stmt in loop.body]


@pytest.mark.parametrize(("m", "n", "k"), [(32, 32, 32), (150, 40, 70)])
def test_a_gemm_with_banded_program_ids_is_all_copies(device, optimized, m, n, k):
    a, b, c = small_integers(m, k), small_integers(k, n), torch.empty(m, n).half()
    triton.jit(banded_gemm)[(triton.cdiv(m, 16) * triton.cdiv(n, 16),)](a, b, c, m, n, k, 16)
    assert torch.equal(c.float(), a.float() @ b.float())
    (result,) = optimized
    assert loop_kinds(result) == ["Copy", "Copy", "Matmul"]
    assert [len(region.buffer.shape) for region in result.regions] == [2, 2, 2]
    assert result.suit_tensor_maps


@pytest.mark.parametrize(
    ("case", "m", "transposed", "gathers"),
    [
        ("modulo", 75, False, 0),
        ("where", 75, True, 0),
        ("modulo, summed", 64, True, 0),
        ("where, summed", 64, False, 0),
        ("modulo, summed", 75, False, 1),
        ("where, turned", 75, False, 1),
    ],
)
def test_clamped_offsets_are_copies_unless_a_result_sees_the_clamp(device, optimized, case, m, transposed, gathers):
    n, k, tiles = 48, 40, triton.cdiv(m, 16)
    a, b, c = small_integers(m, k), small_integers(n, k).T if transposed else small_integers(k, n), torch.empty(m, n)
    triton.jit(wrapping_gemm)[(tiles * 3,)](a, b, c, m, n, k, *a.stride(), *b.stride(), 16, case)
    rows = torch.arange(tiles * 16)
    total = (a[rows * (rows < m) if "where" in case else rows % m].float() @ b.float()).view(tiles, 16, 3, 16)
    total = total + total.sum(1, keepdim=True) if "summed" in case else total
    assert torch.equal(c, (total.transpose(1, 3) if "turned" in case else total).reshape(-1, n)[:m].relu())
    (result,) = optimized
    assert loop_kinds(result) == ["Parallel" if gathers else "Copy", "Copy", "Matmul"]
    assert result.regions[-2].axes == ((1, 0) if transposed else (0, 1))
    assert result.suit_tensor_maps
    assert len(result.missed) == gathers


def clamped_tiles(x, y, m, CARRIED: tl.constexpr):
    cols, tile = tl.arange(0, 8)[None, :], tl.zeros((8, 8), tl.float32)
    for step in range(tl.cdiv(m, 8)):
        rows = (tl.cdiv(m, 8) - 1 - step) * 8 + tl.arange(0, 8)[:, None]
        tile = tl.load(x + rows % m * 8 + cols) + (tile if CARRIED else 0)
        tl.store(y + rows * 8 + cols, tile, rows < m)


@pytest.mark.parametrize("carried", [False, True])
def test_a_clamp_stays_if_its_rows_reach_another_trip(device, optimized, carried):
    x, y = torch.arange(96.0).view(12, 8), torch.empty(12, 8)
    triton.jit(clamped_tiles)[(1,)](x, y, 12, carried)
    assert torch.equal(y, torch.cat([x[:8] + x[torch.arange(8, 16) % 12] * carried, x[8:]]))
    assert ["may wrap around" in text for text in optimized[0].missed] == [True] * carried


@triton.jit
def head_tile(x, start, length, strides, STYLE: tl.constexpr, TILE: tl.constexpr, DIM: tl.constexpr):
    head = x + tl.program_id(2).to(tl.int64) * strides[0] + tl.program_id(1) * strides[1]
    if STYLE == "block pointer":
        block = tl.make_block_ptr(head, (length, DIM), (strides[2], 1), (start, 0), (TILE, DIM), (1, 0))
        return tl.load(block, boundary_check=(0,))
    elif STYLE == "descriptor":
        return tl.make_tensor_descriptor(head, (length, DIM), (strides[2], 1), (TILE, DIM)).load((start, 0))
    else:
        rows = start + tl.arange(0, TILE)[:, None]
        return tl.load(head + rows * strides[2] + tl.arange(0, DIM)[None, :], rows < length, 0.0)


def attention(q, k, v, out, length, strides, STYLE: tl.constexpr, TILE: tl.constexpr, DIM: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    queries = head_tile(q, tl.program_id(0) * TILE, length, strides, STYLE, TILE, DIM)
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    mass, total = tl.zeros((TILE,), tl.float32), tl.zeros((TILE, DIM), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        scores = tl.zeros((TILE, TILE), tl.float32)
        scores += tl.dot(queries, head_tile(k, start, length, strides, STYLE, TILE, DIM).T)
        scores = tl.where(rows[:, None] >= start + tl.arange(0, TILE)[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        update = tl.dot(weights.to(tl.float16), head_tile(v, start, length, strides, STYLE, TILE, DIM))
        total = total * decay[:, None] + update
        peak = new_peak
    head = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * length * DIM
    place = head + rows[:, None] * DIM + tl.arange(0, DIM)[None, :]
    tl.store(out + place, total / mass[:, None], rows[:, None] < length)


@pytest.mark.parametrize("style", ["pointers", "block pointer", "descriptor"])
def test_attention_has_an_axis_for_each_stride_and_a_total_in_place(device, optimized, style):
    q, k, v = (small_integers(2, 40, 3, 16 + shift)[..., :16].contiguous().transpose(1, 2) / 4 for shift in range(3))
    out = torch.empty(2, 3, 40, 16)
    triton.jit(attention)[(3, 3, 2)](q, k, v, out, 40, q.stride()[:3], style, 16, 16)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=True, scale=1
    )
    torch.testing.assert_close(out, expected, atol=2e-3, rtol=0)
    (result,) = optimized
    assert [len(region.buffer.shape) for region in result.regions] == [4, 4, 4, 4]
    assert result.suit_tensor_maps
    (loop,), (first, second) = result.all(ir.For), result.all(ir.Matmul)
    assert (first.accumulate, second.accumulate) == (ir.FALSE, ir.TRUE)
    assert second.c.buffer not in ir.effects(*loop.body[loop.body.index(second) + 1 :]).touches


def window(x, y, lengths, n, shift, stride, CASE: tl.constexpr):
    i, j = tl.arange(0, 8)[:, None], tl.arange(0, 8)[None, :]
    rows = tl.program_id(0) * 8 + i + shift
    mask = (rows >= 0) & (rows < n)
    if CASE == "loaded bound":
        mask &= j < tl.load(lengths + tl.program_id(0))
    if CASE == "whole tile":
        mask &= tl.program_id(0) < 2
    if CASE == "triangle":
        mask &= j <= i
    if CASE == "every other":
        j *= 2
    tile = tl.load(x + (rows * stride + j), mask, other=-1.0)
    tl.store(y + tl.program_id(0) * 64 + i * 8 + tl.arange(0, 8)[None, :], tile)


@pytest.mark.parametrize(
    ("case", "shift", "reason"),
    [
        ("plain", 0, None),
        ("plain", -3, None),
        ("plain", 30, None),
        ("loaded bound", 2, None),
        ("whole tile", 2, None),
        ("triangle", 0, "not a rectangle"),
        ("every other", 0, "no axis is contiguous"),
    ],
)
def test_masks_become_bounds_exactly(device, optimized, case, shift, reason):
    x, y, lengths = torch.arange(20.0 * 16).view(20, 16), torch.empty(24, 8), torch.tensor([3, -2, 50]).int()
    triton.jit(window)[(3,)](x, y, lengths, 20, shift, 16, case)
    i, j = torch.arange(24)[:, None], torch.arange(8)
    masks = {"loaded bound": j < lengths[i // 8], "whole tile": i < 16, "triangle": j <= i % 8}
    mask = (i + shift >= 0) & (i + shift < 20) & masks.get(case, True)
    assert torch.equal(y, torch.where(mask, (i + shift) * 16.0 + j * (2 if case == "every other" else 1), -1))
    assert [reason in text for text in optimized[0].missed] == ([True] if reason else [])


@triton.jit
def wraps_back(x, y, stride):
    i, j = tl.arange(0, 8)[:, None], tl.arange(0, 8)[None, :]
    tl.store(y + i * 8 + j, tl.load(x + (i * stride * 4 + j)))


def test_offsets_that_wrap_in_32_bits_get_a_variant_that_wraps(device, optimized):
    x, y = torch.arange(64.0), torch.empty(8, 8)
    for stride in (2, (1 << 30) + 2):  # times four, both are 8
        wraps_back[(1,)](x, y.zero_(), stride)
        assert torch.equal(y.flatten(), x)
    assert [len(result.regions) for result in optimized] == [2, 1]
    assert "may overflow" in optimized[1].missed[0]


@pytest.mark.parametrize(("step", "copies"), [(1, 3), (2, 2)])
def test_tilelang_parallel_loops_become_copies(device, optimized, step, copies):
    @T.prim_func
    def gemm(a: T.Tensor((20, 32), "float16"), b: T.Tensor((16, 16), "float16"), c: T.Tensor((20, 16), "float32")):
        with T.Kernel(2, threads=32) as block:
            lhs, rhs = T.alloc_shared((16, 16), "float16"), T.alloc_shared((16, 16), "float16")
            total = T.alloc_fragment((16, 16), "float32")
            for i, j in T.Parallel(16, 16):
                lhs[i, j] = a[block * 16 + i, j * step]
            for i, j in T.Parallel(16, 16):
                rhs[i, j] = b[j, i]
            T.gemm(lhs, rhs, total, clear_accum=True)
            for i, j in T.Parallel(16, 16):
                c[block * 16 + i, j] = total[i, j] + 1

    a, b, c = small_integers(20, 32), small_integers(16, 16), torch.empty(20, 16)
    tilelang.compile(gemm)(a, b, c)
    assert torch.equal(c, a[:, : 16 * step : step].float() @ b.float().T + 1)
    assert len(optimized[0].regions) == copies
