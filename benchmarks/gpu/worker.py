"""Measure one language on whichever compiler answers to its name. `run.py` starts this; it prints JSON lines."""

import argparse
import importlib
import json
import re
import statistics
import time

import torch
from problems import CASES, TILES, gemm


def seconds(calls, rounds=25):
    """Median time of each call. They alternate, since a loaded GPU's clock drifts, and L2 is flushed before each."""
    flush = torch.empty(256 << 20, dtype=torch.int8, device="cuda")
    events = [[] for _ in calls]
    for _ in range(rounds):
        for call, spans in zip(calls, events, strict=True):
            start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            flush.zero_()
            start.record()
            call()
            stop.record()
            spans.append((start, stop))
    torch.cuda.synchronize()
    return [statistics.median(a.elapsed_time(b) for a, b in spans[5:]) / 1e3 for spans in events]


def checked_calls(kernels, case, problem):
    """A call for each config that the compiler accepts. A wrong result ends the run."""
    calls = {}
    for config in case.configs:
        try:
            call = getattr(kernels, case.kernel)(*problem.inputs, config)
            result = call()
        except Exception as error:
            report(group=case.group, name=case.name, config=config, refused=f"{type(error).__name__}: {error}"[:300])
            continue
        miss = float((result.float() - problem.expected.float()).norm() / problem.expected.float().norm())
        if not miss < 1e-2:
            raise SystemExit(f"{case.group}, {case.name}, {config}: wrong result, relative error {miss:.3g}")
        calls[config] = call
    return calls


def measure(kernels, case, timed):
    problem = case.make()
    calls = checked_calls(kernels, case, problem)
    if timed and calls:
        times = {config: seconds([call, problem.vendor]) for config, call in calls.items()}
        speeds = {str(config): theirs / ours for config, (ours, theirs) in times.items()}
        report(group=case.group, name=case.name, speed=max(speeds.values()), configs=speeds)


def launch_seconds(call):
    spans = []
    for _ in range(30):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            call()
        spans.append((time.perf_counter() - start) / 200)
    return statistics.median(spans)


def overheads(kernels):
    """A warm launch, and the first call of each GEMM config: a compile, or a load if the cache has it."""
    x, y, out = (torch.randn(1024, device="cuda") for _ in range(3))
    add = kernels.add(x, y, out)
    add()
    torch.testing.assert_close(out, x + y)
    launch = launch_seconds(add) / launch_seconds(lambda: torch.add(x, y, out=out))
    problem, firsts = gemm(4096, 4096, 4096), []
    for config in TILES:
        torch.cuda.synchronize()
        start = time.perf_counter()
        kernels.gemm(*problem.inputs, config)()
        firsts.append(time.perf_counter() - start)
    report(device=torch.cuda.get_device_name(), launch=launch, first_call=statistics.median(firsts))


def report(**fields):
    print(json.dumps(fields), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("language", choices=["tilelang", "triton"])
    parser.add_argument("task", choices=["overheads", "compile", "time"])
    parser.add_argument("--only", default="")
    parser.add_argument("--share", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "COUNT"))
    args = parser.parse_args()
    kernels = importlib.import_module(f"kernels_{args.language}")
    if args.task == "overheads":
        return overheads(kernels)
    cases = [c for c in CASES if hasattr(kernels, c.kernel) and re.search(args.only, f"{c.group}: {c.name}")]
    for case in cases[args.share[0] :: args.share[1]]:
        measure(kernels, case, timed=args.task == "time")


if __name__ == "__main__":
    main()
