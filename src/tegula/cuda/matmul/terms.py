"""A float32 product as a sum of narrower ones, for which each thread splits its operands in its registers.

An operand's parts are: the narrow number that is nearest to it; that again; and what is left, in one piece or two.
All but the first are zero where it is not finite, or else an infinity would meet a zero in one of the small terms.
"""

from __future__ import annotations

from tegula import ir

Parts = list[ir.Address]
_NEAREST, _HIGH, _MIDDLE, _LOW = range(4)
_THREE = (_MIDDLE, _HIGH), (_HIGH, _MIDDLE), (_NEAREST, _NEAREST)
_SIX = (_LOW, _HIGH), (_HIGH, _LOW), (_MIDDLE, _MIDDLE), *_THREE
"""Which parts of A and of B are multiplied, the small terms first."""
_LARGEST_BFLOAT16 = (2 - 2.0**-7) * 2.0**127


def add_terms(
    b: ir.Builder, product: ir.Matmul, total: ir.Address, left: Parts, right: Parts, kind: tuple[str | int, ...]
) -> None:
    """One step along K for one instruction's piece of the result.

    The tensor cores truncate their sums, so a long one drifts. Split operands therefore start each step from zero.
    """
    if product.tf32 != 3:
        b.call("mma", total, left[0], right[0], params=kind)
        return
    step = b.allocate("step_sum", ir.FLOAT32, (4,))
    with b.unrolled("r", step.size) as r:
        b.store(step.at(r), 0.0)
    for own, other in _SIX if product.bf16 == 6 else _THREE:
        b.call("mma", step.at(0), left[own], right[other], params=kind)
    with b.unrolled("r", step.size) as r:
        place = total.buffer.at(total.args[0] + r)
        b.store(place, place.load + step[r])


def in_parts(b: ir.Builder, product: ir.Matmul, values: ir.Buffer) -> list[ir.Buffer]:
    """The parts of some registers. For bfloat16 they hold two steps along K, one after the other."""
    if product.bf16:
        return _in_bfloat16(b, values, ("nearest", "high", "middle", "low")[: 3 + (product.bf16 == 6)])
    return _in_tf32(b, values) if product.tf32 == 3 else [values]


def _in_tf32(b: ir.Builder, values: ir.Buffer) -> list[ir.Buffer]:
    parts = [b.allocate(f"{values.name}_{name}", ir.FLOAT32, values.extents) for name in ("nearest", "high", "rest")]
    with b.unrolled("r", values.size) as r:
        high = b.call_for(ir.FLOAT32, "to_tf32", values[r])
        finite = ir.apply("isfinite", high)
        b.store(parts[_NEAREST].at(r), ir.select(finite, high, values[r]))
        b.store(parts[_HIGH].at(r), ir.select(finite, high, 0.0))
        b.store(parts[_MIDDLE].at(r), ir.select(finite, values[r] - high, 0.0))
    return parts


def _in_bfloat16(b: ir.Builder, values: ir.Buffer, names: tuple[str, ...]) -> list[ir.Buffer]:
    """A register of a part takes one value of each step. That reorders the sum, and alike for A and for B."""
    parts, step = [b.allocate(f"{values.name}_{name}", ir.BFLOAT16, values.extents) for name in names], values.size // 2
    with b.unrolled("r", step) as r:
        pair = [values[r], values[step + r]]
        b.call("convert_pair", parts[_NEAREST].at(2 * r), *pair)
        rests = [ir.select(ir.apply("abs", value) <= _LARGEST_BFLOAT16, value, 0.0) for value in pair]
        for part in parts[_HIGH:]:
            b.call("convert_pair", part.at(2 * r), *rests)
            rests = [rest - ir.cast(part[2 * r + side], ir.FLOAT32) for side, rest in enumerate(rests)]
    return parts
