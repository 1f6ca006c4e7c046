"""What a report says of a kernel."""

import re
import tomllib
import typing
from pathlib import Path

import numpy as np
import pytest
import torch

import tegula
import tegula.triton as triton
import tegula.triton.language as tl
from tegula.assumptions import Code
from tegula.errors import ToolchainError
from tegula.explain import Report, watch
from tegula.explain.misses import advice
from tegula.explain.pipeline import flattened
from tegula.hardware.devices import SM_80, SM_90
from tegula.toolchain import nvrtc


@triton.jit
def double(x, y, n, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    values = tl.load(x + at, mask=at < n)
    tl.store(y + at, 2 * values, mask=at < n)


def innermost_loop(role):
    return [step for step in flattened(role.steps) if step.kind == "loop"][-1].inside


def test_a_hopper_product_has_roles_a_ring_and_overlapping_products(explained):
    (kernel,) = explained("cuda:sm_90").kernels
    consumers, producer = kernel.pipeline.roles
    (ring,) = kernel.pipeline.rings
    assert (ring.name, ring.slot_bytes, ring.filled_by) == ("left, right", 2 * 128 * 64 * 2, "TMA")
    assert (consumers.first, consumers.count, producer.first) == (0, 128, 128)
    assert [step.kind for step in innermost_loop(producer)] == ["wait", "load", "load"]
    full, issue, wait, release = innermost_loop(consumers)
    assert (full.ring, release.ring, release.kind) == (ring, ring, "release")
    assert (issue.running, wait.text, release.running) == (("total",) * 2, "for total of the trip before", ("total",))
    assert kernel.missed == []


def test_the_candidates_are_listed_with_why_they_lost(explained):
    report = explained("cuda:sm_90")
    chosen, *others = report.kernels[0].candidates
    assert chosen.code == "chosen" and {remark.code for remark in others} == {"lost-on-time"}
    assert re.search(r"Candidate schedules\n  1\. a producer with TMA, .*: chosen; bound by", str(report))
    assert re.search(r"\d\. as written: about \d\.\d\d times the time; bound by \w+", str(report))


@pytest.mark.parametrize(
    ("target", "product", "load"),
    [
        ("cuda:sm_90", "wgmma.mma_async.m64n128k16.f32.f16.f16", "cp.async.bulk.tensor"),
        ("cuda:sm_80", "mma.m16n8k16", "cp.async.c"),
    ],
)
def test_instructions_stand_at_their_source_lines(explained, target, product, load):
    (kernel,) = explained(target).kernels

    def lines(name):
        return {each.loc.excerpt()[:8] for each in kernel.instructions if each.name.startswith(name)}

    assert lines(product) == {"T.gemm(l"}
    assert lines(load) >= {"T.copy(a", "T.copy(b"}


def test_the_figures_are_those_of_the_code_that_would_run(explained):
    report = explained("cuda:sm_80")
    (kernel,) = report.kernels
    figures = {figure.name: figure.value for figure in kernel.figures}
    usage = nvrtc.compile_cuda(kernel.translation.source, "sm_80").usage
    (slots,) = {ring.slots for ring in kernel.pipeline.rings}
    expected = {"grid": "32 x 32", "threads": "128", "shared memory": f"{32 * slots} KiB"}
    assert figures == expected | {"registers": str(usage.registers), "occupancy": ["1 block", "2 blocks"][slots == 2]}
    assert re.search(rf"at {slots << 14} +{16 * slots} KiB +(left|right) +float16\[{slots}, ", str(report))


@pytest.mark.parametrize(
    ("gpu", "threads", "registers", "shared", "resident"),
    [(SM_80, 256, 32, 0, 8), (SM_80, 256, 33, 0, 6), (SM_80, 32, 16, 0, 32), (SM_90, 128, 32, 57 << 10, 3)],
)
def test_occupancy_counts_whole_grains_and_the_reserved_kilobyte(gpu, threads, registers, shared, resident):
    assert gpu.resident_blocks(threads, registers, shared) == resident


@pytest.mark.parametrize(
    ("config", "line", "reason", "change"),
    [
        ({"k": 4100}, "T.copy(a", "does not use TMA: the rows of a", "pad"),
        ({"k": 4097}, "T.copy(a", "does not use cp.async", "at least 4 bytes"),
        ({"tile_m": 32}, "T.gemm", "mma.sync, not wgmma", "64 rows"),
        ({"tile_m": 1024, "threads": 1024}, "for step", "could not be pipelined", "two stages"),
    ],
)
def test_a_missed_path_has_its_line_and_what_to_change(explained, prefer, config, line, reason, change):
    prefer(prefetches=True)
    report = explained("cuda:sm_90", **{"tile_m": 64, "tile_n": 32} | config)
    (miss,) = [remark for remark in report.kernels[0].missed if reason in remark.text]
    assert miss.loc.excerpt().startswith(line)
    assert change in advice(miss)
    assert f"conftest.py:{miss.loc.line}: {miss.text}\n      {line}" in str(report)


def test_each_piece_of_advice_answers_a_code_and_each_code_is_used():
    package, codes = Path(tegula.__file__).parent, set(typing.get_args(Code))
    assert set(tomllib.loads((package / "explain" / "advice.toml").read_text())) <= codes
    text = "".join(file.read_text() for file in package.rglob("*.py") if file.name != "assumptions.py")
    assert {code for code in codes if f'"{code}"' not in text} == set()


@pytest.mark.targets("cuda", "cpu")
def test_launches_run_as_usual_and_each_variant_is_explained_once(device):
    x, y = torch.arange(2049.0, device=device), torch.zeros(2048, device=device)
    double[(2,)](x, y, 2048, 1024)  # it is warm, and launches without its general path
    with watch() as report:
        for source in (x, x, x[1:]):
            double[(2,)](source, y, 2048, 1024)
            assert torch.equal(y, 2 * source[:2048])
    double[(2,)](x, y, 2048, 1024)
    aligned, shifted = report.kernels
    assert (aligned.launches, aligned.missed, aligned.guards.failed) == (2, [], [])
    assert (shifted.launches, shifted.guards.failed) == (1, ["x is not aligned to 16 bytes"])
    assert [(miss.loc.excerpt()[:6], miss.text) for miss in shifted.missed] == [
        ("values", "this line loads 4 bytes at a time, not 16: x is not aligned to 16 bytes")
    ]


@pytest.mark.targets("cuda", "cpu")
def test_the_trials_of_the_autotuner_are_left_out(device):
    configs = [triton.Config({"TILE": 256}, num_warps=1), triton.Config({"TILE": 512}, num_warps=2)]
    tuned = triton.autotune(configs, key=["n"], warmup=1, rep=1)(double)
    x = torch.ones(256, device=device)
    with watch() as report:
        tuned[(1,)](x, torch.empty_like(x), 256)
    (kernel,) = report.kernels
    assert (kernel.launches, kernel.translation.written.threads) == (1, 32 * tuned.best_config.num_warps)


def test_without_nvrtc_only_the_instructions_and_registers_are_missing(monkeypatch):
    def missing():
        raise ToolchainError("no NVRTC")

    monkeypatch.setattr(nvrtc, "version", missing)
    with watch() as report:
        double[(2,)](np.ones(2048, np.float32), np.empty(2048, np.float32), 2048, 1024)
    assert re.search(r"registers +unknown +without NVRTC", str(report))
    assert "Instructions" not in str(report) and 'data-name="layouts"' in report.html()


def test_the_cpu_back_end_is_explained_too(explained):
    report = explained("cpu")
    assert "the product sums in float32" in str(report)
    assert re.findall(r'data-name="(.*?)"', report.html()) == ["overview", "tile-ir", "c"]


def test_the_emulator_is_no_target():
    with pytest.raises(ValueError, match="with cuda:sm_80"):
        Report("emulator:sm_80")
