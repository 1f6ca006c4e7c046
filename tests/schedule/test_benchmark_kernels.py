"""The benchmark's plain kernels, from both languages: right at small shapes, and on the fast paths."""

import importlib
import importlib.util
import sys
from pathlib import Path

import pytest
import torch

from tegula import compiler

pytestmark = pytest.mark.targets("cuda", "emulator")
FOLDER = Path(__file__).parents[2] / "benchmarks" / "gpu"


@pytest.fixture(params=["tilelang", "triton"])
def kernels(request, monkeypatch):
    language = request.param
    spec = importlib.util.spec_from_file_location(f"kernels_{language}", FOLDER / f"kernels_{language}.py")
    module = importlib.util.module_from_spec(spec)
    with monkeypatch.context() as patch:
        for name in (language, f"{language}.language", *(["triton.language.extra"] * (language == "triton"))):
            patch.setitem(sys.modules, name, importlib.import_module(f"tegula.{name}"))
        spec.loader.exec_module(module)
    return module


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
