"""Passes that do not depend on a target. Each is a function from a kernel to a kernel."""

from __future__ import annotations

from functools import partial

from tegula import ir
from tegula.passes.alignment import infer_alignment
from tegula.passes.cleanup import clean
from tegula.passes.coalesce import coalesce_copies
from tegula.passes.context import Context
from tegula.passes.exponents import fold_exponent_scales
from tegula.passes.fills import unify_fills
from tegula.passes.flattened import restore_nests
from tegula.passes.fusion import fuse_elementwise
from tegula.passes.indices import check_indices
from tegula.passes.limits import check_limits
from tegula.passes.live_ranges import split_live_ranges
from tegula.passes.overlaps import stage_overlapping_copies
from tegula.passes.packing import compact_repeated_loads
from tegula.passes.products import fold_additions, fold_zero_fills
from tegula.passes.quotients import share_quotients
from tegula.passes.regions import recover_regions
from tegula.passes.retyping import load_as_viewed
from tegula.passes.sums import widen_sums
from tegula.pipeline import TILES, Step


def optimize(kernel: ir.Kernel, context: Context, all_regions: bool = False) -> ir.Kernel:
    """What every kernel goes through on its way from a front end to a back end.

    Regions are recovered around matrix products only, unless the target gains from `all_regions`.
    """
    steps: list[Step] = [
        check_limits,
        clean,
        check_indices,
        widen_sums,
        partial(stage_overlapping_copies, context=context),
    ]
    if any(isinstance(stmt, ir.Probe) for stmt in ir.walk(kernel.body)):  # a debugger sees each buffer at each line
        return context.run(TILES, steps, kernel)
    steps += [
        partial(restore_nests, context=context),
        partial(load_as_viewed, context=context),
        unify_fills,
        split_live_ranges,
        fold_zero_fills,
        fold_additions,  # before fusion buries the additions
        partial(infer_alignment, context=context),
        partial(share_quotients, context=context),
        compact_repeated_loads,
        partial(recover_regions, context=context, chosen=(lambda _: True) if all_regions else None),
        fuse_elementwise,
        partial(fold_exponent_scales, context=context),
        coalesce_copies,  # after fusion, which needs fragments that are written once
        fold_zero_fills,
        clean,
    ]
    return context.run(TILES, steps, kernel)
