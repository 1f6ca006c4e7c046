"""The families of small programs, and checking one seed's worth of them in a single kernel."""

import random
import runpy
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from . import arithmetic, memory, threads
from .cases import Case, arguments_of, source_of

_serials = count()
_BOTH = ("triton", "tilelang")


@dataclass(frozen=True)
class Family:
    write: Callable
    languages: tuple
    together: int
    """Programs in one kernel. Starting a compiler costs far more than one of them does."""


FAMILIES = {
    "threads": Family(threads.guarded_exchanges, ("tilelang",), 8),
    "aliases": Family(memory.aliased_pointers, ("triton",), 8),
    "copies": Family(memory.overlapping_copies, ("tilelang",), 8),
    "meetings": Family(memory.meeting_trips, ("tilelang",), 12),
    "loops": Family(arithmetic.loops_near_limits, _BOTH, 24),
    "scalars": Family(arithmetic.scalar_functions, _BOTH, 24),
    "nans": Family(arithmetic.nans_and_infinities, _BOTH, 8),
    "sums": Family(arithmetic.long_sums, _BOTH, 4),
}


def cases_of(name, seed):
    family, rng = FAMILIES[name], random.Random(f"{name} {seed}")
    language = family.languages[seed % len(family.languages)]
    block = rng.choice((32, 64, 128) if language == "triton" else (32, 48, 64, 96, 128))
    cases = [Case(language, block, rng) for _ in range(family.together)]
    for case in cases:
        family.write(case)
    return cases


def mismatches(cases, device, folder):
    """A report on each case that goes wrong: on its own if it then still does, or else among the others."""
    found = _faults(cases, device, folder)
    if len(cases) == 1 or not found:
        return list(found.values())
    alone = [report for number in found for report in mismatches([cases[number]], device, folder)]
    return alone or list(found.values())[:1]


def _faults(cases, device, folder):
    tensors = [[each.tensor(each.before, device) for each in case.memories] for case in cases]
    (path := folder / f"cases_{next(_serials)}.py").write_text(source := source_of(cases))
    arguments = [argument for pair in zip(cases, tensors, strict=True) for argument in arguments_of(*pair)]
    scalars = [argument for argument in arguments if isinstance(argument, int)]
    try:
        runpy.run_path(str(path))["launch"](*arguments)
    except Exception as error:
        return dict.fromkeys(range(len(cases)), f"{''.join(traceback.format_exception(error, limit=-2))}\n{source}")
    found = {}
    for number, case in enumerate(cases):
        for each, tensor in zip(case.memories, tensors[number], strict=True):
            got, wanted = tensor.cpu(), each.tensor(each.after)
            if len(wrong := ((got != wanted) & ~(got.isnan() & wanted.isnan())).nonzero()):
                at = tuple(wrong[0].tolist())
                summary = (
                    f"{len(wrong)} wrong elements in case {number}, such as {got[at]} for {wanted[at]} at {list(at)}"
                )
                found[number] = f"{summary}; the scalars are {scalars}\n{source}"
    return found
