"""The scheduling step: take the best of the search's candidates that fits shared memory."""

from __future__ import annotations

from dataclasses import replace

from tegula import ir
from tegula.assumptions import Candidate
from tegula.cuda.memory.collectives import expand_collectives
from tegula.cuda.memory.copies import expand_copies
from tegula.cuda.memory.plan import plan_shared
from tegula.cuda.schedule.apply import apply
from tegula.cuda.schedule.choices import Schedule
from tegula.cuda.schedule.feeds import nest_returns, schedules_itself
from tegula.cuda.schedule.lookahead import load_ahead
from tegula.cuda.schedule.order import holds, is_pipelined
from tegula.cuda.schedule.search import AS_WRITTEN, Proposal, search
from tegula.cuda.schedule.warming import warm_cache
from tegula.cuda.sync.barriers import place_barriers
from tegula.errors import ResourceError
from tegula.hardware.devices import Gpu
from tegula.passes.context import Context
from tegula.passes.groups import Divergence

_NO_REGION = ("may-overflow", "may-wrap", "varying-geometry", "not-affine")


def choose_schedule(kernel: ir.Kernel, gpu: Gpu, context: Context) -> ir.Kernel:
    """Also leaves the candidates in the context. `Options.schedule` puts one of them first."""
    if schedules_itself(kernel):
        context.remark(
            "own-schedule", "it has waits or asynchronous work of its own, so it keeps its schedule", kernel.loc
        )
    elif context.options.pipeline and any(map(is_pipelined, ir.walk(kernel.body))):
        nested = replace(kernel, body=nest_returns(kernel.body, Divergence(kernel)))
        if (candidates := search(nested, gpu, context)) and (best := _best_that_fits(nested, candidates, gpu, context)):
            return best
    for roomy in AS_WRITTEN[:-1]:
        try:
            return _planned(kernel, roomy, gpu, context)
        except ResourceError:
            continue
    return _planned(kernel, AS_WRITTEN[-1], gpu, context)


def _best_that_fits(
    kernel: ir.Kernel, candidates: list[list[Proposal]], gpu: Gpu, context: Context
) -> ir.Kernel | None:
    """A plan of memory that fails shows by how much the search's estimate falls short, for all that are like it."""
    asked = min(context.options.schedule, len(candidates))
    queue = [(number, proposal) for number, proposals in enumerate(candidates, 1) for proposal in proposals]
    queue.sort(key=lambda entry: (entry[0] != asked, entry[1].estimate.cycles))
    shortfalls: dict[tuple[object, ...], int] = {}

    def kind(schedule: Schedule) -> tuple[object, ...]:
        stores = bool(schedule.staging_slots), schedule.rearranges
        return schedule.feeds, schedule.prefetches, schedule.orders, schedule.persistent, schedule.overlaps, stores

    def may_fit(proposal: Proposal) -> bool:
        size = proposal.residents.shared_bytes + shortfalls.get(kind(proposal.schedule), 0)
        unknown = proposal.schedule in AS_WRITTEN and kind(proposal.schedule) not in shortfalls
        return unknown or size <= gpu.shared_for(max(proposal.schedule.blocks, 1))

    for chosen, proposal in queue:
        if not may_fit(proposal):
            continue
        try:
            planned = _planned(kernel, proposal.schedule, gpu, context)
        except ResourceError as error:
            shortfalls[kind(proposal.schedule)] = error.required - proposal.residents.shared_bytes
            continue
        _withdraw_misses(context)
        context.candidates = []
        for number, proposals in enumerate(candidates, 1):
            fitting = proposal if number == chosen else next(filter(may_fit, proposals), None)
            context.candidates.append(_candidate(fitting or proposals[0], fitting is not None, number == chosen))
        return planned
    return None


def _withdraw_misses(context: Context) -> None:
    """An access that is no region may go by TMA all the same, as a whole tile."""
    by_tma = {remark.loc for remark in context.remarks if remark.code in ("tma-load", "tma-store")}
    context.remarks[:] = [each for each in context.remarks if not (each.code in _NO_REGION and each.loc in by_tma)]


def _candidate(proposal: Proposal, fits: bool, chosen: bool) -> Candidate:
    schedule, (cycles, bound) = proposal.schedule, proposal.estimate
    products = f"{bool(schedule.feeds)} {[[step.stmts[0].loc for step in order.steps] for order in schedule.orders]}"
    spare = proposal.residents.spare_registers
    return Candidate(str(schedule), cycles, bound, spare, schedule.gathers, products, fits, chosen)


def _planned(kernel: ir.Kernel, schedule: Schedule, gpu: Gpu, context: Context) -> ir.Kernel:
    """The kernel with a schedule and its plan of shared memory. If that does not fit, it leaves no remark."""
    remarks, share = len(context.remarks), replace(gpu, shared_per_block=gpu.shared_for(max(schedule.blocks, 1)))
    try:
        scheduled = load_ahead(expand_copies(apply(kernel, schedule, gpu, context), context), context)
        planned = plan_shared(expand_collectives(warm_cache(scheduled, context)), share, context)
    except ResourceError:
        del context.remarks[remarks:]
        raise
    if schedule.halves and holds(place_barriers(planned, context).body, ir.Barrier):
        del context.remarks[remarks:]
        return _planned(kernel, replace(schedule, halves=False), gpu, context)
    return planned
