"""The benchmark's plain kernels, from both languages: right at small shapes, and on the fast paths."""

import importlib
import importlib.util
import sys
from pathlib import Path

import pytest
import torch

from tegula import compiler, explain

pytestmark = pytest.mark.targets("cuda", "emulator")
FOLDER = Path(__file__).parents[2] / "benchmarks" / "gpu"


def module(name):
    """A file of the benchmark, in which the languages' names mean Tegula's."""
    spec = importlib.util.spec_from_file_location(name, FOLDER / f"{name}.py")
    loaded = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        for alias in ("tilelang", "tilelang.language", "triton", "triton.language", "triton.language.extra"):
            patch.setitem(sys.modules, alias, importlib.import_module(f"tegula.{alias}"))
        spec.loader.exec_module(loaded)
    return loaded


@pytest.fixture(params=["tilelang", "triton"])
def kernels(request):
    return module(f"kernels_{request.param}")


@pytest.fixture(params=["tilelang", "triton"])
def serving(request):
    return module(f"serving_{request.param}")


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that a test compiles."""
    found, compile_program = [], compiler.compile_program

    def recording(*args):
        variant = compile_program(*args)
        found.extend(variant.kernels)
        return variant

    monkeypatch.setenv("TEGULA_CACHE", "0")
    monkeypatch.setattr(compiler, "compile_program", recording)
    return found


def random(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16().to(device)


def assert_close(got, want):
    assert (got.float() - want).norm() < 1e-2 * want.norm()


def assert_fast(compiled):
    (kernel,) = compiled
    assert "wgmma.mma_async" in kernel.ptx
    assert "cp.async.bulk.tensor" in kernel.ptx
    assert [remark.text for remark in kernel.remarks if remark.missed] == []
    usage = kernel.usage
    assert (usage.spill_bytes, usage.stack_bytes, usage.serialized_wgmma, usage.ignored_setmaxnreg) == (0, 0, "", "")


@pytest.mark.parametrize("config", [(128, 256, 64, 3, 8), (128, 128, 64, 4, 4)])
def test_gemm(kernels, compiled, device, config):
    a, b, bias = random(device, 264, 200), random(device, 200, 520), random(device, 520)
    assert_close(kernels.gemm(a, b, bias, False, config)(), a.float() @ b.float())
    assert_fast(compiled)


@pytest.mark.parametrize(("dim", "causal", "window"), [(128, True, 0), (64, False, 0), (64, True, 200)])
def test_attention(kernels, compiled, device, dim, causal, window):
    q, (k, v) = random(device, 1, 2, 512, dim), random(device, 2, 1, 1, 512, dim)
    behind = (torch.arange(512)[:, None] - torch.arange(512)).to(device)
    seen = ((behind >= 0) | (not causal)) & (behind < (window or 512))
    scores = (q.float() @ k.float().mT * dim**-0.5).masked_fill(~seen, -torch.inf)
    assert_close(kernels.attention(q, k, v, causal, window, 0.0, (128, 128, 2, 8))(), scores.softmax(-1) @ v.float())
    assert_fast(compiled)


def test_rows(kernels, device):
    x, gain = random(device, 3, 2048), random(device, 2048)
    assert_close(kernels.softmax(x, (4,))(), x.float().softmax(1))
    assert_close(kernels.rms_norm(x, gain, (4,))(), torch.rms_norm(x.float(), (2048,), gain.float(), 1e-6))


SERVING = {
    "paged decode": ("paged_decode", ([0, 1, 200], 8, 2, 128), (64, 3, 4), {"gathered", "cp-async"}),
    "paged prefill": ("prefill", ([300, 0, 17], 1, 128, True), (128, 128, 3, 8), {"tma-load"}),
    "ragged prefill": ("prefill", ([300, 0, 17], 1, 128, False), (128, 128, 3, 8), {"tma-load"}),
    "block-sparse": ("block_sparse", (1, 4, 3, 128), (3, 8), {"tma-load"}),
    "routed": ("routed_gemm", ([130, 0, 7], 256, 2048), (256, 64, 3, 8), {"gathered"}),
    "block scales": ("scaled_gemm", (128, 256, 2048), (128, 4, 8), {"tma-load"}),
}


def assert_asynchronous(kernel, ways):
    codes = {remark.code for remark in kernel.remarks}
    assert codes & ways and ("gathered" not in codes or "cp.async.cg" in kernel.ptx)
    assert (kernel.usage.spill_bytes, kernel.usage.serialized_wgmma) == (0, "")


@pytest.mark.parametrize("name", SERVING)
def test_serving_kernels(serving, compiled, device, name):
    """The inputs have empty sequences, last pages that are partly NaN, and wild indices under false masks."""
    entry, shape, config, ways = SERVING[name]
    inputs, expected = getattr(module("serving_problems"), entry)(device, *shape)
    assert_close(getattr(serving, entry)(*inputs, config)(), expected.float())
    assert_asynchronous(*compiled, ways)
    if name != "paged decode":
        assert "wgmma.mma_async" in compiled[0].ptx and "st.shared.v4" not in compiled[0].ptx


def test_a_tile_of_atomics_goes_as_bulk_reductions(serving, compiled, device):
    q, k, v, d_out = (part.float().requires_grad_() for part in random(device, 4, 1, 1, 256, 128))
    scores = q @ k.mT * 128**-0.5
    out = scores.softmax(-1) @ v
    saved = scores.logsumexp(-1).detach() * 1.4426950408889634, (out * d_out).sum(-1).detach()
    with explain.watch("cuda:sm_90") as report:  # ptxas has no say in the emulator's schedule
        got = serving.one_pass_backward(*(x.detach().bfloat16() for x in (q, k, v, d_out)), *saved, (128, 64, 2, 8))()
    assert_close(got, torch.stack(torch.autograd.grad(out, (q, k, v), d_out)))
    (kernel,) = report.kernels
    assert {"tma-load", "wgmma"} <= {remark.code for remark in kernel.translation.context.remarks}
    assert (kernel.usage.spill_bytes, kernel.usage.serialized_wgmma) == (0, "")
    assert "cp.reduce.async.bulk.tensor" in compiled[0].ptx
