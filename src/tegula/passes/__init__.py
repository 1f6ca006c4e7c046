"""Passes that do not depend on a target. Each is a function from a kernel to a kernel."""

from __future__ import annotations

from tegula import ir
from tegula.ir.verify import verify
from tegula.passes.cleanup import clean
from tegula.passes.context import Context


def optimize(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """What every kernel goes through on its way from a front end to a back end."""
    kernel = clean(kernel)
    if context.options.verify:
        verify(kernel)
    return kernel
