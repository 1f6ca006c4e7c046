"""Users' C++: the flags and headers that it is compiled with, and the layouts that it sees."""

import re

import pytest
import torch
from tegula.tilelang.cuda.intrinsics.macro.wgmma_macro_generator import TensorCoreIntrinEmitter

import tegula
import tegula.tilelang as tilelang
import tegula.tilelang.language as T
from tegula.tilelang.tvm import tirx

ON_THREADS = pytest.mark.targets("cuda", "emulator")


def answer(device, flags=None, source=None):
    @T.prim_func
    def ask(out: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1, prelude=source):
            out[0] = T.call_extern("int32", "answer")

    tilelang.compile(ask, compile_flags=flags)(out := torch.zeros(1, dtype=torch.int32, device=device))
    return out.item()


@ON_THREADS
def test_headers_are_read_afresh_from_where_the_flags_say(device, tmp_path):
    (folder := tmp_path / "more headers").mkdir()
    (folder / "base.h").write_bytes(b'\xef\xbb\xbf#pragma once\r\n#include "base.h"\r\nconstexpr int base = BASE;\r\n')
    (tmp_path / "answer.h").write_text(
        '#if 0\n#include <base.h>\n#endif\n#include <cstdint>\n// #include MISSING\n#include "base.h"\n'
        '#include <base.h>\n#include "step.h"\n__device__ int32_t answer() { return base + SUM(step, 100); }\n'
    )
    flags = [
        "-O3",
        "-include",
        str(tmp_path / "answer.h"),
        f"'-I{folder}'",
        "-DBASE=1 -UBASE",
        "--define-macro BASE=20",
    ]
    for step in (3, 4):
        (tmp_path / "step.h").write_text(f"#ifndef STEP\n#define STEP\nconstexpr int step = {step};\n#endif\n")
        assert answer(device, [*flags, "-DSUM(a,b)=a+b"]) == 120 + step


def test_faults_of_flags_and_headers_are_named(tmp_path):
    (header := tmp_path / "endless.h").write_text('#include "endless.h"\n')
    (broken := tmp_path / "broken.h").write_text("\n\nint answer() { return missing; }\n")
    for flags, words in (
        ("-include nowhere.h", "no such file"),
        (f"--pre-include={header}", "100 levels"),
        (f"-include {broken}", r"broken.h.3\b"),
        ("--options-file more.txt", "--options-file"),
        ("--ftz=maybe", "--ftz"),
        ("-D", "needs a value"),
    ):
        with pytest.raises(tegula.CompileError, match=words):
            answer("cpu", flags)


@T.prim_func
def quotient(x: T.Tensor((2,), "float32")):
    with T.Kernel(1, threads=1):
        x[0] = x[0] / x[1]


def test_flags_choose_the_rounding_of_a_division():
    def is_exact(*flags):
        return "div.rn" in tilelang.compile(quotient, target="cuda", compile_flags=flags).compiled()[0].ptx

    assert is_exact() and is_exact("--use_fast_math", "-prec-div", "true")
    assert not is_exact("--use_fast_math") and not is_exact("--prec-div=false")


@pytest.mark.targets("cuda", "emulator", "cpu")
@pytest.mark.parametrize(("flag", "want"), [("-ftz=true", 0), ("-ftz=false", 2.0**-130)])
def test_subnormals_are_flushed_on_request(device, flag, want):
    tilelang.compile(quotient, compile_flags=flag)(x := torch.tensor([2.0**-120, 2.0**10], device=device))
    assert x[0].item() == want


NUMBERING = "__device__ void number(float* own, int count) { for (int r = 0; r < count; ++r) own[r] += %s; }"


@ON_THREADS
def test_cpp_sees_a_fragments_registers_in_the_annotated_order(device):
    @T.prim_func
    def number(out: T.Tensor((4, 64), "float32")):
        with T.Kernel(1, threads=64, prelude=NUMBERING % "threadIdx.x * 100 + r"):
            tile = T.alloc_fragment((4, 64), "float32")
            T.annotate_layout({tile: T.Fragment((4, 64), lambda i, j: (j // 2, j % 2 * 4 + i))})
            if T.get_thread_binding() >= 32:
                T.fill(tile, 0.5)
                T.call_extern("void", "number", T.address_of(tile[0, 1]), 4)
                T.copy(tile, out)

    tilelang.compile(number)(out := torch.zeros(4, 64, device=device))
    assert out.tolist() == [[0.5 + j % 2 * ((32 + j // 2) * 100 + i) for j in range(64)] for i in range(4)]


SWIZZLED = """
__device__ void identity(half_t* tile) {
  for (int at = threadIdx.x; at < 64 * 64; at += 128)
    tile[at / 64 * 64 + (at % 64 / 8 ^ at / 64 % 8) * 8 + at % 8] = at / 64 == at % 64;
}
"""


@ON_THREADS
def test_cpp_sees_the_layouts_of_a_products_operand_and_result(device):
    @T.prim_func
    def product(x: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128, prelude=SWIZZLED + NUMBERING % "r"):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(x, a)
            T.call_extern("void", "identity", b)
            T.fence_proxy_async()
            T.gemm(a, b, c, clear_accum=True)
            T.call_extern("void", "number", c.data, 32)
            T.copy(c, out)

    x, out = torch.randint(9, (64, 64), device=device).half(), torch.zeros(64, 64, device=device)
    (kernel := tilelang.compile(product))(x, out)
    row, column = torch.arange(64, device=device)[:, None], torch.arange(64, device=device)
    assert torch.equal(out, x + column // 8 * 4 + row // 8 % 2 * 2 + column % 2)
    assert "tg_wgmma_ss" in kernel.get_kernel_source()


def test_a_fragment_whose_layout_cpp_cannot_know_is_refused():
    @T.prim_func
    def number(out: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=64, prelude=NUMBERING % "r"):
            tile = T.alloc_fragment((256,), "float32")
            T.call_extern("void", "number", tile, 4)
            T.copy(tile, out)

    with pytest.raises(tegula.CompileError, match=r"test_extern.py:\d+: C\+\+ cannot know which elements"):
        tilelang.lower(number, target="cuda")


STEP = """
#include <tl_templates/cuda/instruction/wgmma.h>
__device__ void step(float* c, bfloat16_t* a, bfloat16_t* b) {
  using tl::DataType;
  tl::GmmaDescriptor left, right;
  tl::initialize_wgmma_descriptor<1, 1, 64>(left, a);
  tl::initialize_wgmma_descriptor<1, 1, 64>(right, b);
#pragma unroll
  for (int k = 0; k < 4; ++k)
    tl::wgmma_ss<DataType::kBFloat16, DataType::kBFloat16, DataType::kFloat32, 64, 24, 16, false, false>(
        left + 2 * k, right + 2 * k, (uint32_t*)c, k > 0);
}
"""


def by_emitter(in_cpp):
    emitter = TensorCoreIntrinEmitter(
        "bfloat16", "bfloat16", "float32", False, True, 4, 1, warp_row_tiles=16, warp_col_tiles=24, chunk=64
    )

    @T.prim_func
    def product(x: T.Tensor((88, 64), "bfloat16"), out: T.Tensor((64, 24), "float32")):
        with T.Kernel(1, threads=128, prelude=STEP):
            a, b = T.alloc_shared((64, 64), "bfloat16"), T.alloc_shared((24, 64), "bfloat16")
            c = T.alloc_fragment((64, 24), "float32")
            T.annotate_layout({tile: tilelang.layout.make_swizzled_layout(tile) for tile in (a, b)})
            T.annotate_layout({c: emitter.make_mma_store_layout(c)})
            T.copy(x[0, 0], a)
            T.copy(x[64, 0], b)
            if in_cpp:
                T.fence_proxy_async()
                T.sync_threads()
                T.warpgroup_arrive()
                T.call_extern("void", "step", c, a, b)
                T.warpgroup_commit_batch()
                T.wait_wgmma(0)
                T.warpgroup_fence_operand(c, num_regs=12)
            else:
                emitter.wgmma(a, b, c, clear_accum=True)
            T.copy(c, out)

    return tilelang.compile(product, target="cuda")


@ON_THREADS
@pytest.mark.parametrize("in_cpp", [False, True])
def test_products_in_the_terms_of_the_wgmma_emitter(device, in_cpp):
    x, out = torch.randint(9, (88, 64), device=device).bfloat16(), torch.zeros(64, 24, device=device)
    if in_cpp and device == "cpu":
        with pytest.raises(tegula.CompileError, match="`step` has inline PTX, which needs a GPU"):
            by_emitter(in_cpp)(x, out)
    else:
        by_emitter(in_cpp)(x, out)
        assert torch.equal(out, x[:64].float() @ x[64:].float().T)


def test_tilelangs_templates_give_the_instructions_of_a_product():
    def instructions(in_cpp):
        (kernel,) = by_emitter(in_cpp).compiled()
        assert not kernel.usage.serialized_wgmma and not kernel.usage.stack_bytes
        return [re.sub(r"(%[a-z]+)\d+|\s", r"\1", each) for each in re.findall(r"wgmma\.[^;]*", kernel.ptx)]

    assert instructions(in_cpp=True) == instructions(in_cpp=False) != []


def test_stores_that_cpp_starts_are_committed():
    @T.prim_func
    def add(out: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=1):
            T.call_extern("void", "tl::tma_store_add", T.alloc_shared((32,), "float32"), out, 128)
            T.tma_store_arrive()
            T.tma_store_wait(0)

    ptx = tilelang.compile(add, target="cuda").compiled()[0].ptx
    assert re.findall(r"async\.bulk\.(\w+)", ptx) == ["global", "commit_group", "wait_group"]


def test_markers_can_be_dropped_from_a_function():
    @T.prim_func
    def marked(out: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            T.evaluate(T.call_extern("handle", "marker", 7))
            out[0] = 5

    def drop(node):
        is_marker = isinstance(node, tirx.Evaluate) and node.value.args[0].value == "marker"
        return tirx.Evaluate(tirx.IntImm("int32", 0)) if is_marker else node

    body = tirx.stmt_functor.ir_transform(marked.body, None, drop)
    assert tilelang.compile(tirx.PrimFunc(marked.params, body, attrs=marked.attrs), out_idx=0)().item() == 5
    with pytest.raises(tegula.CompileError, match=r"tirx\.For is one of"):
        tirx.stmt_functor.post_order_visit(marked.body, lambda node: isinstance(node, tirx.For))


PAIRS = """
#include <cuda_fp8.h>
#include <cutlass/numeric_types.h>
__device__ void pairs(float* x) {
  const __half2 a = __floats2half2_rn(x[0], x[1]), b = __nv_cvt_fp8x2_to_halfraw2(0xc038, __NV_E4M3);  // 1 and -2
  *(float2*)x = __half22float2(__hsub2(__hmul2(a, b), __hneg2(a)));
  const __nv_bfloat162 c = __float22bfloat162_rn({x[2], x[3]});
  x[2] = __fsub_rn(__high2float(__hfma2(c, c, __hadd2(c, c))), __hsub(c.y, c.x));
  x[3] = __nv_cvt_float2_to_fp8x2({1e9f, 1}, __NV_SATFINITE, __NV_E4M3);
  x[4] = __vmaxs2(0x0001ffff, cutlass::half_t::bitcast(2).raw()) + (__vcmpeq4(0x0102, 0x0103) == 0xffffff00);
}
"""


@pytest.mark.targets("cuda", "cuda:sm_80", "emulator")
def test_cudas_functions_of_pairs(device):
    @T.prim_func
    def pairs(x: T.Tensor((5,), "float32")):
        with T.Kernel(1, threads=1, prelude=PAIRS):
            T.call_extern("void", "pairs", x)

    tilelang.compile(pairs)(x := torch.tensor([3.0, 5, 1, 4, 0], device=device))
    assert x.tolist() == [6, -5, 21, 0x387E, 0x10003]
    with tegula.runtime.use_target("cuda"):
        assert "fma.rn.f16x2" in tilelang.compile(pairs).compiled()[0].ptx


@ON_THREADS
@pytest.mark.parametrize("run", [1, 4])
def test_a_trip_passes_its_own_elements_of_a_fragment(device, run):
    def numbering(annotated):
        @T.prim_func
        def number(x: T.Tensor((8, 64), "float32")):
            with T.Kernel(1, threads=64, prelude=NUMBERING % "r + 1"):
                tile = T.alloc_fragment((8, 64), "float32")
                if annotated:
                    T.annotate_layout({tile: T.Fragment((8, 64), lambda i, j: (i * 8 + j // 8, j % 8))})
                T.copy(x, tile)
                for i, j in T.Parallel(8, 64 // run):
                    T.call_extern("void", "number", T.address_of(tile[i, j * run]), run)
                T.copy(tile, x)

        return tilelang.compile(number)

    x = torch.rand(8, 64, device=device)
    numbering(annotated=run > 1)(out := x.clone())
    assert torch.equal(out, x + (torch.arange(64, device=device) % run + 1))
    if run > 1:
        with pytest.raises(tegula.CompileError, match="cannot know which elements"):
            numbering(annotated=False)
