"""The search, the cost model's common sense, and what becomes of a candidate that ptxas spills."""

from dataclasses import replace

import pytest
import torch

import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula import compiler, ir
from tegula.assumptions import VERDICTS
from tegula.cuda.schedule.graph import Edge, dependence_graph
from tegula.cuda.schedule.verdicts import blocks_within_reach
from tegula.hardware.devices import SM_90, Target
from tegula.runtime import Launcher, Options
from tegula.toolchain import nvrtc

from .test_schedules import chain, products


def candidates(kernel, target="cuda:sm_90", consult_ptxas=False, **options):
    (translation,) = compiler.translate(kernel.program, Target.parse(target), Options(**options), None, consult_ptxas)
    return translation.context.candidates, [each for each in translation.context.remarks if each.code in VERDICTS]


@pytest.mark.parametrize("target", ["cuda:sm_90", "cuda:sm_80"])
def test_the_loop_as_written_is_a_candidate_and_loses(target):
    found, remarks = candidates(products(), target)
    assert [each.cycles for each in found] == sorted(each.cycles for each in found)
    assert [remark.code for remark in remarks] == ["chosen"] + ["lost-on-time"] * (len(found) - 1)
    assert "as written" in [each.schedule for each in found[1:]]


def test_a_candidate_can_be_asked_for_by_its_number():
    count = len(candidates(chain())[0])
    for number, place in [(2, 1), (count, count - 1), (count + 5, count - 1)]:
        assert [each.chosen for each in candidates(chain(), schedule=number)[0]].index(True) == place


def test_a_number_that_is_none_is_refused(monkeypatch):
    monkeypatch.setenv("TEGULA_SCHEDULE", "best")
    with pytest.raises(ValueError, match="TEGULA_SCHEDULE takes the number of a candidate, not best"):
        Launcher(chain().program).compiled()


@pytest.mark.parametrize(
    ("fault", "code"), [({"spill_bytes": 400}, "lost-on-registers"), ({"serialized_wgmma": "x"}, "lost-on-serializing")]
)
def test_the_next_candidate_is_taken_if_ptxas_does_badly(monkeypatch, fault, code):
    usages = iter([nvrtc.Usage(**fault)])
    monkeypatch.setattr(nvrtc, "compile_cuda", lambda *_: nvrtc.Output(b"", "", next(usages, nvrtc.Usage())))
    _, remarks = candidates(chain(), consult_ptxas=True)
    assert remarks[0].code == code and "ptxas" in remarks[0].text
    assert sum(remark.code == "chosen" for remark in remarks) == 1


def test_a_kernel_that_always_spills_is_compiled_only_a_few_times(monkeypatch):
    sources, output = [], nvrtc.Output(b"", "", nvrtc.Usage(spill_bytes=400))
    monkeypatch.setattr(nvrtc, "compile_cuda", lambda source, *_: sources.append(source) or output)
    _, remarks = candidates(chain(), consult_ptxas=True)
    assert 1 < len(sources) <= 3 and remarks[0].code == "chosen"


def test_edges_know_their_distance_and_that_tensors_may_alias():
    step, place = ir.index_var("step", 8), ir.Var("place", ir.INT32)
    x, y = (replace(ir.allocate(name, ir.INT32, (64,), ir.Scope.LOCAL), scope=ir.Scope.GLOBAL) for name in "xy")
    cell, other = (ir.allocate(name, ir.INT32, (), ir.Scope.LOCAL) for name in ("cell", "other"))
    body = (
        ir.Let(place, step * 2),
        ir.Store(cell.at(), x[place]),
        ir.Store(other.at(), step),
        ir.Store(y.at(step), step),
    )
    graph = dependence_graph(ir.For(step, ir.ZERO, ir.Const(8), body), ())
    assert graph.edges == (Edge(0, 1, 0), Edge(1, 3, 0), Edge(3, 1, 1))
    assert graph.followers(0) == {0, 1, 3}


@pytest.mark.targets("cuda", "emulator")
def test_one_binary_serves_every_grid(device, prefer):
    @triton.jit
    def products(a, b, c, depth):
        i = tl.arange(0, 64)
        tile = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
        total = tl.zeros((64, 64), tl.float32)
        for start in range(0, depth, 64):
            at = i[:, None] * depth + start + i[None, :]
            total = tl.dot(tl.load(a + tl.program_id(1) * 64 * depth + at), tl.load(b + at).T, total)
        tl.store(c + tile * 4096 + i[:, None] * 64 + i[None, :], total)

    prefer(paired=True)
    a, b = (torch.randint(-1, 2, shape).half().to(device) for shape in [(3, 64, 128), (64, 128)])
    sources = set()
    for x, y, z in [(1, 1, 1), (2, 1, 1), (7, 1, 1), (2, 3, 1), (3, 3, 3)]:
        c = torch.zeros(z, y, x, 64, 64, device=device)
        sources.add(id(products[x, y, z](a, b, c, 128).asm["ptx"]))
        assert torch.equal(c, (a[:y].float() @ b.float().T)[:, None].expand_as(c))
    assert len(sources) == 1


@pytest.mark.parametrize(
    ("registers", "then_spills", "asked"), [(40, 0, True), (40, 8, False), (32, 0, False), (56, 0, False)]
)
def test_ptxas_is_asked_for_a_block_that_a_few_registers_keep_out(monkeypatch, registers, then_spills, asked):
    @T.prim_func
    def clear(x: T.Tensor((4096,), "float32")):
        with T.Kernel(1, threads=512):
            T.clear(x)

    usages = iter([nvrtc.Usage(registers=registers), nvrtc.Usage(registers=32, spill_bytes=then_spills)])
    monkeypatch.setattr(nvrtc, "compile_cuda", lambda *_: nvrtc.Output(b"", "", next(usages)))
    (translation,) = compiler.translate(clear.program, Target.parse("cuda:sm_90"), Options(), None, True)
    assert ("__launch_bounds__(512, 4)" in translation.source) == asked
    assert "spills" not in [remark.code for remark in translation.context.remarks]


@pytest.mark.parametrize(
    ("tiles", "registers", "blocks"), [(2048, 39, 16), (1500, 39, 0), (4096, 39, 0), (2048, 48, 0), (4096, 136, 4)]
)
def test_a_few_registers_are_given_up_for_another_block_or_for_a_single_wave(tiles, registers, blocks):
    (kernel,) = products().program.kernels
    kernel = replace(kernel, threads=128, grid=(ir.Const(tiles), ir.ONE, ir.ONE))
    assert blocks_within_reach(kernel, nvrtc.Usage(registers=registers), SM_90) == blocks
