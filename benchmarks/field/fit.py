"""Fit the cost model's constants to the times of `run.py --candidates`. It needs no GPU.

    python fit.py OUT [OUT ...]

It prints how well the model chooses before and after, and the constants to put in `cuda/schedule/cost.py`. A third of
the kernels are held out of a first fit, to show how well such a fit carries over.
"""

import argparse
import json
import math
import statistics
import tarfile
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tegula import ir
from tegula.codegen.cuda import symbol
from tegula.cuda.schedule import cost
from tegula.cuda.schedule.apply import sketch
from tegula.cuda.schedule.grid import constant_tiles
from tegula.cuda.schedule.order import holds, is_pipelined
from tegula.hardware.devices import SM_90
from tegula.ir import pickling

TEMPERATURE = 0.02
"""Estimates within about this share of each other count as a toss-up."""
RESTRAINT = 0.0008
"""The price of moving a constant by a factor of e."""


class Sample(NamedTuple):
    kernel: object
    proposal: object
    sketch: object
    microseconds: float
    launch: tuple
    """Its tiles, and its first loop's trips if the arguments tell them."""

    def cycles(self):
        """As the compiler estimates them, and as it would if it knew the launch."""
        schedule, residents, (tiles, trips) = self.proposal.schedule, self.proposal.residents, self.launch
        tile = cost.profile(self.kernel, self.sketch, schedule, SM_90)
        blind = cost.estimate(tile, schedule, residents, constant_tiles(self.kernel), SM_90)
        return blind.cycles, cost.estimate(tile, schedule, residents, tiles, SM_90, trips).cycles


def _launch(kernel, context):
    def value(expr):
        return int(ir.value_of(expr, context.witness.values)) if context.known_at_launch(expr) else None

    loop = next(filter(is_pipelined, ir.walk(kernel.body)))
    return math.prod(map(value, kernel.grid)), value(ir.trip_count(loop.start, loop.stop, loop.step))


def read(folder):
    """Each kernel's candidates, by the names of its workload and of itself. The archive holds pickles: trust it."""
    rows = {row["name"]: row for row in json.loads((folder / "results.json").read_text())["workloads"]}
    found = defaultdict(dict)
    with tarfile.open(folder / "code.tar.xz") as tar:
        for member in (member for member in tar if member.name.endswith(".sample")):
            workload, number = Path(member.name).parts[1], int(member.name.split(".")[-2])
            tried = (rows[workload]["tegula"] or {}).get("candidates", [])
            kernel, proposal, context = pickling.loads(tar.extractfile(member).read())
            if number > len(tried) or _is_spoiled(rows[workload]["tegula"]["kernels"], symbol(kernel), number):
                continue
            if not holds(kernel.body, ir.Matmul):  # most of those have a model of their own
                continue
            if time := tried[number - 1]["times"].get(symbol(kernel)):
                plan = {"staging_slots": 0, "rearranges": False, "slots": 2 if proposal.schedule.feeds else 3}
                body = sketch(kernel, replace(proposal.schedule, **plan), replace(context, remarks=[]))
                sample = Sample(kernel, proposal, body, time, _launch(kernel, context))
                found[workload, symbol(kernel)].setdefault(number, sample)
    return {name: list(samples.values()) for name, samples in found.items() if len(samples) > 1}


def _is_spoiled(compiled, name, number):
    """The compiler passes over such a candidate, whatever the model says."""
    own = (each for each in compiled if (each["name"], each["round"]) == (name, number))
    return any(each["spill_bytes"] > 128 or each["serialized_wgmma"] for each in own)


def judge(samples):
    """The best time over the chosen one's, and a smooth measure of the model's error."""
    guesses, informed = ([*map(math.log, column)] for column in zip(*(each.cycles() for each in samples), strict=True))
    times = [math.log(each.microseconds) for each in samples]
    odds = [math.exp((min(guesses) - guess) / TEMPERATURE) for guess in guesses]
    regret = statistics.fmean(times, odds) - min(times)
    weights = [math.exp(2 * (min(times) - time)) for time in times]
    errors = [guess - time for guess, time in zip(informed, times, strict=True)]
    middle = statistics.fmean(errors, weights)
    spread = statistics.fmean([abs(error - middle) for error in errors], weights)
    return math.exp(min(times) - times[guesses.index(min(guesses))]), regret + spread


def fit(kernels, start):
    """Coordinate descent, in ever smaller steps."""

    def loss(constants):
        cost.CONSTANTS = constants
        moved = sum(math.log(new / old) ** 2 for new, old in zip(constants, start, strict=True))
        return statistics.fmean(judge(samples)[1] for samples in kernels) + RESTRAINT * moved

    best, least = start, loss(start)
    for step in (1.5, 1.2, 1.2):
        for name in start._fields:
            for factor in (step, 1 / step):
                while (found := loss(tried := best._replace(**{name: getattr(best, name) * factor}))) < least:
                    best, least = tried, found
    return best


def quality(kernels, constants):
    cost.CONSTANTS = constants
    return statistics.geometric_mean(judge(samples)[0] for samples in kernels)


def main():
    cost.trip_range = cache(cost.trip_range)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+", metavar="OUT")
    kernels = [samples for folder in parser.parse_args().folders for samples in read(folder).values()]
    start, held_out = cost.CONSTANTS, kernels[::3]
    print(f"{len(kernels)} kernels; the chosen over the best: {quality(kernels, start):.3f}")
    partial = fit([samples for place, samples in enumerate(kernels) if place % 3], start)
    print(f"those held out: {quality(held_out, start):.3f} before, {quality(held_out, partial):.3f} after")
    whole = fit(kernels, start)
    print(f"all, after a fit to all: {quality(kernels, whole):.3f}")
    print(*(f"{name} = {value:.3g}" for name, value in whole._asdict().items()), sep="\n")


if __name__ == "__main__":
    main()
