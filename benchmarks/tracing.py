"""What a warm call costs on the CPU, by what its kernel has read from the Python around it."""

import timeit

import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl

SHORT, LONG = [1] * 10, [1] * 100_000
READS = {
    "Reads a constant": lambda: 1,
    "Reads an item of a list of 10": lambda: SHORT[5],
    "Reads an item of a list of 100,000": lambda: LONG[5],
    "Reads all of a list of 10": lambda: sum(SHORT),
}


def launches(read):
    @triton.jit
    def in_triton(out):
        tl.store(out, read())

    @tilelang.jit
    def in_tilelang(out):
        out: T.Tensor((1,), "int32")
        with T.Kernel(1):
            out[0] = read()

    out = torch.zeros(1, dtype=torch.int32)
    return lambda: in_triton[(1,)](out), lambda: in_tilelang(out)


if __name__ == "__main__":
    for name, read in READS.items():
        times = (min(timeit.repeat(launch, number=200, repeat=200)) / 200 * 1e6 for launch in launches(read))
        print(f"| {name} | {' | '.join(f'{time:.1f}' for time in times)} |")
