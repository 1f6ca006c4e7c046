"""ptxas has the last word: a candidate that it spills or serializes gives way to the next that promises better."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tegula import ir
from tegula.assumptions import Candidate, Code
from tegula.cuda.schedule.grid import constant_tiles
from tegula.hardware.devices import Gpu
from tegula.toolchain.nvrtc import Usage

_MOST_TRIES = 3
_ANY_SPILL, _EACH_SPILLED_BYTE, _SERIALIZED = 0.02, 0.001, 0.3
"""The share of a kernel's time that each is taken to add."""
_BESIDE_GATHERS = 2.5
"""A factor on what spills cost where a producer's copies pass through the L1 cache too."""
_EASILY_SPARED, _FEW_BLOCKS = 8, 3


def expected_cycles(candidates: Sequence[Candidate], usages: Mapping[int, Usage]) -> list[float]:
    """`usages` has those that were compiled. One that is no better off than those will do as they did."""

    def cycles(place: int, candidate: Candidate) -> float:
        known = {place: usages[place]} if place in usages else usages
        spills = (u.spill_bytes for n, u in known.items() if candidate.spare_registers <= candidates[n].spare_registers)
        serialized = any(u.serialized_wgmma for n, u in known.items() if candidate.order == candidates[n].order)
        spilled = max(spills, default=0)
        spilling = (_ANY_SPILL * bool(spilled) + _EACH_SPILLED_BYTE * spilled) * _BESIDE_GATHERS**candidate.gathers
        return candidate.cycles * (1 + spilling + _SERIALIZED * serialized)

    return [cycles(place, each) if each.fits else float("inf") for place, each in enumerate(candidates)]


def most_promising(candidates: Sequence[Candidate], usages: Mapping[int, Usage]) -> int:
    """The place of the one to compile next or, if that has been compiled, to keep."""
    places = usages if len(usages) >= _MOST_TRIES else range(len(candidates))
    return min(places, key=expected_cycles(candidates, usages).__getitem__)


def blocks_within_reach(kernel: ir.Kernel, usage: Usage, gpu: Gpu) -> int:
    """The resident blocks to ask for, where a handful of registers keeps them out. Otherwise 0.

    That is one more if there are few, or as many as make one wave of a grid that is known.
    """
    now, then = (
        gpu.resident_blocks(kernel.threads, usage.registers - spared, kernel.shared_bytes)
        for spared in (0, min(_EASILY_SPARED, usage.registers - 1))
    )
    one_wave = -(-(constant_tiles(kernel) or 0) // gpu.multiprocessors)
    wanted = now + 1 if now <= _FEW_BLOCKS else one_wave
    return wanted if not kernel.min_blocks and not usage.spill_bytes and now < wanted <= then else 0


def verdicts(candidates: Sequence[Candidate], usages: Mapping[int, Usage]) -> Iterator[tuple[Code, str]]:
    """Each candidate, with why it lost."""
    best = next((each for each in candidates if each.chosen), None)
    for place, each in enumerate(candidates if best else ()):
        assert best is not None
        name, usage = f"{place + 1}. {each.schedule}", usages.get(place, Usage())
        if each is best:
            yield "chosen", f"{name}: chosen; bound by {each.bound}"
        elif not each.fits:
            yield "lost-on-memory", f"{name}: does not fit shared memory"
        elif usage.serialized_wgmma:
            yield "lost-on-serializing", f"{name}: ptxas serialized its products"
        elif usage.spill_bytes:
            yield "lost-on-registers", f"{name}: ptxas spilled {usage.spill_bytes} bytes"
        elif each.spare_registers < min(best.spare_registers, 0) or (usages and each.cycles < best.cycles):
            yield "lost-on-registers", f"{name}: would have too few registers"
        else:
            yield "lost-on-time", f"{name}: about {each.cycles / best.cycles:.2f} times the time; bound by {each.bound}"
