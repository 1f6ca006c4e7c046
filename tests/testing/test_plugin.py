"""A suite that was written for a GPU, run by pytest in a process of its own."""

import os
import re
import subprocess
import sys

import pytest

import tegula.triton as triton
import tegula.triton.language as tl
from tegula.errors import KernelFault

CONFTEST = "import torch, triton\nassert torch.cuda.is_available()\n"
SUITE = """\
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"WIDTH": width}) for width in (8, 16, 32)], key=["n"])
@triton.jit
def double(x, n, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.device_assert(n > 1, "too short")
    tl.store(x + at, tl.load(x + at, mask=at < n) * 2, mask=at < n)

def run(x):
    double[lambda meta: (triton.cdiv(len(x), meta["WIDTH"]),)](x, len(x))
    return x

@triton.jit
def huge(x):
    at = tl.arange(0, 64)[:, None] * 4096 + tl.arange(0, 4096)[None, :]
    tile = tl.load(x + at)
    tl.store(x + tl.arange(0, 64), tl.sum(tl.dot(tile, tile.T), 1))

def test_values():
    assert run(torch.ones(20, device="cuda")).sum() == 40
    assert [config.kwargs for config in double.configs_timings] == [{"WIDTH": 8}]

def test_assertion():
    run(torch.ones(1, device="cuda"))

def test_forgotten_transfer():
    run(torch.ones(20))

def test_shared_memory():
    huge[(1,)](torch.ones(64, 4096, device="cuda").half())

@triton.jit
def meet(count):
    tl.atomic_add(count, 1)
    while tl.atomic_add(count, 0) < tl.num_programs(0):
        pass

def test_one_block_on_each_multiprocessor():
    blocks = triton.runtime.driver.active.utils.get_device_properties(0)["multiprocessor_count"]
    assert blocks == torch.cuda.get_device_properties(0).multi_processor_count
    if "cpu" in torch.cuda.get_device_name():
        meet[(blocks,)](count := torch.zeros(1, dtype=torch.int32, device="cuda"))
        assert count.item() == blocks

def test_whole_graph():
    if "cpu" in torch.cuda.get_device_name():
        assert torch.compile(lambda x: x.contiguous() + 1, fullgraph=True, backend="eager")(torch.ones(2)).sum() == 4

def test_large():
    run(torch.ones(1 << 40, device="cuda"))
"""


@pytest.mark.parametrize(("name", "workers"), [("cpu", "1"), ("emulator", "0")])
def test_a_gpu_suite_runs_unchanged_and_fails_where_a_gpu_would(tmp_path, name, workers):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_suite.py").write_text(SUITE)
    plugins = ["-p", "tegula.pytest_plugin", "-p", "xdist", "-n", workers]
    command = [sys.executable, "-m", "pytest", *plugins, f"--tegula={name}", "--tegula-largest=1M", "--tb=short", "-rs"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TEGULA_NUM_THREADS": "1"}
    printed = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert re.search(r"= 3 failed, 3 passed, 1 skipped in", printed), printed
    kernels = 2 if name == "cpu" else 1
    assert re.search(rf"tegula: {kernels} kernels? ran on {name}\S*, in {kernels} launch", printed), printed
    assert re.search(r"test_suite.py:7: in double\n +tl.device_assert.*\nE +\S*KernelFault: .*too short", printed)
    assert "argument `x` is on the CPU" in printed and "shared memory" in printed
    assert "more than 1,048,576 elements" in printed and "src/tegula" not in printed.partition("summary")[0]


@pytest.mark.targets("cpu", "emulator", "cuda")
def test_every_config_is_checked_against_the_first(device, monkeypatch):
    import torch

    monkeypatch.setenv("TEGULA_TUNE", "check")

    @triton.autotune([triton.Config({"WIDTH": width}) for width in (8, 16)], key=["n"])
    @triton.jit
    def add_sum(x, total, n, WIDTH: tl.constexpr):
        for start in range(0, n, WIDTH):  # with no mask, so right only for a whole number of tiles
            tl.store(total, tl.load(total) + tl.sum(tl.load(x + start + tl.arange(0, WIDTH))))

    x, total = torch.ones(32, device=device), torch.zeros(1, device=device)
    add_sum[(1,)](x, total, 32)
    assert total.item() == 32
    with pytest.raises(
        KernelFault, match=r"of `total`: at \[0\], \(WIDTH=16.*\) gives 64.0 and \(WIDTH=8.*\) gives 56"
    ):
        add_sum[(1,)](x, total, 24)
    assert total.item() == 32
