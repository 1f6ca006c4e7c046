"""What lowering a tile op needs to know: who runs it, and where fragments and shared buffers lie."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tegula import ir
from tegula.errors import InternalError
from tegula.hardware.devices import Gpu
from tegula.layout import FragmentLayout
from tegula.passes.context import Context
from tegula.passes.groups import Divergence, Group


def layout_of(fragment: ir.Buffer) -> FragmentLayout:
    """The layout of a fragment, after inference."""
    if fragment.layout is None:
        raise InternalError(f"the fragment {fragment.name} has no layout")
    return fragment.layout


def fragment(name: str, dtype: ir.DType, layout: FragmentLayout) -> ir.Buffer:
    """A new fragment that is laid out already."""
    return replace(ir.allocate(name, dtype, layout.shape, ir.Scope.FRAGMENT), layout=layout)


@dataclass
class Frame:
    """The state of lowering within one group of threads. The frames of a kernel share their builder and tables."""

    b: ir.Builder
    gpu: Gpu
    context: Context
    divergence: Divergence
    group: Group
    thread: ir.Expr
    """The thread's number within the group."""
    warp: ir.Expr
    """The warp's number within the group, in a form that the C compiler knows to be the same in all lanes."""
    register_cap: int = 255
    """What `setmaxnreg` has left each thread of the group."""
    tensor_maps: list[ir.TensorMap] = field(default_factory=list)
    twins: dict[ir.Buffer, ir.Buffer] = field(default_factory=dict)

    def registers(self, fragment: ir.Buffer) -> ir.Buffer:
        """The local array in which each thread holds its part of a fragment."""
        if fragment not in self.twins:
            count = layout_of(fragment).register_count
            self.twins[fragment] = ir.allocate(fragment.name, fragment.dtype, (count,), ir.Scope.LOCAL, fragment.loc)
        return self.twins[fragment]

    def flat(self, shared: ir.Buffer) -> ir.Buffer:
        """A shared buffer as one row of elements, in the order in which they lie."""
        if shared not in self.twins:
            origin = shared.origin and self.flat(shared.origin)
            twin = replace(shared, shape=(ir.Const(shared.size),), strides=(), origin=origin, tiling=None)
            self.twins.update({shared: twin, twin: twin})
        return self.twins[shared]
