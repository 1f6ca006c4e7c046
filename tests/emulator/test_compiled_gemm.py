"""The compiler's own GEMM on the emulator: it is quiet as it stands, and faults without any one kind of its waits."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tegula.tilelang.language as T
from tegula import emulator, ir
from tegula.codegen.cuda import CudaPrinter
from tegula.errors import KernelFault
from tegula.runtime import Launcher
from tegula.toolchain import store

SYNCHRONIZES = re.compile(r"sync_|_sync|barrier|fence|_wait|_commit")


def gemm(m, n, k, tile_m, tile_n, threads):
    @T.prim_func
    def main(a: T.Tensor((m, k), "float16"), b: T.Tensor((k, n), "float16"), c: T.Tensor((m, n), "float16")):
        with T.Kernel(T.ceildiv(n, tile_n), T.ceildiv(m, tile_m), threads=threads) as (col, row):
            a_tile = T.alloc_shared((tile_m, 64), "float16")
            b_tile = T.alloc_shared((64, tile_n), "float16")
            c_tile = T.alloc_shared((tile_m, tile_n), "float16")
            total = T.alloc_fragment((tile_m, tile_n), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, 64), num_stages=3):
                T.copy(a[row * tile_m, step * 64], a_tile)
                T.copy(b[step * 64, col * tile_n], b_tile)
                T.gemm(a_tile, b_tile, total)
            T.copy(total, c_tile)
            T.copy(c_tile, c[row * tile_m, col * tile_n])

    return main.program


@pytest.fixture(scope="module", params=["emulator", "emulator:sm_80"])
def compiled(request):
    """The kernel at thread level, and a function that runs any such kernel and gives its greatest error."""
    m, n, k, *tiling = (768, 512, 320, 128, 256, 256) if request.param == "emulator" else (128, 128, 320, 64, 64, 128)
    rng, seen = np.random.default_rng(0), {}
    a, b, c = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((m, k), (k, n), (m, n)))
    build, expected = emulator.build, a.astype("f") @ b.astype("f")
    with pytest.MonkeyPatch.context() as patch:
        emulator.launch.machine()
        patch.setattr(store, "read_entry", lambda key: None)
        patch.setattr(emulator, "build", lambda kernel, checked: build(seen.setdefault("kernel", kernel), checked))
        patch.setattr(emulator.Module, "launch", lambda _, *arguments: seen.update(arguments=arguments))
        Launcher(gemm(m, n, k, *tiling), target=request.param)(a, b, c)

    def run(kernel, checked=True, alive=(a, b)):
        c[...] = 0
        emulator.load(build(kernel, checked)).launch(*seen["arguments"])
        return np.abs(c - expected).max()

    return seen["kernel"], run


def test_it_is_right_in_any_order_and_without_checks(compiled, monkeypatch):
    kernel, run = compiled
    assert run(kernel) == run(kernel, checked=False) == 0
    monkeypatch.setenv("TEGULA_EMULATOR_SEED", "7")
    assert run(kernel) == 0


def test_taking_out_any_kind_of_barrier_wait_or_fence_is_caught(compiled):
    kernel, run = compiled
    kinds = {stmt.name for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Call) and SYNCHRONIZES.search(stmt.name)}
    assert len(kinds) >= (10 if kernel.tensor_maps else 3)
    missed = set()
    for kind in kinds:
        body = ir.transform(kernel.body, lambda stmt: () if isinstance(stmt, ir.Call) and stmt.name == kind else stmt)
        try:
            run(replace(kernel, body=body))
        except KernelFault:
            continue
        missed.add(kind)
    assert not missed


def test_the_emulator_runs_the_statements_that_the_gpu_does(compiled):
    kernel, _ = compiled
    printer = CudaPrinter(kernel, line_directives=False)
    printer.function()
    text = re.sub(r" *(tg_now\.site = |tg_written\(|__builtin_memset\().*\n", "", emulator.source(kernel))
    text = re.sub(r"\(tg_place\{(\w+), ([^{}]*), \d+\}\)", r"&\1[\2]", text)
    text = re.sub(r"TG_AT\(\w+, (\w+), (.*?), \d+\)(?=[ ;,)])", r"\1[\2]", text)
    assert printer.text() in text
