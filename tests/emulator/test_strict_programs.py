"""`--strict` on kernels as people write them, in both languages, with their ordering and without."""

import re

import pytest
import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula.errors import KernelFault
from tegula.runtime import use_target

pytestmark = [pytest.mark.targets("emulator"), pytest.mark.usefixtures("target")]


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


def races_on(name):
    return pytest.raises(KernelFault, match=rf"race on element \d+ of global buffer `{name}`")


@triton.jit
def fill_tiles(out, step, TILE: tl.constexpr):
    tl.store(out + tl.program_id(0) * step + tl.arange(0, TILE), tl.program_id(0) + 1)


def test_the_report_names_both_accesses():
    fill_tiles[(2,)](zeros(256), 128, 128)
    with pytest.raises(KernelFault) as caught:
        fill_tiles[(2,)](zeros(256), 127, 128)
    line = rf"{re.escape(__file__)}:{fill_tiles.fn.__code__.co_firstlineno + 2}"
    assert re.match(
        rf"{line}: race on element 127 of global buffer `out`: thread 0 of block \(1, 0, 0\) writes it here, "
        rf"and thread 127 of block \(0, 0, 0\) writes it at {line}, with nothing to order the two\n +tl\.store",
        str(caught.value),
    )


@triton.jit
def shift(source, target, TILE: tl.constexpr):
    places = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(target + places, tl.load(source + places + 1))


def test_arguments_that_share_memory():
    values = torch.arange(257.0)
    shift[(2,)](values, torch.empty(256), 128)
    with races_on("(source|target)"):
        shift[(2,)](values, values, 128)


@triton.jit
def sum_rows_under_locks(rows, sums, locks, TAKE: tl.constexpr, GIVE: tl.constexpr, WIDTH: tl.constexpr):
    group, columns = tl.program_id(0) % 2, tl.arange(0, WIDTH)
    lock, started, total = locks + group, locks + 2 + group, sums + group * WIDTH + columns
    row = tl.load(rows + tl.program_id(0) * WIDTH + columns)
    while tl.atomic_cas(lock, 0, 1, sem=TAKE) == 1:
        pass
    if tl.load(started) == 0:
        tl.atomic_xchg(started, 1, sem="relaxed")
    else:
        row += tl.load(total)
    tl.store(total, row)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0, sem=GIVE)


@pytest.mark.parametrize("seed", ["", "1"])
def test_a_lock(monkeypatch, seed):
    monkeypatch.setenv("TEGULA_EMULATOR_SEED", seed)
    rows, sums = torch.arange(12 * 64.0).view(12, 64), torch.empty(2, 64)
    sum_rows_under_locks[(12,)](rows, sums, zeros(4), None, None, 64)
    assert sums.equal(rows.view(6, 2, 64).sum(0))
    for orders in ("relaxed", None), (None, "relaxed"):
        with races_on("(locks|sums)"):
            sum_rows_under_locks[(12,)](rows, sums, zeros(4), *orders, 64)


@triton.jit
def sum_in_the_last_block(values, parts, count, out, BY_TICKET: tl.constexpr, BLOCKS: tl.constexpr):
    tl.store(parts + tl.program_id(0), tl.sum(tl.load(values + tl.program_id(0) * 64 + tl.arange(0, 64))))
    ticket = tl.atomic_add(count, 1)
    if (ticket if BY_TICKET else tl.program_id(0)) == BLOCKS - 1:
        tl.store(out, tl.sum(tl.load(parts + tl.arange(0, BLOCKS))))


def test_the_last_block_is_not_the_one_with_the_last_number():
    values, out = torch.arange(512, dtype=torch.int32), zeros(1)
    sum_in_the_last_block[(8,)](values, zeros(8), zeros(1), out, True, 8)
    assert out == values.sum()
    with races_on("parts"):
        sum_in_the_last_block[(8,)](values, zeros(8), zeros(1), out, False, 8)


@triton.jit
def pass_on_by_tiles(data, flags, out, SEM: tl.constexpr):
    places = tl.arange(0, 256)
    if tl.program_id(0) == 0:
        tl.store(data + places, places + 1)
        tl.debug_barrier()
        tl.atomic_add(flags + places, 1, sem=SEM)
    else:
        while tl.min(tl.atomic_add(flags + places, 0, sem=SEM)) == 0:
            pass
        tl.debug_barrier()
        tl.store(out + places, tl.load(data + 255 - places))


def test_a_tile_of_atomics_orders_as_it_is_told_to():
    pass_on_by_tiles[(2,)](zeros(256), zeros(256), out := zeros(256), None)
    assert out.tolist() == list(range(256, 0, -1))
    with races_on("data"):
        pass_on_by_tiles[(2,)](zeros(256), zeros(256), out, "relaxed")


@triton.jit
def look_back_by_words(words, CACHE: tl.constexpr, WIDTH: tl.constexpr):
    own = words + (tl.program_id(0) + 1) * WIDTH + tl.arange(0, WIDTH)
    while tl.min(tl.load(own - WIDTH, volatile=True)) == 0:
        pass
    tl.store(own, tl.load(own - WIDTH, volatile=True) + 1, cache_modifier=CACHE)


@pytest.mark.parametrize(("width", "seed"), [(1, ""), (512, "1")])
def test_a_store_past_the_cache_may_be_polled(monkeypatch, width, seed):
    monkeypatch.setenv("TEGULA_EMULATOR_SEED", seed)
    (words := zeros(4, width))[0] = 1
    look_back_by_words[(3,)](sums := words.clone(), ".cg", width)
    assert sums[:, -1].tolist() == [1, 2, 3, 4]
    with races_on("words"):
        look_back_by_words[(3,)](words, "", width)


@tilelang.jit
def split_product(atomic):
    @T.prim_func
    def main(a: T.Tensor((64, 128), "float16"), b: T.Tensor((128, 64), "float16"), c: T.Tensor((64, 64), "float32")):
        with T.Kernel(2, threads=128) as part:
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(a[0, part * 64 + step * 32], left)
                T.copy(b[part * 64 + step * 32, 0], right)
                T.gemm(left, right, total)
            if atomic:
                T.atomic_add(c[0, 0], total)
            else:
                T.copy(total, c[0, 0])

    return main


def test_the_parts_of_a_split_product():
    a, b = torch.randint(-3, 4, (2, 128, 64), generator=torch.Generator().manual_seed(0)).half()
    a, c = a.T.contiguous(), zeros(64, 64, dtype=torch.float32)
    split_product(True)(a, b, c)
    assert c.equal(a.float() @ b.float())
    with races_on("c"):
        split_product(False)(a, b, c)


@tilelang.jit
def running_sums(order):
    @T.prim_func
    def main(rows: T.Tensor((8, 64), "int32"), done: T.Tensor((8,), "int32")):
        with T.Kernel(8, threads=64) as row:
            thread = T.get_thread_binding()
            if row > 0:
                while T.atomic_load(done[row - 1], memory_order=order) == 0:
                    pass
                rows[row, thread] += rows[row - 1, thread]
            T.sync_threads()
            if thread == 0:
                T.atomic_store(done[row], 1, memory_order="release")

    return main


def test_a_scan_that_looks_back():
    rows = torch.arange(512, dtype=torch.int32).view(8, 64)
    running_sums("acquire")(sums := rows.clone(), zeros(8))
    assert sums.equal(rows.cumsum(0, dtype=torch.int32))
    with races_on("rows"):
        running_sums("relaxed")(rows, zeros(8))


def test_nothing_is_reported_unless_it_is_asked_for(monkeypatch):
    monkeypatch.setenv("TEGULA_STRICT", "0")
    fill_tiles[(2,)](out := zeros(128), 0, 128)
    assert set(out.tolist()) == {2}


def test_a_launch_elsewhere_says_that_it_is_not_checked():
    with use_target("cpu"), pytest.warns(RuntimeWarning, match="TEGULA_STRICT is set, but `fill_tiles` runs on .* cpu"):
        fill_tiles[(2,)](zeros(256), 128, 128)
