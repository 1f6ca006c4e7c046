"""The checks that let a run with no GPU speak for one with a GPU, and the count of what ran where.

Each is made on a launcher's general path, so generated functions need not ask.
"""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tegula import ir
from tegula.compiler import Variant
from tegula.environment import STRICT, TUNE, is_strict, traps_nans
from tegula.hardware.devices import Target
from tegula.passes.context import Options
from tegula.runtime import placement
from tegula.runtime.arrays import Array, is_torch
from tegula.runtime.binding import is_bare, refusal

is_on_gpu: Callable[[Any], bool] | None = None
"""Where "cuda" tensors are served from the CPU: whether the program has put a PyTorch tensor there."""
launches: Counter[tuple[str, str]] | None = None
"""If it is set: how often each kernel has been launched, by where it ran and by its name and line."""


def is_wanted() -> bool:
    """Whether every launch must take the general path."""
    return launches is not None or traps_nans() or (is_on_gpu is not None and is_strict())


def _stands_for_a_gpu(asked: str | None) -> bool:
    """A kernel that the program itself compiles for the CPU does not."""
    return is_on_gpu is not None and is_strict() and (asked or "auto").partition(":")[0] in ("auto", "cuda")


def options_for(options: Options, asked: str | None, target: Target) -> Options:
    """Most kernels of a test suite run for far less time than a C compiler takes, so they start as drafts."""
    if target.kind != "cpu":
        return options
    is_untimed_test = launches is not None and os.environ.get(TUNE) != "sweep"
    return replace(options, fit_gpu=options.fit_gpu or _stands_for_a_gpu(asked), draft=options.draft or is_untimed_test)


def check_places(program: ir.Program, asked: str | None, adapted: Iterable[Any]) -> None:
    """Refuse a tensor that a GPU could not reach."""
    if is_on_gpu is None or not _stands_for_a_gpu(asked):
        return
    for param, array in zip(program.params, adapted, strict=True):
        if not (isinstance(param, ir.Buffer) and isinstance(array, Array) and is_torch(array.owner) and array.nbytes):
            continue
        if not (is_on_gpu(array.owner) or (is_bare(param) and array.owner.is_pinned())):
            raise refusal(program, param, 'is on the CPU, where a GPU cannot reach it: move it to "cuda"')


def warn_if_unchecked(name: str, place: placement.Place) -> None:
    """Say so where a kernel runs out of reach of the checks that were asked for. The plugin says it in its header."""
    if is_strict() and place.target.kind != "emulator" and is_on_gpu is None and launches is None:
        problem = f"{STRICT} is set, but `{name}` runs on the target {place.target.kind}, where no race is looked for"
        warnings.warn(f"{problem}: use the target emulator", RuntimeWarning, stacklevel=1)


def count(program: ir.Program, variant: Variant | None, target: Target) -> None:
    if launches is not None and variant is not None:
        for kernel in variant.kernels:
            place = str(target) if kernel.runs_on == target.kind else f"the {kernel.runs_on}, unchecked"
            launches[place, f"{kernel.name} {program.loc}"] += 1
