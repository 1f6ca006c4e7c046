"""`tegula doctor` and `tegula cache`."""

import os

import pytest

from tegula.cli import main
from tegula.toolchain import driver, store


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(tmp_path / "[red]cache"))
    monkeypatch.setenv("COLUMNS", "400")


def test_doctor_lists_the_targets_that_can_run(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert report.rstrip().endswith("emulator, cpu") and "[red]cache" in report


def test_doctor_says_what_to_install(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(driver, "devices", list)
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "apt install g++" in report and report.rstrip().endswith("none")


def test_cache_shows_prunes_the_oldest_and_clears(capsys):
    for age, key in enumerate(["old", "middle", "new"]):
        store.write_entry(key, {"data": bytes(10_000)})
        os.utime(store.entry_path(key), (age, age))
    assert main(["cache"]) == 0
    assert "3 entries, 29." in capsys.readouterr().out
    assert main(["cache", "prune", "--to", "25K"]) == 0
    assert [entry.key for entry in store.entries()] == ["middle", "new"]
    assert main(["cache", "clear"]) == 0
    assert "removed 2 entries" in capsys.readouterr().out and not store.entries()


@pytest.mark.parametrize("words", [["prune", "--to", "much"], ["clear", "--to", "1K"]])
def test_cache_refuses_a_bad_size_and_removes_nothing(words):
    store.write_entry("kept", {"data": bytes(10_000)})
    with pytest.raises(SystemExit, match="2"):
        main(["cache", *words])
    assert len(store.entries()) == 1
