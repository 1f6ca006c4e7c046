"""Tiles of pages that go by TMA, and persistent blocks for tiles whose trips the data decides."""

import pytest
import torch

import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl

from .test_schedules import run, whole

pytestmark = pytest.mark.targets("cuda", "emulator")
ROWS, WIDTH, NOWHERE = 64, 128, 2**31 - 1


@triton.jit
def summed_rows(pool, table, bounds, out, entries, PAGE: tl.constexpr):
    """Each item adds up the tiles of its rows from a first to a last."""
    item, i, j = tl.program_id(0), tl.arange(0, 64), tl.arange(0, 128)
    last, total = tl.load(bounds + item * 2 + 1), tl.zeros((64, 128), tl.float32)
    same = (i[:, None] == i[None, :]).to(tl.float16)
    for start in range(tl.load(bounds + item * 2), last, 64):
        at = start + i
        pages = tl.load(table + item * entries + at // PAGE, mask=at < last, other=0)
        tile = tl.load(pool + (pages * PAGE + at % PAGE)[:, None] * 128 + j, mask=at[:, None] < last, other=0.0)
        total = tl.dot(same, tile, total)
    tl.store(out + (item * 64 + i)[:, None] * 128 + j, total)


def check_sums(device, bounds, page, before=0):
    """The pointer is to the pool's page `before`, so the entries for those before it are negative."""
    entries = max(last for _, last in bounds) // page + 2
    pool, table = whole(entries * page, WIDTH), torch.rand(len(bounds), entries).argsort(1)
    expected = torch.zeros(len(bounds), ROWS, WIDTH)
    for own, sums, (first, last) in zip(table, expected, bounds, strict=True):
        at = torch.arange(first, last)
        sums.index_add_(0, (at - first) % ROWS, pool[own[at // page] * page + at % page].float())
        own -= before
        own[: first // page], own[-(-last // page) :] = NOWHERE, NOWHERE
    tensors = [x.to(device) for x in (pool, table.int(), torch.tensor(bounds).int(), torch.ones_like(expected))]
    compiled = summed_rows[(len(bounds),)](tensors[0][before * page :], *tensors[1:], entries, page).binary
    assert torch.equal(tensors[-1].cpu(), expected)
    return " | ".join(remark.text for remark in compiled.remarks)


@pytest.mark.parametrize(("page", "boxes"), [(4, 0), (8, 8), (16, 4), (48, 4), (256, 1)])
def test_whole_pages_go_by_tma(device, prefer, page, boxes):
    prefer(gathers=True, persistent=False)
    choices = check_sums(device, [(0, 0), (0, 5), (0, 128), (0, 531), (16, 300), (3, 300)], page, before=1)
    assert ("loaded by TMA" in choices, f"as {boxes} pages" in choices) == (boxes > 0, boxes > 1)


def test_a_page_outside_the_pool_reads_as_zeros(device, prefer):
    @T.prim_func
    def kernel(
        pool: T.Tensor((12, 16, WIDTH), "float16"),
        table: T.Tensor((12,), "int32"),
        left: T.Tensor((ROWS, ROWS), "float16"),
        out: T.Tensor((ROWS, WIDTH), "float32"),
    ):
        with T.Kernel(1, threads=128):
            factors, tile = T.alloc_shared((ROWS, ROWS), "float16"), T.alloc_shared((ROWS, WIDTH), "float16")
            total = T.alloc_fragment((ROWS, WIDTH), "float32")
            T.copy(left, factors)
            T.clear(total)
            for step in T.Pipelined(4, num_stages=2):
                for i, j in T.Parallel(ROWS, WIDTH):
                    tile[i, j] = pool[table[(step * ROWS + i) // 16], i % 16, j]
                T.gemm(factors, tile, total)
            T.copy(total, out)

    prefer(gathers=True)
    table, around = torch.tensor([3, 1, 0, 11, 5, 12, 6, 7, 2, 4, -1, 8]).int(), whole(14, 16, WIDTH).to(device)
    got, choices = run(kernel, device, around[1:13], table, torch.eye(ROWS).half(), torch.ones(ROWS, WIDTH))
    pages = torch.nn.functional.pad(around[1:13].cpu(), (0, 0, 0, 0, 0, 1))[[*table.tolist(), 0, 0, 0, 0]]
    assert torch.equal(got, pages.float().view(4, ROWS, WIDTH).sum(0)) and "as 4 pages" in choices


@pytest.mark.parametrize("waves", [0.5, 5, 5.5, 6, 7.25, 40])
def test_rounds_of_persistent_blocks_take_each_tile_once(device, prefer, waves):
    prefer(gathers=True, persistent=True, blocks=1)
    places = torch.cuda.get_device_properties(device).multi_processor_count if device == "cuda" else 4
    bounds = [(0, item * 37 % 90) for item in range(int(waves * places))]
    assert "in rounds" in check_sums(device, bounds, 32)
