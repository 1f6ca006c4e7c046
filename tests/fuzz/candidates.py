"""Running something under each candidate schedule of the kernels that it compiles."""

import os
import runpy
from contextlib import closing
from itertools import count
from unittest.mock import patch

from tegula.assumptions import VERDICTS
from tegula.runtime.variants import Variants


def every_candidate():
    """Gives 1, 2 and so on. Meanwhile each new launcher takes its candidate of that number."""
    counts, find = [1], Variants.find

    def counting(variants, witness):
        variant = find(variants, witness)
        counts.extend(sum(remark.code in VERDICTS for remark in kernel.remarks) for kernel in variant.kernels)
        return variant

    for number in count(1):
        if number > max(counts):
            return
        with patch.dict(os.environ, TEGULA_SCHEDULE=str(number)), patch.object(Variants, "find", counting):
            yield number


def first_mismatch(path, tensors, expected, device):
    """Run a file's `launch` under each candidate. Gives the report on the first whose last tensor is wrong, if any."""
    with closing(every_candidate()) as numbers:
        for number in numbers:
            placed = [tensor.to(device, copy=True) for tensor in tensors]
            try:
                runpy.run_path(str(path))["launch"](*placed)
                wrong = f"{int((placed[-1].cpu() != expected).sum())} wrong elements"
            except Exception as error:
                wrong = f"{type(error).__name__}: {error}"
            if wrong != "0 wrong elements":
                return f"with TEGULA_SCHEDULE={number}: {wrong}\n{path.read_text()}"
    return None
