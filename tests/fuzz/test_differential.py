"""Random programs in both languages must give, on every target, exactly what NumPy gives.

These are the first few seeds. `python -m tests.fuzz` runs any number.
"""

from contextlib import suppress
from dataclasses import replace

import pytest

from tegula import compiler
from tegula.runtime import watching

from . import irregular, walks
from .families import FAMILIES, cases_of, mismatches
from .generator import generate
from .reference import Unsuitable
from .tiles import fault, fault_of_any_candidate, mismatch


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("language", ["triton", "tilelang"])
def test_a_random_program_agrees_with_numpy(language, seed, device, tmp_path):
    if report := mismatch(language, seed, device, tmp_path, fault_of_any_candidate if seed < 2 else fault):
        pytest.fail(report, pytrace=False)


@pytest.mark.targets("cuda", "emulator", "cpu")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", FAMILIES)
def test_small_programs_agree_with_numpy(family, seed, device, tmp_path):
    if reports := mismatches(cases_of(family, seed), device, tmp_path):
        pytest.fail(reports[0], pytrace=False)


@pytest.mark.targets("cuda", "emulator", "cpu")
@pytest.mark.parametrize("seed", range(4))
def test_tiles_that_memory_places_agree_with_pytorch(seed, device, tmp_path):
    if report := irregular.mismatch(seed, device, tmp_path):
        pytest.fail(report, pytrace=False)


@pytest.mark.targets("cuda", "emulator", "emulator:sm_80")
@pytest.mark.parametrize("seed", range(8))
def test_walks_along_rows_agree_with_pytorch(seed, device, tmp_path):
    if report := walks.mismatch(seed, device, tmp_path):
        pytest.fail(report, pytrace=False)


@pytest.mark.targets("emulator")
@pytest.mark.parametrize("language", ["triton", "tilelang"])
def test_the_programs_reach_the_schedulers_steps(language, device, tmp_path):
    missing = {"wgmma", "mma", "tma-load", "tma-store", "gathered", "cp-async", "persistent", "rotated", "peeled"}
    missing -= {"gathered"} if language == "tilelang" else set()  # the family `irregular` has those

    def take_note(launch):
        options = replace(launch.options, schedule=seed % 7)
        (kernel,) = compiler.translate(launch.program, launch.place.target, options, launch.witness)
        missing.difference_update(remark.code for remark in kernel.context.remarks)

    for seed in range(100):
        with watching.watched_by(take_note), suppress(Unsuitable):
            fault(generate(language, seed), device, tmp_path)
        if not missing:
            return
    pytest.fail(f"no program was compiled with {missing}")
