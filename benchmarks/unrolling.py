"""How compile time and memory grow with unrolling. Each case compiles in a process of its own, with no cache.

    python benchmarks/unrolling.py [--steps 1000 10000] [--targets cpu cuda:sm_90]

It needs no GPU. Times are processor seconds, so that other work on the machine matters less.
"""

import argparse
import itertools
import multiprocessing
import os
import resource

import numpy as np

import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula import compiler


def triton_program(steps):
    @triton.jit
    def polynomial(x, y, STEPS: tl.constexpr):
        at = tl.arange(0, 128)
        point = value = tl.load(x + at)
        for step in tl.static_range(STEPS):
            value = value * point + step
        tl.store(y + at, value)

    array = np.zeros(128, np.float32)
    return polynomial.trial(array, array, steps, grid=(1,)).launcher.program


def tilelang_program(steps):
    @T.prim_func
    def polynomial(x: T.Tensor((128,), "float32"), y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            point, value = T.alloc_fragment((128,), "float32"), T.alloc_fragment((128,), "float32")
            T.copy(x, point)
            T.copy(x, value)
            for step in list(range(steps)):
                for i in T.Parallel(128):
                    value[i] = value[i] * point[i] + step
            T.copy(value, y)

    return polynomial.program


PROGRAMS = {"Triton": triton_program, "TileLang": tilelang_program}


def usage():
    """Processor seconds so far, the C compiler's too; and this process's peak memory in MiB."""
    return sum(os.times()[:4]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(language, target, steps):
    os.environ["TEGULA_CACHE"] = "0"
    start, _ = usage()
    compiler.source(program := PROGRAMS[language](steps), target)
    translated, memory = usage()
    compiler.compile_program(program, compiler.Target.parse(target), compiler.Options())
    return translated - start, usage()[0] - translated, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument("--targets", nargs="+", default=["cpu", "cuda:sm_90"])
    options = parser.parse_args()
    print("| Language | Target | Steps | Python to C, s | IR to binary, s | Peak memory of Python to C, MiB |")
    print("|---" * 6 + "|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case in itertools.product(PROGRAMS, options.targets, options.steps):
            print("| {} | {} | {:,} | {:.1f} | {:.1f} | {:.0f} |".format(*case, *pool.apply(measure, case)), flush=True)


if __name__ == "__main__":
    main()
