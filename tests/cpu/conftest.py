"""Building kernels for the CPU straight in the IR."""

import pytest

from tegula import compiler, ir
from tegula.runtime import Launcher


class Sketch(ir.Builder):
    """A kernel under construction, over a grid of one dimension."""

    def __init__(self, blocks=1):
        super().__init__()
        self.grid = (ir.as_expr(blocks), ir.ONE, ir.ONE)
        self.ids = tuple(ir.index_var(name, count) for name, count in zip("xyz", self.grid, strict=True))
        self.block_id, self.thread, self.params = self.ids[0], ir.index_var("thread", 128), []

    def tensor(self, dtype, *shape):
        self.params.append(ir.tensor(f"tensor{len(self.params)}", dtype, shape))
        return self.params[-1]

    def scalar(self, dtype=ir.INT32):
        self.params.append(ir.Var("scalar", dtype))
        return self.params[-1]

    def tile(self, dtype, *shape):
        return self.allocate("tile", dtype, shape, ir.Scope.FRAGMENT)

    def loaded(self, tensor):
        """A tile with the whole of a tensor in it."""
        tile = self.tile(tensor.dtype, *tensor.extents)
        self.emit(ir.Copy(tensor.region, tile.region))
        return tile

    @property
    def kernel(self):
        return ir.Kernel("sketch", self.grid, self.ids, 128, self.thread, self.finish())

    @property
    def program(self):
        return ir.Program("sketch", tuple(self.params), (self.kernel,))

    def launcher(self):
        return Launcher(self.program, target="cpu")

    def source(self):
        """The kernel's own function, without the support code."""
        return compiler.source(self.program, "cpu").partition("void sketch_kernel")[2]


@pytest.fixture
def sketch():
    return Sketch
