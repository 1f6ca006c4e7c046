"""The CUDA back end: from the tile IR to what each thread does."""

from __future__ import annotations

from functools import partial

from tegula import ir
from tegula.cuda.layouts.idle_threads import drop_idle_threads
from tegula.cuda.layouts.infer import infer_layouts
from tegula.cuda.layouts.running_totals import defer_reductions
from tegula.cuda.lowering import to_threads
from tegula.cuda.lowering.calls import check_calls
from tegula.cuda.lowering.choices import without_branching_choices
from tegula.cuda.matmul.choose import choose_instructions
from tegula.cuda.matmul.operands import place_operands
from tegula.cuda.matmul.packed import stage_packed_operands
from tegula.cuda.matmul.transpose import transpose_products
from tegula.cuda.memory.late_loads import load_late
from tegula.cuda.memory.masked_vectors import unmask_vectors
from tegula.cuda.prepare.given_layouts import fit_given_layouts, sink_own_conditions
from tegula.cuda.prepare.groups import scope_threads
from tegula.cuda.prepare.pipelines import offer_product_loops, offer_walks, take_over_waits
from tegula.cuda.prepare.purity import mark_pure_calls
from tegula.cuda.schedule.plan import choose_schedule
from tegula.cuda.schedule.store_warps import delegate_stores
from tegula.cuda.sync.barriers import place_barriers
from tegula.cuda.sync.lockstep import keep_in_step
from tegula.cuda.sync.proxies import fence_written_tensors
from tegula.cuda.verify import LAID_OUT, SCHEDULED, THREADS, synchronized
from tegula.errors import CompileError, ResourceError
from tegula.hardware.devices import Gpu
from tegula.passes.cleanup import clean
from tegula.passes.context import Context
from tegula.passes.hoist import hoist_invariants
from tegula.passes.reciprocals import divide_by_reciprocals
from tegula.pipeline import TILES, Step

__all__ = ["finish", "lower", "plan"]

_PIECES = (16 << 10, 1 << 10)
"""If a kernel does not fit shared memory, its fragments change layout in pieces of so many bytes."""


def lower(kernel: ir.Kernel, gpu: Gpu, context: Context) -> ir.Kernel:
    """Schedule, lay out and lower a kernel that has been through `tegula.passes.optimize`."""
    return finish(plan(kernel, gpu, context), gpu, context)


def plan(kernel: ir.Kernel, gpu: Gpu, context: Context) -> ir.Kernel:
    """The kernel with every decision made, and still in tile ops."""
    _check_cluster(kernel, gpu)
    steps: list[Step] = [
        mark_pure_calls,
        partial(drop_idle_threads, context=context),
        sink_own_conditions,  # before scoping, which refuses the tile ops under such conditions
        partial(scope_threads, context=context),
        fit_given_layouts,
        partial(take_over_waits, context=context),
        partial(offer_product_loops, context=context),
        partial(transpose_products, gpu=gpu, context=context),
        partial(stage_packed_operands, gpu=gpu, context=context),
        partial(place_operands, context=context),
        clean,
        partial(choose_instructions, gpu=gpu, context=context),  # anchors the layouts
    ]
    kernel = context.run(TILES, steps, kernel)
    scheduled = _fitted(kernel, gpu, context)
    # After the memory plan, since buffers share bytes.
    return context.run(synchronized(kernel), [partial(place_barriers, context=context)], scheduled)


def finish(kernel: ir.Kernel, gpu: Gpu, context: Context) -> ir.Kernel:
    """What each thread of a planned kernel does."""
    steps: list[Step] = [
        partial(to_threads, gpu=gpu, context=context),
        partial(check_calls, gpu=gpu),  # after lowering, which folds operands and drops dead branches
        partial(hoist_invariants, context=context),
        divide_by_reciprocals,
        without_branching_choices,
    ]
    return context.run(THREADS, steps, kernel)


def _check_cluster(kernel: ir.Kernel, gpu: Gpu) -> None:
    if kernel.cluster > gpu.blocks_per_cluster:
        message = f"a cluster has {kernel.cluster} blocks, and on {gpu.arch} it may have {gpu.blocks_per_cluster}"
        raise CompileError(message, kernel.loc)


def _fitted(kernel: ir.Kernel, gpu: Gpu, context: Context) -> ir.Kernel:
    """Laid out and scheduled, with its loads where they were written if that leaves room."""
    remarks = len(context.remarks)
    try:
        return _with_room_for_conversions(kernel, gpu, context)
    except ResourceError:
        del context.remarks[remarks:]
        if (late := context.run(TILES, [partial(load_late, context=context)], kernel)).body == kernel.body:
            raise
    return _with_room_for_conversions(late, gpu, context)


def _with_room_for_conversions(kernel: ir.Kernel, gpu: Gpu, context: Context) -> ir.Kernel:
    """Lay the kernel out and schedule it. What that adds to shared memory goes in pieces if it must."""
    own, remarks, room = {buffer.root for buffer in ir.buffers(kernel.body)}, len(context.remarks), gpu.shared_per_block
    while True:
        steps: list[Step] = [
            partial(infer_layouts, context=context, room=room),  # scheduling must see its conversions and registers
            partial(keep_in_step, context=context),  # after inference, which moves some fragments to shared memory
            partial(defer_reductions, context=context),  # which threads would have to meet depends on the layouts
            unmask_vectors,
            partial(offer_walks, context=context),
            partial(delegate_stores, gpu=gpu, context=context),
            partial(fence_written_tensors, context=context),  # scheduling orders the bulk copies that it makes
        ]
        laid = context.run(LAID_OUT, steps, kernel)
        try:
            return context.run(SCHEDULED, [partial(choose_schedule, gpu=gpu, context=context)], laid)
        except ResourceError:
            added = (b.nbytes for b in ir.buffers(laid.body) if b.scope is ir.Scope.SHARED and b.root not in own)
            most = min(max(added, default=0), room)
            if not (room := next((piece for piece in _PIECES if piece < most), 0)):
                raise
            del context.remarks[remarks:]
