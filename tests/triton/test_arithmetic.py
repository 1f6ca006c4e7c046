"""Operators, promotion, conversions and mathematics."""

import math

import numpy as np
import pytest
import torch

import tegula.triton as triton
import tegula.triton.language as tl
from tegula.runtime import use_target
from tegula.triton.language.extra import libdevice
from tegula.triton.tools.compile_only import kernel_source


@triton.jit
def apply(x, y, out, FUNCTION: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    results = FUNCTION(tl.load(x + at), tl.load(y + at))
    for row in tl.static_range(len(results)):
        tl.store(out + row * N + at, results[row])


def check(function, x, y, expected, device, dtype=torch.float64, **tolerances):
    out = torch.zeros(len(expected), len(x), dtype=dtype, device=device)
    apply[(1,)](x.to(device), y.to(device), out, function, len(x))
    want = torch.stack([torch.as_tensor(row).to(dtype) for row in expected])
    torch.testing.assert_close(out.cpu(), want, equal_nan=True, **{"rtol": 0, "atol": 0} | tolerances)


def test_integer_operators_truncate_wrap_and_keep_the_sign(device):
    def results(a, b):
        small = a.to(tl.int8)
        return a // b, a % b, a // 4, a % 4, a >> 1, a << 28, small * small, small.to(tl.uint8) >> 1, ~a, -7 // 2

    a, b = torch.arange(-24, 24, dtype=torch.int32), torch.tensor([3, -3, 7, -8] * 12, dtype=torch.int32)
    small = a.to(torch.int8)
    quotients = [torch.div(a, b, rounding_mode="trunc"), a.fmod(b), torch.div(a, 4, rounding_mode="trunc"), a.fmod(4)]
    rest = [a >> 1, a << 28, small * small, small.view(torch.uint8) >> 1, ~a, [-4] * 48]
    check(triton.jit(results), a, b, quotients + rest, device)


@pytest.mark.parametrize("version", ["1", "3"])
def test_the_versions_differ_in_float_remainder_and_right_shift(device, version, monkeypatch):
    monkeypatch.setenv("TEGULA_TRITON", version)

    @triton.jit
    def kernel(x, n, out):
        at = tl.arange(0, 4)
        tl.store(out + at, tl.load(x + at) % 3.0)
        tl.store(out + 4 + at, tl.load(n + at) >> 28)

    out, values = torch.zeros(8, device=device), torch.tensor([7, -7, 2, -1], device=device)
    kernel[(1,)](values.float(), values.int(), out)
    assert out.tolist() == ([1, 2, 2, 2, 0, 15, 0, 15] if version == "1" else [1, -1, 2, -1, 0, -1, 0, -1])


def test_result_types():
    @triton.jit
    def kernel():
        half, brain, byte = tl.zeros((2,), tl.float16), tl.zeros((2,), tl.bfloat16), tl.zeros((2,), tl.int8)
        named = 0.5
        tl.static_assert((half * 0.5).dtype == tl.float16 and (half * named).dtype == tl.float32)
        tl.static_assert((half / half).dtype == tl.float32 and (half + brain).dtype == tl.float16)
        tl.static_assert((brain + brain).dtype == tl.bfloat16 and (brain + byte).dtype == tl.float32)
        tl.static_assert((byte + 1).dtype == tl.int8 and (byte + 1.0).dtype == tl.float32)
        tl.static_assert((byte + byte.to(tl.uint8)).dtype == tl.uint8 and (byte / byte).dtype == tl.float32)
        tl.static_assert(((byte < 1000) + 1).dtype == tl.int32 and tl.maximum(brain, brain).dtype == tl.float32)
        tl.static_assert(tl.sum(byte).dtype == tl.int32 and tl.sum(half).dtype == tl.float16)
        tl.static_assert(tl.max(half).dtype == tl.float32 and tl.to_tensor(2**31).dtype == tl.uint32)
        tl.static_assert(half.type.element_ty.is_fp16() and half[:, None].shape == [2, 1])

    assert kernel.trial(grid=(1,)).launcher.program.kernels[0].body is not None


def test_conversions(device):
    def results(x, _):
        truncated = x.to(tl.bfloat16, fp_downcast_rounding="rtz")
        return x.to(tl.int32), x.to(tl.float16), x.to(tl.float8e4nv), truncated, x.to(tl.int32, bitcast=True), x != 0

    x = torch.tensor([0.0, -2.7, 2.7, 0.3, 100.49, -1 / 3, 447.0, 1.99999])
    truncated = (x.view(torch.int32) & -0x10000).view(torch.float32)
    expected = [x.int(), x.half(), x.to(torch.float8_e4m3fn).float(), truncated, x.view(torch.int32), x != 0]
    check(triton.jit(results), x, x, expected, device)


def test_nan_in_minimum_maximum_and_comparisons(device):
    def results(a, b):
        loud = tl.maximum(a, b, tl.PropagateNan.ALL)
        return tl.minimum(a, b), loud, tl.clamp(b, -1, 1), a != b, a >= b, min(a, b, 0.5), tl.where(a < b, a, 9)

    a, b = torch.tensor([math.nan, 1, 2, -3]), torch.tensor([1, -4, 2, 5.0])
    expected = [a.fmin(b), a.maximum(b), b.clamp(-1, 1), a != b, a >= b, a.fmin(b).clamp(max=0.5), a.where(a < b, 9)]
    check(triton.jit(results), a, b, expected, device)


def test_mathematics(device):
    def results(x, y):
        return (
            *(tl.exp(x), tl.exp2(x), tl.log(y), tl.log2(y), tl.sqrt(y), tl.rsqrt(y), x.sin(), tl.cos(x), tl.erf(x)),
            *(tl.floor(x), tl.ceil(x), tl.abs(x), x / y, tl.fma(x, y, 1), tl.sigmoid(x), tl.softmax(x)),
        )

    x, y = torch.linspace(-3, 3, 24), torch.linspace(0.1, 9, 24)
    expected = [x.exp(), x.exp2(), y.log(), y.log2(), y.sqrt(), y.rsqrt(), x.sin(), x.cos(), x.erf()]
    expected += [x.floor(), x.ceil(), x.abs(), x / y, x * y + 1, x.sigmoid(), x.softmax(0)]
    check(triton.jit(results), x, y, expected, device, rtol=1e-5, atol=1e-6)


def test_libdevice_on_floats(device):
    def results(x, y):
        return (
            *(libdevice.tanh(x), libdevice.pow(y, x), libdevice.pow(x, 2), libdevice.atan2(x, y), libdevice.llrint(x)),
            *(libdevice.sinpi(x), libdevice.cospi(x), libdevice.normcdf(x), libdevice.ldexp(x, -3)),
            *(libdevice.float2int_rd(x), libdevice.ilogb(y), libdevice.isnan(x), libdevice.fast_expf(x)),
            *(tl.math.log1p(y), tl.extra.cuda.libdevice.norm3d(x, y, y)),
        )

    x, y = torch.arange(-12, 12) / 4, torch.linspace(0.1, 9, 24)
    turns = x.double() * math.pi
    expected = [x.tanh(), y**x, x * x, x.atan2(y), x.round(), turns.sin(), turns.cos(), torch.special.ndtr(x), x / 8]
    expected += [x.floor(), y.log2().floor(), x.isnan(), x.exp(), y.log1p(), (x * x + 2 * y * y).sqrt()]
    check(triton.jit(results), x, y, expected, device, rtol=1e-5, atol=1e-6)


def test_libdevice_on_integers(device):
    def results(a, b):
        return libdevice.popc(a), libdevice.clz(a), libdevice.hadd(a, b), libdevice.byte_perm(a, b, 0x0415)

    a, b = [1, -1, 0x01020304, 2**31 - 1], [0, 6, 0x05060708, 2**31 - 1]
    raw = [np.array(pair, np.int32).view(np.uint8) for pair in zip(a, b, strict=True)]
    mixed = [int(pair[[5, 1, 4, 0]].view(np.int32)[0]) for pair in raw]
    expected = [[1, 32, 5, 31], [31, 0, 7, 1], [(x + y) >> 1 for x, y in zip(a, b, strict=True)], mixed]
    check(triton.jit(results), torch.tensor(a).int(), torch.tensor(b).int(), expected, device, torch.int64)


def test_inline_ptx(device):
    def results(a, b):
        text = "{ .reg .b32 t; and.b32 t, $1, 0x0F0F0F0F; add.u32 $0, t, t; }"
        nibbles = tl.inline_asm_elementwise(text, "=r,r", [a.to(tl.int8)], tl.int8, is_pure=True, pack=4)
        text = "add.f32 $0, $2, $3; mul.f32 $1, $2, $3;"
        pair = tl.inline_asm_elementwise(text, "=&f,=f,f,f", [a, b], (tl.float32, tl.float32), is_pure=True, pack=1)
        text = """{
            .reg .pred p;  // one comment; and another
            setp.gt.f32 p, $1, 20.; @p sub.rn.f32 $0, $1, 0f3F000000; @!p mul.ftz.f32 $0, $1, 1e-39;
        }"""
        guarded = tl.inline_asm_elementwise(text, "=&r,r", [a], tl.float32, is_pure=True, pack=1)
        narrow = tl.inline_asm_elementwise("cvt.rn.bf16.f32 $0, $1;", "=h,f", [a + 256], tl.bfloat16, True, 1)
        text = "cvt.rmi.s32.f32 $0, $1; shr.s32 $0, $0, 1;"
        return nibbles, *pair, guarded, narrow, tl.inline_asm_elementwise(text, "=r,f", [-b], tl.int32, True, 1)

    a, b = torch.arange(1.0, 33), torch.arange(32.0) / 2
    expected = [(a.int() & 15) * 2, a + b, a * b, (a - 0.5) * (a > 20), (a + 256).bfloat16(), (-b / 2).floor()]
    check(triton.jit(results), a, b, expected, device)


def test_inline_ptx_takes_immediates(device):
    def results(a, b):
        text, whole = "and.b32 $0, $1, $2; add.s32 $0, $0, $3;", b.to(tl.int32)
        return (tl.inline_asm_elementwise(text, "=r,r,n,i", [whole, 6, -3], tl.int32, is_pure=True, pack=1),)

    def varying(a, b):
        return (tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,n", [b.to(tl.int32)], tl.int32, True, 1),)

    b = torch.arange(32.0)
    check(triton.jit(results), b, b, [(b.int() & 6) - 3], device)
    with pytest.raises(triton.CompilationError, match="known at compile time"):
        check(triton.jit(varying), b, b, [b], device)


@triton.jit
def by_thread(out):
    thread = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, is_pure=True, pack=1)
    if thread < 8:
        text = "st.global.u32 [$1], $2; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(text, "=r,l,r", [out + thread, thread], tl.int32, is_pure=False, pack=1)
    tl.inline_asm_elementwise("bar.sync 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@pytest.mark.targets("cuda")
def test_every_thread_runs_scalar_ptx_that_has_effects(device):
    by_thread[(1,)](out := torch.zeros(9, dtype=torch.int32, device=device))
    assert out.tolist() == [*range(8), 0]


def test_no_condition_on_the_thread_guards_scalar_ptx():
    assert "thread == 0" not in kernel_source(by_thread, "*i32", "cuda:sm_90a")


def test_the_emulator_names_the_instruction_that_it_lacks():
    with use_target("emulator"), pytest.raises(triton.CompilationError, match=r"only on a GPU.*mov.u32 %0, %tid.x"):
        by_thread[(1,)](torch.zeros(9, dtype=torch.int32))


def test_map_elementwise_branches_for_each_element(device):
    @triton.jit
    def steps(n, limit):
        count = 0
        while n > 1 and count < limit:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            count += 1
        return count, n

    def results(a, b):
        return tl.map_elementwise(steps, a, b)

    a, b = torch.tensor([1, 2, 3, 6, 7]).int(), torch.tensor([9, 9, 9, 9, 2]).int()
    check(triton.jit(results), a, b, [[0, 1, 7, 8, 2], [1, 1, 1, 1, 11]], device)


def test_random_numbers_equal_those_of_triton(device):
    """The expected values come from the interpreter of Triton 3.6."""

    def results(narrow, wide):
        return tl.randint(42, narrow), tl.rand(42, narrow), tl.randn(42, narrow), tl.randn4x(-3, wide)[3]

    words, uniform = [1352259593, 968438092, 1539146673, 2353681052], [0.629695, 0.450964, 0.716721, 0.903982]
    normal = [[-0.821837, -1.257346, 0.329644, -0.052739], [0.73951, -0.705974, -2.063443, 1.425447]]
    offsets = torch.arange(5, 9)
    check(triton.jit(results), offsets.int(), offsets + 2**33, [words, uniform, *normal], device, atol=1e-5)


def test_philox_gives_the_published_answers(device):
    """The known-answer vectors of Random123, for Philox4x32-10."""

    @triton.jit
    def kernel(seeds, counters, out):
        at = tl.arange(0, 3)
        words = tl.philox(tl.load(seeds + at), *[tl.load(counters + 4 * at + n) for n in range(4)])
        for n in tl.static_range(4):
            tl.store(out + 4 * at + n, words[n])

    seeds = np.array([0, 2**64 - 1, 0x299F31D0A4093822], np.uint64).view(np.int64)
    counters = np.array([[0] * 4, [2**32 - 1] * 4, [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]], np.uint32)
    out = torch.zeros(3, 4, dtype=torch.int64, device=device)
    kernel[(1,)](torch.tensor(seeds, device=device), torch.tensor(counters.view(np.int32), device=device), out)
    assert out.tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ]


def test_no_name_hides_a_function_of_libdevice():
    assert not vars(libdevice).keys() & set(libdevice.__all__)


def test_literals_logic_and_spare_colons(device):
    def results(a, b):
        return a + 100, a.logical_and(b), a.logical_or(b), tl.sum(b)[:, None] + a[:, :]

    a, b = torch.tensor([100, 0, 0], dtype=torch.int8), torch.tensor([1, 2, 0], dtype=torch.int8)
    check(triton.jit(results), a, b, [[-56, 100, 100], [1, 0, 0], [1, 1, 0], [103, 3, 3]], device)
