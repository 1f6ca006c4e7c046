"""The limits that ptxas and the driver set, met by the compiler before either of them is asked."""

import numpy as np
import pytest

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
from tegula.errors import CompileError, ResourceError
from tegula.runtime import Launcher, Options


def wide_product(rows, columns, operand):
    pytest.importorskip("cuda.bindings")

    @T.prim_func
    def product(
        a: T.Tensor((rows, 64), "float16"), b: T.Tensor((columns, 64), "float16"), c: T.Tensor((rows, columns))
    ):
        with T.Kernel(1, threads=2 * rows):
            left, right = T.alloc_shared((rows, 16), "float16"), T.alloc_shared((columns, 16), "float16")
            held, total = T.alloc_fragment((rows, 16), "float16"), T.alloc_fragment((rows, columns), "float32")
            T.clear(total)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(a[0, step * 16], left)
                T.copy(b[0, step * 16], right)
                for i, j in T.Parallel(rows, 16):
                    held[i, j] = -left[i, j]
                T.gemm(held if operand == "fragment" else left, right, total, transpose_B=True)
            T.copy(total, c)

    return product.program


@pytest.mark.parametrize(
    ("rows", "columns", "operand", "keeps_wgmma"),
    [
        (64, 208, "shared", True),
        (64, 200, "fragment", True),
        (64, 256, "shared", True),
        (192, 256, "shared", True),
        (256, 192, "fragment", True),
        (256, 200, "fragment", False),
        (256, 256, "shared", False),
        (512, 128, "shared", False),
    ],
)
def test_a_wide_product_has_the_registers_that_ptxas_wants_at_launch(rows, columns, operand, keeps_wgmma):
    (kernel,) = Launcher(wide_product(rows, columns, operand), target="cuda:sm_90").compiled()
    assert (f"wgmma.mma_async.sync.aligned.m64n{columns}" in kernel.ptx) == keeps_wgmma


def test_what_ptxas_cannot_fit_is_the_users_to_shrink():
    launcher = Launcher(wide_product(64, 256, "shared"), Options(producer=False, max_registers=64), "cuda:sm_90")
    with pytest.raises(ResourceError, match=r"test_hardware.py:\d+: ptxas cannot fit"):
        launcher.compiled()


@pytest.mark.parametrize(("where", "most"), [("emulator:sm_90", 16), ("emulator:sm_80", 1)])
def test_the_largest_cluster_runs_and_a_larger_one_is_refused_at_its_line(where, most):
    def launch(blocks):
        @T.prim_func
        def mark(out: T.Tensor((32,), "int32")):
            with T.Kernel(32, threads=32, cluster_dims=blocks) as block:
                out[block] = block

        tilelang.compile(mark, target=where)(out := np.zeros(32, np.int32))
        return out.tolist()

    assert launch(most) == list(range(32))
    with pytest.raises(CompileError, match=rf"test_hardware.py:\d+: a cluster has {2 * most} blocks"):
        launch(2 * most)
