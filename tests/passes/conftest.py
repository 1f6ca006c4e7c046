"""Kernels built by hand, and a look at what the passes made of the kernels that a test launches."""

from dataclasses import dataclass

import pytest

from tegula import ir, passes
from tegula.ir.verify import verify
from tegula.passes.context import Context


class Sketch(ir.Builder):
    """A builder with a one-dimensional grid of `blocks`, and a symbolic size `n`."""

    def __init__(self):
        super().__init__()
        self.n = ir.Var("n", ir.INT32, ir.Range(0, ir.LARGEST_EXTENT))
        self.blocks = ir.Var("blocks", ir.INT32, ir.Range(0, 65535))
        self.block_id = ir.index_var("block", self.blocks)
        self.thread = ir.index_var("thread", 128)
        self.source = ir.tensor("source", ir.FLOAT32, (self.n, 16))
        self.result = ir.tensor("result", ir.FLOAT32, (self.n, 16))

    def tile(self, name, shape=(16, 16), scope=ir.Scope.FRAGMENT, dtype=ir.FLOAT32):
        return self.allocate(name, dtype, shape, scope)

    def assign(self, tile, formula):
        with self.parallel(tile.extents) as coords:
            self.store(tile.at(*coords), formula(*coords))
        return tile

    def loaded(self, name, **options):
        tile = self.tile(name, **options)
        self.emit(ir.Copy(ir.Region(self.source.at(0, 0), (16, 16), (0, 1)), tile.region))
        return tile

    def keep(self, tile):
        self.emit(ir.Copy(tile.region, ir.Region(self.result.at(0, 0), (16, 16), (0, 1))))

    def kernel(self):
        block_ids = (self.block_id, ir.index_var("y", 1), ir.index_var("z", 1))
        kernel = ir.Kernel("sketch", (self.blocks, ir.ONE, ir.ONE), block_ids, 128, self.thread, self.finish())
        verify(kernel)
        return kernel

    def after(self, *steps):
        """The body once it has been through some passes, each of which must leave valid IR."""
        kernel = self.kernel()
        for step in steps:
            verify(kernel := step(kernel))
        return kernel.body


@pytest.fixture
def sketch():
    return Sketch()


@dataclass
class Optimized:
    kernel: ir.Kernel
    context: Context

    def all(self, kind):
        return [stmt for stmt in ir.walk(self.kernel.body) if isinstance(stmt, kind)]

    @property
    def regions(self):
        """The global side of each copy, in program order."""
        sides = (side for copy in self.all(ir.Copy) for side in (copy.source, copy.target))
        return [side for side in sides if side.buffer.scope is ir.Scope.GLOBAL]

    @property
    def suit_tensor_maps(self):
        views = [region.buffer for region in self.regions]
        return all(view.vars <= self.context.launch_vars and view.strides[-1] is ir.ONE for view in views)

    @property
    def missed(self):
        return [remark.text for remark in self.context.remarks if remark.missed and " stays a " in remark.text]


@pytest.fixture
def optimized(monkeypatch, tmp_path):
    """The kernels compiled during the test, as `optimize` left them."""
    seen, optimize = [], passes.optimize

    def recording(kernel, context, *args, **options):
        seen.append(Optimized(optimize(kernel, context, *args, **options), context))
        return seen[-1].kernel

    monkeypatch.setattr(passes, "optimize", recording)
    monkeypatch.setattr("tegula.toolchain.store.enabled", lambda: False)
    return seen
