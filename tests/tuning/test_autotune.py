"""The autotuner, through its own interface."""

import json
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tegula import CompileError, ir
from tegula.errors import ResourceError
from tegula.runtime import Launcher, Options, locate, use_target
from tegula.toolchain import store
from tegula.tuning import Trial, TuningWarning, autotune, do_bench, export_results, import_results


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(tmp_path / "cache"))


def adder(step):
    """`x[0] += step`, in place."""
    x, builder = ir.tensor("x", ir.FLOAT32, [ir.UNBOUNDED]), ir.Builder()
    with builder.parallel([]):
        builder.store(x.at(0), x[0] + step)
    ids = tuple(ir.index_var(name, 1) for name in "xyz")
    kernel = ir.Kernel("add", (ir.ONE,) * 3, ids, 32, ir.index_var("thread", 32), builder.finish())
    return Launcher(ir.Program("add", (x, step) if isinstance(step, ir.Var) else (x,), (kernel,)))


LAUNCHER = adder(ir.Var("step", ir.FLOAT32))


def sweep(steps, x=None, key="key", problems=None, launcher=LAUNCHER, **options):
    """Tune over steps, each of which is said to take as many milliseconds. Gives the result, and the steps timed."""
    x, ran, timed = np.zeros(1, np.float32) if x is None else x, [], []

    def build(config):
        if problem := (problems or {}).get(config["step"]):
            raise problem
        return Trial(launcher, [x, config["step"]], lambda _: nullcontext(ran.append(config["step"])))

    def bench(call):
        call()
        timed.append(ran[-1])
        return ran[-1]

    options = {"bench": bench, **options}
    tuned = autotune("add", [{"step": s} for s in steps], build, source="text", key=key, place=locate(x), **options)
    return SimpleNamespace(step=tuned.config["step"], timed=timed, outcomes=tuned.outcomes)


def test_the_fastest_wins_and_is_remembered_by_key():
    first = sweep([3, 1, 2])
    assert first.step == 1
    assert [outcome.milliseconds for outcome in first.outcomes] == [3, 1, 2]
    assert sweep([3, 1, 2]).timed == []
    assert sweep([3, 2]).step == 2
    assert sweep([3, 0.5, 1]).timed == [0.5]
    assert sweep([3, 1], key="other").timed == [3, 1]
    assert sweep([3, 1], persist=False).timed == [3, 1]


@pytest.mark.targets("cpu", "cuda")
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[:1].expand(4), lambda t: t.requires_grad_()])
def test_every_timed_launch_starts_from_the_callers_data_which_is_left_as_it_was(device, view):
    x, seen = view(torch.full((4,), 5.0, device=device)), set()

    def build(config):
        return Trial(LAUNCHER, [x, 1.0], lambda stand_in_for: nullcontext(seen.add(stand_in_for(x)[0].item())))

    autotune("add", [{"n": 1}, {"n": 2}], build, source="", key=0, place=locate(x), warmup=1, rep=1)
    assert (seen, x.tolist(), x._version) == ({5}, [5] * 4, 0)


def test_inference_tensors_are_copied_too():
    with torch.inference_mode():
        x = torch.zeros(1)
    assert (sweep([2, 1], x).step, x.item()) == (1, 0)


def test_a_config_that_is_too_large_is_dropped_quietly_and_another_failure_is_reported():
    with pytest.warns(TuningWarning, match="add failed with step=2: CompileError: broken") as caught:
        result = sweep([1, 2, 3], problems={1: ResourceError("too much"), 2: CompileError("broken")})
    assert (result.step, len(caught)) == (3, 1)
    assert result.outcomes[0].problem == "does not fit: too much"


def test_when_all_fail_the_most_telling_error_is_raised_every_time():
    for _ in range(2):
        with pytest.raises(CompileError, match="broken"):
            sweep([1, 2], problems={1: ResourceError("too much"), 2: CompileError("broken")})


@pytest.mark.parametrize("remembered", [False, True])
def test_a_wrong_result_cannot_win(remembered):
    def check(trial, _):
        assert trial.args[0][0] >= 2, "too small"

    if remembered:
        sweep([1, 2, 3])
    with pytest.warns(TuningWarning, match="step=1: AssertionError: too small"):
        assert sweep([1, 2, 3], check=check).step == 2


def test_an_interrupted_sweep_leaves_the_data_and_resumes():
    x, calls = np.zeros(1, np.float32), []

    def bench(call):
        calls.append(call())
        if len(calls) == 3:
            raise KeyboardInterrupt
        return 10.0

    with pytest.raises(KeyboardInterrupt):
        sweep([1, 2, 3, 4], x, bench=bench)
    assert x[0] == 0
    assert sweep([1, 2, 3, 4]).timed == [3, 4]


def test_a_result_holds_for_the_program_and_the_options_that_gave_it(monkeypatch):
    sweep([2, 1])
    assert sweep([2, 1], launcher=adder(ir.Var("step", ir.FLOAT32))).timed == []
    assert sweep([2, 1], launcher=adder(ir.Var("other", ir.FLOAT32))).timed == [2, 1]
    assert sweep([2, 1], launcher=Launcher(LAUNCHER.program, Options(contract=False))).timed == [2, 1]
    assert sweep([2, 1]).timed == []
    for name, value in [("TEGULA_DISABLE", "peel"), ("TEGULA_NUM_THREADS", "777")]:
        monkeypatch.setenv(name, value)
        assert sweep([2, 1]).timed == [2, 1]


def test_a_failure_of_the_check_is_tried_again_and_reported_once(recwarn):
    def check(trial, _):
        assert trial.args[1] > 1

    assert [sweep([1, 2], check=check).step for _ in range(2)] == [2, 2]
    assert len(recwarn) == 1
    mended = sweep([1, 2], check=lambda *_: None)
    assert (mended.step, mended.timed) == (1, [1])


def test_a_config_that_is_too_large_is_not_compiled_again_until_tegula_changes(monkeypatch):
    tried = []

    def bench(call):
        tried.append(call)
        if len(tried) == 1:
            raise ResourceError("too much")
        return 1.0

    assert [sweep([1, 2], bench=bench).step for _ in range(2)] == [2, 2]
    monkeypatch.setattr(store, "source_digest", lambda: "a later release")
    assert (sweep([1, 2], bench=bench).step, len(tried)) == (1, 3)


def test_the_emulator_takes_the_first_that_fits():
    with use_target("emulator"):
        result = sweep([5, 4, 1], problems={5: ResourceError("too much")})
    assert (result.step, result.timed) == (4, [])


def test_results_can_be_shipped(tmp_path, monkeypatch):
    sweep([2, 1])
    path = tmp_path / "results.json"
    assert export_results(path) == 1
    store.clear()
    with monkeypatch.context() as patch:
        patch.setenv("TEGULA_TUNING", str(path))
        assert sweep([2, 1]).timed == []
        assert export_results(tmp_path / "other.json") == 1
    assert import_results(path) == 1
    assert sweep([2, 1]).timed == []
    monkeypatch.setenv("TEGULA_RETUNE", "1")
    assert sweep([2, 1]).timed == [2, 1]


def test_an_export_adds_to_its_file_even_where_the_cache_is_in_memory(tmp_path, monkeypatch):
    sweep([2, 1])
    export_results(path := tmp_path / "results.json")
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(path / "unusable"))
    with pytest.warns(store.CacheWarning):
        sweep([3], key="other")
        sweep([4])
    assert export_results(path) == 2
    assert [len(result["trials"]) for result in json.loads(path.read_text())["results"]] == [3, 1]


@pytest.mark.parametrize("change", [{"version": 2}, {"results": [{}]}, {"format": "other"}])
def test_a_malformed_file_is_refused(tmp_path, change):
    (path := tmp_path / "bad.json").write_text(
        json.dumps({"format": "tegula-tuning", "version": 1, "results": [], **change})
    )
    with pytest.raises(ValueError, match=r"bad\.json"):
        import_results(path)


@pytest.mark.parametrize("terminal", [True, False])
def test_only_a_terminal_gets_a_progress_bar(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    sweep([1, 2])
    assert ("tuning add" in capsys.readouterr().err) == terminal


def test_do_bench_summaries(monkeypatch):
    monkeypatch.setattr("tegula.tuning.timing.measure", lambda *_: [1.0, 2.0, 6.0])
    assert [do_bench(print, return_mode=mode) for mode in ("mean", "median", "min", "max")] == [3, 2, 1, 6]
    assert do_bench(print, quantiles=[0.5, 0, 1]) == [2, 1, 6]
    assert do_bench(print, quantiles=[0.5]) == 2
    with pytest.raises(ValueError, match="return_mode"):
        do_bench(print, return_mode="mode")
