"""`tegula tune`."""

import json

import pytest

from tegula.cli import main

SCRIPT = """
import numpy as np, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 256})], key=["n"], warmup=1, rep=1)
@triton.jit
def double(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)

x = np.ones(1000, np.float32)
double[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](x, 1000)
assert (x == 2).all()
"""


def test_results_are_made_exported_and_used_elsewhere(tmp_path, monkeypatch, capsys):
    script, first, second = tmp_path / "script.py", tmp_path / "first.json", tmp_path / "second.json"
    script.write_text(SCRIPT)
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(tmp_path / "here"))
    assert main(["tune", "--target", "cpu", "--export", str(first), str(script)]) == 0
    assert " ms with BLOCK=" in capsys.readouterr().out
    (result,) = json.loads(first.read_text())["results"]
    assert (result["kernel"], [trial["config"]["BLOCK"] for trial in result["trials"]]) == ("double", [64, 256])

    monkeypatch.setenv("TEGULA_CACHE_DIR", str(tmp_path / "there"))
    assert main(["tune", "--target", "cpu", "--import", str(first), "--export", str(second), str(script)]) == 0
    assert second.read_text() == first.read_text()


def test_an_export_has_the_results_of_a_program_that_turns_the_cache_off(tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text("import tilelang\ntilelang.disable_cache()\n" + SCRIPT)
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(tmp_path / "cache"))
    out = tmp_path / "out.json"
    assert main(["tune", "--target", "cpu", "--export", str(out), str(script)]) == 0
    (result,) = json.loads(out.read_text())["results"]
    assert len(result["trials"]) == 2


@pytest.mark.parametrize(
    "text", ["print(1)", '{"name": "x"}', '{"format": "tegula-tuning", "version": 2, "results": []}']
)
def test_an_export_to_another_kind_of_file_is_refused_before_the_program_runs(tmp_path, text, capsys):
    (script := tmp_path / "script.py").write_text("raise SystemExit(3)")
    (path := tmp_path / "mine.json").write_text(text)
    assert main(["tune", "--export", str(path), str(script)]) == 1
    assert path.read_text() == text and "left as it is" in capsys.readouterr().err


def test_a_failing_program_exports_nothing(tmp_path):
    (script := tmp_path / "script.py").write_text("raise SystemExit(3)")
    assert main(["tune", "--target", "cpu", "--export", str(tmp_path / "out.json"), str(script)]) == 3
    assert not (tmp_path / "out.json").exists()


def test_a_file_that_is_not_results(tmp_path, capsys):
    (path := tmp_path / "notes.json").write_text("[]")
    assert main(["tune", "--import", str(path)]) == 1
    assert "notes.json: not a tegula-tuning document" in capsys.readouterr().err
