"""What one process of `python -m tests.fuzz` does with a seed."""

import os
import time

from tegula.runtime import use_target

from . import irregular, walks
from .families import FAMILIES, cases_of, mismatches
from .tiles import mismatch


def check(family, seed, targets, folder, deadline):
    """The number of programs, the target and the report of each mismatch, and the seconds taken."""
    if (start := time.time()) > deadline:
        return 0, [], 0
    (folder := folder / str(os.getpid())).mkdir(exist_ok=True)
    cases, reports = cases_of(family, seed) if family in FAMILIES else None, []
    for target in targets:
        device = "cuda" if target.startswith("cuda") else "cpu"
        with use_target(target):
            if cases:
                found = mismatches(cases, device, folder)
            elif module := {"irregular": irregular, "walks": walks}.get(family):
                found = filter(None, [module.mismatch(seed, device, folder)])
            else:
                found = filter(None, [mismatch(("triton", "tilelang")[seed % 2], seed // 2, device, folder)])
        reports += [(target, report) for report in found]
    return len(cases) if cases else 1, reports, time.time() - start
