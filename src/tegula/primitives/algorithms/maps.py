"""Algorithms that treat each element on its own."""

import contextlib
import functools
import operator
from dataclasses import replace
from typing import Any

import numpy as np

from tegula import ir
from tegula.errors import ArgumentError, CompileError
from tegula.primitives.block.merge import search
from tegula.primitives.block.tile import Tile, blocks
from tegula.primitives.elements import Element, T
from tegula.primitives.formulas import Formula, Function, fieldwise, formula
from tegula.primitives.inputs import Array, PolicyChoice, dtype_name, index_type, take, whole_number, whole_numbers
from tegula.primitives.programs import Program, fitted, output, parameter, program, scalar
from tegula.tilelang.frontend.functions import Source
from tegula.tuning.policies import Policy

_MOST_ACTIONS = 256
_actions: dict[str, Program] = {}


def _for_each(policy: Policy, index: str, elements: tuple[Element, ...], function: Function) -> None:
    count = scalar("count", index)
    arrays = [parameter(f"array_{n}", kind, T.dynamic(f"length_{n}", index)) for n, kind in enumerate(elements)]
    with T.Kernel(T.ceildiv(count, policy.tile), threads=policy.threads) as block:
        for i in T.Parallel(policy.tile):
            place = T.cast(block, index) * policy.tile + i
            if place < count:
                function(place, *[array.whole for array in arrays])


def for_each_program(policy: Policy, index: str, elements: tuple[Element, ...], function: Function) -> Program:
    """A function with effects is no formula, so the whole kernel is traced anew and known by its text."""
    traced = fitted(Source(_for_each), policy, index, elements, function)
    if len(_actions) >= _MOST_ACTIONS:
        _actions.clear()
    return _actions.setdefault(ir.program_text(traced.launcher.program), traced)


def _as_macro(function: Function) -> Function:
    """A function whose branches and loops are the kernel's, where it has the source for that."""
    if not callable(function):
        raise ArgumentError(f"function must be a function, not {function!r}")
    with contextlib.suppress(CompileError):
        function = T.macro(function)
    return function


def for_each(count: int, function: Function, *arrays: Array, policy: PolicyChoice = None) -> None:
    """Call `function(i, *arrays)` in a kernel for each `i` below `count`, in any order, for its effects.

    The function is TileLang code that reads and writes the arrays, as in `T.atomic_add(totals[groups[i]], x[i])`.
    """
    count = whole_number("count", count, 0, 1 << 40)
    if not arrays:
        raise ArgumentError("for_each needs at least one array for its function to work on")
    given = [take(f"array {place}", array) for place, array in enumerate(arrays)]
    index = index_type(max(count, *(array.length * array.element.fields for array in given)))
    chosen = given[0].policy("for_each", policy, type_size=given[0].size)
    elements = tuple(array.element for array in given)
    for_each_program(chosen, index, elements, _as_macro(function))(count, *arrays)


@program
def transform_program(policy: Policy, index: str, elements: tuple[Element, ...], function: Formula) -> Any:
    n = T.dynamic("n", index)
    sources = [parameter(f"x{place}", element, n) for place, element in enumerate(elements)]
    out = output("out", function.element, n)
    with blocks(T.ceildiv(n, policy.tile), policy) as block:
        tile = Tile.numbered(block, block.index, n, min(*elements, out.element, key=lambda element: element.size))
        held, made = [tile.load(source) for source in sources], tile.empty("made", out.element)
        for item in T.unroll(block.items):
            made[item] = function(*[operand[item] for operand in held])
        tile.store(made, out)
    return out.whole


@program
def transform_tile_program(policy: Policy, index: str, elements: tuple[Element, ...], function: Formula) -> Any:
    n = T.dynamic("n", index)
    sources = [parameter(f"x{place}", element, n) for place, element in enumerate(elements)]
    out = output("out", function.element, n)
    with T.Kernel(T.ceildiv(n, policy.tile), threads=policy.threads) as block:
        for i in T.Parallel(policy.tile):
            place = T.cast(block, index) * policy.tile + i
            if place < n:
                out[place] = function(*[source[place] for source in sources])
    return out.whole


def _mapped(algorithm: str, x: Any, function: Function, dtype: Any, policy: PolicyChoice) -> Array:
    if isinstance(x, tuple) and x:
        first = take("x[0]", x[0])
        given = [first, *(first.beside(f"x[{place}]", array) for place, array in enumerate(x[1:], 1))]
    else:
        given = [take("x", x)]
    elements = tuple(array.element for array in given)
    traced = formula(function, "function", *elements)
    result = replace(traced.element, dtype=dtype_name(traced.element.dtype if dtype is None else dtype, "the result"))
    chosen = given[0].policy(algorithm, policy, type_size=max(element.size for element in (*elements, result)))
    index = index_type(given[0].length * max(element.fields for element in (*elements, result)))
    build = transform_program if algorithm == "transform" else transform_tile_program
    return build(chosen, index, elements, traced.giving(result, "function"))(*(array.data for array in given))


def transform(x: Any, function: Function, *, dtype: Any = None, policy: PolicyChoice = None) -> Array:
    """`function(x[i])` for each `i`. With a tuple of arrays, the function gets an element of each."""
    return _mapped("transform", x, function, dtype, policy)


def transform_tile(x: Any, function: Function, *, dtype: Any = None, policy: PolicyChoice = None) -> Array:
    """`transform` as one tile-level loop, which the compiler lays out. On a CPU it is native vector code."""
    return _mapped("transform_tile", x, function, dtype, policy)


@program
def adjacent_difference_program(policy: Policy, index: str, element: Element, difference: Formula) -> Any:
    n = T.dynamic("n", index)
    x, out = parameter("x", element, n), output("out", element, n)
    with blocks(T.ceildiv(n, policy.tile), policy) as block:
        tile = Tile.numbered(block, block.index, n, element)
        held = tile.load(x)
        previous = tile.neighbours(held, x, -1)
        for item in T.unroll(block.items):
            if tile.position(item) > 0:
                held[item] = difference(held[item], previous[item])
        tile.store(held, out)
    return out.whole


@functools.cache
def _subtraction(element: Element) -> Formula:
    return formula(fieldwise(operator.sub), "op", element, element, giving=element)


def adjacent_difference(x: Array, op: Function | None = None, *, policy: PolicyChoice = None) -> Array:
    """`x[0]`, and then `op(x[i], x[i - 1])`, which by default is their difference."""
    given = take("x", x)
    element = given.element
    difference = formula(op, "op", element, element, giving=element) if op else _subtraction(element)
    chosen = given.policy("adjacent_difference", policy, type_size=given.size)
    return adjacent_difference_program(chosen, given.index, element, difference)(given.data)


@program
def batch_memcpy_program(policy: Policy, element: Element) -> None:
    """The copies are laid end to end and cut into equal tiles, so one long copy is shared among many blocks."""
    copies, total = T.dynamic("copies"), scalar("total", "int64")
    source = parameter("source", element, T.dynamic("source_length", "int64"))
    target = parameter("target", element, T.dynamic("target_length", "int64"))
    table = parameter("table", Element("int64", 3), copies)  # where a copy ends, and how far its two sides are shifted
    with blocks(T.ceildiv(total, policy.tile), policy) as block:
        tile = Tile.numbered(block, block.index, total)
        first = search(0, copies, lambda copy: table[copy][0] <= tile.start)
        last = search(first, copies, lambda copy: table[copy][0] < tile.start + tile.count)
        for item in T.unroll(block.items):
            if tile.holds(item):
                place = tile.position(item)
                row = table[search(first, last, lambda copy: table[copy][0] <= place)]  # noqa: B023
                target[place + row[2]] = source[place + row[1]]


def batch_memcpy(
    source: Array, target: Array, source_offsets: Any, target_offsets: Any, sizes: Any, *, policy: PolicyChoice = None
) -> None:
    """Copy `sizes[i]` elements from `source_offsets[i]` in `source` to `target_offsets[i]` in `target`, for each `i`.

    What one copy writes, no other may write or read.
    """
    given = take("source", source)
    written = given.alike("target", target)
    counts = whole_numbers("sizes", sizes)
    ends = np.cumsum(counts)
    columns = [ends]
    for array, offsets in ((given, source_offsets), (written, target_offsets)):
        starts = whole_numbers(f"{array.name}_offsets", offsets)
        if len(starts) != len(counts):
            raise ArgumentError(f"{array.name}_offsets has {len(starts)} elements, but sizes has {len(counts)}")
        if (bad := np.flatnonzero((starts < 0) | (counts < 0) | (counts > array.length - starts))).size:
            copy = f"copy {bad[0]}, of {counts[bad[0]]} elements at {starts[bad[0]]}"
            raise ArgumentError(f"{copy}, does not lie within the {array.length} elements of {array.name}")
        columns.append(starts - (ends - counts))
    chosen = given.policy("batch_memcpy", policy, type_size=given.size)
    batch_memcpy_program(chosen, given.element)(
        int(counts.sum()), given.data, target, given.upload(np.stack(columns, 1))
    )
