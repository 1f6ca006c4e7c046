"""Where two layouts meet, the conversion lands outside the loops and on the smallest tile."""

import pytest
import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula import ir
from tegula.passes.tiles import frequencies

pytestmark = pytest.mark.targets("emulator", "cuda")

BY_ROWS, BY_COLUMNS = T.GemmWarpPolicy.FullRow, T.GemmWarpPolicy.FullCol
Square, Result = T.Tensor((32, 32), "float16"), T.Tensor((32, 32), "float32")


def conversions(kernel):
    """The tiles that pass through shared memory, each with how often threads put it there or take it out."""
    found = {}
    for stmt, runs in frequencies(kernel.planned.body).items():
        for buffer in ir.effects(stmt).touches if isinstance(stmt, ir.Parallel) else ():
            if buffer.name.endswith("_exchange"):
                name = buffer.name.removesuffix("_exchange")
                found[name] = max(found.get(name, 0), runs)
    return found


def run(function, launched, device):
    x, out = torch.randint(-2, 3, (32, 32), device=device).half(), torch.zeros(32, 32, device=device)
    kernel = launched(lambda: tilelang.compile(function)(x, out))
    return x.float(), out, conversions(kernel)


@pytest.mark.parametrize("narrow", ["first", "second"])
def test_a_chain_between_two_layouts_converts_its_narrowest_tile(narrow, launched, device):
    @T.prim_func
    def kernel(x: Square, out: Result):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((32, 32), "float16")
            rows, columns = T.alloc_fragment((32, 32), "float32"), T.alloc_fragment((32, 32), "float32")
            first = T.alloc_fragment((32, 32), "float16" if narrow == "first" else "float32")
            second = T.alloc_fragment((32, 32), "float16" if narrow == "second" else "float32")
            T.copy(x, tile)
            T.gemm(tile, tile, rows, policy=BY_ROWS, clear_accum=True)
            T.gemm(tile, tile, columns, policy=BY_COLUMNS, clear_accum=True)
            T.copy(rows, first)
            T.copy(first, second)
            T.copy(second, out)
            for i, j in T.Parallel(32, 32):
                out[i, j] += second[i, j] * columns[i, j]

    x, out, found = run(kernel, launched, device)
    assert torch.equal(out, x @ x * (1 + x @ x))
    assert found == {narrow: 1}


@pytest.mark.parametrize("carried", [False, True])
def test_a_tile_that_a_loop_uses_is_converted_outside_it(carried, launched, device):
    @T.prim_func
    def kernel(x: Square, out: Result):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((32, 32), "float16")
            before, inside = T.alloc_fragment((32, 32), "float32"), T.alloc_fragment((32, 32), "float32")
            doubled = T.alloc_fragment((32, 32), "float32")
            T.copy(x, tile)
            T.gemm(tile, tile, before, policy=BY_ROWS, clear_accum=True)
            for i, j in T.Parallel(32, 32):
                doubled[i, j] = 2 * before[i, j]
            T.clear(inside)
            for _ in T.serial(5):
                T.gemm(tile, tile, inside, policy=BY_COLUMNS)
                for i, j in T.Parallel(32, 32):
                    if carried:
                        before[i, j] += inside[i, j]
                    else:
                        inside[i, j] += doubled[i, j]
            T.copy(before if carried else inside, out)

    x, out, found = run(kernel, launched, device)
    assert torch.equal(out, x @ x * (16 if carried else 15))
    assert set(found.values()) == {1}


def test_multiply_adds_take_the_layout_of_the_tensor_cores(launched, device):
    @T.prim_func
    def kernel(x: Square, out: Result):
        with T.Kernel(1, threads=64):
            tile, thin = T.alloc_shared((32, 32), "float16"), T.alloc_shared((32, 4), "float16")
            total = T.alloc_fragment((32, 32), "float32")
            T.copy(x, tile)
            T.copy(x[:, :4], thin)
            T.gemm(thin, thin, total, transpose_B=True, clear_accum=True)
            for _ in T.serial(3):
                T.gemm(tile, tile, total)
            T.copy(total, out)

    x, out, found = run(kernel, launched, device)
    assert torch.equal(out, x[:, :4] @ x[:, :4].T + 3 * x @ x)
    assert not found


@triton.jit
def butterflies(x, STAGES: tl.constexpr):
    at = x + tl.arange(0, 2)[:, None] * 1024 + tl.arange(0, 1024)
    tile = tl.load(at)
    for stage in tl.static_range(STAGES):
        a, b = tl.split(tile.reshape(2, 1 << stage, 2, 512 >> stage).permute(0, 1, 3, 2))
        tile = tl.join(a + b, a - b).permute(0, 1, 3, 2).reshape(2, 1024)
    tl.store(at, tile)


def test_a_butterfly_takes_one_conversion_in_vectors_at_most(launched, device):
    x = torch.randint(-2, 3, (2, 1024), device=device).half()
    expected = x.clone()
    for stage in range(4):
        a, b = expected.view(2, 1 << stage, 2, -1).unbind(2)
        expected = torch.stack([a + b, a - b], 2).view(2, 1024)
    kernel = launched(lambda: butterflies[(1,)](x, 4))
    buffers = ir.buffers(kernel.planned.body)
    assert sum(buffer.scope is ir.Scope.SHARED for buffer in buffers) <= 4
    assert max(buffer.layout.register_count for buffer in buffers if buffer.layout) == 16
    assert min(min(sizes) for sizes in kernel.vector_bytes.values()) >= 8
    assert torch.equal(x, expected)


@triton.jit
def scaled_product(x, out):
    at = tl.arange(0, 16)[:, None] * 64 + tl.arange(0, 64)
    a, b = tl.load(x + at) * 2, tl.load(x + 1024 + at) + 1
    tl.store(out + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16), tl.dot(a, b.T))


def test_a_computed_float32_operand_is_loaded_in_vectors(launched, device):
    x, out = torch.randint(-2, 3, (2, 16, 64), device=device).float(), torch.zeros(16, 16, device=device)
    kernel = launched(lambda: scaled_product[(1,)](x, out, num_warps=2))
    loads = [stmt for stmt in ir.walk(kernel.kernel.body) if isinstance(stmt, ir.Store)]
    assert "x" not in {buffer.name for buffer in ir.effects(*loads).reads}
    assert torch.equal(out, 2 * x[0] @ (x[1] + 1).T)
