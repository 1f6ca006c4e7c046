"""The pool of threads: every block runs once, whatever else the process does."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tegula import ir
from tegula.errors import KernelFault, LaunchError, Loc
from tegula.runtime import Launcher

GRID, WIDTH = (7, 5, 11), 4096


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    monkeypatch.setenv("TEGULA_NUM_THREADS", "4")


@pytest.fixture(scope="module")
def count():
    """Runs a kernel, long enough to be shared, that adds one to a row for each block and checks the row's start."""
    build, rows = ir.Builder(Loc("count.py", 12)), ir.tensor("rows", ir.INT32, (*GRID, WIDTH))
    blocks = tuple(ir.index_var(name, extent) for name, extent in zip("xyz", GRID, strict=True))
    build.emit(ir.Assert(rows[(*blocks, 0)] >= 0, 'a "row" is 100% négative'))
    with build.parallel((WIDTH,)) as (i,):
        build.store(rows.at(*blocks, i), rows[(*blocks, i)] + 1)
    kernel = ir.Kernel("count", tuple(map(ir.as_expr, GRID)), blocks, 32, ir.index_var("thread", 32), build.finish())
    return Launcher(ir.Program("count", (rows,), (kernel,)), target="cpu")


def counts_right(count, launches=10):
    rows = np.zeros((*GRID, WIDTH), np.int32)
    for _ in range(launches):
        count(rows)
    return bool((rows == launches).all())


@pytest.mark.parametrize("threads", ["1", "3", "16"])
def test_every_block_runs_once(count, threads, monkeypatch):
    monkeypatch.setenv("TEGULA_NUM_THREADS", threads)
    assert counts_right(count)


def test_launches_from_several_threads(count):
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(counts_right, [count] * 8))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_a_pool_of_its_own(count):
    assert counts_right(count)
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            os._exit(0 if counts_right(count) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_failed_assertion_names_its_line_and_block(count):
    rows = np.zeros((*GRID, WIDTH), np.int32)
    rows[3, 4, 9, 0] = -1
    with pytest.raises(KernelFault, match=r'count.py:12: .* block \(3, 4, 9\): a "row" is 100% négative'):
        count(rows)
    assert not rows[3, 4, 9, 1:].any()
    assert counts_right(count)


@pytest.mark.parametrize("setting", ["0", "many", "-1", "100000"])
def test_a_bad_count_of_threads_is_refused(count, setting, monkeypatch):
    monkeypatch.setenv("TEGULA_NUM_THREADS", setting)
    with pytest.raises(LaunchError, match="TEGULA_NUM_THREADS must be a number from 1 to 1024"):
        counts_right(count)


@pytest.mark.parametrize(("blocks", "everyone"), [(50, False), (4, True)], ids=["earlier", "all"])
def test_blocks_may_wait_for_earlier_ones_or_for_all_if_each_has_a_thread(sketch, blocks, everyone):
    build = sketch(blocks)
    arrived, seen = build.tensor(ir.INT32, 1), ir.Var("seen")
    arrive = ir.Atomic("add", arrived.at(0), (ir.ONE,), order="release")
    with build.parallel(()):
        build.emit(*[arrive] * everyone)
        with build.while_(ir.TRUE):
            build.emit(ir.Atomic("load", arrived.at(0), (), seen, order="acquire"))
            with build.when(seen >= (blocks if everyone else build.block_id)):
                build.emit(ir.Break())
        build.emit(*[arrive] * (not everyone))
    build.launcher()(total := np.zeros(1, np.int32))
    assert total[0] == blocks


def test_helpers_treat_subnormals_as_the_caller_does():
    build, rows = ir.Builder(), ir.tensor("rows", ir.FLOAT32, (1024, WIDTH))
    blocks = tuple(ir.index_var(name, extent) for name, extent in zip("xyz", (1024, 1, 1), strict=True))
    with build.parallel((WIDTH,)) as (i,):
        build.store(rows.at(blocks[0], i), rows[blocks[0], i] * 2)
    kernel = ir.Kernel("twice", (ir.Const(1024), ir.ONE, ir.ONE), blocks, 32, ir.index_var("t", 32), build.finish())
    twice = Launcher(ir.Program("twice", (rows,), (kernel,)), target="cpu")
    for flushing in (False, True, True, False):
        bits = np.ones((1024, WIDTH), np.int32)
        flushed = torch.set_flush_denormal(flushing) and flushing
        try:
            twice(bits.view(np.float32))
        finally:
            torch.set_flush_denormal(False)
        assert (bits == (0 if flushed else 2)).all()
