"""Autotuning, heuristics and `triton.testing`."""

import pytest
import torch

import tegula
import tegula.triton as triton
import tegula.triton.language as tl


@pytest.fixture(autouse=True)
def without_stored_results(monkeypatch):
    monkeypatch.setenv("TEGULA_RETUNE", "1")


@triton.jit
def accumulate(x, total, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.static_assert(BLOCK != 13, "unlucky")
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, mask=None if EVEN else at < n)
    tl.store(x + at, values + 1, mask=at < n)
    tl.atomic_add(total, tl.sum(values))


def tuned(blocks, **settings):
    configs = [triton.Config({"BLOCK": block}, num_warps=1) for block in blocks]
    completed = triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})(accumulate)
    return triton.autotune(configs, ["n"], **settings)(completed)


def launch(kernel, x, total):
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, total, len(x))


def test_tuning_leaves_no_trace_in_the_tensors(device):
    kernel = tuned([16, 32], warmup=0, rep=1)
    x, total = torch.ones(48, device=device), torch.full((1,), 100.0, device=device)
    launch(kernel, x, total)
    launch(kernel, x, total)
    assert (x.tolist(), total.item(), len(kernel.cache)) == ([3] * 48, 100 + 48 + 96, 1)


def test_the_fastest_of_the_unpruned_configs_wins_and_outputs_start_from_zero():
    times = iter([3.0, 2.0])

    def bench(call, quantiles):
        call()
        return [next(times)] * len(quantiles)

    pruning = {"early_config_prune": lambda configs, named, **_: [c for c in configs if c.kwargs["BLOCK"] < named["n"]]}
    kernel = tuned([16, 32, 64], do_bench=bench, reset_to_zero=["total"], prune_configs_by=pruning)
    launch(kernel, torch.ones(48), total := torch.full((1,), 100.0))
    assert (kernel.best_config.kwargs, total.item()) == ({"BLOCK": 32}, 48)


def test_a_config_that_does_not_compile_is_passed_over():
    kernel = tuned([13, 16], warmup=0, rep=1)
    with pytest.warns(UserWarning, match="unlucky"):
        launch(kernel, torch.ones(48), torch.zeros(1))
    assert kernel.best_config.kwargs == {"BLOCK": 16}


def test_a_hook_sees_the_launch_and_a_tuned_keyword_is_refused():
    seen = []
    kernel = triton.autotune([triton.Config({"BLOCK": 16}, pre_hook=seen.append)], [])(accumulate)
    kernel[(1,)](torch.ones(16), torch.zeros(1), 16, EVEN=True)
    assert [(args["n"], args["BLOCK"], args["EVEN"]) for args in seen] == [(16, 16, True)]
    with pytest.raises(tegula.ArgumentError, match="`BLOCK` is chosen by the autotuner"):
        kernel[(1,)](torch.ones(16), torch.zeros(1), 16, BLOCK=16, EVEN=True)


def test_do_bench_drops_gradients_before_each_call():
    weight, grads = torch.ones(1, requires_grad=True), []

    def step():
        grads.append(weight.grad)
        weight.sum().backward()

    assert len(triton.testing.do_bench(step, 0, 1, [weight], quantiles=[0.2, 0.8])) == 2
    assert set(grads) == {None}


def test_perf_report(tmp_path, capsys):
    table = triton.testing.Benchmark(["m", "n"], [2, (3, 4)], "side", [1, -1], ["up", "down"], "", {"base": 100})
    mark = triton.testing.perf_report(table)(lambda m, n, side, base: (base + side * m * n, 0, 0))
    mark.run(print_data=True, save_path=tmp_path)
    assert (tmp_path / ".csv").read_text().split() == ["m,n,up,down", "2,2,104,96", "3,4,112,88"]
    assert "3  4  112    88" in capsys.readouterr().out


def test_comparisons():
    triton.testing.assert_close(torch.ones(2).bfloat16(), torch.full((2,), 1.005))
    with pytest.raises(AssertionError):
        triton.testing.assert_close(torch.ones(2), torch.full((2,), 1.05))
    assert not triton.testing.allclose(torch.ones(2), torch.zeros(2))


@pytest.mark.filterwarnings("ignore::tegula.tuning.TuningWarning")
def test_a_winner_that_does_not_compile_for_a_later_call_gives_way():
    @triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})], [], warmup=0, rep=1)
    @triton.jit
    def write(x, ALLOWED: tl.constexpr, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK == ALLOWED)
        tl.store(x, BLOCK)

    for allowed in (4, 8):
        write[(1,)](x := torch.zeros(1), allowed)
        assert x.item() == allowed
