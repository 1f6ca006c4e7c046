"""Random programs in both languages must give, on every target, exactly what NumPy gives.

These are the first few seeds. `python -m tests.fuzz` runs any number.
"""

from contextlib import suppress

import pytest

from tegula import compiler
from tegula.runtime import watching

from .families import FAMILIES, cases_of, mismatches
from .generator import generate
from .reference import Unsuitable
from .tiles import fault, mismatch


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("language", ["triton", "tilelang"])
def test_a_random_program_agrees_with_numpy(language, seed, device, tmp_path):
    if report := mismatch(language, seed, device, tmp_path):
        pytest.fail(report, pytrace=False)


@pytest.mark.targets("cuda", "emulator", "cpu")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", FAMILIES)
def test_small_programs_agree_with_numpy(family, seed, device, tmp_path):
    if reports := mismatches(cases_of(family, seed), device, tmp_path):
        pytest.fail(reports[0], pytrace=False)


@pytest.mark.targets("emulator")
@pytest.mark.parametrize("language", ["triton", "tilelang"])
def test_the_programs_reach_the_schedulers_steps(language, device, tmp_path):
    missing = {"wgmma,", "mma.sync,", "loaded by TMA", "stored by TMA", "pipelined with cp.async", "persistent"}
    missing |= {"rotated", "the trips that no mask affects"}

    def take_note(launch):
        (kernel,) = compiler.translate(launch.program, launch.place.target, launch.options, launch.witness)
        texts = [remark.text for remark in kernel.context.remarks]
        missing.difference_update([step for step in missing if any(text.startswith(step) for text in texts)])

    for seed in range(100):
        with watching.watched_by(take_note), suppress(Unsuitable):
            fault(generate(language, seed), device, tmp_path)
        if not missing:
            return
    pytest.fail(f"no program was compiled with {missing}")
