"""Random loops of products whose tiles' places, rows and bounds come from memory, under every candidate schedule.

Memory that no mask lets through holds NaN, and a table's entries under a false mask point far outside.
"""

import random
from itertools import count
from typing import NamedTuple

import torch

from .candidates import first_mismatch

ITEMS, WIDTH, POOL, TABLE = 5, 64, 1544, 256
_serials = count()


class Program(NamedTuple):
    """Each item multiplies its queries by the rows of a pool that it names, and then perhaps by those rows again."""

    language: str
    rows: str
    """Consecutive from an "offset", or one for each entry of a "table", or so many for each: "pages" and "blocks"."""
    wide: bool
    """Whether addresses are worked out in 64 bits."""
    height: int
    tile: int
    threads: int
    chained: bool
    output: str
    padding: int
    scaling: str
    """Each "trip" has a factor for its product, or each of the "rows" a factor and a shift for its weights."""

    @property
    def run(self):
        return {"offset": TABLE, "table": 1, "pages": 16, "blocks": self.tile}[self.rows]


def generate(seed):
    pick = random.Random(seed).choice
    height = pick([16, 64, 64, 128])
    return Program(
        ("triton", "tilelang")[seed % 2],
        pick(["offset", "offset", "table", "pages", "blocks"]),
        pick([False, True]),
        height,
        pick([32, 64, 64, 128]),
        pick([128, max(2 * height, 128)]),
        pick([False, True, True]),
        pick(["store", "add", "scatter"]),
        pick([0, 0, 8, 2]),
        pick(["", "trip", "rows"]),
    )


def _triton(p):
    wide = ".to(tl.int64)" * p.wide
    row = f"tl.load(table + item * {TABLE} + at // {p.run}, mask=at < length, other=0){wide} + at % {p.run}"
    if p.rows in ("offset", "blocks"):
        row = f"tl.load(table + item * {TABLE} + start // {p.run}){wide} + start % {p.run} + tl.arange(0, {p.tile})"
    weights = f"tl.full(({p.height}, {p.tile}), 1, tl.float32)"
    weights = "tl.maximum(tl.minimum(tl.dot(queries, keys.T), 1.0), -1.0)" if p.chained else weights
    gain, shift = (f"tl.load(gains + (item * 2 + {n}) * {TABLE} + at, mask=at < length, other=0.0)" for n in (0, 1))
    weights = f"({weights} * {gain} + {shift})" if p.scaling == "rows" else weights
    total = f"tl.dot({weights}.to(tl.float16), keys, total)"
    if p.scaling == "trip":
        total = f"total + tl.dot({weights}.to(tl.float16), keys) * tl.load(gains + item * {2 * TABLE} + start)"
    place = (
        f"tl.load(places + item * {p.height} + i)"
        if p.output == "scatter"
        else f"tl.load(places + item * {p.height}){wide} + i"
    )
    write = "tl.atomic_add" if p.output == "add" else "tl.store"
    return f"""import tegula.triton as triton
import tegula.triton.language as tl

@triton.jit
def kernel(lengths, heights, table, places, gains, q, pool, out):
    item, i, j = tl.program_id(0), tl.arange(0, {p.height}), tl.arange(0, {WIDTH})
    length = tl.load(lengths + item)
    queries = tl.load(q + (item * {p.height} + i)[:, None] * {WIDTH} + j[None, :])
    total = tl.zeros(({p.height}, {WIDTH}), tl.float32)
    for start in range(0, length, {p.tile}):
        at = start + tl.arange(0, {p.tile})
        rows = {row}
        keys = tl.load(pool + rows[:, None] * {WIDTH + p.padding} + j[None, :], mask=at[:, None] < length, other=0.0)
        total = {total}
    {write}(out + ({place})[:, None] * {WIDTH} + j[None, :], total, mask=i[:, None] < tl.load(heights + item))

def launch(*tensors):
    kernel[({ITEMS},)](*tensors, num_warps={p.threads // 32})
"""


def _tilelang(p):
    entry = "first" if p.rows in ("offset", "blocks") else f"table[item, at // {p.run}]"
    within = f"step * {p.tile} % {p.run} + i" if p.rows in ("offset", "blocks") else f"at % {p.run}"
    scores = "T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True)" if p.chained else "T.fill(scores, 1)"
    place = f"out[{'places[item, i]' if p.output == 'scatter' else 'top + i'}, j]"
    weight, product = "T.max(T.min(scores[i, j], 1), -1)", "T.gemm(weights, keys, total)"
    if p.scaling == "rows":
        at = f"step * {p.tile} + j"
        gain, shift = (f"T.if_then_else({at} < length, gains[item, {n}, {at}], 0)" for n in (0, 1))
        weight = f"{weight} * {gain} + {shift}"
    elif p.scaling == "trip":
        product = f"""T.gemm(weights, keys, part, clear_accum=True)
            for i, j in T.Parallel({p.height}, {WIDTH}):
                total[i, j] += part[i, j] * gains[item, 0, step * {p.tile}]"""
    return f"""import tegula.tilelang as tilelang
import tegula.tilelang.language as T

@T.prim_func
def kernel(lengths: T.Tensor(({ITEMS},), "int32"), heights: T.Tensor(({ITEMS},), "int32"),
           table: T.Tensor(({ITEMS}, {TABLE}), "int32"), places: T.Tensor(({ITEMS}, {p.height}), "int32"),
           gains: T.Tensor(({ITEMS}, 2, {TABLE}), "float32"), q: T.Tensor(({ITEMS * p.height}, {WIDTH}), "float16"),
           pool: T.Tensor(({POOL}, {WIDTH + p.padding}), "float16"),
           out: T.Tensor(({ITEMS * p.height}, {WIDTH}), "float32")):
    with T.Kernel({ITEMS}, threads={p.threads}) as item:
        queries = T.alloc_shared(({p.height}, {WIDTH}), "float16")
        keys = T.alloc_shared(({p.tile}, {WIDTH}), "float16")
        scores = T.alloc_fragment(({p.height}, {p.tile}), "float32")
        weights = T.alloc_fragment(({p.height}, {p.tile}), "float16")
        total, part = (T.alloc_fragment(({p.height}, {WIDTH}), "float32") for _ in range(2))
        length, height, top = lengths[item], heights[item], places[item, 0]
        T.copy(q[item * {p.height}, 0], queries)
        T.clear(total)
        for step in T.Pipelined(T.ceildiv(length, {p.tile}), num_stages=2):
            first = T.cast(table[item, step * {p.tile} // {p.run}], "{"int64" if p.wide else "int32"}")
            for i, j in T.Parallel({p.tile}, {WIDTH}):
                at = step * {p.tile} + i
                keys[i, j] = T.if_then_else(at < length, pool[{entry} + {within}, j], 0)
            {scores}
            for i, j in T.Parallel({p.height}, {p.tile}):
                weights[i, j] = {weight}
            {product}
        for i, j in T.Parallel({p.height}, {WIDTH}):
            if i < height:
                {f"T.atomic_add({place}, total[i, j])" if p.output == "add" else f"{place} = total[i, j]"}

def launch(*tensors):
    tilelang.compile(kernel)(*tensors)
"""


def _problem(p, seed):
    """The tensors, and what the last should hold afterwards."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    lengths = rng.sample([0, rng.randint(1, p.tile), 2 * p.tile, *rng.sample(range(TABLE), 2)], ITEMS)
    heights = [rng.choice([0, p.height, p.height, rng.randint(1, p.height)]) for _ in range(ITEMS)]
    q, values = (torch.randint(-1, 2, (n, WIDTH), generator=generator).half() for n in (ITEMS * p.height, POOL))
    pool = torch.full((POOL, WIDTH + p.padding), torch.nan).half()
    table = torch.tensor([rng.choice([2**31 - 1, -(2**31), 2**30]) for _ in range(ITEMS * TABLE)]).view(ITEMS, TABLE)
    shuffled = torch.randperm(ITEMS * p.height, generator=generator)
    places = (shuffled if p.output == "scatter" else torch.arange(ITEMS * p.height)).view(ITEMS, p.height)
    out = torch.full((ITEMS * p.height, WIDTH), 7.0)
    gains = torch.randint(-2, 3, (ITEMS, 2, TABLE), generator=generator).float()
    expected, skew = out.clone(), rng.randrange(8)
    starts = iter(rng.sample(range(skew, POOL - p.run + 1, p.run), ITEMS * TABLE // p.run))
    for item, (length, height) in enumerate(zip(lengths, heights, strict=True)):
        entries = -(-length // p.run)
        table[item, :entries] = torch.tensor([next(starts) for _ in range(entries)], dtype=torch.int64)
        rows = (table[item, :entries, None] + torch.arange(p.run)).flatten()[:length]
        pool[rows, :WIDTH] = values[rows]
        keys, queries = values[rows].float(), q.float().split(p.height)[item]
        weights = (queries @ keys.T).clamp(-1, 1) if p.chained else torch.ones(p.height, length)
        gain, shift = gains[item, :, :length]
        gains[item, :, length:] = torch.nan
        by_trips = weights * gain[torch.arange(length) // p.tile * p.tile]
        weights = {"": weights, "rows": weights * gain + shift, "trip": by_trips}[p.scaling]
        expected[places[item, :height]] = (weights @ keys)[:height] + 7 * (p.output == "add")
    indices = (torch.as_tensor(each).int() for each in (lengths, heights, table, places))
    return [*indices, gains, q, pool, out], expected


def mismatch(seed, device, folder):
    """The report on a seed's program, or None if that is right."""
    program = generate(seed)
    (path := folder / f"irregular_{next(_serials)}.py").write_text((_tilelang if seed % 2 else _triton)(program))
    report = first_mismatch(path, *_problem(program, seed), device)
    return report and f"{program}\n{report}"
