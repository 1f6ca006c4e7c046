"""Random tile programs with awkward shapes, thread counts and indices, against a plain NumPy model of each op."""

import os
import random
from math import prod

import numpy as np
import pytest
import torch

from tegula import ir
from tegula.runtime import Launcher

FIRST, COUNT = (int(part) for part in os.environ.get("TEGULA_LAYOUT_SEEDS", "0:24").split(":"))
EXTENTS = [1, 2, 3, 4, 5, 8, 12, 16, 24, 32, 33, 64, 96, 128]
THREADS = [1, 7, 32, 32, 48, 64, 96, 128, 128, 128, 256, 384]
TYPES = {ir.INT8: np.int8, ir.INT16: np.int16, ir.INT32: np.int32, ir.INT64: np.int64}


class Writer:
    """Builds a kernel, and beside it the values that each of its tiles must have."""

    def __init__(self, seed):
        self.random, self.data = random.Random(seed), np.random.default_rng(seed)
        self.b, self.threads = ir.Builder(), self.random.choice(THREADS)
        self.thread = ir.index_var("thread", self.threads)
        self.dtype = self.random.choice([ir.INT32, ir.INT32, *TYPES])
        self.values, self.tiles, self.arguments, self.expected = {}, [], {}, {}

    def shape(self):
        while prod(shape := [self.random.choice(EXTENTS) for _ in range(self.random.choice([1, 2, 2, 2, 3]))]) > 2048:
            pass
        return tuple(shape)

    def new(self, values, scope=None):
        scope = scope or self.random.choice([ir.Scope.FRAGMENT] * 3 + [ir.Scope.SHARED])
        tile = self.b.allocate(f"tile{len(self.values)}", self.dtype, np.shape(values), scope)
        self.values[tile] = np.array(values).astype(TYPES[self.dtype])
        self.tiles.append(tile)
        return tile

    def tensor(self, values, dtype=None):
        buffer = ir.tensor(f"tensor{len(self.arguments)}", dtype or self.dtype, values.shape)
        self.arguments[buffer] = values.astype(TYPES[buffer.dtype])
        return buffer

    def pick(self, least_rank=0):
        found = [tile for tile in self.tiles if len(tile.shape) >= least_rank][-4:]
        return self.random.choice(found) if found else self.load()

    def as_fragment(self, tile):
        if tile.scope is ir.Scope.FRAGMENT:
            return tile
        held = self.new(self.values[tile], ir.Scope.FRAGMENT)
        self.b.emit(ir.Copy(tile.region, held.region))
        return held

    def load(self):
        """From a tensor that may end before the tile does."""
        shape = self.shape()
        stored = [max(extent - self.random.choice([0, 0, 0, 1, 4]), 1) for extent in shape]
        source = self.tensor(self.data.integers(-9, 10, stored))
        tile = self.new(np.pad(self.arguments[source], [(0, a - b) for a, b in zip(shape, stored, strict=True)]))
        self.b.emit(ir.Copy(ir.Region(source.at(*[0] * len(shape)), shape, tuple(range(len(shape)))), tile.region))
        return tile

    def product(self):
        """An anchor for layouts, in a loop that may be pipelined and may hold other work."""
        m, n, trips = self.random.choice([16, 64, 64]), self.random.choice([8, 24, 32]), self.random.choice([1, 3])
        sources = [self.tensor(self.data.integers(-3, 4, (rows, trips * 32)), ir.INT8) for rows in (m, n)]
        a, b = (self.b.allocate("operand", ir.INT8, (rows, 32), ir.Scope.SHARED) for rows in (m, n))
        total = self.b.allocate("total", ir.INT32, (m, n), ir.Scope.FRAGMENT)
        self.b.fill(total.region, 0)
        with self.b.for_("step", trips, stages=self.random.choice([0, 2, 3])) as step:
            for source, tile in zip(sources, (a, b), strict=True):
                self.b.emit(ir.Copy(ir.Region(source.at(0, step * 32), tile.extents, (0, 1)), tile.region))
            self.b.emit(ir.Matmul(a.region, b.region.transposed(), total.region))
            other_work = self.addition() if self.random.random() < 0.5 else lambda: None
        for _ in range(trips):
            other_work()
        left, right = (self.arguments[source].astype(np.int32) for source in sources)
        self.b.emit(ir.Copy(total.region, self.new(left @ right.T).region))

    def indexing(self, shape, extents):
        """A function from a loop's coordinates, as expressions or as arrays, to indices within some extents."""
        if prod(shape) == prod(extents) and self.random.random() < 0.3:
            flat = lambda c: sum((x * prod(shape[a + 1 :]) for a, x in enumerate(c)), c[0] * 0)  # noqa: E731
            return lambda c: [flat(c) // prod(extents[a + 1 :]) % n for a, n in enumerate(extents)]
        parts = []
        for extent in extents:
            same = [axis for axis, own in enumerate(shape) if own == extent]
            axis = self.random.choice(same or range(len(shape)))
            scale, divisor, shift = 1, 1, 0
            if not same or self.random.random() < 0.2:
                scale, divisor = self.random.choice([(1, 1), (2, 1), (1, 2), (1, 4), (0, 1)])
                shift = self.random.choice([0, 0, 1, extent // 2])
            parts.append((axis, scale, divisor, shift, extent))
        return lambda c: [(c[axis] * scale // divisor + shift) % n for axis, scale, divisor, shift, n in parts]

    def related_shape(self, tile):
        shape = list(tile.extents) or [4]
        match self.random.randrange(7):
            case 0:
                self.random.shuffle(shape)
            case 1:
                shape.insert(self.random.randrange(len(shape) + 1), self.random.choice([1, 2, 8]))
            case 2:
                shape = [prod(shape)]
            case 3:
                shape[-1] = max(shape[-1] * self.random.choice([1, 4]) // 2, 1)
        return tuple(shape) if prod(shape) <= 4096 and len(shape) <= 4 else tile.extents or (4,)

    def elementwise(self):
        a, b = self.pick(), self.pick()
        shape = self.related_shape(a)
        first, second = self.indexing(shape, a.extents), self.indexing(shape, b.extents)
        grid = np.indices(shape)
        tile = self.new(self.values[a][tuple(first(grid))] * 3 + self.values[b][tuple(second(grid))] + grid[0] * 0)
        with self.b.parallel(shape) as coords:
            self.b.store(tile.at(*coords), a[tuple(first(coords))] * 3 + b[tuple(second(coords))])

    def addition(self):
        """Add to part of a tile, under a condition. Gives the function that does the same to the values."""
        tile, other = self.pick(1), self.pick()
        if other is tile:
            return lambda: None
        step = self.random.choice([1, 1, 2])
        start = self.random.randrange(min(step, tile.extents[-1]))
        shape = (*tile.extents[:-1], len(range(start, tile.extents[-1], step)))
        where, limit = self.indexing(shape, other.extents), self.random.choice([shape[-1], shape[-1] // 2 + 1])
        with self.b.parallel(shape) as coords, self.b.when(coords[-1] < limit):
            target = tile.at(*coords[:-1], coords[-1] * step + start)
            self.b.store(target, target.load + other[tuple(where(coords))])

        def model():
            grid = np.indices(shape)
            self.values[tile][..., start::step] += self.values[other][tuple(where(grid))] * (grid[-1] < limit)

        return model

    def update(self):
        """A loop of additions, some of them skipped by a branch or a jump."""
        trips, script = self.random.choice([1, 1, 2, 4]), []
        with self.b.for_("trip", trips) as trip:
            for _ in range(self.random.randint(1, 4)):
                kind, turn = (
                    self.random.choice([*["always"] * 4, "unless", ir.Break, ir.Continue]),
                    self.random.randrange(3),
                )
                with self.b.when({"always": ir.TRUE, "unless": ~ir.equal(trip, turn)}.get(kind, ir.equal(trip, turn))):
                    script.append((kind, turn, self.addition() if isinstance(kind, str) else self.b.emit(kind())))
        for trip in range(trips):
            for kind, turn, model in script:
                if kind is ir.Break and trip == turn:
                    return
                if kind is ir.Continue and trip == turn:
                    break
                if kind == "always" or (kind == "unless" and trip != turn):
                    model()

    def serial_sum(self):
        source = self.pick(2)
        tile = self.new(self.values[source].sum(0))
        self.b.fill(tile.region, 0)
        if self.random.random() < 0.5:
            with self.b.parallel(tile.extents) as coords, self.b.for_("k", source.extents[0]) as k:
                self.b.store(tile.at(*coords), tile[coords] + source[(k, *coords)])
        else:
            with self.b.for_("k", source.extents[0]) as k, self.b.parallel(tile.extents) as coords:
                self.b.store(tile.at(*coords), tile[coords] + source[(k, *coords)])

    def gather(self):
        source, keys = self.pick(1), self.pick(1)
        rows = self.values[keys].astype(np.int64) % source.extents[0]
        rest = (0,) * (len(source.shape) - 1)
        tile = self.new(self.values[source][(rows, *rest)])
        with self.b.parallel(keys.extents) as coords:
            self.b.store(tile.at(*coords), source[(ir.cast(keys[coords], ir.INT64) % source.extents[0], *rest)])

    def combiner(self, op):
        left, right = ir.Var("a", self.dtype), ir.Var("b", self.dtype)
        identity = (ir.Const(0 if op == "add" else self.dtype.limits[0], self.dtype),)
        return ir.Combiner((left,), (right,), (ir.apply(op, left, right),), self.random.choice([identity, None]))

    def reduce(self):
        source, op = self.as_fragment(self.pick(1)), self.random.choice(["add", "max"])
        axis = self.random.randrange(len(source.shape))
        tile = self.new((np.sum if op == "add" else np.max)(self.values[source], axis), ir.Scope.FRAGMENT)
        self.b.emit(ir.Reduce((source,), (tile,), axis, self.combiner(op)))

    def scan(self):
        """Of affine maps, whose order matters."""
        source = self.as_fragment(self.pick(1))
        axis, reverse = self.random.randrange(len(source.shape)), self.random.random() < 0.3
        slopes = self.new(self.values[source] | 1, ir.Scope.FRAGMENT)
        with self.b.parallel(source.extents) as coords:
            self.b.store(slopes.at(*coords), source[coords] | 1)
        a, x, b, y = (ir.Var(name, self.dtype) for name in "axby")
        identity = self.random.choice([(ir.Const(1, self.dtype), ir.Const(0, self.dtype)), None])
        offsets = self.new(self.values[source], ir.Scope.FRAGMENT)
        m, c = (np.moveaxis(self.values[t][..., None], axis, 0)[:: -1 if reverse else 1] for t in (slopes, offsets))
        for k in range(1, len(m)):
            m[k], c[k] = m[k - 1] * m[k], c[k - 1] * m[k] + c[k]
        composition = ir.Combiner((a, x), (b, y), (a * b, x * b + y), identity)
        self.b.emit(ir.Scan((slopes, source), (slopes, offsets), axis, composition, reverse))

    def by_threads(self):
        """Thread-level code takes one element as a scalar, and adds it to elements of another tile."""
        tile, other = self.pick(1), self.pick()
        at = tuple(self.random.randrange(extent) for extent in other.extents)
        scalar, rest = self.b.let("scalar", other[at]), (0,) * (len(tile.shape) - 1)
        with self.b.when(self.thread < tile.extents[0]):
            self.b.store(tile.at(self.thread, *rest), tile[(self.thread, *rest)] + scalar)
        self.values[tile][(slice(self.threads), *rest)] += self.values[other][at]

    def in_a_group(self):
        if self.threads % 64:
            return
        with self.b.when(self.thread >= self.threads // 2):
            self.random.choice([self.elementwise, self.reduce, self.update])()

    def save(self, tile):
        result = self.tensor(np.zeros(tile.extents or (1,)))
        self.expected[result] = self.values[tile].reshape(result.extents).copy()
        with self.b.parallel(tile.extents) as coords:
            target, value = result.at(*coords or (0,)), tile[coords]
            if self.dtype.bits >= 32 and self.random.random() < 0.2:
                self.b.emit(ir.Atomic("add", target, (value,)))
            else:
                self.b.store(target, target.load + value if self.random.random() < 0.2 else value)

    def program(self):
        self.load()
        rare = [self.load, self.serial_sum, self.gather, self.scan, self.by_threads, self.in_a_group]
        for _ in range(self.random.randint(2, 7)):
            self.random.choice([*rare, *[self.elementwise, self.reduce, self.update, self.product] * 2])()
        for tile in self.tiles[-3:]:
            self.save(tile)
        ids = tuple(ir.index_var(f"block{axis}", 1) for axis in range(3))
        kernel = ir.Kernel("random_tiles", (ir.ONE,) * 3, ids, self.threads, self.thread, self.b.finish())
        return ir.Program("random_tiles", tuple(self.arguments), (kernel,))


@pytest.mark.targets("emulator", "cuda")
@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_a_random_program_computes_what_numpy_does(seed, device):
    writer = Writer(seed)
    with np.errstate(over="ignore"):
        program = writer.program()
    tensors = {buffer: torch.from_numpy(values).to(device) for buffer, values in writer.arguments.items()}
    Launcher(program)(*tensors.values())
    for buffer, expected in writer.expected.items():
        np.testing.assert_array_equal(tensors[buffer].cpu().numpy(), expected, ir.program_text(program))
