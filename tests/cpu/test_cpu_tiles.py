"""Tile ops on the CPU, at sizes that leave remainders everywhere."""

import threading

import ml_dtypes
import numpy as np
import pytest

from tegula import compiler, cpu, ir
from tegula.hardware.devices import Cpu
from tegula.passes.context import Context

RANDOM = np.random.default_rng(0)


def small(dtype, *shape):
    """Values whose sums and products are exact in every type."""
    return RANDOM.integers(-3, 4, shape).astype(getattr(ml_dtypes, dtype.name, dtype.name))


@pytest.mark.parametrize(
    ("operand", "total", "shape", "transposed"),
    [
        (ir.FLOAT32, ir.FLOAT32, (13, 80, 7), ""),
        (ir.FLOAT32, ir.FLOAT32, (16, 24, 8), "abc"),
        (ir.BFLOAT16, ir.FLOAT32, (32, 64, 16), "b"),
        (ir.FLOAT16, ir.FLOAT16, (9, 33, 5), "a"),
        (ir.FLOAT8_E4M3FN, ir.FLOAT32, (1, 16, 32), "b"),
        (ir.INT8, ir.INT32, (20, 1, 40), ""),
        (ir.FLOAT64, ir.FLOAT64, (8, 40, 8), "b"),
    ],
    ids=str,
)
def test_products(sketch, operand, total, shape, transposed):
    (m, n, k), build = shape, sketch()
    sides = {"a": (operand, m, k), "b": (operand, k, n), "c": (total, m, n)}
    arrays = {name: small(dtype, *size[:: -1 if name in transposed else 1]) for name, (dtype, *size) in sides.items()}
    tensors = {name: build.tensor(sides[name][0], *array.shape) for name, array in arrays.items()}
    tiles = {name: build.loaded(tensor).region for name, tensor in tensors.items()}
    regions = [tile.transposed() if name in transposed else tile for name, tile in tiles.items()]
    build.emit(ir.Matmul(*regions, build.scalar(ir.BOOL)), ir.Copy(tiles["c"], tensors["c"].region))
    a, b, c = (array.T if name in transposed else array for name, array in arrays.items())
    product, before, launch = a.astype(float) @ b.astype(float), c.astype(float), build.launcher()
    launch(*arrays.values(), True)
    np.testing.assert_array_equal(c, before + product)
    launch(*arrays.values(), False)
    np.testing.assert_array_equal(c, product)


def test_a_product_may_overwrite_its_operands(sketch):
    build, values = sketch(), small(ir.FLOAT32, 32, 32)
    tile = build.loaded(tensor := build.tensor(ir.FLOAT32, 32, 32)).region
    build.emit(ir.Matmul(tile, tile, tile), ir.Copy(tile, tensor.region))
    expected = values + values @ values
    build.launcher()(values)
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("processor", [Cpu(16, 16), Cpu(16, 32), Cpu(32, 16), Cpu(64, 32)], ids=str)
def test_products_for_every_width_of_vector(sketch, processor):
    build, (a, b, c) = sketch(), (small(ir.FLOAT32, *shape) for shape in [(19, 8), (8, 112), (19, 112)])
    tensors = [build.tensor(ir.FLOAT32, *array.shape) for array in (a, b, c)]
    tiles = [build.loaded(tensor).region for tensor in tensors]
    build.emit(ir.Matmul(*tiles, ir.FALSE), ir.Copy(tiles[2], tensors[2].region))
    module = cpu.load(cpu.build(cpu.source(cpu.lower(build.kernel, processor, Context()))))
    module.launch((1, 1, 1), np.array([array.ctypes.data for array in (a, b, c)], np.uint64).tobytes())
    np.testing.assert_array_equal(c, a @ b)


def pairs(*dtypes):
    return [tuple(ir.Var(side, dtype) for dtype in dtypes) for side in ("left", "right")]


@pytest.mark.parametrize(("shape", "axis"), [((3, 211), 1), ((17,), 0), ((5, 3), 1), ((2, 9, 21), 1), ((1, 6), 0)])
def test_reductions_of_several_values(sketch, shape, axis):
    """The greatest value and its first place."""
    build, values = sketch(), small(ir.FLOAT32, *shape)
    expected = values.argmax(axis)
    source, out = build.loaded(build.tensor(ir.FLOAT32, *shape)), build.tensor(ir.INT32, *np.shape(expected))
    places, results = build.tile(ir.INT32, *shape), [build.tile(t, *np.shape(expected)) for t in (ir.FLOAT32, ir.INT32)]
    with build.parallel(shape) as at:
        build.store(places.at(*at), at[axis])
    left, right = pairs(ir.FLOAT32, ir.INT32)
    first = (left[0] > right[0]) | ir.equal(left[0], right[0]) & (left[1] < right[1])
    combiner = ir.Combiner(left, right, tuple(ir.select(first, a, b) for a, b in zip(left, right, strict=True)))
    build.emit(ir.Reduce((source, places), tuple(results), axis, combiner), ir.Copy(results[1].region, out.region))
    build.launcher()(values, found := np.zeros(np.shape(expected), np.int32))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_scans_keep_their_order(sketch, axis, reverse):
    """The combiner carries the latest value that is not zero, so it does not commute."""
    build, values = sketch(), small(ir.INT32, 11, 19)
    tile = build.loaded(tensor := build.tensor(ir.INT32, 11, 19))
    left, right = pairs(ir.INT32)
    combiner = ir.Combiner(left, right, (ir.select(ir.equal(right[0], 0), left[0], right[0]),))
    build.emit(ir.Scan((tile,), (tile,), axis, combiner, reverse), ir.Copy(tile.region, tensor.region))
    turn = (lambda array: np.flip(array, axis)) if reverse else np.asarray
    expected = turn(np.frompyfunc(lambda a, b: b or a, 2, 1).accumulate(turn(values), axis))
    build.launcher()(values)
    np.testing.assert_array_equal(values, expected)


def test_a_copy_may_overlap_itself(sketch):
    build, values = sketch(), np.arange(100, dtype=np.int32)
    tensor = build.tensor(ir.INT32, 100)
    build.emit(ir.Copy(ir.Region(tensor.at(0), (99,), (0,)), ir.Region(tensor.at(1), (99,), (0,))))
    build.launcher()(values)
    assert values.tolist() == [0, *range(99)]


def test_a_tile_may_be_larger_than_a_stack(sketch):
    build, size = sketch(), 1 << 20
    tile = build.loaded(tensor := build.tensor(ir.INT32, size))
    with build.parallel((size,)) as (i,):
        build.store(tensor.at(i), tile[size - 1 - i])
    launch, values = build.launcher(), np.arange(size, dtype=np.int32)
    launch(values.copy())
    usual = threading.stack_size(1 << 20)
    (caller := threading.Thread(target=launch, args=[values])).start()
    threading.stack_size(usual)
    caller.join()
    np.testing.assert_array_equal(values, np.arange(size)[::-1])


def test_what_needs_threads(sketch):
    def needs(write):
        build = sketch()
        write(build, build.tensor(ir.INT32, 128))
        return cpu.needs_threads(build.kernel)

    def count(out):
        return ir.Atomic("add", out.at(0), (ir.ONE,))

    assert needs(lambda build, out: build.store(out.at(build.thread), 1))
    assert needs(lambda build, out: build.emit(count(out)))
    assert needs(lambda build, out: build.call("sync_warp", -1))
    assert not needs(lambda build, out: build.emit(ir.Parallel((), (), (count(out),)), ir.Barrier()))


def test_the_same_program_gives_the_same_text(sketch):
    def text():
        build = sketch(4)
        tiles = [build.loaded(build.tensor(ir.FLOAT16, 16, 16)).region for _ in range(3)]
        build.emit(ir.Matmul(*tiles), ir.Copy(tiles[2], build.params[2].region))
        return compiler.source(build.program, "cpu")

    assert text() == text()


@pytest.mark.parametrize(("dtype", "height", "depth", "width"), [(ir.FLOAT32, 23, 16, 40), (ir.FLOAT16, 8, 11, 21)])
@pytest.mark.parametrize("b_is_turned", [False, True])
def test_operands_keep_the_order_of_their_memory(sketch, dtype, height, depth, width, b_is_turned):
    build, a, b = sketch(), small(dtype, depth, height), small(dtype, *(width, depth)[:: -1 if b_is_turned else 1])
    tiles = []
    for array in (a, b):
        tensor, tile = build.tensor(dtype, *array.shape), build.tile(dtype, *array.shape[::-1])
        build.emit(ir.Copy(tensor.region.transposed(), tile.region))
        tiles.append(tile.region)
    out, total = build.tensor(ir.FLOAT32, height, width), build.tile(ir.FLOAT32, height, width)
    right = tiles[1].transposed() if b_is_turned else tiles[1]
    build.emit(ir.Matmul(tiles[0], right, total.region, ir.FALSE), ir.Copy(total.region, out.region))
    c = np.zeros((height, width), np.float32)
    build.launcher()(a, b, c)
    np.testing.assert_array_equal(c, a.T.astype(np.float32) @ (b if b_is_turned else b.T))
    assert ("tg_transpose" in build.source()) == (width == 40 and not b_is_turned)
