"""Products in every type, orientation and shape. Inputs are small whole numbers, so results are exact."""

from itertools import product

import pytest
import torch

import tegula.tilelang.language as T
from tegula import ir
from tegula.cuda.matmul import fma, shapes
from tegula.runtime import Launcher


def whole(shape, dtype, seed):
    values = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed))
    return values.to(getattr(torch, dtype))


def gemm(m, n, k, tile, dtype, total_dtype, threads, flip_a=False, flip_b=False, a_in_registers=False, stages=2):
    tile_m, tile_n, tile_k = tile
    out_dtype = "int32" if total_dtype == "int32" else "float32"

    @T.prim_func
    def kernel(
        a: T.Tensor((k, m) if flip_a else (m, k), dtype),
        b: T.Tensor((n, k) if flip_b else (k, n), dtype),
        c: T.Tensor((m, n), out_dtype),
    ):
        with T.Kernel(T.ceildiv(n, tile_n), T.ceildiv(m, tile_m), threads=threads) as (col, row):
            left = T.alloc_shared((tile_k, tile_m) if flip_a else (tile_m, tile_k), dtype)
            right = T.alloc_shared((tile_n, tile_k) if flip_b else (tile_k, tile_n), dtype)
            held = T.alloc_fragment(left.shape, dtype)
            total = T.alloc_fragment((tile_m, tile_n), total_dtype)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, tile_k), num_stages=stages):
                T.copy(a[step * tile_k, row * tile_m] if flip_a else a[row * tile_m, step * tile_k], left)
                T.copy(b[col * tile_n, step * tile_k] if flip_b else b[step * tile_k, col * tile_n], right)
                if a_in_registers:
                    T.copy(left, held)
                T.gemm(held if a_in_registers else left, right, total, transpose_A=flip_a, transpose_B=flip_b)
            T.copy(total, c[row * tile_m, col * tile_n])

    return Launcher(kernel.program)


def check(device, shape=(144, 80, 160), tile=(64, 64, 32), dtype="float16", total="float32", threads=128, **how):
    """Run a product and compare it. Gives the code that ran."""
    m, n, k = shape
    a, b = whole((m, k), dtype, 1), whole((k, n), dtype, 2)
    stored = [(x.T if how.get(flip) else x).contiguous().to(device) for x, flip in ((a, "flip_a"), (b, "flip_b"))]
    c = torch.full((m, n), 999, dtype=torch.int32 if total == "int32" else torch.float32, device=device)
    launcher = gemm(m, n, k, tile, dtype, total, threads, **how)
    launcher(*stored, c)
    assert torch.equal(c.cpu().double(), a.double() @ b.double())
    return launcher.compiled(*stored, c)[0].source


def expected_unit(target, wgmma=True):
    return "" if target == "cpu" else "wgmma" if wgmma and "sm_80" not in target else "mma.sync"


@pytest.mark.parametrize(("flip_a", "flip_b"), list(product([False, True], repeat=2)))
def test_every_orientation(device, target, flip_a, flip_b):
    assert expected_unit(target) in check(device, flip_a=flip_a, flip_b=flip_b)


@pytest.mark.parametrize("flip_b", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float8_e4m3fn", "float8_e5m2", "int8"])
def test_every_type(device, target, dtype, flip_b):
    source = check(device, dtype=dtype, total="int32" if dtype == "int8" else "float32", flip_b=flip_b)
    assert expected_unit(target, wgmma=flip_b or dtype not in ("float32", "int8")) in source


@pytest.mark.parametrize(("flip_a", "flip_b"), list(product([False, True], repeat=2)))
def test_multiply_adds_in_every_orientation(device, flip_a, flip_b):
    check(device, dtype="int16", total="int32", flip_a=flip_a, flip_b=flip_b)


@pytest.mark.parametrize(("flip_a", "held"), [(True, False), (False, True)])
def test_8_bit_floats_that_do_not_lie_along_k_are_widened_for_wgmma(device, target, flip_a, held):
    source = check(device, tile=(64, 64, 64), dtype="float8_e4m3fn", flip_a=flip_a, a_in_registers=held)
    assert expected_unit(target) in source


@pytest.mark.parametrize(("columns", "wgmma"), [(272, False), (288, True)])
def test_an_integer_tile_wider_than_one_instruction(device, target, columns, wgmma):
    """Halves of 136 columns are no shape of an integer `wgmma`, and those of 144 are."""
    source = check(device, tile=(64, columns, 32), dtype="int8", total="int32", flip_b=True)
    assert expected_unit(target, wgmma) in source


@pytest.mark.parametrize(("dtype", "total"), [("float16", "float16"), ("float64", "float64"), ("float16", "float64")])
def test_other_accumulators(device, dtype, total):
    check(device, dtype=dtype, total=total)


@pytest.mark.parametrize(
    ("tile", "threads"),
    [
        ((128, 256, 64), 256),
        ((192, 96, 48), 384),
        ((64, 176, 16), 128),
        ((64, 128, 64), 256),
        ((128, 32, 128), 128),
        ((32, 24, 32), 128),
        ((16, 8, 16), 128),
        ((48, 40, 16), 96),
        ((5, 7, 3), 32),
    ],
)
def test_awkward_tiles(device, tile, threads):
    check(device, tile=tile, threads=threads)


@pytest.mark.parametrize(
    ("dtype", "flip_a"), [("float16", False), ("float16", True), ("float32", False), ("int8", False)]
)
def test_a_from_registers(device, dtype, flip_a):
    total = "int32" if dtype == "int8" else "float32"
    check(device, tile=(128, 64, 64), dtype=dtype, total=total, flip_a=flip_a, flip_b=True, a_in_registers=True)


@pytest.mark.parametrize("stages", [0, 3])
@pytest.mark.parametrize("shape", [(75, 88, 104), (75, 83, 101), (66, 70, 38), (1, 1, 1)])
def test_ragged_and_unaligned_shapes(device, shape, stages):
    check(device, shape=shape, stages=stages)


@pytest.mark.parametrize(
    "layout",
    [
        shapes.accumulator_layout((192, 176), (12, 1), 384),
        shapes.accumulator_layout((64, 96), (2, 2), 128),
        shapes.operand_layout((128, 64), ir.INT8, (4, 1), 128),
        fma.blocked_layout((32, 48), 96),
        fma.blocked_layout((64, 64), 128, runs=(True, True)),
    ],
)
def test_layouts_hold_each_element_once(layout):
    places = product(range(layout.thread_count), range(layout.register_count))
    assert sorted(layout.element(*place) for place in places) == list(product(*map(range, layout.shape)))


def test_a_16_bit_result_is_already_laid_out_as_an_operand():
    assert shapes.accumulator_layout((128, 96), (8, 1), 256) == shapes.operand_layout(
        (128, 96), ir.FLOAT16, (8, 1), 256
    )


@pytest.mark.parametrize(("tile", "threads"), [((128, 128, 16), 8), ((512, 256, 16), 128)])
def test_a_tile_far_too_large_for_the_registers_is_kept_in_memory(device, target, tile, threads):
    source = check(device, (144, 80, 32), tile, threads=threads)
    assert target == "cpu" or ("#pragma unroll 1" in source and "wgmma" not in source)
