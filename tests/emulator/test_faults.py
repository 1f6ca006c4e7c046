"""Each kind of fault is planted in a kernel, whose twin without it must run quietly.

A kernel marks the lines that the report must name with `# here` (where it starts) and `# there`.
"""

import inspect
import re
from dataclasses import replace

import numpy as np
import pytest

from tegula import ir
from tegula.errors import KernelFault

CASES = []
RAMP = np.arange(64, dtype=np.int32)


def planted(pattern, *sizes, **fields):
    """Registers a function that writes a kernel, with the fault or without it."""

    def register(write):
        CASES.append(pytest.param(write, pattern, sizes, fields, id=write.__name__))
        return write

    return register


def alone(k):
    return k.when(ir.equal(k.tid, 0))


# Bounds and alignment


@planted(r"out of bounds: thread 31 of block \(1, 0, 0\) reads element 64 of global buffer `data`, which has 64", 32, 2)
def global_read_past_the_end(k, fault):
    k.keep("out", k.input("data", RAMP)[k.bid * 32 + k.tid + fault])  # here


@planted(r"out of bounds: thread 0 of block \(0, 0, 0\) writes element -1 of global buffer `data`")
def global_write_before_the_start(k, fault):
    k.store(k.input("data", RAMP).at(k.tid - fault), 7)  # here


@planted(r"out of bounds: thread 16 .* updates element 64 of global buffer `moved`")
def atomic_through_a_computed_pointer(k, fault):
    base = k.let("base", k.input("data", RAMP).base + 4 * (32 + 16 * fault))
    moved = ir.Buffer("moved", ir.INT32, (ir.UNBOUNDED,), ir.Scope.GLOBAL, base=base - 4 * (32 + 16 * fault))
    k.emit(ir.Atomic("add", moved.at(k.tid + 32 + 16 * fault), (ir.ONE,)))  # here


@planted(r"out of bounds: thread 0 .* accesses the address 0x40, where there is no memory, through `loaded`")
def wild_pointer_from_memory(k, fault):
    k.kept_alive = np.zeros(32, np.int32)
    table = k.input("table", np.array([64 if fault else k.kept_alive.ctypes.data], np.uint64))
    loaded = ir.Buffer("loaded", ir.INT32, (ir.UNBOUNDED,), ir.Scope.GLOBAL, base=k.let("base", table[0]))
    k.store(loaded.at(k.tid), 1)  # here


@planted(r"out of bounds: thread 31 .* writes element 256 of shared buffer `tile`, which has 256")
def shared_write_into_the_next_buffer(k, fault):
    tile, _ = k.shared("tile", ir.INT32, 256), k.shared("next", ir.INT32, 256)
    k.store(tile.at(224 + k.tid + fault), 1)  # here


@planted(r"out of bounds: thread 4 .* writes element 4 of local buffer `held`, which has 4")
def local_write_past_the_end(k, fault):
    k.store(k.allocate("held", ir.INT32, [4]).at(k.tid % (4 + fault)), 1)  # here


@planted(r"out of bounds: thread 15 .* reads elements 60 to 63 of global buffer `data`, which has 62", 16)
def vector_that_ends_past_the_end(k, fault):
    data = k.input("data", RAMP[: 64 - 2 * fault])
    k.call("move", k.allocate("held", ir.INT32, [4]).at(0), data.at(k.tid * 4), params=(16,))  # here


@planted(r"misaligned access: thread 0 .* reads elements 2 to 5 of global buffer `data`, .* 8 past a multiple of 16", 8)
def misaligned_vector(k, fault):
    data = k.input("data", RAMP)
    k.call("move", k.allocate("held", ir.INT32, [4]).at(0), data.at(k.tid * 4 + 2 * fault), params=(16,))  # here


@planted(r"misaligned access: thread 0 .* reads elements 4 to 11 of shared buffer `tile`")
def misaligned_matrix_row(k, fault):
    tile, held = k.shared("tile", ir.UINT16, 128), k.allocate("held", ir.UINT16, [2])
    k.call("zero", tile.at(k.tid * 4), params=(8,))
    k.call("sync_warp", k.EVERY_LANE)
    k.call("ldmatrix", held.at(0), tile.at(k.tid % 8 * 8 + 4 * fault), params=(1, 0))  # here


# Races between threads


@planted(r"race on element \d+ of shared buffer `tile`: thread \d+ of block \(0, 0, 0\) .* and thread \d+ of", 64)
def read_without_a_barrier(k, fault):
    tile = k.shared("tile", ir.INT32, 64)
    k.store(tile.at(k.tid), k.tid)  # there
    if not fault:
        k.call("sync_threads")
    k.keep("out", tile[63 - k.tid])  # there


@planted(r"race on element \d+ of shared buffer `tile`", 64)
def overwrite_without_a_barrier(k, fault):
    tile = k.shared("tile", ir.INT32, 64)
    with k.for_("step", 2) as step:
        k.store(tile.at(k.tid), k.tid + step)  # there
        k.call("sync_threads")
        k.keep("out", tile[63 - k.tid])  # there
        if not fault:
            k.call("sync_threads")


@planted(r"race on element 0 of shared buffer `slot`: thread \d+ .* writes it here, and thread \d+ .* writes it", 64)
def different_values_to_one_place(k, fault):
    slot = k.shared("slot", ir.INT32, 1)
    k.store(slot.at(0), k.warp * fault + 5)  # here
    k.keep("out", slot[0])


@planted(r"race on element \d+ of shared buffer `tile`", 64)
def warp_barrier_between_warps(k, fault):
    tile = k.shared("tile", ir.UINT8, 64)
    k.store(tile.at(k.tid), k.tid)  # there
    k.call("sync_warp", k.EVERY_LANE)
    k.keep("out", tile[k.tid ^ (32 if fault else 1)])  # there


@planted(r"race on element \d+ of shared buffer `(first|second)`.* the same bytes as `(first|second)`", 64)
def reuse_of_memory_without_a_barrier(k, fault):
    first = k.shared("first", ir.INT32, 64)
    k.store(first.at(k.tid), k.tid)
    k.call("sync_threads")
    k.keep("out", first[63 - k.tid])  # there
    if not fault:
        k.call("sync_threads")
    k.store(k.shared("second", ir.FLOAT32, 64, over=first).at(k.tid), 1.5)  # there


@planted(r"race on element 0 of shared buffer `count`", 64)
def plain_read_among_atomics(k, fault):
    count = k.shared("count", ir.INT32, 1)
    with alone(k):
        k.store(count.at(0), 0)
    k.call("sync_threads")
    k.emit(ir.Atomic("add", count.at(0), (ir.ONE,)))  # there
    if not fault:
        k.call("sync_threads")
    k.keep("out", count[0])  # there


@planted(r"race on element 0 of shared buffer `data`", 64)
def flag_that_releases_nothing(k, fault):
    data, flag = k.shared("data", ir.INT32, 1), k.shared("flag", ir.INT32, 1)
    k.store(flag.at(0), 0)
    k.call("sync_threads")
    with k.when(ir.equal(k.tid, 63)):
        k.store(data.at(0), 9)  # there
        k.emit(ir.Atomic("store", flag.at(0), (ir.ONE,), order="relaxed" if fault else "release"))
    with k.while_(k.tid < 1):
        k.emit(ir.Atomic("load", flag.at(0), (), seen := ir.Var("seen"), order="acquire"))
        with k.when(seen > 0):
            k.keep("out", data[0])  # here
            k.emit(ir.Break())


# Values that nothing wrote


@planted(r"thread 31 of block \(0, 0, 0\) reads element 31 of shared buffer `tile`, which nothing has written")
def read_of_an_unwritten_element(k, fault):
    tile = k.shared("tile", ir.INT32, 32)
    with k.when(k.tid < 32 - fault):
        k.store(tile.at(k.tid), 1)
    k.keep("out", tile[k.tid])  # here


@planted(r"reads element \d+ of shared buffer `second`, which nothing has written")
def read_of_what_another_buffer_left(k, fault):
    first = k.shared("first", ir.INT32, 32)
    second = k.shared("second", ir.INT32, 32, over=first)
    k.store((first if fault else second).at(k.tid), 1)
    k.call("sync_threads")
    k.keep("out", second[k.tid])  # here


# Asynchronous copies


@planted(r"race on element \d+ of shared buffer `tile`: .* reads it here, and an asynchronous copy by thread \d+")
def read_of_a_copy_in_flight(k, fault):
    tile = k.shared("tile", ir.INT32, 32)
    k.call("cp_async", tile.at(k.tid), k.input("data", RAMP).at(k.tid), True, params=(4,))  # there
    k.call("cp_async_commit")
    k.call("cp_async_wait", params=(fault,))
    k.call("sync_threads")
    k.keep("out", tile[31 - k.tid])  # here


def load_tile(k, expected=256, column=0):
    tile, (barrier,) = k.shared("tile", ir.INT32, 64), k.barriers(1)
    with alone(k):
        k.call("mbarrier_arrive_expect", barrier, expected)
        k.call("tma_load", tile.at(0), k.tensor_map(k.input("data", RAMP), (64,)), barrier, column)
    return tile, barrier


@planted(r"out of bounds: a bulk copy .* lies wholly outside its tensor map, which does not start inside `data`")
def bulk_load_past_a_map_that_starts_before_its_tensor(k, fault):
    tile, (barrier,) = k.shared("tile", ir.INT32, 64), k.barriers(1)
    tensor_map = k.tensor_map(k.input("data", RAMP), (64,), shape=(128,))
    k.maps[-1] = replace(k.maps[-1], address=k.maps[-1].address - 256)
    with alone(k):
        k.call("mbarrier_arrive_expect", barrier, 256)
        k.call("tma_load", tile.at(0), tensor_map, barrier, 96 + 32 * fault)  # here
    k.call("mbarrier_wait", barrier, 0)


@planted(r"race on element \d+ of shared buffer `tile`: .* a bulk load")
def read_of_a_bulk_load_in_flight(k, fault):
    tile, barrier = load_tile(k)
    with k.when(k.tid < 32 - fault):
        k.call("mbarrier_wait", barrier, 0)
    k.keep("out", tile[k.tid])  # there


@planted(r"exits while a bulk load may still be writing shared buffer `tile`")
def exit_before_a_bulk_load_lands(k, fault):
    _, barrier = load_tile(k)
    if not fault:
        k.call("mbarrier_wait", barrier, 0)


@planted(r"misaligned access: a bulk copy by thread 0 .* starts at column 2")
def bulk_load_from_a_misaligned_column(k, fault):
    k.call("mbarrier_wait", load_tile(k, column=4 - 2 * fault)[1], 0)


@planted(r"missing proxy fence: a bulk load, issued by thread 0 .* overwrites element \d+ of shared buffer `tile`")
def refill_without_a_proxy_fence(k, fault):
    tile, barrier = load_tile(k)
    k.call("mbarrier_wait", barrier, 0)
    k.keep("out", tile[k.tid])  # there
    if not fault:
        k.call("fence_proxy_async")
    k.call("sync_threads")
    with alone(k):
        k.call("mbarrier_arrive_expect", barrier, 256)
        k.call("tma_load", tile.at(0), k.tensor_map(k.input("again", RAMP), (64,)), barrier, 0)  # here
    k.call("mbarrier_wait", barrier, 1)


def store_tile(k, fence=True):
    tile = k.shared("tile", ir.INT32, 32)
    k.store(tile.at(k.tid), k.tid)
    if fence:
        k.call("fence_proxy_async")
    k.call("sync_threads")
    with alone(k):
        k.call("tma_store", k.tensor_map(k.output("out", np.int32, 32), (32,)), tile.at(0), 0)
        k.call("tma_store_commit")
    return tile


@planted(r"missing proxy fence: a bulk store, issued by thread 0 .* reads element 0 of shared buffer `tile`")
def bulk_store_without_a_proxy_fence(k, fault):
    store_tile(k, fence=not fault)
    k.call("tma_store_wait", params=(0, 1))


@planted(r"thread 0 of block \(0, 0, 0\) exits while its bulk store may still be reading shared buffer `tile`")
def exit_before_a_bulk_store_is_read(k, fault):
    store_tile(k)
    k.call("tma_store_wait", params=(fault, 1))


@planted(r"race on element \d+ of shared buffer `tile`.* a bulk store")
def overwrite_under_a_bulk_store(k, fault):
    tile = store_tile(k)
    k.call("tma_store_wait", params=(0, 1))
    if not fault:
        k.call("sync_threads")
    k.store(tile.at(k.tid), -1)  # there


@planted(r"missing fence: thread 0 .* uses the mbarrier in element 0 of shared buffer `barrier`")
def bulk_load_on_an_unfenced_mbarrier(k, fault):
    tile, barrier = k.shared("tile", ir.INT32, 64), k.shared("barrier", ir.UINT64, 1).at(0)
    with alone(k):
        k.call("mbarrier_init", barrier, 1)  # there
        if not fault:
            k.call("fence_barrier_init")
        k.call("mbarrier_arrive_expect", barrier, 256)
        k.call("tma_load", tile.at(0), k.tensor_map(k.input("data", RAMP), (64,)), barrier, 0)  # here
        k.call("mbarrier_wait", barrier, 0)


@planted(r"(may exit before thread 0 of block \(\d, 0, 0\) arrives|which has exited)", 32, 2, cluster=2)
def arrival_at_a_block_that_may_be_gone(k, fault):
    (barrier,) = k.barriers(1)
    with alone(k):
        k.call("mbarrier_arrive_remote", barrier, 1 - k.bid)  # here
    if not fault:
        k.call("cluster_sync")


# Warpgroup products


def operands(k, proxy_fence=True):
    """A 64 by 16 tile of ones that serves as both operands, and accumulators for its product."""
    tile, sums = k.shared("tile", ir.FLOAT16, 1024), k.allocate("sums", ir.FLOAT32, [32])
    with k.for_("i", 8) as i:
        k.store(tile.at(k.tid * 8 + i), 1)
    if proxy_fence:
        k.call("fence_proxy_async")
    k.call("sync_threads")
    return tile, sums


def multiply(k, tile, sums, stride=256):
    descriptor = k.call_for(ir.UINT64, "wgmma_descriptor", tile.at(0), params=(16, stride, 32))
    k.call("wgmma_ss", sums.at(0), descriptor, descriptor, False, params=(64, "f32", "f16", "f16", 0, 0))
    k.call("wgmma_commit")


@planted(r"race on the registers of `sums`: thread \d+ .* reads them while the product issued at", 128)
def read_of_accumulators_in_flight(k, fault):
    tile, sums = operands(k)
    k.call("wgmma_fence")
    multiply(k, tile, sums)
    k.call("wgmma_wait", params=(fault,))
    k.keep("out", sums[0])  # here


@planted(r"missing fence: thread \d+ .* issues a product on `sums`, whose registers it accessed at", 128)
def product_without_a_fence(k, fault):
    tile, sums = operands(k)
    k.call("wgmma_fence")
    k.store(sums.at(3), 0)  # there
    if not fault:
        k.call("wgmma_fence")
    multiply(k, tile, sums)


@planted(r"missing proxy fence: a product of warpgroup 0, .* reads element 0 of shared buffer `tile`", 128)
def product_without_a_proxy_fence(k, fault):
    tile, sums = operands(k, proxy_fence=not fault)
    k.call("wgmma_fence")
    multiply(k, tile, sums)


@planted(r"race on element \d+ of shared buffer `tile`: .* writes it here, and a product of warpgroup 0 reads", 128)
def overwrite_under_a_product(k, fault):
    tile, sums = operands(k)
    k.call("wgmma_fence")
    multiply(k, tile, sums)
    k.call("wgmma_wait", params=(fault,))
    k.call("sync_threads")
    k.store(tile.at(k.tid), 2)  # here


@planted(r"out of bounds: a product issued by thread 0 .* reads element 1024 of shared buffer `tile`", 128)
def descriptor_that_strides_too_far(k, fault):
    tile, sums = operands(k)
    k.call("wgmma_fence")
    multiply(k, tile, sums, stride=256 << fault)


# Deadlocks and assertions


@planted(
    r"deadlock.*\n  threads 0-63 of block \(0, 0, 0\): .* waiting for .* named barrier.*\n  threads 64-95 .* exited", 96
)
def named_barrier_that_too_few_reach(k, fault):
    with k.when(k.tid < 64):
        k.call("barrier_sync", 1, 64 + 32 * fault)  # here


@planted(r"threads 0-15 .* waiting for other lanes to reach a shuffle.*\n  threads 16-31 .* the rest of the block")
def shuffle_that_half_a_warp_skips(k, fault):
    with k.when(k.tid < 16):
        lanes = ir.Const(-1 if fault else 0xFFFF, ir.UINT32)
        k.call_for(ir.INT32, "shuffle", lanes, k.tid, 1, 32, params=("xor",))  # here
    k.call("sync_threads")  # there


@planted(r"threads 0-31 .* the mbarrier in element 0 of shared buffer `barriers`, .* 0 of its 1 arrivals and 16 bytes")
def mbarrier_that_expects_too_much(k, fault):
    k.call("mbarrier_wait", load_tile(k, expected=256 + 16 * fault)[1], 0)  # here


@planted(r"deadlock.*\n  thread 0 of block \(0, 0, 0\): .* waiting for a value in memory to change", 32, 3)
def spin_on_a_flag_that_nobody_sets(k, fault):
    flags = k.output("flags", np.int32, 2)
    with k.when(ir.equal(k.bid, 2)):
        k.emit(ir.Atomic("store", flags.at(fault), (ir.ONE,)))
    with k.when(ir.equal(k.bid + k.tid, 0)), k.while_(ir.Load(flags, (0,), ("volatile",)) < 1):  # here
        pass


@planted(r"threads \d+-383 .* waiting for other warps to give up registers", 384)
def more_registers_than_there_are(k, fault):
    with k.if_(k.tid < 128):
        k.call("set_max_registers", params=(24 + 8 * fault, 0))
    with k.else_():
        k.call("set_max_registers", params=(240, 1))  # there
    k.call("sync_threads")


@planted(r"assertion failed in thread 31 of block \(0, 0, 0\): too far")
def failed_assertion(k, fault):
    k.emit(ir.Assert(k.input("data", RAMP)[k.tid] < 32 - fault, "too far"))  # here


@pytest.mark.parametrize(("write", "pattern", "sizes", "fields"), CASES)
def test_a_fault_is_reported_and_its_twin_is_quiet(rig, monkeypatch, write, pattern, sizes, fields):
    write(faulty := rig(*sizes, **fields), 1)
    with pytest.raises(KernelFault, match=pattern) as caught:
        faulty.run()
    lines, first = inspect.getsourcelines(write)
    for number, line in enumerate(lines, first):
        if mark := re.search(r"# (t?here)$", line):
            report = str(caught.value)
            assert report.startswith(f"{__file__}:{number}:") if mark[1] == "here" else f"{__file__}:{number}" in report

    write(twin := rig(*sizes, **fields), 0)
    for seed in ("", "1", "2"):
        monkeypatch.setenv("TEGULA_EMULATOR_SEED", seed)
        twin.run()


@pytest.mark.parametrize(
    ("write", "word"), [(read_of_an_unwritten_element, "unwritten"), (read_without_a_barrier, "races")]
)
def test_a_check_can_be_turned_off(rig, monkeypatch, write, word):
    monkeypatch.setenv("TEGULA_EMULATOR_ALLOW", word)
    monkeypatch.delenv("TEGULA_STRICT")
    write(k := rig(32 if word == "unwritten" else 64), 1)
    assert -1 in k.run()["out"]  # what shared memory starts with


def test_a_stray_write_is_stopped_before_it_lands(rig):
    k = rig()
    k.store(k.input("data", RAMP[:16]).at(k.tid), -1)
    with pytest.raises(KernelFault, match="out of bounds"):
        k.run()
    assert (k.results["data"] == -1).all()
    assert (k.results["data"].base.view(np.int8) != 0).sum() == 64
