"""Random loops with no product, in which a block walks along its rows, under every candidate schedule.

Memory that no mask lets through holds NaN. Some kernels work in place, and some read what an earlier trip wrote.
"""

import random
from itertools import count
from typing import NamedTuple

import torch

from .candidates import first_mismatch

BLOCKS, STEPS = 4, 9
_serials = count()


class Program(NamedTuple):
    """Each step adds a tile and a vector to a running tile, which it stores less its own sum."""

    language: str
    height: int
    width: int
    columns: int
    """Of the width, that the mask lets through."""
    padding: int
    threads: int
    dtype: str
    other: int
    """What the mask leaves in the rest."""
    rows: str
    """Step after step "forward" or "backward", or as a "table" names them."""
    source: str
    """A tensor that lies "apart" from the output, or the output: the "same" step of it, or the step "before"."""
    sums: bool
    asks: bool
    """Whether the loop asks for a pipeline."""


def generate(seed):
    pick = random.Random(seed).choice
    height, width = pick([(1, 32), (1, 64), (1, 256), (1, 2048), (4, 64), (16, 32), (8, 256), (2, 1024)])
    return Program(
        ("triton", "tilelang")[seed % 2],
        height,
        width,
        width - pick([0, 0, 16, 5]),
        pick([0, 0, 16, 2, 1]),
        pick([32, 128, 256]),
        pick(["float32", "float16", "float16"]),
        pick([0, 0, -2]),
        pick(["forward", "forward", "backward", "table"]),
        pick(["apart", "apart", "apart", "same", "before"]),
        pick([True, True, False]),
        pick([True, False, False]),
    )


def _step(p):
    return {"forward": "trip", "backward": "last - 1 - (trip - first)", "table": "TABLE"}[p.rows]


def _triton(p):
    pitch, step = p.columns + p.padding, _step(p).replace("TABLE", "tl.load(table + trip * HEIGHT + i)")
    return f"""import tegula.triton as triton
import tegula.triton.language as tl

@triton.jit
def kernel(lengths, table, bias, x, out, columns, pitch, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    i, j = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    first = tl.program_id(0) * {STEPS + 1} + 1
    last = first + tl.load(lengths + tl.program_id(0))
    state = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for trip in tl.range(first, last, num_stages={3 if p.asks else None}):
        step = {step}
        row = (step - {int(p.source == "before")}) * HEIGHT + i
        tile = tl.load(x + row * pitch + j, j < columns, other={p.other})
        state += tile.to(tl.float32) % 3 + tl.load(bias + trip * WIDTH + j)
        total = {"tl.sum(state, 1)[:, None] % 5" if p.sums else 0}
        tl.store(out + (step * HEIGHT + i) * pitch + j, state - total, j < columns)

def launch(lengths, table, bias, x, out):
    given = {"x" if p.source == "apart" else "out"}, out, {p.columns}, {pitch}, {p.height}, {p.width}
    kernel[({BLOCKS},)](lengths, table, bias, *given, num_warps={p.threads // 32})
"""


def _tilelang(p):
    trips, step = BLOCKS * (STEPS + 1), _step(p).replace("TABLE", "table[trip, i]")
    rows = f'T.Tensor(({trips}, {p.height}, {p.columns + p.padding}), "{p.dtype}")'
    return f"""import tegula.tilelang as tilelang
import tegula.tilelang.language as T

@T.prim_func
def kernel(lengths: T.Tensor(({BLOCKS},), "int32"), table: T.Tensor(({trips}, {p.height}), "int32"),
           bias: T.Tensor(({trips}, {p.width}), "float32"), x: {rows}, out: {rows}):
    with T.Kernel({BLOCKS}, threads={p.threads}) as block:
        state, total = T.alloc_fragment(({p.height}, {p.width}), "float32"), T.alloc_fragment(({p.height},), "float32")
        first = block * {STEPS + 1} + 1
        last = first + lengths[block]
        T.clear(state)
        T.clear(total)
        for trip in {"T.Pipelined(first, last, num_stages=2)" if p.asks else "T.serial(first, last)"}:
            for i, j in T.Parallel({p.height}, {p.width}):
                value = T.if_then_else(j < {p.columns}, x[{step} - {int(p.source == "before")}, i, j], {p.other})
                state[i, j] += T.fmod(T.cast(value, "float32"), 3) + bias[trip, j]
            {"T.reduce_sum(state, total, dim=1)" if p.sums else ""}
            for i, j in T.Parallel({p.height}, {p.width}):
                if j < {p.columns}:
                    out[{step}, i, j] = state[i, j] - T.fmod(total[i], 5)

def launch(lengths, table, bias, x, out):
    tilelang.compile(kernel)(lengths, table, bias, {"x" if p.source == "apart" else "out"}, out)
"""


def _problem(p, seed):
    """The tensors, and what the last should hold afterwards."""
    rng, generator, trips = random.Random(seed), torch.Generator().manual_seed(seed), BLOCKS * (STEPS + 1)
    lengths = rng.sample([0, 1, rng.randint(2, 4), rng.randint(5, STEPS)], BLOCKS)
    shape = trips, p.height, p.columns + p.padding
    x, out = (torch.randint(-4, 5, shape, generator=generator).to(getattr(torch, p.dtype)) for _ in range(2))
    x[..., p.columns :] = torch.nan
    bias = torch.randint(-2, 3, (trips, p.width), generator=generator).float()
    table = torch.full((trips, p.height), 2**30, dtype=torch.int32)
    expected, rows = out.clone(), torch.arange(p.height)
    for block, length in enumerate(lengths):
        first, state = block * (STEPS + 1) + 1, torch.zeros(p.height, p.width)
        table[first : first + length] = first + torch.rand(length, p.height, generator=generator).argsort(0)
        for trip in range(first, first + length):
            step = {"forward": trip, "backward": 2 * first + length - 1 - trip, "table": table[trip].long()}[p.rows]
            tile = torch.full_like(state, p.other)
            source = x if p.source == "apart" else expected
            tile[:, : p.columns] = source[step - int(p.source == "before"), rows, : p.columns]
            state += tile.fmod(3) + bias[trip]
            result = state - state.sum(1, keepdim=True).fmod(5) * p.sums
            expected[step, rows, : p.columns] = result[:, : p.columns].to(out.dtype)
    return [torch.tensor(lengths, dtype=torch.int32), table, bias, x, out], expected


def mismatch(seed, device, folder):
    """The report on a seed's program, or None if that is right."""
    program = generate(seed)
    (path := folder / f"walk_{next(_serials)}.py").write_text((_tilelang if seed % 2 else _triton)(program))
    report = first_mismatch(path, *_problem(program, seed), device)
    return report and f"{program}\n{report}"
