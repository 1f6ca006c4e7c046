"""Triton 3.6 to 3.9: the rules that changed between them, and what the later ones added."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tegula.triton as triton
import tegula.triton.language as tl
from tegula import KernelFault
from tegula.triton import dialect, knobs
from tegula.triton.runtime.jit import mangle_type
from tegula.triton.tools import ragged_tma
from tegula.triton.tools.mxfp import MXFP4Tensor, MXScaleTensor
from tegula.triton.tools.tensor_descriptor import TensorDescriptor

one_of_each = pytest.mark.targets("cpu", "cuda")


@pytest.mark.parametrize(
    ("torch_version", "release"),
    [
        ("2.11.0+cu130", "3.6"),
        ("2.12.1", "3.7"),
        ("2.13.0+cpu", "3.7"),
        ("2.14.0a0", "3.8"),
        ("3.0", "3.9"),
        (None, "3.9"),
    ],
)
def test_the_default_is_what_pytorch_was_built_with(torch_version, release):
    assert dialect.release_for(torch_version) == release
    assert triton.__version__.startswith(dialect.release_for(torch.__version__))


def test_the_option_sets_the_version(run_script):
    script = "import importlib.metadata, triton; print(triton.__version__, importlib.metadata.version('triton'))"
    assert run_script(script, "--triton", "3.8", "--target", "cpu").stdout == "3.8.0 3.8.0\n"


@one_of_each
@pytest.mark.parametrize(("release", "is_new"), [("3.6", False), ("3.8", False), ("3.9", True)])
def test_rules_that_changed_silently(device, monkeypatch, release, is_new):
    monkeypatch.setenv("TEGULA_TRITON", release)

    @triton.jit
    def kernel(out):
        half, brain, byte = (tl.full([2], x, kind) for x, kind in ((0.1, tl.float16), (1, tl.bfloat16), (100, tl.int8)))
        for place, value in enumerate([tl.maximum(half, 0.0), tl.fma(half, half, 1.0), tl.clamp(half, 0.0, 1.0)]):
            tl.store(out + place, value.dtype == tl.float16)
        for place, value in enumerate([tl.minimum(brain, brain), tl.cumsum(brain)]):
            tl.store(out + 3 + place, value.dtype == tl.bfloat16)
        tl.store(out + 5, tl.max(half == 0.1))
        tl.store(out + 6, tl.max(tl.cumprod(byte)) == 10000)
        tl.store(out + 7, tl.max(byte < 1000))

    kernel[(1,)](out := torch.zeros(8, dtype=torch.bool, device=device))
    assert out.tolist() == [*[is_new] * 7, True]


@pytest.mark.targets("cpu")
@pytest.mark.parametrize(("release", "total"), [("3.6", 2049), ("3.7", 2048)])
def test_a_returned_number_stays_weak_from_3_7_on(target, monkeypatch, release, total):
    monkeypatch.setenv("TEGULA_TRITON", release)

    @triton.jit
    def step(negative):
        if negative:
            return -1.0
        return 1.0

    @triton.jit
    def kernel(out):
        tl.store(out, tl.full([], 2048, tl.float16) + step(False))
        tl.store(out + 1, step(tl.program_id(0) == 0) + tl.to_tensor(2) * Span(tl.program_id(0) + 4))

    kernel[(1,)](out := torch.zeros(2))
    assert out.tolist() == [total, 7]


def handing_over(data, flags, out):
    """Each element goes from one thread of the first program to another of the second."""
    i = tl.arange(0, 128)
    if tl.program_id(0) == 0:
        tl.store(data + i, i + 1)
        tl.atomic_store(flags + i, 1)
    else:
        while tl.atomic_load(flags + 77) == 0:
            pass
        tl.store(out + i, tl.load(data + 127 - i))


@pytest.mark.targets("emulator")
def test_a_tile_of_atomics_releases_for_the_whole_program_from_3_9_on(device, monkeypatch):
    def launch(release):
        monkeypatch.setenv("TEGULA_TRITON", release)
        triton.jit(handing_over)[(2,)](*(tensors := torch.zeros(3, 128, dtype=torch.int32)))
        return tensors[2].tolist()

    assert launch("3.9") == list(range(128, 0, -1))
    with pytest.raises(KernelFault, match="race"):
        launch("3.8")


@pytest.mark.targets("emulator", "cpu", "cuda")
def test_polling(device):
    @triton.jit
    def kernel(flags, out):
        i = tl.arange(0, 64)
        if tl.program_id(0) == 0:
            tl.store(out + 64, 42)
            tl.atomic_xchg(flags + 64, 1)
        else:
            tl.store(out + i, tl.atomic_poll(flags + i, i % 3, timeout_ns=1000))
            tl.atomic_poll(flags + 64, 1)
            tl.store(out + 65, tl.load(out + 64))

    kernel[(2,)](torch.zeros(65, dtype=torch.int32, device=device), out := torch.zeros(66, device=device))
    assert out.tolist() == [*(i % 3 == 0 for i in range(64)), 42, 42]


@triton.aggregate
class Span:
    start: tl.tensor
    STEP: tl.constexpr = 2

    @triton.jit
    def moved(self):
        return tl.aggregate_replace(self, start=self.start + self.STEP)

    @triton.jit
    def __rmul__(self, factor):
        return factor * self.start


@triton.aggregate
class Scaled(Span):
    FACTOR: tl.constexpr = 10


@tl.core.extern
def hyperbolic(x, _semantic=None):
    return tl.core.extern_elementwise(
        "", "", [x], {(tl.float32,): ("__nv_tanhf", tl.float32)}, True, _semantic=_semantic
    )


@one_of_each
def test_new_names_and_syntax(device):
    @triton.jit
    def kernel(x, out):
        COUNT: tl.constexpr
        COUNT, i = 2, tl.arange(0, 4)
        tl.static_assert(COUNT.type == tl.constexpr_type(2))
        span, values = Scaled(tl.program_id(0)), tl.load(x + i)
        while (reached := span.start) < 5:
            span = span.moved()
        tl.store(out, span.start * span.FACTOR)
        tl.store(out + 1 + tl.arange(0, COUNT), tl.topk(values, COUNT, descending=False))
        tl.store(out + 3 + i, tl.standard.cumprod(tl.expect_zero(values, i > 3), dtype=tl.int32))
        tl.store(out + 7 + i, hyperbolic(tl.fdiv(values, 2.0, approx=True)))
        tl.store(out + 11 + i, (values / 3).to(tl.float8e4b15))

    x, out = torch.tensor([3.0, -1.5, 7, 2], device=device), torch.zeros(15, device=device)
    kernel[(1,)](x, out, clc=True, sched4reg=True, min_shared_mem=1024)
    assert out.tolist() == pytest.approx(
        [60, -1.5, 2, 3, -3, -21, -42, *(x / 2).tanh().tolist(), 1, -0.5, 1.75, 0.6875]
    )
    with pytest.raises(AttributeError, match="immutable"):
        Span(None).STEP = 3


@one_of_each
def test_an_assertion_in_a_combining_function(device):
    @triton.jit
    def add(a, b):
        assert a + b < 100, "too large"
        return a + b

    @triton.jit(debug=True)
    def kernel(x):
        tl.store(x, tl.reduce(tl.load(x + tl.arange(0, 64)), 0, add))

    kernel[(1,)](x := torch.ones(64, device=device))
    assert x[0] == 64
    if device == "cpu":  # on a GPU a failed assertion ends the process's context
        with pytest.raises(KernelFault, match="too large"):
            kernel[(1,)](x)


@one_of_each
def test_descriptors_that_round_and_ragged_indices(device):
    @triton.jit
    def kernel(rounding, ragged, out):
        i = tl.arange(0, 4)[:, None] * 4 + tl.arange(0, 4)
        tl.store(out + i, rounding.load([0, 0]))
        tl.store(out + 16 + i, ragged.load([*ragged_tma.to_ragged_indices(1, 2, 0), 0]).reshape(4, 4))
        tl.store(out + 32 + i, ragged_tma.load_ragged(ragged, batch_offset=1, slice_size=2, coords=[0, 0]))

    x, out = 1 + torch.arange(16.0, device=device).view(4, 4) / 2**12, torch.zeros(3, 4, 4, device=device)
    rounding = TensorDescriptor.from_tensor(x, [4, 4], round_f32_to_tf32=True)
    kernel[(1,)](rounding, ragged_tma.create_ragged_descriptor(x, [4, 4]), out)
    assert out.tolist() == [x.half().tolist(), *[[*x[1:3].tolist(), [0] * 4, [0] * 4]] * 2]


@triton.jit
def fill(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)


def test_what_turns_fusion_off(monkeypatch):
    def fuses(**options):
        return fill._bind(None, torch.zeros(1), 0, **options)[0].options.enable_fp_fusion

    assert fuses(ptx_options="-O3") and not fuses(ptx_options="--fmad=false")
    monkeypatch.setenv("TRITON_FORCE_DISABLE_FP_FUSION", "1")
    assert not fuses(enable_fp_fusion=True)


@pytest.mark.targets("cpu")
def test_the_host_side(target):
    heard, out = [], torch.zeros(1)
    with ThreadPoolExecutor(2) as pool, triton.AsyncCompileMode(pool):
        pending = fill.warmup(out, 3, grid=(1,))
    assert isinstance(pending, triton.FutureKernel)
    pending[(1,)](out)
    assert out.item() == 3
    with knobs.autotuning.scope():
        knobs.autotuning.listener = lambda **told: heard.append(told["best_config"].kwargs["VALUE"])
        triton.autotune([triton.Config({"VALUE": n}) for n in (3, 4)], [], warmup=0, rep=1)(fill)[(1,)](out)
    assert heard == [out.item()] and knobs.autotuning.listener is None
    assert mangle_type((out, 1, 1 << 40, True, None)) == ("*fp32", "i32", "i64", "u1", "constexpr")


@triton.jit
def scaled_product(a, a_scale, b, b_scale, out, FORMATS: tl.constexpr, ALONG_K: tl.constexpr, SHAPES: tl.constexpr):
    operands = ()
    for pointer, (rows, columns) in zip((a, a_scale, b, b_scale, out), SHAPES, strict=True):
        operands += (pointer + tl.arange(0, rows)[:, None] * columns + tl.arange(0, columns),)
    left, right = ((tl.load(operands[at]), tl.load(operands[at + 1]), FORMATS[at // 2]) for at in (0, 2))
    tl.store(operands[4], tl.dot_scaled(*left, *right, lhs_k_pack=ALONG_K, rhs_k_pack=ALONG_K))


@pytest.mark.parametrize(
    ("formats", "group", "along_k"),
    [(("e2m1", "e4m3"), 32, True), (("e5m2", "bf16"), 32, True), (("e2m1", "e2m1"), 16, False)],
    ids=str,
)
def test_scaled_products(device, formats, group, along_k):
    """Groups of 32 have a power of two for their scale, and groups of 16 an 8-bit float."""
    torch.manual_seed(0)
    operands, values = [], []
    for form in formats:
        if form == "e2m1":
            codes = MXFP4Tensor(size=(64, 64)).random()
            stored, value = codes.to_packed_tensor(int(along_k)), codes.to(torch.float32)
        else:
            kind = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "bf16": torch.bfloat16}[form]
            value = (stored := torch.randn(64, 64).to(kind)).float()
        factors = torch.rand(64, 64 // group) * 16 + 0.1
        factors[len(values), 0] = torch.nan
        scale = MXScaleTensor(factors).data if group == 32 else factors.to(torch.float8_e4m3fn)
        factors = (scale.view(torch.float8_e8m0fnu) if group == 32 else scale).double()
        operands += [stored.T.contiguous() if values else stored, scale]
        values.append(value * factors.repeat_interleave(group, 1))
    tensors = [tensor.to(device) for tensor in (*operands, torch.zeros(64, 64))]
    scaled_product[(1,)](*tensors, formats, along_k, tuple(tuple(tensor.shape) for tensor in tensors))
    torch.testing.assert_close(
        tensors[-1].cpu().double(), values[0] @ values[1].T, atol=1e-2, rtol=1e-5, equal_nan=True
    )


@triton.jit
def scaled_sum(a, b, scales, out, N: tl.constexpr, trips):
    m, n, k, group = tl.arange(0, 64), tl.arange(0, N), tl.arange(0, 128), tl.arange(0, 8)
    total = tl.zeros((64, N), tl.float32)
    for trip in range(trips):
        left = tl.load(a + m[:, None] * 256 + trip * 128 + k[None, :])
        right = tl.load(b + n[None, :] * 256 + trip * 128 + k[:, None])
        scale = tl.load(scales + n[:, None] * 16 + trip * 8 + group[None, :])
        total = tl.dot_scaled(left, None, "e2m1", right, scale, "e2m1", total)
    tl.store(out + m[:, None] * N + n[None, :], total)


@pytest.mark.targets("cuda", "cuda:sm_80", "emulator")
@pytest.mark.parametrize("columns", [64, 128])
def test_a_large_scaled_operand_is_unpacked_into_shared_memory(device, columns):
    a, b = MXFP4Tensor(size=(64, 512)).random(), MXFP4Tensor(size=(columns, 512)).random()
    scales, out = torch.randint(126, 129, (columns, 16), dtype=torch.uint8), torch.zeros(64, columns, device=device)
    operands = (tensor.to(device) for tensor in (a.to_packed_tensor(1), b.to_packed_tensor(1), scales))
    kernel = scaled_sum[(1,)](*operands, out, columns, 2)
    factors = (2.0 ** (scales.float() - 127)).repeat_interleave(32, 1)
    assert torch.equal(out.cpu(), a.to(torch.float32) @ (b.to(torch.float32) * factors).T)
    assert kernel.n_spills == 0


@triton.jit
def in_short_runs(a, b, out, LONGEST: tl.constexpr):
    i, k = tl.arange(0, 64), tl.arange(0, 96)
    left, right = tl.load(a + i[:, None] * 96 + k[None, :]), tl.load(b + i[None, :] * 96 + k[:, None])
    tl.store(out + i[:, None] * 64 + i[None, :], tl.dot(left, right, max_num_imprecise_acc=LONGEST))


@pytest.mark.parametrize("longest", [32, 64])
def test_small_terms_survive_in_runs_of_their_own(device, longest):
    """Beside 2^16, Hopper's tensor cores drop a product of 2^-4."""
    a = torch.cat([torch.full((64, 1), 256.0), torch.zeros(64, 63), torch.full((64, 32), 0.25)], 1)
    a, out = a.to(torch.float8_e4m3fn).to(device), torch.zeros(64, 64, device=device)
    in_short_runs[(1,)](a, a, out, longest)
    assert (out == 65538).all()


def test_four_bit_floats_round_to_even_and_pack():
    codes = MXFP4Tensor(torch.tensor([[0.25, 0.75, -1.25, 2.5, 3.5, 5, -0.0], [1e9, 0.26, 1.75, 5.1, -6, 0.5, 1]]))
    assert codes.to(torch.float32).tolist() == [[0, 1, -1, 2, 4, 4, 0], [6, 0.5, 2, 6, -6, 0.5, 1]]
    for axis in (0, 1):
        assert torch.equal(codes.unpack_packed_tensor(codes.to_packed_tensor(axis), axis, (2, 7)), codes.data)
