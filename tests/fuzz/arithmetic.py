"""Integers near the limits of their types, NaN and infinity, and long sums of 16-bit floats."""

import math
import warnings

import numpy as np


def _near_a_limit(case, bits):
    most = (1 << bits - 1) - 1
    centre = case.pick(0, 0, most, most, -most, most // 4 * 3, -most // 4 * 3)
    return max(min(centre + case.rng.randint(-9, 9), most), -most - 1)


def _wrapped(value, bits, signed=True):
    half = 1 << bits - 1 if signed else 0
    return (value + half) % (1 << bits) - half


def _operand(case, name, value, dtype, literal=True):
    """The source of a value that is loaded, passed, or written out."""
    way = case.pick("loaded", *["passed"] * (dtype == "int32"), *["literal"] * literal)
    if way == "loaded":
        case.tensor(name, [value], dtype)
        return f"tl.load({name}$)" if case.language == "triton" else f"{name}$[0]"
    return case.scalar(name, value) if way == "passed" else f"({value})"


def _store(case, place, value):
    case.add(f"tl.store(out$ + {place}, {value})" if case.language == "triton" else f"out$[{place}] = {value}")


def loops_near_limits(case):
    """A loop of a few trips in either direction, whose bounds or whose span are near the limit of their type."""
    bits, dtype = case.pick((8, "int8"), (16, "int16"), (32, "int32"), (32, "int32"), (64, "int64"))
    start, stop = (_near_a_limit(case, bits) for _ in "ab")
    size = min(abs(stop - start) // case.rng.randint(1, 6) + case.pick(1, 1, 2), (1 << bits - 1) - 1)
    step = size if (start < stop) != case.chance(0.1) else -size
    trips, out = range(start, stop, step), case.tensor("out", np.zeros(16), "int64")
    out[: len(trips)], out[15] = trips, len(trips)
    literal = bits < 64 and start > -(1 << 31) < stop  # whose negation would be of a wider type
    bounds = ", ".join(_operand(case, *each, dtype, literal) for each in zip("abc", (start, stop, step), strict=True))
    case.add("count$ = 0" if case.language == "triton" else "count$ = T.alloc_var('int32', init=0)")
    with case.under(f"for i$ in range({bounds})"):
        _store(case, "count$ % 15", "i$")
        case.add("count$ += 1")
    _store(case, 15, "count$")


def scalar_functions(case):
    case.pick(_two_shifts, _ldexp, *[_ceildiv] * (case.language == "tilelang"))(case)


def _two_shifts(case):
    bits, signed = case.pick(8, 16, 32), case.chance(0.7)
    dtype = f"{'' if signed or bits > 8 else 'u'}int{bits}"
    value, up = _wrapped(case.rng.getrandbits(bits), bits, dtype != "uint8"), case.rng.randrange(bits)
    down, mask = case.rng.randrange(bits), case.pick(None, case.rng.getrandbits(bits - 1))
    text = _operand(case, "a", value, dtype, literal=False)
    if mask is not None:
        text, value = f"({text} ^ {mask})", value ^ mask
    case.tensor("out", [0], "int64")[0] = _wrapped(value << up, bits, dtype != "uint8") >> down
    if case.chance(0.5):
        case.add(f"raised$ = {text} << {up}")
        _store(case, 0, f"raised$ >> {down}")
    else:
        _store(case, 0, f"{text} << {up} >> {down}")


def _ceildiv(case):
    bits = case.pick(8, 16, 32, 32, 64)
    top, bottom = _near_a_limit(case, bits), case.pick(_near_a_limit(case, bits) or 1, 4, 7, -3, 64)
    bottom = 2 if bottom == -1 else bottom
    case.tensor("out", [0], "int64")[0] = -(-top // bottom)
    operands = (_operand(case, name, value, f"int{bits}") for name, value in (("a", top), ("b", bottom)))
    _store(case, 0, f"T.ceildiv({', '.join(operands)})")


def _ldexp(case):
    dtype = case.pick("float32", "float64")
    facts, rng = np.finfo(dtype), case.rng
    least, most = facts.minexp - facts.nmant, facts.maxexp
    scale, goal = (case.pick(least + rng.randint(-3, 9), most - rng.randint(1, 30), 0) for _ in "ab")
    with np.errstate(over="ignore", under="ignore"):
        value = np.ldexp(np.array(case.pick(1, -5, 11, 0, math.inf, math.nan), dtype), scale)
        case.tensor("out", [0], dtype)[0] = np.ldexp(value, goal - scale)
    operands = _operand(case, "a", value, dtype, False), _operand(case, "b", goal - scale, "int32", False)
    _store(case, 0, f"{'libdevice' if case.language == 'triton' else 'T'}.ldexp({', '.join(operands)})")


def nans_and_infinities(case):
    """Reductions, scans and atomics over rows of awkward lengths, some of which hold nothing but NaN."""
    shape, dtype = (case.pick(2, 3, 5), case.pick(3, 7, 24, 40, 64, 100)), case.pick("float32", "float16", "float64")
    values = case.integers(shape).astype(float)
    for row in values:
        special = case.integers(len(row), 0, 9) < case.pick(0, 2, 10, 10)
        row[special] = case.pick(math.nan, math.nan, math.inf, -math.inf)
    kind = case.pick(
        "max", "min", "sum", "cumsum", "atomic_max", "atomic_min", *["cummax"] * (case.language != "triton")
    )
    if not kind.startswith("atomic"):
        _combine(case, values, dtype, kind, case.pick(0, 1, 1), case.pick("fragment", "shared"))
        return
    (rows, columns), start = shape, case.pick(0, math.inf, -math.inf, math.nan)
    case.tensor("x", values, dtype)
    combine = np.maximum if kind == "atomic_max" else np.fmin  # a NaN is the greatest value
    case.tensor("out", [start] * rows, dtype)[:] = combine.reduce(values, 1, initial=start)
    if case.language == "triton":
        case.add(f"at$ = tl.arange(0, {rows * columns})", f"tl.{kind}(out$ + at$ // {columns}, tl.load(x$ + at$))")
    else:
        case.add(f"for i, j in T.Parallel({rows}, {columns}):", f"    T.{kind}(out$[i], x$[i, j])")


def long_sums(case):
    """Their exact values fit a float32, so rounding once leaves one right answer."""
    dtype, scope = case.pick("bfloat16", "bfloat16", "float16"), case.pick("fragment", "shared", "local")
    shape, axis = case.pick(((1, 600), 1), ((2, 512), 1), ((384, 2), 0))
    values = case.integers(shape, 0, 2) + (case.integers(shape, 0, 9) == 0) * 40 * (dtype == "float16")
    kinds = "sum", "cumsum", *["reduce", "associative_scan"] * (case.language == "triton")
    _combine(
        case, values, dtype, "sum" if scope == "local" and case.language != "triton" else case.pick(*kinds), axis, scope
    )


_COMBINED = {
    "max": np.fmax.reduce, "min": np.fmin.reduce, "cummax": np.fmax.accumulate, "sum": np.add.reduce,
    "reduce": np.add.reduce, "cumsum": np.add.accumulate, "associative_scan": np.add.accumulate,
}  # fmt: skip


def _combine(case, values, dtype, kind, axis, scope):
    with warnings.catch_warnings(action="ignore"):
        result = _COMBINED[kind](values, axis)
    case.tensor("x", values, dtype)
    case.tensor("out", np.zeros(result.shape), dtype)[:] = result
    (rows, columns), is_scan = values.shape, result.ndim == 2
    if case.language == "triton":
        case.add(f"at$ = tl.arange(0, {rows})[:, None] * {columns} + tl.arange(0, {columns})[None, :]")
        function = ", plus" * (kind in ("reduce", "associative_scan"))
        _store(
            case,
            "at$" if is_scan else f"tl.arange(0, {len(result)})",
            f"tl.{kind}(tl.load(x$ + at$), {axis}{function})",
        )
        return
    case.add(f"tile$ = T.alloc_{scope}({values.shape}, {dtype!r})")
    if is_scan:
        case.add("T.copy(x$, tile$)", f"T.{kind}(tile$, dim={axis})", "T.copy(tile$, out$)")
        return
    case.add(f"total$ = T.alloc_{scope}({result.shape}, {dtype!r})")
    with case.under("if t == 0" if scope == "local" else "if True"):
        case.add("T.copy(x$, tile$)", f"T.reduce_{kind}(tile$, total$, dim={axis})", "T.copy(total$, out$)")
