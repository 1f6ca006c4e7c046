"""Weights that a loop unpacks stay in registers, as the first operand of a product that is transposed for that."""

import pytest
import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula import explain, ir

pytestmark = pytest.mark.targets("emulator", "cuda")


def planned(launch):
    """Runs a function that launches one kernel, and gives that kernel's products and remarks for sm_90."""
    with explain.watch("cuda:sm_90") as report:
        launch()
    (kernel,) = report.kernels
    products = [stmt for stmt in ir.walk(kernel.translation.planned.body) if isinstance(stmt, ir.Matmul)]
    return products, {remark.code for remark in kernel.translation.context.remarks}


def in_registers(products):
    return all(p.unit == "wgmma" and p.a.buffer.scope is ir.Scope.FRAGMENT for p in products)


def whole_numbers(*shape, device, dtype=torch.float16):
    return torch.randint(-2, 3, shape, device=device).to(dtype)


@triton.jit
def words_along_k(x, words, scales, out, m, k, ROWS: tl.constexpr, N: tl.constexpr, CHAINED: tl.constexpr = False):
    """Eight weights of a column in each int32, and a scale for each column and trip."""
    i, j, inner = tl.arange(0, ROWS), tl.arange(0, N), tl.arange(0, 64)
    total = tl.zeros((ROWS, N), tl.float32)
    for start in range(0, k, 64):
        left = tl.load(x + i[:, None] * k + (start + inner)[None, :], mask=i[:, None] < m, other=0.0)
        packed = tl.load(words + (start + inner)[:, None] // 8 * N + j[None, :])
        levels = (packed >> (inner % 8 * 4)[:, None] & 15).to(left.dtype) - 8
        total = tl.dot(left, levels * tl.load(scales + start // 64 * N + j)[None, :], total)
    if CHAINED:
        total = tl.dot(total.to(tl.float16), (j[:, None] == j[None, :]).to(tl.float16))
    tl.store(out + i[:, None] * N + j[None, :], total, mask=i[:, None] < m)


def scaled_problem(m, n, k, dtype, device):
    x, scales = (whole_numbers(*shape, device=device, dtype=dtype) for shape in ((m, k), (k // 64, n)))
    words = torch.randint(-(2**31), 2**31, (k // 8, n), device=device).int()
    levels = (words[:, None] >> 4 * torch.arange(8, device=device)[:, None] & 15).reshape(k, n) - 8
    expected = x.float() @ (levels * scales.float().repeat_interleave(64, 0))
    return (x, words, scales, torch.zeros(m, n, device=device), m, k), expected


@pytest.mark.parametrize(("rows", "n", "dtype"), [(16, 256, torch.bfloat16), (64, 64, torch.float16)])
def test_scaled_weights_are_unpacked_into_registers(rows, n, dtype, device):
    arguments, expected = scaled_problem(rows - 3, n, 192, dtype, device)
    products, remarks = planned(lambda: words_along_k[(1,)](*arguments, rows, n))
    assert torch.equal(arguments[3], expected)
    assert in_registers(products) and "converted-in-shared" not in remarks


def test_a_result_that_feeds_another_product_is_not_transposed(device):
    arguments, expected = scaled_problem(64, 64, 64, torch.float16, device)
    _, remarks = planned(lambda: words_along_k[(1,)](*arguments, 64, 64, CHAINED=True))
    assert torch.equal(arguments[3], expected)
    assert "unpacked" not in remarks


def bytes_along_k(rows, kept):
    @T.prim_func
    def kernel(
        x: T.Tensor((rows, 384), "float16"),
        pairs: T.Tensor((64, 192), "uint8"),
        out: T.Tensor((rows, 64), "float16"),
        last: T.Tensor((64, 128), "float16"),
    ):
        with T.Kernel(1, threads=128):
            left, packed = T.alloc_shared((rows, 128), "float16"), T.alloc_shared((64, 64), "uint8")
            weights, total = T.alloc_shared((64, 128), "float16"), T.alloc_fragment((rows, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(x[0, step * 128], left)
                T.copy(pairs[0, step * 64], packed)
                for i, j in T.Parallel(64, 128):
                    weights[i, j] = (T.cast(packed[i, j // 2], "int32") >> (j % 2 * 4) & 15) - 8
                T.gemm(left, weights, total, transpose_B=True)
            T.copy(total, out)
            if kept:
                T.copy(weights, last)

    return tilelang.compile(kernel)


@pytest.mark.targets("emulator", "emulator:sm_80", "cuda", "cuda:sm_80")
@pytest.mark.parametrize(("rows", "kept"), [(8, False), (64, True)])
def test_a_shared_tile_of_weights_goes_unless_something_else_reads_it(rows, kept, device):
    x, pairs = whole_numbers(rows, 384, device=device), torch.randint(256, (64, 192), device=device).byte()
    weights = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).half() - 8
    out, last = x.new_zeros(rows, 64), x.new_zeros(64, 128)
    products, _ = planned(lambda: bytes_along_k(rows, kept)(x, pairs, out, last))
    assert torch.equal(out.float(), x.float() @ weights.float().T)
    assert in_registers(products) != kept
    assert torch.equal(last, weights[:, 256:] * kept)


@triton.jit
def skinny(x, w, out, k):
    i, j, inner = tl.arange(0, 16), tl.arange(0, 64), tl.arange(0, 64)
    total = tl.zeros((16, 64), tl.float32)
    for start in range(0, k, 64):
        right = tl.load(w + (start + inner)[:, None] * 64 + j[None, :]).to(tl.float16)
        total = tl.dot(tl.load(x + i[:, None] * k + (start + inner)[None, :]), right, total)
    tl.store(out + i[:, None] * 64 + j[None, :], total)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_sixteen_rows_get_wgmma(dtype, device):
    x, w = whole_numbers(16, 128, device=device), torch.randint(-128, 128, (128, 64), device=device).to(dtype)
    out = torch.zeros(16, 64, device=device)
    products, _ = planned(lambda: skinny[(1,)](x, w, out, 128))
    assert torch.equal(out, x.float() @ w.float())
    assert {product.unit for product in products} == {"wgmma"} and in_registers(products) == (dtype is torch.int8)


@triton.jit
def conversions(words, out):
    at = tl.arange(0, 1024)
    word, byte = tl.load(words + at // 8), tl.load(words.to(tl.pointer_type(tl.uint8)) + at // 2)
    own, nibble = tl.load(words + at), byte >> (at % 2 * 4) & 15
    kind: tl.constexpr = out.dtype.element_ty
    forms = (
        (word >> (at % 8 * 4) & 15).to(kind),
        (word >> (at % 8 // 2 * 4 + at % 2 * 16) & 15).to(kind) - 7,
        (word << (28 - at % 8 * 4) >> 28).to(kind),
        ((word >> (at % 8 * 2) & 3) - (own >> 20 & 15)).to(kind),
        (own >> 13 & 63).to(kind) * 0.5,
        own.to(tl.int8).to(kind),
        (own >> 22).to(kind) + 1000,
        tl.where(at % 2 == 0, byte << 4 >> 4, byte >> 4).to(kind),
        ((nibble & 7) + 24 << 9 | nibble >> 3 << 15).to(tl.uint16).to(kind, bitcast=True),
    )
    for place in tl.static_range(len(forms)):
        tl.store(out + place * 1024 + at, forms[place])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_packed_integers_become_floats_in_pairs(dtype, device):
    own, at = torch.randint(-(2**31), 2**31, (1024,), device=device).int(), torch.arange(1024, device=device).int()
    word, nibble = own[at // 8], own.view(torch.uint8)[at // 2] >> at % 2 * 4 & 15
    expected = [
        (word >> at % 8 * 4 & 15).to(dtype),
        (word >> at % 8 // 2 * 4 + at % 2 * 16 & 15).to(dtype) - 7,
        (word << 28 - at % 8 * 4 >> 28).to(dtype),
        ((word >> at % 8 * 2 & 3) - (own >> 20 & 15)).to(dtype),
        (own >> 13 & 63).to(dtype) * 0.5,
        own.char().to(dtype),
        (own >> 22).to(dtype) + 1000,
        nibble.to(dtype),
        ((nibble & 7) + 24 << 9 | nibble >> 3 << 15).short().view(dtype),
    ]
    out = torch.zeros(len(expected), 1024, dtype=dtype, device=device)
    with explain.watch("cuda:sm_90") as report:
        conversions[(1,)](own, out)
    assert [torch.equal(row, wanted) for row, wanted in zip(out, expected, strict=True)] == [True] * len(expected)
    assert "tg_and_xor" in report.kernels[0].translation.source


@triton.jit
def widened(source, out):
    at = tl.arange(0, 1024)
    values = tl.load(source + at).to(out.dtype.element_ty)
    tl.store(out + at, values)
    tl.store(out + 1024 + at, values - 3)


@pytest.mark.targets("emulator", "emulator:sm_80", "cuda", "cuda:sm_80")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("narrow", [torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_byte_is_widened_exactly_beside_any_neighbour(narrow, dtype, device):
    source = torch.cat([torch.randperm(256) for _ in range(4)]).byte().view(narrow).to(device)
    out = torch.zeros(2, 1024, dtype=dtype, device=device)
    with explain.watch("cuda:sm_90") as report:
        widened[(1,)](source, out)
    torch.testing.assert_close(
        out, torch.stack([source.to(dtype), source.to(dtype) - 3]), rtol=0, atol=0, equal_nan=True
    )
    assert "halves" in report.kernels[0].translation.source


@triton.jit
def bytes_times_bytes(a, b, out, k):
    """The result leaves in two halves, which takes more registers than the search expects."""
    i, j, inner = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 128), tl.arange(0, 32)
    total = tl.zeros((64, 128), tl.float32)
    for start in range(0, k, 32):
        left = tl.load(a + i[:, None] * k + (start + inner)[None, :])
        total = tl.dot(left, tl.load(b + (start + inner)[:, None] * 128 + j[None, :]), total)
    halves, places = tl.split(total.reshape(64, 2, 64).permute(0, 2, 1)), i[:, None] * 128 + tl.arange(0, 64)[None, :]
    tl.store(out + places, halves[0])
    tl.store(out + places + 64, halves[1])


def test_trading_registers_never_leaves_too_few_at_launch(device):
    a, b = (whole_numbers(*shape, device=device, dtype=torch.float8_e5m2) for shape in ((64, 128), (128, 128)))
    out = torch.zeros(64, 128, device=device)
    products, _ = planned(lambda: bytes_times_bytes[(1,)](a, b, out, 128))
    assert torch.equal(out, a.float() @ b.float()) and {product.unit for product in products} == {"wgmma"}
