"""Each transformation: that it fires, that a near twin is left alone, that it can be turned off, and the values."""

import re

import pytest
import torch

import tegula.tilelang.language as T
from tegula import CompileError, compiler
from tegula.assumptions import VERDICTS
from tegula.hardware.devices import Target
from tegula.runtime import Launcher, Options

pytestmark = pytest.mark.targets("cuda", "emulator")
TILE = 64


@pytest.fixture(autouse=True)
def ambitious(prefer):
    """These tests are of the transformations, and not of what the cost model makes of such small kernels."""
    prefer(feeds=True, gathers=False, persistent=True, is_rotated=True, staging_slots=True)


def whole(*shape, dtype=torch.float16, seed=0):
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def run(kernel, device, *args, **options):
    """Launch a kernel. Gives its last argument afterwards, and the choices that the compiler remarked on."""
    args = [arg.to(device) if isinstance(arg, torch.Tensor) else arg for arg in args]
    launcher = Launcher(kernel.program, Options(**options))
    launcher(*args)
    remarks = launcher.compiled(*args)[0].remarks
    return args[-1].cpu(), " | ".join(
        remark.text for remark in remarks if not remark.missed and remark.code not in VERDICTS
    )


def chain(causal=False, feedback=False, fixed_trips=None):
    """Two chained products with arithmetic in between, over a number of trips that may be known only at launch."""
    rows, keys = T.dynamic("rows"), T.dynamic("keys")

    @T.prim_func
    def kernel(
        trips: T.int32,
        q: T.Tensor((rows, TILE), "float16"),
        k: T.Tensor((keys, TILE), "float16"),
        v: T.Tensor((keys, TILE), "float16"),
        out: T.Tensor((rows, TILE), "float32"),
    ):
        with T.Kernel(T.ceildiv(rows, TILE), threads=128) as block:
            q_tile, k_tile, v_tile = (T.alloc_shared((TILE, TILE), "float16") for _ in range(3))
            scores, total = (T.alloc_fragment((TILE, TILE), "float32") for _ in range(2))
            peak = T.alloc_fragment((TILE,), "float32")
            weights = T.alloc_fragment((TILE, TILE), "float16")
            T.copy(q[block * TILE, 0], q_tile)
            T.fill(total, 1)
            for step in T.Pipelined(T.min(trips, block + 1) if causal else fixed_trips or trips, num_stages=2):
                T.copy(k[step * TILE, 0], k_tile)
                for i, j in T.Parallel(TILE, TILE):
                    scores[i, j] = T.min(total[i, j], 1) if feedback else 0
                T.gemm(q_tile, k_tile, scores, transpose_B=True)
                if causal:
                    for i, j in T.Parallel(TILE, TILE):
                        scores[i, j] = T.if_then_else(block * TILE + i >= step * TILE + j, scores[i, j], 0)
                T.reduce_max(scores, peak, dim=1)
                for i, j in T.Parallel(TILE, TILE):
                    weights[i, j] = T.max(scores[i, j] - peak[i], -50)
                    total[i, j] -= peak[i]
                T.copy(v[step * TILE, 0], v_tile)
                T.gemm(weights, v_tile, total)
            T.copy(total, out[block * TILE, 0])

    return kernel


def check_chain(device, trips, causal=False, feedback=False, fixed=False, **options):
    q, k, v = whole(11 * TILE - 5, TILE), whole(7 * TILE, TILE, seed=1), whole(7 * TILE, TILE, seed=2)
    got, choices = run(
        chain(causal, feedback, trips if fixed else None), device, trips, q, k, v, torch.zeros(q.shape), **options
    )
    want, row = torch.ones(q.shape), torch.arange(len(q))[:, None]
    for step in range(trips):
        keys = slice(step * TILE, (step + 1) * TILE)
        scores = q.float() @ k[keys].float().T + (want.clamp(max=1) if feedback else 0)
        scores *= (row >= torch.arange(len(k))[keys]) | (not causal)
        peak = scores.amax(1, keepdim=True)
        want += ((scores - peak).clamp(min=-50) @ v[keys].float() - peak) * ((row // TILE >= step) | (not causal))
    assert torch.equal(got, want)
    return choices


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("trips", [0, 1, 2, 7])
def test_a_chain_is_rotated_and_persistent_at_any_trip_count(device, trips, causal):
    choices = check_chain(device, trips, causal)
    assert all(word in choices for word in ("producer", "rotated", "persistent", "stored by TMA"))
    assert ("without the masks" in choices) == causal


@pytest.mark.parametrize(
    ("switch", "word"),
    [
        ("rotate", "rotated"),
        ("peel", "masks"),
        ("persist", "persistent"),
        ("tma", "TMA"),
        ("wgmma", "wgmma"),
        ("producer", "producer"),
    ],
)
def test_each_step_can_be_turned_off(device, switch, word):
    assert word not in check_chain(device, 5, causal=True, **{switch: False})


@pytest.mark.parametrize(("trips", "persist"), [(2, True), (4, True), (4, False)])
def test_a_chain_with_a_constant_trip_count(device, trips, persist):
    assert "rotated" in check_chain(device, trips, fixed=True, persist=persist)


@pytest.mark.parametrize("persist", [False, True])
def test_a_resident_block_loads_its_next_tile_into_a_spare_slot(device, persist):
    first_load = check_chain(device, 3, persist=persist).partition("loaded by TMA")[2].partition("|")[0]
    assert ("ring of 2 slots" in first_load) == persist


def test_a_first_product_that_needs_the_last_is_not_rotated(device):
    choices = check_chain(device, 3, feedback=True)
    assert "producer" in choices
    assert "rotated" not in choices


@pytest.mark.targets("cuda", "cuda:sm_80", "emulator", "emulator:sm_80")
@pytest.mark.parametrize("trips", [0, 1, 2, 7])
def test_cp_async_pipeline_at_any_trip_count(device, trips):
    assert "cp.async" in check_chain(device, trips, causal=True, tma=False)


def products(tile=(TILE, TILE, TILE), threads=128, counted=False, stages=3):
    m, n, k = T.dynamic("m"), T.dynamic("n"), T.dynamic("k")
    tile_m, tile_n, tile_k = tile

    @T.prim_func
    def kernel(
        trips: T.Tensor((1,), "int32"),
        a: T.Tensor((m, k), "float16"),
        b: T.Tensor((k, n), "float16"),
        c: T.Tensor((m, n), "float16"),
    ):
        with T.Kernel(T.ceildiv(n, tile_n), T.ceildiv(m, tile_m), threads=threads) as (col, row):
            left = T.alloc_shared((tile_m, tile_k), "float16")
            right = T.alloc_shared((tile_k, tile_n), "float16")
            total = T.alloc_fragment((tile_m, tile_n), "float32")
            T.clear(total)
            for step in T.Pipelined(trips[0] if counted else T.ceildiv(k, tile_k), num_stages=stages):
                T.copy(a[row * tile_m, step * tile_k], left)
                T.copy(b[step * tile_k, col * tile_n], right)
                T.gemm(left, right, total)
            T.copy(total, c[row * tile_m, col * tile_n])

    return kernel


def check_products(kernel, device, m, n, k, shift=0, **options):
    a, b = whole(m * k + shift).to(device)[shift:].view(m, k), whole(k, n)
    trips = torch.tensor([-(-k // TILE)], dtype=torch.int32)
    got, choices = run(kernel, device, trips, a, b, torch.full((m, n), 9.0).half(), **options)
    assert torch.equal(got.float(), a.cpu().float() @ b.float())
    return choices


def test_one_trip_count_from_memory_for_all_tiles_needs_no_rounds(device):
    choices = check_products(products(counted=True), device, 200, 328, 136)
    assert "persistent" in choices and "in rounds" not in choices


@pytest.mark.parametrize(("n", "k", "shift"), [(72, 68, 0), (70, 72, 0), (72, 72, 1), (72, 0, 0)])
def test_tensors_that_do_not_suit_tma_get_another_variant(device, n, k, shift):
    assert check_products(products(), device, 72, n, k, shift).count("loaded by TMA") < 2


def test_a_stage_count_that_does_not_fit_is_only_a_hint(device):
    assert "ring of 4 slots" in check_products(products((128, 256, 64), 256, stages=9), device, 136, 264, 328)


def test_tiles_that_fit_in_no_schedule_are_refused_with_a_table(target):
    with pytest.raises(CompileError, match=r"(?s)test_schedules.py:\d+.*shared memory.*right"):
        Launcher(products((128, 256, 512), 256).program).compiled()


def test_a_load_does_not_run_ahead_of_a_store_that_may_feed_it(device):
    """Each trip writes the block of `c` after the one that it read from `a`."""

    @T.prim_func
    def kernel(
        a: T.Tensor((5 * TILE, TILE), "float16"),
        b: T.Tensor((TILE, TILE), "float16"),
        c: T.Tensor((5 * TILE, TILE), "float16"),
    ):
        with T.Kernel(1, threads=128):
            left, right = (T.alloc_shared((TILE, TILE), "float16") for _ in range(2))
            total = T.alloc_fragment((TILE, TILE), "float32")
            T.copy(b, right)
            for step in T.Pipelined(4, num_stages=3):
                T.copy(a[step * TILE, 0], left)
                T.gemm(left, right, total, clear_accum=True)
                T.copy(total, c[(step + 1) * TILE, 0])
                T.sync_threads()

    a, turn = whole(5 * TILE, TILE), torch.eye(TILE).roll(1, 1).half()
    got, choices = run(kernel, device, a, turn, torch.zeros_like(a))
    assert "producer" in choices
    assert torch.equal(got[TILE:], a[:-TILE].roll(1, 1))

    both = a.clone().to(device)
    got, choices = run(kernel, device, both, turn, both)
    assert "producer" not in choices
    assert torch.equal(got, torch.cat([a[:TILE].roll(step, 1) for step in range(5)]))


def test_a_block_may_return_before_its_loop(device):
    @T.prim_func
    def kernel(a: T.Tensor((3 * TILE, 2 * TILE), "float16"), c: T.Tensor((3 * TILE, TILE), "float32")):
        with T.Kernel(3, threads=128) as block:
            tile = T.alloc_shared((TILE, TILE), "float16")
            total = T.alloc_fragment((TILE, TILE), "float32")
            if block == 1:
                T.thread_return()
            T.clear(total)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(a[block * TILE, step * TILE], tile)
                T.gemm(tile, tile, total, transpose_B=True)
            T.copy(total, c[block * TILE, 0])

    a = whole(3 * TILE, 2 * TILE)
    got, choices = run(kernel, device, a, torch.full((3 * TILE, TILE), 7.0))
    want = torch.cat([rows @ rows.T for rows in a.float().split(TILE)])
    want[TILE : 2 * TILE] = 7
    assert "producer" in choices
    assert torch.equal(got, want)


@pytest.mark.parametrize("trips", [0, 1, 2, 5])
@pytest.mark.parametrize("reused", [False, True])
def test_a_computed_operand_alternates_between_two_slots(device, prefer, trips, reused):
    prefer(alternates=True)

    @T.prim_func
    def kernel(
        count: T.int32,
        a: T.Tensor((12 * TILE, 5 * TILE), "float16"),
        b: T.Tensor((5 * TILE, TILE), "int8"),
        c: T.Tensor((12 * TILE, TILE), "float32"),
    ):
        with T.Kernel(6, threads=256) as block:
            left = T.alloc_shared((2 * TILE, TILE), "float16")
            narrow, right = T.alloc_shared((TILE, TILE), "int8"), T.alloc_shared((TILE, TILE), "float16")
            total = T.alloc_fragment((2 * TILE, TILE), "float32")
            T.clear(total)
            for step in T.Pipelined(count, num_stages=2):
                T.copy(a[block * 2 * TILE, step * TILE], left)
                T.copy(b[step * TILE, 0], narrow)
                for i, j in T.Parallel(TILE, TILE):
                    right[i, j] = narrow[i, j] * 2
                T.gemm(left, right, total)
                if reused:
                    for i, j in T.Parallel(2 * TILE, TILE):
                        total[i, j] += right[0, j]
            T.copy(total, c[block * 2 * TILE, 0])

    a, b = whole(12 * TILE, 5 * TILE), whole(5 * TILE, TILE, dtype=torch.int8)
    got, choices = run(kernel, device, trips, a, b, torch.ones(12 * TILE, TILE))
    right = 2.0 * b[: trips * TILE]
    assert torch.equal(got, a[:, : trips * TILE].float() @ right + reused * right[::TILE].sum(0))
    assert ("take turns" in choices) != reused


@pytest.mark.parametrize("k", [8, 72, 136, 456])
def test_a_lone_product_runs_into_the_next_trip_without_a_producer(device, k):
    assert re.search(
        "cp.async, in [3-9] stages", check_products(products((128, 64, 64), 256), device, 136, 72, k, tma=False)
    )


@pytest.mark.parametrize(("m", "multicast"), [(4, True), (4, False), (5, True), (1, True)])
def test_neighbouring_blocks_share_loads_whether_or_not_the_tiles_pair_up(device, prefer, m, multicast):
    prefer(paired=True)
    kernel = products((128, 256, 16), 256)
    choices = check_products(kernel, device, m * 128 - 120, 2 * 256 + 8, 136, multicast=multicast)
    assert ("multicast" in choices) == multicast


def test_the_environment_turns_steps_off(device, monkeypatch):
    monkeypatch.setenv("TEGULA_DISABLE", "persist,rotate")
    choices = check_chain(device, 2)
    assert ("producer" in choices, "persistent" in choices, "rotated" in choices) == (True, False, False)
    monkeypatch.setenv("TEGULA_DISABLE", "speed")
    with pytest.raises(ValueError, match="not speed"):
        check_chain(device, 2)


@pytest.mark.parametrize("producer", [True, False])
@pytest.mark.parametrize("first", [0, 1, 5])
def test_loops_in_a_row_share_their_rings(device, first, producer):
    @T.prim_func
    def kernel(split: T.int32, a: T.Tensor((TILE, 7 * TILE), "float16"), c: T.Tensor((TILE, TILE), "float32")):
        with T.Kernel(1, threads=128):
            early, late = (T.alloc_shared((TILE, TILE), "float16") for _ in range(2))
            total = T.alloc_fragment((TILE, TILE), "float32")
            T.clear(total)
            for step in T.Pipelined(split, num_stages=2):
                T.copy(a[0, step * TILE], early)
                T.gemm(early, early, total, transpose_B=True)
            for step in T.Pipelined(split, 7, num_stages=2):
                T.copy(a[0, step * TILE], late)
                T.gemm(late, late, total, transpose_B=True)
            T.copy(total, c)

    a, options = whole(TILE, 7 * TILE), Options(producer=producer)
    got, _ = run(kernel, device, first, a, torch.zeros(TILE, TILE), producer=producer)
    assert torch.equal(got, a.float() @ a.float().T)
    (translation,) = compiler.translate(kernel.program, Target("cuda"), options)
    assert sum(buffer.dtype.bits == 16 for buffer in translation.planned.shared_offsets) == 1


@pytest.mark.parametrize("tile_m", [128, 256])
@pytest.mark.parametrize("tiles", [1, 2, 5, 7, 9])
def test_two_blocks_share_the_tiles_of_a_short_last_wave(device, prefer, tile_m, tiles):
    prefer(halves=True, staging_slots=True)
    choices = check_products(products((tile_m, 64, 64), 256), device, tiles * tile_m - 40, 64, 328)
    assert "two blocks share" in choices


def test_warpgroups_that_meet_stay_in_one_block(device, prefer):
    prefer(halves=True, staging_slots=False, rearranges=True)
    assert "two blocks share" not in check_products(products((128, 64, 64), 256), device, 100, 64, 328)
