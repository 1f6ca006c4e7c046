"""Time tegula.primitives on a GPU beside CUB and PyTorch, in one run, and check each result.

    python benchmarks/primitives.py [--cub cub_baseline.cu] [--policies] [--json FILE]
    python benchmarks/primitives.py --cpu

The CUB program is built with nvcc, and prints a name and milliseconds on each line for 2^28 scrambled uint32 (for the
histogram, 2^28 bytes). `speed` is the other side's time over Tegula's, so above 1 is faster. Each time is the median
span between two events around one call on an idle GPU, as CUB's is, so it includes the Python of the call and the wait
for a count where the result's length depends on one. `queued` is the same behind other work, which hides that Python.

With --cpu it times some of them beside NumPy, on 2^20 int32. TEGULA_NUM_THREADS=1 gives both sides one thread.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import timeit
from pathlib import Path

import numpy as np
import torch

from tegula import primitives
from tegula.tuning import Policy

ROOM = 227 << 10
OTHER_POLICIES = {
    "reduce": [(256, 16), (256, 32), (512, 32)],
    "scan": [(128, 32), (256, 24), (256, 48), (384, 32), (512, 32)],
    "select_if": [(128, 32), (256, 24), (384, 32), (512, 24), (512, 32)],
    "radix_sort": [(256, 16), (256, 24), (256, 32), (384, 24), (512, 16)],
    "histogram": [(256, 64), (512, 64), (1024, 32)],
}


def milliseconds(call, queued=False, rounds=15):
    spans = []
    for _ in range(rounds + 2):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        if queued:
            torch.cuda._sleep(1_000_000)
        start.record()
        call()
        stop.record()
        stop.synchronize()
        spans.append(start.elapsed_time(stop))
    return statistics.median(spans[2:])


def beside_cub(n):
    """For each primitive, a call that takes a policy, and the expected result. PyTorch does little with uint32."""
    signed = torch.randint(-(1 << 31), 1 << 31, (n,), dtype=torch.int32, device="cuda")
    x, data = signed.view(torch.uint32), signed.view(torch.uint8)[:n]
    yield "reduce", lambda **policy: primitives.reduce(x, **policy), signed.sum(dtype=torch.int32)
    yield "scan", lambda **policy: primitives.scan(x, **policy), signed.cumsum(0, dtype=torch.int32)
    yield "select_if", lambda **policy: primitives.select_if(x, lambda v: v & 1, **policy), signed[signed & 1 == 1]
    yield (
        "radix_sort",
        lambda **policy: primitives.radix_sort(x, **policy),
        (signed ^ -(1 << 31)).sort()[0] ^ -(1 << 31),
    )
    yield "histogram", lambda **policy: primitives.histogram(data, 256, 0, 256, **policy), data.bincount()


def beside_torch(n):
    """For each case, Tegula's call and PyTorch's. Both give values first."""
    x, places = torch.randn(n, device="cuda"), torch.arange(n, device="cuda")
    whole = torch.randint(-1, 2, (n,), device="cuda").float()  # every order of summing gives the same
    yield "sort", lambda: primitives.radix_sort(x, places), lambda: torch.sort(x, stable=True)
    yield "merge_sort", lambda: primitives.merge_sort(x, places), lambda: torch.sort(x, stable=True)
    yield "topk", lambda: primitives.topk(x, 1024), lambda: torch.topk(x, 1024)
    yield "scan", lambda: (primitives.scan(whole),), lambda: (whole.cumsum(0),)


def beside_numpy(n):
    """For each case, Tegula's call and NumPy's."""
    x = np.random.default_rng(0).integers(0, 1 << 30, n, dtype=np.int32)
    few, p = x >> 28, primitives
    yield "transform", lambda: p.transform(x, lambda v: v * 3), lambda: x * 3
    yield "reduce", lambda: p.reduce(x), lambda: x.sum(dtype=np.int32)
    yield "scan", lambda: p.scan(x), lambda: x.cumsum(dtype=np.int32)
    yield "select_if", lambda: p.select_if(x, lambda v: v & 1), lambda: x[x & 1 == 1]
    yield "unique", lambda: p.unique_by_key(few), lambda: few[np.diff(few, prepend=-1) != 0]
    yield "histogram", lambda: p.histogram(x, 256, 0, 1 << 30), lambda: np.histogram(x, 256, (0, 1 << 30))[0]
    yield "topk", lambda: p.topk(x, 100)[0], lambda: np.sort(x[np.argpartition(x, -100)[-100:]])[::-1]
    yield "radix_sort", lambda: p.radix_sort(x), lambda: np.sort(x, kind="stable")
    yield "merge_sort", lambda: p.merge_sort(x), lambda: np.sort(x, kind="stable")


def time_on_cpu():
    for name, *calls in beside_numpy(1 << 20):
        if not np.array_equal(*(call() for call in calls)):
            raise SystemExit(f"{name}: wrong result")
        ours, theirs = (min(timeit.repeat(call, number=1, repeat=9)) * 1e3 for call in calls)
        print(f"{name:11} {ours:8.2f} ms  NumPy {theirs:8.2f} ms  speed {theirs / ours:.2f}", flush=True)


def check(name, got, expected):
    if not torch.equal(got.view(expected.dtype), expected):
        raise SystemExit(f"{name}: wrong result")


def cub_times(build, program):
    if build and build.wait():
        raise SystemExit("nvcc failed")
    lines = subprocess.run([program], capture_output=True, text=True, check=True).stdout.splitlines()
    return {name: float(time) for name, time, *_ in map(str.split, lines)}


def report(row):
    text = f"{row['name']:11} {row['ms']:8.3f} ms ({row['queued_ms']:.3f} queued)"
    if row.get("other_ms"):
        text += f"  {row['other']:7} {row['other_ms']:8.3f} ms  speed {row['other_ms'] / row['ms']:.2f}"
    print(text, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cub", help="the CUB baseline: its source, or the program")
    parser.add_argument("--policies", action="store_true", help="also time some other policies")
    parser.add_argument("--json", help="write the rows here")
    parser.add_argument("--cpu", action="store_true", help="time the CPU beside NumPy instead")
    args = parser.parse_args()
    if args.cpu:
        time_on_cpu()
        return
    print(torch.cuda.get_device_name(), "| PyTorch", torch.__version__)

    def timed(name, call, other):
        return {"name": name, "ms": milliseconds(call), "queued_ms": milliseconds(call, queued=True), "other": other}

    with tempfile.TemporaryDirectory() as folder:
        is_source = (args.cub or "").endswith(".cu")
        program, rows = str(Path(folder, "cub_baseline")) if is_source else args.cub, []
        arch = "-arch=sm_{}{}".format(*torch.cuda.get_device_capability())
        build = is_source and subprocess.Popen(["nvcc", "-O3", arch, args.cub, "-o", program])
        for name, call, expected in beside_cub(1 << 28):
            check(name, call(), expected)
            rows.append(timed(name, call, "CUB"))
            for threads, items in OTHER_POLICIES[name] if args.policies else ():
                policy = Policy(threads, items, limit=ROOM)
                check(name, call(policy=policy), expected)
                time = milliseconds(lambda: call(policy=policy), queued=True)
                print(f"  {name} with {threads} threads x {items} items: {time:.3f} ms queued", flush=True)
        for name, ours, theirs in beside_torch(1 << 26):
            check(name, ours()[0], theirs()[0])
            rows.append(timed(name, ours, "PyTorch") | {"other_ms": milliseconds(theirs)})
        cub = cub_times(build, program) if program else {}
    for row in rows:
        row.setdefault("other_ms", cub.get(row["name"]))
        report(row)
    if args.json:
        Path(args.json).write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
