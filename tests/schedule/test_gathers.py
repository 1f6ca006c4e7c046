"""Loads that TMA cannot make, which a producer warpgroup gathers into the same rings."""

import pytest
import torch

import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula import compiler
from tegula.errors import KernelFault

from .test_schedules import TILE, run, whole

pytestmark = pytest.mark.targets("cuda", "emulator")
ROWS = 5 * TILE


def paged(home, spelling):
    """Two chained products over rows that a table names, up to a length that lies in memory."""

    @T.prim_func
    def kernel(
        lengths: T.Tensor((4,), "int32"),
        table: T.Tensor((4, ROWS), "int32"),
        q: T.Tensor((4 * TILE, TILE), "float16"),
        pool: T.Tensor((ROWS, TILE), "float16"),
        v: T.Tensor((ROWS, TILE), "float16"),
        out: T.Tensor((4 * TILE, TILE), "float32"),
    ):
        with T.Kernel(4, threads=128) as block:
            q_tile, k_tile, v_tile = (T.alloc_shared((TILE, TILE), "float16") for _ in range(3))
            scores, total = (T.alloc_fragment((TILE, TILE), "float32") for _ in range(2))
            weights = T.alloc_fragment((TILE, TILE), "float16")
            rows = getattr(T, f"alloc_{home or 'fragment'}")((TILE,), "int32")
            T.copy(q[block * TILE, 0], q_tile)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(lengths[block], TILE), num_stages=2):
                if home:
                    T.copy(table[block, step * TILE : (step + 1) * TILE], rows)
                for i, j in T.Parallel(TILE, TILE):
                    row = rows[i] if home else table[block, step * TILE + i]
                    is_live = step * TILE + i < lengths[block]
                    if spelling == "select":
                        k_tile[i, j] = T.if_then_else(is_live, pool[row, j], 0)
                    elif spelling == "named":
                        value = pool[row, j]
                        k_tile[i, j] = T.if_then_else(not is_live, 0, value)
                    elif is_live:
                        k_tile[i, j] = pool[row, j]
                    else:
                        k_tile[i, j] = 0
                T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(TILE, TILE):
                    weights[i, j] = T.max(scores[i, j], -1)
                T.copy(v[step * TILE, 0], v_tile)
                T.gemm(weights, v_tile, total)
            T.copy(total, out[block * TILE, 0])

    return kernel


@pytest.mark.parametrize(("home", "spelling"), [("", "named"), ("fragment", "branch"), ("shared", "select")])
def test_a_gather_keeps_the_producer_tma_and_rotation(device, prefer, home, spelling):
    prefer(gathers=True, is_rotated=True)
    lengths, order = torch.tensor([0, 1, 2 * TILE, ROWS - 9]).int(), torch.randperm(ROWS)
    table = torch.where(torch.arange(ROWS) < lengths[:, None], order, -(2**31)).int()
    q, pool, v = whole(4 * TILE, TILE), whole(ROWS, TILE, seed=1), whole(ROWS, TILE, seed=2)
    pool[order[ROWS - 9 :]] = torch.nan
    got, choices = run(paged(home, spelling), device, lengths, table, q, pool, v, torch.ones(4 * TILE, TILE))
    for block, length in enumerate(lengths.tolist()):
        scores = q.float().split(TILE)[block] @ pool[order[:length]].float().T
        assert torch.equal(got.split(TILE)[block], scores.clamp(min=-1) @ v[:length].float())
    assert all(word in choices for word in ("gathered by cp.async", "loaded by TMA", "rotated"))
    assert "tg_cp_async_16(&" in compiler.source(paged(home, spelling).program, "cuda:sm_90")


@pytest.mark.targets("emulator")
def test_the_emulator_reports_a_wild_index_at_the_loads_line(device, prefer):
    @triton.jit
    def routed(x, order, out, depth):
        i = tl.arange(0, 64)
        rows, total = tl.load(order + i), tl.zeros((64, 64), tl.float32)
        for start in range(0, depth, 64):
            tile = tl.load(x + rows[:, None] * depth + start + i[None, :])
            total = tl.dot(tile, tile.T, total)
        tl.store(out + i[:, None] * 64 + i[None, :], total)

    prefer(gathers=True)
    order = torch.arange(1, 65, dtype=torch.int32)
    with pytest.raises(KernelFault, match=r"(?s)out of bounds.*`x`.*tile = tl.load"):
        routed[(1,)](whole(64, 128).to(device), order.to(device), torch.zeros(64, 64, device=device), 128)


@triton.jit
def latent(q, pool, table, out, first, length, CARRIED: tl.constexpr):
    """One tile of indices names the rows of a wide tile and of a narrow one."""
    heads, wide, narrow, at = tl.arange(0, 16), tl.arange(0, 512), tl.arange(0, 64), tl.arange(0, 32)
    queries, extras = tl.load(q + heads[:, None] * 576 + wide), tl.load(q + heads[:, None] * 576 + 512 + narrow)
    total, rows = tl.zeros((16, 32), tl.float32), tl.load(table + at // 3)
    for start in range(first, length, 32):
        following = tl.load(table + (start + at) // 3, mask=start + at < length, other=0)
        rows = (rows + following) % 40 if CARRIED else following
        total += tl.dot(queries, tl.load(pool + rows[None, :] * 576 + wide[:, None]))
        total += tl.dot(extras, tl.load(pool + rows[None, :] * 576 + 512 + narrow[:, None]))
    tl.store(out + heads[:, None] * 32 + at, total)


@pytest.mark.parametrize("carried", [False, True])
def test_a_producers_indices_stay_out_of_the_rings(device, prefer, carried):
    prefer(gathers=True, persistent=False)
    q, pool = (torch.randint(-2, 3, (rows, 576), device=device).half() for rows in (16, 40))
    table, out = torch.randint(40, (64,), dtype=torch.int32, device=device), torch.empty(16, 32, device=device)
    compiled = latent[(1,)](q, pool, table, out, 0, 128, carried).binary
    rows = table.repeat_interleave(3)[:128].view(4, 32)
    rows = (rows.cumsum(0) + rows[0]) % 40 if carried else rows
    assert torch.equal(out, q.float() @ pool.float()[rows].sum(0).T)
    assert "gathered" in {remark.code for remark in compiled.remarks}
    assert carried or "following_exchange" not in compiled.source


def test_a_loop_whose_tiles_come_two_bytes_at_a_time_gets_no_rings(device, prefer):
    @triton.jit
    def strided(x, out, depth):
        i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
        for start in range(0, depth, 64):
            tile = tl.load(x + (i[:, None] * depth + start + i[None, :]) * 3)
            total = tl.dot(tile, tile.T, total)
        tl.store(out + i[:, None] * 64 + i[None, :], total)

    prefer(prefetches=True)
    x, out = whole(64, 192, 3).to(device), torch.zeros(64, 64, device=device)
    remarks = strided[(1,)](x, out, 192).binary.remarks
    assert torch.equal(out, x[..., 0].float() @ x[..., 0].float().T)
    assert [each.code for each in remarks if "cp.async" in each.text] == ["not-contiguous"]
