"""Tensors of more than 2^31 elements."""

import pytest
import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula import KernelFault

ROWS, COLS = (1 << 19) + 64, 1 << 12
on_the_gpu = pytest.mark.targets("cuda", "cuda:sm_80")


@pytest.fixture
def large(device):
    """Zeros, but for the last 64 rows, which lie past 2^31."""
    if torch.cuda.mem_get_info()[0] < 6 * ROWS * COLS:
        pytest.skip("the GPU has too little free memory")
    x = torch.zeros(ROWS, COLS, dtype=torch.int8, device=device)
    x[-64:] = torch.randint(1, 5, (64, COLS), device=device)
    return x


@on_the_gpu
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("flat", [False, True])
def test_tilelang_indexes_them(large, dynamic, flat):
    rows = T.dynamic("rows") if dynamic else ROWS

    @T.prim_func
    def by_rows(x: T.Tensor((rows, COLS), "int8"), y: T.Tensor((rows, COLS), "int8")):
        with T.Kernel(rows, threads=128) as row:
            for j in T.Parallel(COLS):
                y[row, j] = x[row, j] * 2

    size = T.dynamic("size", "int64") if dynamic else ROWS * COLS

    @T.prim_func
    def by_elements(x: T.Tensor((size,), "int8"), y: T.Tensor((size,), "int8")):
        with T.Kernel(T.ceildiv(size, COLS), threads=128) as block:
            for j in T.Parallel(COLS):
                y[block * COLS + j] = x[block * COLS + j] * 2

    x = large.flatten() if flat else large
    y = tilelang.compile(by_elements if flat else by_rows, out_idx=[1])(x).view(ROWS, COLS)
    assert torch.equal(y[-64:], large[-64:] * 2) and not y[:-64].any()


@on_the_gpu
def test_a_pipelined_product_reads_them(large):
    @T.prim_func
    def product(a: T.Tensor((ROWS, COLS), "int8"), b: T.Tensor((64, COLS), "int8"), c: T.Tensor((ROWS, 64), "int32")):
        with T.Kernel(ROWS // 64, threads=128) as row:
            a_tile, b_tile = T.alloc_shared((64, 128), "int8"), T.alloc_shared((64, 128), "int8")
            total = T.alloc_fragment((64, 64), "int32")
            T.clear(total)
            for step in T.Pipelined(COLS // 128, num_stages=3):
                T.copy(a[row * 64, step * 128], a_tile)
                T.copy(b[0, step * 128], b_tile)
                T.gemm(a_tile, b_tile, total, transpose_B=True)
            T.copy(total, c[row * 64, 0])

    tail = large[-64:].clone()
    c = tilelang.compile(product, out_idx=[2])(large, tail)
    assert torch.equal(c[-64:].double(), tail.double() @ tail.double().T) and not c[:-64].any()


@pytest.mark.targets("emulator")
def test_the_emulator_reports_a_triton_offset_that_wraps(device):
    @triton.jit
    def last_row(x, y, row, cols, WIDE: tl.constexpr):
        at = tl.arange(0, 16)
        tl.store(y + at, tl.load(x + (row.to(tl.int64) if WIDE else row) * cols + at))

    x, y = torch.empty(ROWS, COLS, dtype=torch.int8), torch.zeros(16, dtype=torch.int8)  # few pages are touched
    x[-1] = 7
    last_row[(1,)](x, y, ROWS - 1, COLS, True)
    assert y.eq(7).all()
    with pytest.raises(KernelFault, match=r"test_large_tensors.py:\d+"):
        last_row[(1,)](x, y, ROWS - 1, COLS, False)
