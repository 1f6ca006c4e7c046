"""What makes a test suite's kernels quick to compile: drafts, and the bound that saves planning for a GPU."""

import numpy as np
import pytest

from tegula import compiler, ir
from tegula.cpu import fit, printer
from tegula.errors import ResourceError
from tegula.hardware.devices import Target
from tegula.passes.context import Options
from tegula.runtime import Launcher
from tegula.toolchain import host

FUNCTIONS = ["exp", "exp2", "log", "log2", "tanh", "erf", "sin", "cos"]


def test_a_draft_gives_the_same_bits(sketch):
    build = sketch()
    x, y, out = (build.tensor(ir.FLOAT32, *shape) for shape in [(37, 37), (37, 37), (len(FUNCTIONS), 37, 37)])
    a, b, c = build.loaded(x), build.loaded(y), build.tile(ir.FLOAT32, 37, 37)
    build.emit(ir.Matmul(a.region, b.region, c.region, ir.FALSE))
    for place, name in enumerate(FUNCTIONS):
        with build.parallel((37, 37)) as (i, j):
            build.store(out.at(place, i, j), ir.apply(name, a[i, j] * b[i, j] - c[i, j]) * b[j, i] + a[j, i] * a[i, j])
    operands, results = np.random.default_rng(0).standard_normal((2, 37, 37), np.float32), []
    for draft in (False, True):
        results.append(np.zeros(out.extents, np.float32))
        Launcher(build.program, target="cpu", options=Options(draft=draft))(*operands, results[-1])
    np.testing.assert_array_equal(*results)
    a, b = operands.astype(np.float64)
    np.testing.assert_allclose(results[1][4], np.tanh(a * b - a @ b) * b.T + a.T * a, atol=1e-4)


@pytest.mark.parametrize(("blocks", "builds"), [(1, []), (1 << 20, [False])])
def test_a_draft_is_optimized_for_a_long_launch(sketch, monkeypatch, blocks, builds):
    build = sketch(blocks)
    with build.parallel((1024,)) as (i,), build.when(ir.equal(build.block_id, 0)):
        x = build.tensor(ir.FLOAT32, 1024)
        build.store(x.at(i), x[i] + 1)
    launcher, values = Launcher(build.program, target="cpu", options=Options(draft=True)), np.zeros(1024, "f")
    asked, usual = [], printer.build
    monkeypatch.setattr(printer, "build", lambda source, draft=False: asked.append(draft) or usual(source, draft))
    launcher(values)
    launcher(values)
    assert [draft for draft in asked if not draft] == builds and (values == 2).all()


@pytest.mark.skipif("fma" not in host.host_cpu().features, reason="the processor cannot fuse")
@pytest.mark.parametrize(("contract", "error"), [(True, 2.0**-24), (False, 0)])
def test_only_a_product_with_one_use_is_fused(sketch, contract, error):
    build = sketch()
    x, out = build.tensor(ir.FLOAT32, 2), build.tensor(ir.FLOAT32, 3)
    square = x[0] * x[0]
    for place, value in enumerate([square - x[1], x[1] - square, square - ir.maximum(square, 0)]):
        build.store(out.at(place), value)
    found, launcher = np.ones(3, "f"), Launcher(build.program, target="cpu", options=Options(contract=contract))
    launcher(np.array([1 + 2**-12, 1 + 2**-11], "f"), found)
    assert found.tolist() == [error, -error, 0]


@pytest.mark.parametrize(("depth", "is_sure", "fits"), [(64, True, True), (512, False, True), (2048, False, False)])
def test_a_plan_for_the_gpu_decides_what_the_bound_cannot(sketch, depth, is_sure, fits):
    build, gpu = sketch(), Target("cpu").model
    a, b = (build.loaded(build.tensor(ir.FLOAT16, *shape)) for shape in [(64, depth), (depth, 64)])
    out, total = build.tensor(ir.FLOAT32, 64, 64), build.tile(ir.FLOAT32, 64, 64)
    build.emit(ir.Matmul(a.region, b.region, total.region, ir.FALSE), ir.Copy(total.region, out.region))
    assert fit.surely_fits(build.kernel, gpu) == is_sure
    if fits:
        compiler.source(build.program, "cpu", Options(fit_gpu=True))
        (planned,) = compiler.translate(build.program, Target("emulator", gpu), Options())
        assert 0 < planned.lowered.shared_bytes <= fit.most_shared_bytes(build.kernel)
    else:
        with pytest.raises(ResourceError, match="shared memory"):
            compiler.source(build.program, "cpu", Options(fit_gpu=True))
