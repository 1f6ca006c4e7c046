"""Each intrinsic's model against NumPy and, where there is a GPU, bit for bit against the hardware."""

import re

import ml_dtypes
import numpy as np
import pytest

from tegula import ir
from tegula.codegen.intrinsics import INTRINSICS

pytestmark = [pytest.mark.targets("emulator", "cuda"), pytest.mark.usefixtures("target")]

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "f32": np.float32, "s32": np.int32}
TYPES |= {"s8": np.int8, "u8": np.uint8, "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
LANES = np.arange(32)
same = np.testing.assert_array_equal


def small(kind, *shape, seed=0):
    """Integers so small that every type holds them, and no order of summing their products rounds."""
    return np.random.default_rng([seed, *shape]).integers(0 if kind == "u8" else -4, 5, shape).astype(TYPES[kind])


def words(*shape):
    return np.random.default_rng(shape).integers(0, 2**32, shape, np.uint32)


def swizzled(offsets, swizzle):
    """Where the bytes at some offsets of an aligned buffer lie, under a swizzle."""
    return offsets ^ (offsets // 128 % (swizzle // 16) * 16) if swizzle else offsets


# Warps


def test_shuffles(rig):
    k, expected = rig(64), {}
    cases = [(3, 32), (5, 8), (17, 16), (35, 32)]
    for dtype in ("int8", "uint16", "float32", "int64", "float64"):
        values = (words(64).astype(np.int64) * -977).astype(dtype)
        source = k.input(f"values_{dtype}", values)
        for operand, width in cases if dtype == "float32" else cases[:1]:
            step, within, first = operand % 32, LANES % width, LANES // width * width
            for mode, lanes in {
                "idx": first + step % width,
                "up": np.where(within >= step, LANES - step, LANES),
                "down": np.where(within + step < width, LANES + step, LANES),
                "xor": np.where(LANES ^ step < first + width, LANES ^ step, LANES),
            }.items():
                got = k.call_for(source.dtype, "shuffle", k.EVERY_LANE, source[k.tid], operand, width, params=(mode,))
                k.keep(name := f"{mode}_{dtype}_{operand}", got)
                expected[name] = values.reshape(2, 32)[:, lanes].ravel()
    results = k.compare()
    for name, values in expected.items():
        same(results[name], values, name)


def test_votes_in_whole_and_half_warps(rig):
    k = rig(64)
    values = np.concatenate([LANES % 5, np.full(32, 4)]).astype(np.int32)
    value = k.input("values", values)[k.tid]
    half = ir.select(k.lane < 16, ir.Const(0xFFFF, ir.UINT32), 0xFFFF0000)
    k.keep("any", k.call_for(ir.BOOL, "vote", k.EVERY_LANE, value < 1, params=("any",)))
    k.keep("all", k.call_for(ir.BOOL, "vote", k.EVERY_LANE, value > 0, params=("all",)))
    k.keep("ballot", k.call_for(ir.UINT32, "ballot", half, value > 2) & half)
    k.keep("match", k.call_for(ir.UINT32, "match_any", k.EVERY_LANE, value))
    k.keep("elected", k.call_for(ir.BOOL, "elect"))
    results, rows, bits = k.compare(), values.reshape(2, 32), 1 << LANES
    same(results["any"], np.repeat([True, False], 32))
    same(results["all"], np.repeat([False, True], 32))
    same(results["ballot"], (((rows > 2) @ bits)[:, None] & np.where(LANES < 16, 0xFFFF, 0xFFFF0000)).ravel())
    same(results["match"], ((rows[:, :, None] == rows[:, None, :]) @ bits).ravel())
    same(results["elected"], np.tile(LANES == 0, 2))


@pytest.mark.parametrize(("dtype", "kind"), [(ir.INT32, "s32"), (ir.UINT32, "u32")])
def test_reductions_over_half_warps(rig, dtype, kind):
    k, values = rig(32), words(32).view(dtype.name)
    value, half = k.input("values", values)[k.tid], ir.select(k.lane < 16, ir.Const(0xFFFF, ir.UINT32), 0xFFFF0000)
    functions = {"add": np.add, "min": np.minimum, "max": np.maximum}
    functions |= {op: getattr(np, f"bitwise_{op}") for op in ("and", "or", "xor")}
    for op in functions:
        k.keep(op, k.call_for(dtype, "reduce_lanes", half, value, params=(op, kind)))
    results = k.compare()
    for op, function in functions.items():
        same(results[op], np.repeat(function.reduce(values.reshape(2, 16), axis=1, dtype=values.dtype), 16))


def test_lanes_that_have_exited_are_not_active(rig):
    k = rig(48)
    with k.when(ir.equal(k.tid % 3, 0)):
        k.emit(ir.Return())
    k.keep("active", k.call_for(ir.UINT32, "active_mask"))
    alive = np.arange(64) % 3 != 0
    masks = (alive & (np.arange(64) < 48)).reshape(2, 32) @ (1 << LANES)
    same(k.compare()["active"], (np.repeat(masks, 32) * alive)[:48])


def test_byte_arithmetic_and_tf32_rounding(rig):
    k, operands = rig(), words(3, 32)
    floats = np.concatenate([np.random.default_rng(0).normal(size=29), [1 + 2**-11, -1 - 2**-11, np.inf]]).astype("f")
    source = k.input("operands", operands)
    a, b, c = (source[row, k.tid] for row in range(3))
    k.keep("dot", k.call_for(ir.INT32, "dp4a", *(ir.cast(x, ir.INT32) for x in (a, b, c))))
    k.keep("permuted", k.call_for(ir.UINT32, "byte_permute", a, b, c))
    k.keep("masked", k.call_for(ir.UINT32, "and_xor", a, b, c))
    k.keep("rounded", k.call_for(ir.FLOAT32, "to_tf32", k.input("floats", floats)[k.tid]))
    results = k.compare()
    left, right = operands[:2].view(np.int8).reshape(2, 32, 4).astype(np.int32)
    same(results["dot"], (left * right).sum(1, np.int32) + operands[2].view(np.int32))
    same(results["masked"], operands[0] & operands[1] ^ operands[2])
    selectors = operands[2][:, None] >> np.arange(0, 16, 4) & 15
    chosen = np.take_along_axis(np.hstack([left, right]), selectors % 8, 1)
    same(results["permuted"].view(np.int8), np.where(selectors >= 8, chosen >> 7, chosen).ravel())
    fractions, exponents = np.frexp(floats.astype(np.float64))
    same(results["rounded"], np.ldexp(np.trunc(fractions * 2048 + np.copysign(0.5, fractions)), exponents - 11))


# Barriers


def test_block_barriers(rig):
    k = rig(96)
    tile = k.shared("tile", ir.INT32, 96)
    k.store(tile.at(k.tid), k.tid * 3)
    k.call("sync_warp", k.EVERY_LANE)
    k.keep("neighbour", tile[k.tid ^ 1])
    k.call("sync_threads")
    k.keep("mirror", tile[95 - k.tid])
    for op in ("and", "or", "count"):
        k.keep(op, ir.minimum(k.call_for(ir.INT32, f"sync_threads_{op}", k.tid < 40), 96 if op == "count" else 1))
    results, threads = k.compare(), np.arange(96)
    same(results["neighbour"], (threads ^ 1) * 3)
    same(results["mirror"], threads[::-1] * 3)
    assert [set(results[op]) for op in ("and", "or", "count")] == [{0}, {1}, {40}]


def test_a_named_barrier_hands_data_from_one_warp_to_another(rig):
    k = rig(96)
    tile = k.shared("tile", ir.INT32, 32)
    with k.when(ir.equal(k.warp, 2)):
        k.store(tile.at(k.lane), k.tid)
        k.call("barrier_arrive", 5, 64)
    with k.when(ir.equal(k.warp, 0)):
        k.call("barrier_sync", 5, 64)
        k.keep("got", tile[31 - k.lane])
    same(k.compare()["got"][:32], 95 - LANES)


def test_grid_sync(rig):
    k = rig(64, blocks=6, cooperative=True)
    slots = k.output("slots", np.int32, 3, 6)
    with k.for_("round", 3) as step:
        with k.when(ir.equal(k.tid, 63)):
            earlier = ir.select(step > 0, slots[ir.maximum(step - 1, 0), (k.bid + 1) % 6], k.bid)
            k.store(slots.at(step, k.bid), earlier + 10)
        k.call("grid_sync")
    same(k.compare()["slots"], [(np.arange(6) + step) % 6 + 10 * (step + 1) for step in range(3)])


def test_clocks_fences_and_register_counts(rig):
    k = rig(256, min_blocks=2)
    k.call("grid_dependency_wait")
    with k.if_(k.tid < 128):
        k.call("set_max_registers", params=(136, 1))
    with k.else_():
        k.call("set_max_registers", params=(40, 0))
    for name, dtype in (("clock", ir.INT64), ("global_timer", ir.UINT64)):
        start = k.call_for(dtype, name)
        with k.while_(ir.TRUE):
            k.call("nanosleep", 100)
            now = k.call_for(dtype, name)
            with k.when(now > start + 2000):
                k.emit(ir.Break())
        k.keep(name, k.call_for(dtype, name) > start + 2000)
    for reach in ("cta", "gpu", "sys"):
        k.call("memory_fence", params=(reach,))
        k.call("memory_fence", params=(reach, "acquire"))
    k.call("prefetch", k.input("line", np.zeros(32, np.int32)).base)
    k.call("grid_dependency_launch")
    results = k.compare()
    assert results["clock"].all() and results["global_timer"].all()


def test_an_mbarrier_goes_through_phases(rig):
    k = rig(64)
    tile, out = k.shared("tile", ir.INT32, 32), k.output("out", np.int32, 5, 32)
    full, empty = k.barriers(32, 32)
    with k.for_("step", 5) as step:
        with k.if_(k.tid < 32):
            k.call("mbarrier_wait", full, step % 2)
            k.store(out.at(step, k.tid), tile[31 - k.tid])
            k.call("mbarrier_arrive", empty)
        with k.else_():
            k.call("mbarrier_wait", empty, 1 - step % 2)
            k.store(tile.at(k.lane), k.lane + 100 * step)
            k.call("mbarrier_arrive", full)
    same(k.compare()["out"], LANES[::-1] + 100 * np.arange(5)[:, None])


# Copies by threads


def test_wide_accesses(rig):
    k, data = rig(), words(32, 4).view(np.uint8)
    source, tile = k.input("source", data), k.shared("tile", ir.UINT8, 32, 16)
    cases = [(1, "cg", "wt"), (2, "volatile", "volatile"), (4, "ca", "cs"), (8, "evict_first", "evict_last")]
    for size, loading, storing in [*cases, (16, "cg", "cg"), (16, "nc", "evict_first")]:
        held, out = k.allocate("held", ir.UINT8, [16]), k.output(f"out_{size}_{loading}", np.uint8, 32, 16)
        k.call("load_global", held.at(0), source.at(k.tid, 0), params=(size, loading))
        k.call("store_global", out.at(k.tid, 0), held.at(0), params=(size, storing))
    k.call("move", tile.at(k.tid, 0), source.at(k.tid, 0), params=(16,))
    k.call("zero", tile.at(k.tid, 8), params=(4,))
    k.call("move", k.output("moved", np.uint8, 32, 16).at(k.tid, 0), tile.at(k.tid, 0), params=(16,))
    results, columns = k.compare(), np.arange(16)
    for name, array in results.items():
        if name.startswith("out"):
            same(array, data * (columns < int(name.split("_")[1])), name)
    same(results["moved"], data * (columns // 4 != 2))


def test_pairs_are_rounded_and_added(rig):
    k, floats = rig(), np.random.default_rng(0).normal(size=(32, 2)).astype("f") * 50
    floats[0] = 1e6, -1e6
    source, kinds = k.input("source", floats), ("f16", "bf16", "e4m3", "e5m2")
    for kind in kinds:
        k.call("convert_pair", k.output(kind, TYPES[kind], 32, 2).at(k.tid, 0), source[k.tid, 0], source[k.tid, 1])
    sums = [("f32", 2), ("f32", 4), ("f16", 2), ("bf16", 2), ("f16", 8)]
    for kind, count in sums:
        terms = k.registers(f"terms_{kind}_{count}", small(kind, 32, count))
        k.call(
            "reduce_add",
            k.output(f"{kind}_{count}", TYPES[kind], 2, count).at(k.tid % 2, 0),
            terms.at(0),
            params=(count,),
        )
    results = k.compare()
    for kind in kinds:
        most = float(ml_dtypes.finfo(TYPES[kind]).max) if kind.startswith("e") else np.inf
        with np.errstate(over="ignore"):
            same(results[kind].astype("f"), floats.clip(-most, most).astype(TYPES[kind]).astype("f"), kind)
    for kind, count in sums:
        same(results[f"{kind}_{count}"].astype("f"), small(kind, 32, count).astype("f").reshape(16, 2, count).sum(0))


@pytest.mark.parametrize("size", [4, 8, 16])
def test_cp_async_copies_or_fills_with_zeros(rig, size):
    k, count = rig(), size // 4
    data = words(2, 32 * count)
    source, tile = k.input("source", data), k.shared("tile", ir.UINT32, 2, 32 * count)
    for group in range(2):
        places = tile.at(group, k.tid * count), source.at(group, k.tid * count)
        k.call("cp_async", *places, k.tid % 3 > 0, params=(size,))
        k.call("cp_async_commit")
    for group in range(2):
        k.call("cp_async_wait", params=(1 - group,))
        k.keep(f"last_{group}", tile[group, k.tid * count + count - 1])
    results = k.compare()
    for group in range(2):
        same(results[f"last_{group}"], data[group, count - 1 :: count] * (LANES % 3 > 0))


@pytest.mark.parametrize("noinc", [0, 1])
def test_cp_async_arrives_at_an_mbarrier(rig, noinc):
    k, data = rig(64), words(64)
    tile, (barrier,) = k.shared("tile", ir.UINT32, 64), k.barriers(64)
    k.call("cp_async", tile.at(k.tid), k.input("source", data).at(k.tid), True, params=(4,))
    k.call("cp_async_arrive", barrier, params=(noinc,))
    if not noinc:
        k.call("mbarrier_arrive", barrier)
    k.call("mbarrier_wait", barrier, 0)
    k.keep("mirror", tile[63 - k.tid])
    same(k.compare()["mirror"], data[::-1])


# The copy engine


@pytest.mark.parametrize(
    ("dtype", "shape", "box", "corner", "swizzle"),
    [
        ("uint32", (100,), (32,), (80,), 0),
        ("uint16", (40, 72), (16, 24), (-3, -8), 0),
        ("uint16", (40, 72), (16, 16), (30, 8), 32),
        ("uint8", (40, 144), (24, 64), (5, 96), 64),
        ("uint16", (3, 20, 128), (2, 8, 64), (2, 15, 32), 128),
        ("uint32", (2, 3, 2, 5, 32), (2, 2, 1, 4, 32), (0, 1, 1, 2, 0), 128),
    ],
)
def test_tma_loads_and_stores_boxes(rig, dtype, shape, box, corner, swizzle):
    k, data = rig(), words(*shape).astype(dtype)
    count = int(np.prod(box))
    source, target = k.input("source", data), k.output("target", dtype, *shape)
    tile, (barrier,) = k.shared("tile", source.dtype, count), k.barriers(1)
    inner = tuple(max(coordinate, 0) for coordinate in corner)
    with k.when(ir.equal(k.tid, 0)):
        k.call("tma_prefetch", loads := k.tensor_map(source, box, swizzle))
        k.call("mbarrier_arrive_expect", barrier, tile.nbytes)
        k.call("tma_load", tile.at(0), loads, barrier, *corner[::-1])
    k.call("mbarrier_wait", barrier, 0)
    k.copy(k.output("image", dtype, count), tile)
    with k.when(ir.equal(k.tid, 0)):
        k.call("tma_store", k.tensor_map(target, box, swizzle), tile.at(0), *inner[::-1])
        k.call("tma_store_commit")
        k.call("tma_store_wait", params=(0, 0))
    results = k.compare()

    def window(start):
        return tuple(slice(first + extent, first + 2 * extent) for first, extent in zip(start, box, strict=True))

    padding = [(extent, extent) for extent in box]
    boxed, stored = np.pad(data, padding)[window(corner)], np.pad(np.zeros_like(data), padding)
    same(results["image"][swizzled(np.arange(count) * data.itemsize, swizzle) // data.itemsize], boxed.ravel())
    stored[window(inner)] = boxed
    same(results["target"], stored[tuple(slice(extent, -extent) for extent in box)])


def test_tma_adds_a_box_to_memory(rig):
    k, data = rig(blocks=3), np.arange(256, dtype=np.float32).reshape(8, 32)
    tile, target = k.shared("tile", ir.FLOAT32, 256), k.output("target", np.float32, 6, 32)
    (barrier,) = k.barriers(1)
    with k.when(ir.equal(k.tid, 0)):
        k.call("mbarrier_arrive_expect", barrier, tile.nbytes)
        k.call("tma_load", tile.at(0), k.tensor_map(k.input("source", data), (8, 32)), barrier, 0, 0)
        k.call("mbarrier_wait", barrier, 0)
        k.call("tma_add", k.tensor_map(target, (8, 32)), tile.at(0), 0, 0)
        k.call("tma_store_commit")
        k.call("tma_store_wait", params=(0, 0))
    same(k.compare()["target"], 3 * data[:6])


@pytest.mark.parametrize("width", [21, 23])
def test_tma_clips_loads_at_the_element_and_stores_at_16_bytes(rig, width):
    k, data = rig(), words(8, 32).astype(np.uint16) | 1
    source, target = k.input("source", data), k.output("target", np.uint16, 8, 32)
    clipped, whole = k.shared("clipped", ir.UINT16, 256), k.shared("whole", ir.UINT16, 256)
    (barrier,) = k.barriers(1)
    with k.when(ir.equal(k.tid, 0)):
        k.call("mbarrier_expect", barrier, 1024)
        k.call("tma_load", clipped.at(0), k.tensor_map(source, (8, 32), shape=(8, width)), barrier, 0, 0)
        k.call("tma_load", whole.at(0), k.tensor_map(source, (8, 32)), barrier, 0, 0)
        k.call("mbarrier_arrive", barrier)
    k.call("mbarrier_wait", barrier, 0)
    k.copy(k.output("image", np.uint16, 256), clipped)
    with k.when(ir.equal(k.tid, 0)):
        k.call("tma_store", k.tensor_map(target, (8, 32), shape=(8, width)), whole.at(0), 0, 0)
        k.call("tma_store_commit")
        k.call("tma_store_wait", params=(0, 1))
    results = k.compare()
    same(results["image"].reshape(8, 32), data * (width > LANES))
    same(results["target"], data * (LANES < 24))


def test_a_cluster_shares_a_multicast_load(rig):
    k, data = rig(blocks=4, cluster=2), words(2, 64)
    tile, (full, ready) = k.shared("tile", ir.UINT32, 64), k.barriers(1, 2)
    rank = k.call_for(ir.INT32, "cluster_rank")
    with k.when(k.tid < 2):
        k.call("mbarrier_arrive_remote", ready, k.tid)
    with k.when(ir.equal(k.tid, 0)):
        k.call("mbarrier_wait", ready, 0)
        k.call("mbarrier_arrive_expect", full, 256)
        source = k.tensor_map(k.input("source", data), (1, 32))
        k.call("tma_load_multicast", tile.at(rank * 32), source, full, 3, rank * 32, k.bid // 2)
    k.call("mbarrier_wait", full, 0)
    k.call("cluster_arrive")
    k.keep("other_half", tile[(1 - rank) * 32 + k.tid])
    k.call("cluster_wait")
    same(k.compare()["other_half"], data.reshape(2, 2, 32)[:, ::-1].ravel())


# Matrices


def fragments_of_a(a):
    """Each thread's elements of some multiple of 16 rows of an A operand, in the order of its registers."""
    packed = 4 // a.itemsize
    split = a.reshape(-1, 2, 8, a.shape[1] // (4 * packed), 4, packed)  # warp, half, group, step, lane, element
    return split.transpose(0, 2, 4, 3, 1, 5).reshape(a.shape[0] * 2, -1)


def fragments_of_c(c):
    split = c.reshape(-1, 2, 8, c.shape[1] // 8, 4, 2)
    return split.transpose(0, 2, 4, 3, 1, 5).reshape(c.shape[0] * 2, -1)


@pytest.mark.parametrize("transposed", [0, 1])
def test_ldmatrix_and_stmatrix(rig, transposed):
    k, data = rig(), words(32, 8).astype(np.uint16)
    tile, rows = k.shared("tile", ir.UINT16, 256), LANES * 5 % 32
    k.copy(tile, k.input("source", data.ravel()))
    k.call("sync_warp", k.EVERY_LANE)
    for count in (1, 2, 4):
        held, stored = k.allocate("held", ir.UINT16, [2 * count]), k.shared("stored", ir.UINT16, 64 * count)
        k.call("ldmatrix", held.at(0), tile.at(k.lane * 5 % 32 * 8), params=(count, transposed))
        k.dump(f"held_{count}", held, np.uint16)
        k.call("stmatrix", stored.at(k.lane % (8 * count) * 8), held.at(0), params=(count, transposed))
        k.call("sync_warp", k.EVERY_LANE)
        k.copy(k.output(f"stored_{count}", np.uint16, 64 * count), stored)
    results = k.compare()
    for count in (1, 2, 4):
        matrices = data[rows[: 8 * count]].reshape(count, 8, 8)
        spread = (matrices.swapaxes(1, 2) if transposed else matrices).reshape(count, 32, 2)
        same(results[f"held_{count}"], spread.swapaxes(0, 1).reshape(32, -1))
        same(results[f"stored_{count}"], matrices.ravel())


@pytest.mark.parametrize(
    ("depth", "kinds"),
    [
        *[(16, "f32 f16 f16"), (16, "f16 f16 f16"), (16, "f32 bf16 bf16"), (8, "f32 f16 f16")],
        *[(8, "f32 tf32 tf32"), (4, "f32 tf32 tf32"), (32, "s32 s8 u8"), (16, "s32 u8 s8"), (32, "f32 e4m3 e5m2")],
    ],
)
def test_mma(rig, depth, kinds):
    k, (c_kind, a_kind, b_kind) = rig(), kinds.split()
    a, b, c = small(a_kind, 16, depth), small(b_kind, depth, 8, seed=1), small(c_kind, 16, 8, seed=2)
    given = a * np.float32(1 + 2**-11 + 2**-13) if a_kind == "tf32" else a  # bits that it must drop, not round
    dropped = (given.view(np.uint32) & ~np.uint32(0x1FFF)).view("f") if a_kind == "tf32" else a
    b_fragments = b.reshape(-1, 4, 4 // b.itemsize, 8).transpose(3, 1, 0, 2).reshape(32, -1)
    sums = k.registers("c", fragments_of_c(c))
    operands = k.registers("a", fragments_of_a(given)).at(0), k.registers("b", b_fragments).at(0)
    k.call("mma", sums.at(0), *operands, params=(f"m16n8k{depth}", c_kind, a_kind, b_kind))
    k.dump("d", sums, c.dtype)
    same(k.compare()["d"].astype("d"), fragments_of_c(dropped.astype("d") @ b.astype("d") + c))


def test_two_8_bit_floats_become_float16(rig):
    k, pairs = rig(), words(32) & 0xFFFFFEFE  # no NaN
    k.keep("wide", k.call_for(ir.UINT32, "widen_e4m3", k.input("pairs", pairs)[k.tid]))
    same(k.compare()["wide"].view(np.float16), pairs.astype(np.uint16).view(TYPES["e4m3"]).astype(np.float16))


@pytest.mark.parametrize("saturates", [0, 1])
def test_an_integer_mma_that_overflows(rig, saturates):
    k, limits = rig(), np.iinfo(np.int32)
    a, b = np.abs(small("s8", 16, 32)), np.ones((32, 8), np.int8)
    a[8:] *= -1
    c = np.repeat([limits.max - 3, limits.min + 3], 64).reshape(16, 8).astype(np.int32)
    sums = k.registers("c", fragments_of_c(c))
    operands = k.registers("a", fragments_of_a(a)).at(0), k.registers("b", b.reshape(32, -1)).at(0)
    k.call("mma", sums.at(0), *operands, params=("m16n8k32", "s32", "s8", "s8", saturates))
    k.dump("d", sums, c.dtype)
    exact = a.astype(np.int64) @ b + c
    assert (np.abs(exact) > limits.max).all()
    expected = exact.clip(limits.min, limits.max) if saturates else exact
    same(k.compare()["d"], fragments_of_c(expected.astype(np.int32)))


def lay_out(matrix, swizzle, transposed):
    """An operand with rows along M or N, as shared memory would hold it after loads of boxes `swizzle` bytes wide.

    Also gives its descriptor's offsets, and a function from a step along K to the element at which that starts.
    """
    stored, size, span = matrix.T if transposed else matrix, matrix.itemsize, swizzle or 16
    panels = stored.reshape(len(stored), -1, span // size).swapaxes(0, 1).ravel()
    image = np.empty_like(panels)
    image[swizzled(np.arange(len(panels)) * size, swizzle) // size] = panels
    panel = len(stored) * span
    if transposed:
        return image, (panel, 8 * span) if swizzle else (128, panel), lambda step: step * 16 * span // size
    return (
        image,
        (16 if swizzle else panel, 8 * span),
        lambda step: (step * 32 // span * panel + step * 32 % span) // size,
    )


@pytest.mark.parametrize(
    ("columns", "kinds", "swizzle", "a_from", "transposed_b"),
    [
        *[(128, "f32 bf16 bf16", swizzle, "k", 0) for swizzle in (0, 32, 64, 128)],
        *[(128, "f32 f16 f16", swizzle, "m", 1) for swizzle in (0, 32, 64, 128)],
        *[(256, "f32 bf16 bf16", 128, "registers", 1), (24, "f16 f16 f16", 64, "registers", 0)],
        *[(40, "f32 tf32 tf32", 128, "k", 0), (8, "f32 tf32 tf32", 32, "registers", 0)],
        *[(48, "s32 s8 u8", 128, "k", 0), (16, "s32 s8 s8", 64, "registers", 0), (32, "f32 e4m3 e5m2", 128, "k", 0)],
    ],
)
def test_wgmma(rig, columns, kinds, swizzle, a_from, transposed_b):
    k, kinds, steps = rig(128), kinds.split(), 4
    depth = steps * 32 // np.dtype(TYPES[kinds[1]]).itemsize
    a, b = small(kinds[1], 64, depth), small(kinds[2], columns, depth, seed=1)

    def describe(name, matrix, transposed):
        image, offsets, start = lay_out(matrix, swizzle, transposed)
        source = k.input(f"{name}_in", image)
        k.copy(tile := k.shared(name, source.dtype, len(image)), source)
        params = (*offsets, swizzle)
        return [k.call_for(ir.UINT64, "wgmma_descriptor", tile.at(start(step)), params=params) for step in range(steps)]

    if a_from == "registers":
        held = k.registers("a", fragments_of_a(a))
        left, name, flags = [held.at(step * held.size // steps) for step in range(steps)], "wgmma_rs", ()
    else:
        left, name, flags = describe("a", a, a_from == "m"), "wgmma_ss", (int(a_from == "m"),)
    right, sums = describe("b", b, transposed_b), k.registers("d", small(kinds[0], 128, columns // 2))
    k.call("fence_proxy_async")
    k.call("fence_proxy_async_global")
    k.call("sync_threads")
    k.call("pin", sums.at(0), params=(sums.nbytes // 4,))
    k.call("wgmma_fence")
    for step in range(steps):
        k.call(name, sums.at(0), left[step], right[step], step > 0, params=(columns, *kinds, *flags, transposed_b))
    k.call("wgmma_commit")
    k.call("wgmma_wait", params=(0,))
    k.call("pin", sums.at(0), params=(sums.nbytes // 4,))
    k.dump("product", sums, TYPES[kinds[0]])
    same(k.compare()["product"].astype("d"), fragments_of_c(a.astype("d") @ b.astype("d").T))


def test_every_intrinsic_is_run_here(request):
    named = set(re.findall(r'"(\w+)"', request.path.read_text() + request.path.with_name("conftest.py").read_text()))
    assert set(INTRINSICS) - named == {f"sync_threads_{op}" for op in ("and", "or", "count")}
