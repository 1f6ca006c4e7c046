"""The CUDA text: what it holds, that every architecture accepts it, and which calls are refused."""

import re

import pytest

from tegula import ir
from tegula.codegen import ptx
from tegula.codegen.cuda import cuda_source
from tegula.errors import CompileError, Loc
from tegula.toolchain import nvrtc

HERE = Loc("kernels.py", 12)


def kernel_of(write, **fields):
    b, thread = ir.Builder(HERE), ir.index_var("tid", 128)
    tile = b.allocate("tile", ir.UINT64, [64], ir.Scope.SHARED)
    write(b, thread, tile)
    ids = tuple(ir.index_var(name, 2) for name in ("bx", "by", "bz"))
    return ir.Kernel("_scale", (ir.ONE,) * 3, ids, 128, thread, b.finish(), shared_offsets={tile: 2048}, **fields)


def test_the_frame_and_only_the_intrinsics_in_use():
    def write(b, thread, tile):
        b.call("cp_async", tile.at(thread), ir.tensor("data", ir.UINT64, [64]).at(thread), thread < 64, params=(8,))
        b.call("cp_async_wait", params=(2,))

    text = cuda_source(kernel_of(write, min_blocks=3, cluster=2))
    assert "__launch_bounds__(128, 3) __cluster_dims__(2, 1, 1)\nvoid scale_kernel(u64* data) {" in text
    assert "u64* const tile = (u64*)(tg_shared + 2048);" in text
    assert '#line 12 "kernels.py"' in text and "#line" not in cuda_source(kernel_of(write), line_directives=False)
    assert set(re.findall(r"^TG_FN \w+ (\w+)", text, re.MULTILINE)) == {
        "tg_shared_address",
        "tg_cp_async_8",
        "tg_cp_async_wait_2",
    }
    assert "#include" not in text


def test_results_are_numbered_before_inputs():
    text = ptx.wrapper("f", "op {$d}, [$p], $r, %tid;", "shared p, +u32[2] d, =float r")
    assert '"op {%0, %1}, [%3], %2, %%tid;"' in text
    assert text.startswith("TG_FN float f(const void* p, void* d) {")


@pytest.mark.parametrize("arch", ["sm_80", "sm_89"])
def test_what_hopper_added_has_a_stand_in_on_older_gpus(arch):
    def write(b, thread, tile):
        for dtype, count in ((ir.FLOAT32, 4), (ir.BFLOAT16, 2)):
            terms = ir.tensor("terms", dtype, [8])
            b.call("reduce_add", terms.at(0), terms.at(4), params=(count,))
        b.call("convert_pair", ir.tensor("pair", ir.FLOAT8_E4M3FN, [2]).at(0), ir.cast(thread, ir.FLOAT32), 2.0)
        with b.when(b.call_for(ir.BOOL, "elect")):
            b.call("mbarrier_init", tile.at(0), 1)
        for name in ("fence_barrier_init", "fence_proxy_async", "grid_dependency_wait"):
            b.call(name)
        b.call("mbarrier_arrive", tile.at(0))
        b.call("mbarrier_wait", tile.at(0), 0)

    assert "mbarrier.test_wait" in nvrtc.compile_cuda(cuda_source(kernel_of(write)), arch).ptx


@pytest.mark.parametrize(
    ("name", "params", "words"),
    [
        ("teleport", (), "no intrinsic called `teleport`"),
        ("cp_async", (2,), "cannot take 2 as its size"),
        ("mma", ("m16n8k32", "f32", "f16", "f16"), "use one of m16n8k8, m16n8k16"),
        ("wgmma_ss", (64, "f32", "tf32", "tf32", 0, 1), "cannot transpose operands of type tf32"),
        ("set_max_registers", (100, 1), "multiple of 8"),
    ],
)
def test_a_call_that_no_instruction_serves_is_refused_at_its_line(name, params, words):
    with pytest.raises(CompileError, match=rf"kernels\.py:12: (.|\n)*{words}"):
        cuda_source(kernel_of(lambda b, thread, tile: b.call(name, params=params)))
