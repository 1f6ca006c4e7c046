"""Files of the first release, in `released/`, which every later one must open whole."""

import json
from pathlib import Path

import numpy as np
import pytest

import tegula.triton as triton
import tegula.triton.language as tl
from tegula.tuning import TuningWarning, export_results, import_results, records
from tegula.tuning.budgets import load_budget

FOLDER = Path(__file__).with_name("released")
RESULTS = FOLDER / "results.json"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(tmp_path / "cache"))


def test_results_come_out_as_they_went_in(tmp_path):
    assert import_results(RESULTS) == export_results(tmp_path / "again.json") == 2
    assert (tmp_path / "again.json").read_text() == RESULTS.read_text()


def test_their_times_spare_a_sweep(monkeypatch):
    released = json.loads(RESULTS.read_text())["results"][0]
    monkeypatch.setenv("TEGULA_TUNING", str(RESULTS))
    monkeypatch.setattr(records, "device_name", lambda place: released["device"])

    @triton.autotune([triton.Config({"BLOCK": block}) for block in (13, 64, 256)], key=["n"], warmup=1, rep=1)
    @triton.jit
    def double(x, n, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK != 13, "unlucky")
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)

    with pytest.warns(TuningWarning, match="unlucky"):
        double[(4,)](np.ones(1000, np.float32), 1000)
    assert list(double.configs_timings.values()) == [trial.get("milliseconds") for trial in released["trials"]]


def test_a_device_file():
    budget = load_budget(FOLDER / "h100.toml")
    assert (budget.name, budget.capability, budget.shared_bytes, budget.threads) == ("h100", 90, 232448, 1024)
    assert (len(budget.prefer), budget.prefer["scan"]) == (6, (256, 48))
