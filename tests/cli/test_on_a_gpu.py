"""The commands that behave differently where there is a GPU."""

import json
from pathlib import Path

import pytest

from tegula.cli import main
from tegula.toolchain import driver

pytestmark = pytest.mark.targets("cuda")

SCRIPT = """
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 256})], key=["n"], warmup=1, rep=1)
@triton.jit
def double(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)

x = torch.ones(1000, device="cuda")
double[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](x, 1000)
assert x.tolist() == [2] * 1000
"""


def test_doctor_names_it(target, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "400")
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert driver.device(0).name in report and "can run here: cuda" in report


def test_tune_keys_its_results_by_it(target, run_tegula, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = run_tegula("tune", "--export", tmp_path / "out.json", script, env={"TEGULA_CACHE_DIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["device"].startswith(driver.device(0).name)
    assert [trial["milliseconds"] > 0 for trial in result["trials"]] == [True, True]


def test_explain_runs_the_script_on_it(target, run_tegula, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "matmul_triton.py"
    done = run_tegula("explain", example, "--html", tmp_path / "page.html")
    assert done.returncode == 0, done.stderr
    assert "on cuda: right" in done.stdout and driver.device(0).name in done.stdout
    assert "matmul_kernel" in (tmp_path / "page.html").read_text(encoding="utf-8")
