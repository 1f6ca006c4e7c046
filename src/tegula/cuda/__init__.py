"""The CUDA back end: from the tile IR to what each thread does."""

from __future__ import annotations

from tegula import ir
from tegula.cuda.barriers import place_barriers
from tegula.cuda.calls import check_calls
from tegula.cuda.collectives import expand_collectives
from tegula.cuda.copies import expand_copies
from tegula.cuda.given_layouts import fit_given_layouts, sink_own_conditions
from tegula.cuda.groups import scope_threads
from tegula.cuda.inference import infer_layouts
from tegula.cuda.lockstep import keep_in_step
from tegula.cuda.lowering import to_threads
from tegula.cuda.matmul.choose import choose_instructions
from tegula.cuda.matmul.operands import place_operands
from tegula.cuda.memory import plan_shared
from tegula.cuda.proxies import fence_written_tensors
from tegula.cuda.schedule.plan import schedules
from tegula.errors import CompileError, ResourceError
from tegula.passes.cleanup import clean
from tegula.passes.context import Context
from tegula.passes.hoist import hoist_invariants
from tegula.targets import Gpu

__all__ = ["finish", "lower", "plan"]


def lower(kernel: ir.Kernel, gpu: Gpu, context: Context) -> ir.Kernel:
    """Schedule, lay out and lower a kernel that has been through `tegula.passes.optimize`."""
    return finish(plan(kernel, gpu, context), gpu, context)


def plan(kernel: ir.Kernel, gpu: Gpu, context: Context) -> ir.Kernel:
    """The kernel with every decision made, and still in tile ops."""
    _check_cluster(kernel, gpu)
    kernel = sink_own_conditions(kernel)  # before scoping, which refuses the tile ops under such conditions
    kernel = scope_threads(kernel, context)
    kernel = fit_given_layouts(kernel)
    kernel = clean(place_operands(kernel))
    kernel = choose_instructions(kernel, gpu, context)  # anchors the layouts
    kernel = infer_layouts(kernel, context)  # before scheduling, which must see its conversions and registers
    kernel = keep_in_step(kernel, context)  # after inference, which moves some fragments to shared memory
    kernel = fence_written_tensors(kernel, context)  # before scheduling, which orders the bulk copies that it makes
    kernel = _first_that_fits(kernel, gpu, context)
    return place_barriers(kernel, context)  # after the memory plan, since buffers share bytes


def finish(kernel: ir.Kernel, gpu: Gpu, context: Context) -> ir.Kernel:
    """What each thread of a planned kernel does."""
    kernel = to_threads(kernel, gpu, context)
    check_calls(kernel, gpu)  # after lowering, which folds operands and drops dead branches
    return hoist_invariants(kernel)


def _check_cluster(kernel: ir.Kernel, gpu: Gpu) -> None:
    if kernel.cluster > gpu.blocks_per_cluster:
        message = f"a cluster has {kernel.cluster} blocks, and on {gpu.arch} it may have {gpu.blocks_per_cluster}"
        raise CompileError(message, kernel.loc)


def _first_that_fits(kernel: ir.Kernel, gpu: Gpu, context: Context) -> ir.Kernel:
    """Step down from the most ambitious schedule until one fits in shared memory."""
    refusal = None
    for schedule, share in schedules(kernel, gpu, context):
        remarks = len(context.remarks)
        try:
            return plan_shared(expand_collectives(expand_copies(schedule(), context)), share, context)
        except ResourceError as error:
            refusal = error
            del context.remarks[remarks:]
    assert refusal is not None
    raise refusal
