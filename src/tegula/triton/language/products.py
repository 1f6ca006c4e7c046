"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from tegula import ir
from tegula.triton import knobs
from tegula.triton.frontend import tile, types
from tegula.triton.frontend.arithmetic import convert, reinterpreted
from tegula.triton.frontend.tile import from_expr, tensor
from tegula.triton.frontend.trace import current
from tegula.triton.language import shapes

__all__ = ["dot", "dot_scaled"]

_Product = Callable[[tensor, tensor, tensor | None], tensor]
_PRECISIONS: dict[str, dict[str, Any]] = {
    "tf32": {"tf32": 1},
    "tf32x3": {"tf32": 3},
    "ieee": {},
    "bf16x3": {"tf32": 3, "bf16": 3},
    "bf16x6": {"tf32": 3, "bf16": 6},
}
"""Each as the fields of an `ir.Matmul`."""
_BFLOAT16_DEPTH, _FLOAT8_DEPTH = 16, 32
"""Of one instruction of the tensor cores."""
_FORMATS = {"e4m3": types.float8e4nv, "e5m2": types.float8e5, "bf16": types.bfloat16, "fp16": types.float16}


def dot(
    input: tensor,
    other: tensor,
    acc: tensor | None = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: types.dtype | None = None,
    trans_a: bool = False,
    trans_b: bool = False,
) -> tensor:
    """`acc + input @ other`, for matrices of any size or batches of them. float32 uses tf32 unless told otherwise."""
    a, b = shapes.trans(input) if trans_a else input, shapes.trans(other) if trans_b else other
    if not (isinstance(a, tensor) and isinstance(b, tensor) and len(a.shape) == len(b.shape) >= 2):
        raise ValueError(f"tl.dot takes two tiles of one rank, 2 or more, not {a!r} and {b!r}")
    if a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"the shapes {list(a.shape)} and {list(b.shape)} are not compatible for a matrix product")
    if types.float8e4b15 in (a.dtype, b.dtype):
        a, b = convert(a, types.float16), convert(b, types.float16)
    out_dtype = out_dtype or (types.float32 if acc is None else acc.dtype)
    kind, shape = _result_type(a.dtype, b.dtype, out_dtype), [*a.shape[:-1], b.shape[-1]]
    if acc is not None and acc.type != types.block_type(kind, shape):
        raise ValueError(f"the accumulator must be {kind}{shape}, not {acc!r}")
    product: _Product = partial(_product, kind=kind)
    if a.dtype.is_fp32():
        precision = _precision(input_precision, allow_tf32)
        if precision.startswith("bf16") and a.shape[-1] % _BFLOAT16_DEPTH:
            precision = "tf32x3" if precision == "bf16x3" else "ieee"
        product = partial(product, **_PRECISIONS[precision])
    elif a.dtype.is_fp8() and max_num_imprecise_acc is not None:
        product = partial(_product_in_runs, kind=kind, longest=max_num_imprecise_acc)
    return product(a, b, acc) if len(shape) == 2 else _batched(a, b, acc, product)


def _precision(input_precision: str | None, allow_tf32: bool | None) -> str:
    if input_precision is None:
        input_precision = knobs.language.fp32_default or ("tf32" if allow_tf32 is None or allow_tf32 else "ieee")
    elif allow_tf32 is not None:
        raise ValueError("give only one of input_precision and allow_tf32")
    if input_precision.lower() not in _PRECISIONS:
        raise ValueError(f"input_precision must be one of {', '.join(_PRECISIONS)}, not {input_precision!r}")
    return input_precision.lower()


def _result_type(a: types.dtype, b: types.dtype, wanted: types.dtype) -> types.dtype:
    if a != b and not (a.is_fp8() and b.is_fp8()):
        raise TypeError(f"Both operands must be same dtype. Got {a} and {b}")
    if a in (types.int8, types.uint8):
        return types.int32
    if not a.is_floating():
        raise TypeError(f"tl.dot takes floats and 8-bit integers, not {a}")
    if wanted not in (types.float16, types.float32, types.float64):
        raise ValueError(f"out_dtype={wanted} is not supported: use float32 and convert the result with `.to`")
    if a.is_fp64():
        return a
    return types.float16 if wanted.is_fp16() and (a.is_fp16() or a.is_fp8()) else types.float32


def _operand(matrix: tensor) -> ir.Region:
    """A matrix in a fragment. One that reads its sources transposed is kept their way round, and the region turned."""
    trace = current()
    if 1 in matrix.shape:
        return _filled(matrix, "operand")
    turned = trace.coordinates(matrix.shape)[::-1]
    loads = [node for node in ir.nodes(matrix.expr) if isinstance(node, ir.Load) and len(node.args) == 2]
    if loads and all(load.args == turned for load in loads):
        original = tile.formula(matrix, matrix.shape[::-1], lambda coords: matrix.at(coords[::-1]))
        return tile.fragment_of(original).region.transposed()
    return tile.fragment_of(matrix).region


def _filled(matrix: tensor, name: str) -> ir.Region:
    trace = current()
    fragment = trace.allocate(name, matrix.expr.dtype, matrix.shape, ir.Scope.FRAGMENT)
    with trace.parallel(matrix.shape) as coords:
        trace.store(fragment.at(*coords), matrix.at(coords))
    return fragment.region


def _product(a: tensor, b: tensor, acc: tensor | None, kind: types.dtype, **precision: Any) -> tensor:
    return _multiplied(_operand(a), _operand(b), acc, kind, **precision)


def _product_in_runs(a: tensor, b: tensor, acc: tensor | None, kind: types.dtype, longest: int) -> tensor:
    """The tensor cores sum 8-bit floats with fewer bits than an addition does, so they get only so many terms."""
    left, right, depth = _operand(a), _operand(b), a.shape[1]
    run = max(longest // _FLOAT8_DEPTH, 1) * _FLOAT8_DEPTH
    for start in range(0, depth, run):
        size = min(run, depth - start)
        columns = replace(left, corner=left.at(0, start), shape=(a.shape[0], size))
        rows = replace(right, corner=right.at(start, 0), shape=(size, b.shape[1]))
        part = _multiplied(columns, rows, None, kind)
        acc = part if acc is None else tile.settled(acc + part)
    assert acc is not None
    return acc


def _multiplied(left: ir.Region, right: ir.Region, acc: tensor | None, kind: types.dtype, **precision: Any) -> tensor:
    trace, shape = current(), (left.shape[0], right.shape[1])
    if acc is None:
        c = trace.allocate(trace.name, kind.stored, shape, ir.Scope.FRAGMENT).region
    else:
        c = _filled(acc, trace.name)
    trace.emit(ir.Matmul(left, right, c, ir.FALSE if acc is None else ir.TRUE, may_saturate=kind.is_int(), **precision))
    return from_expr(c.buffer[trace.coordinates(shape)], shape)


def _batched(a: tensor, b: tensor, acc: tensor | None, product: _Product) -> tensor:
    batch = a.shape[:-2]

    def matrix(value: tensor, index: int) -> tensor:
        leading = shapes.unraveled(ir.Const(index), batch)
        return tile.formula(value, value.shape[-2:], lambda coords: value.at([*leading, *coords]))

    shape = [*a.shape[:-1], b.shape[-1]]
    place = shapes.linear_index(current().coordinates(shape)[:-2], batch)
    element: ir.Expr | None = None
    for index in range(prod(batch)):
        part = product(matrix(a, index), matrix(b, index), None if acc is None else matrix(acc, index))
        element = part.expr if element is None else ir.select(ir.equal(place, index), part.expr, element)
    assert element is not None
    return tile.settled(from_expr(element, shape))


def dot_scaled(
    lhs: tensor,
    lhs_scale: tensor | None,
    lhs_format: str,
    rhs: tensor,
    rhs_scale: tensor | None,
    rhs_format: str,
    acc: tensor | None = None,
    fast_math: bool = False,
    lhs_k_pack: bool = True,
    rhs_k_pack: bool = True,
    out_dtype: types.dtype = types.float32,
) -> tensor:
    """A product of microscaled matrices, which are widened to 16 bits first. Scales are [M, K / 32] and [N, K / 32]."""
    working = ir.FLOAT16 if "fp16" in (lhs_format, rhs_format) else ir.BFLOAT16
    a = _unscaled(lhs, lhs_scale, lhs_format, -1, -1 if lhs_k_pack else -2, working)
    b = _unscaled(rhs, rhs_scale, rhs_format, -2, -2 if rhs_k_pack else -1, working)
    return dot(a, b, acc, out_dtype=out_dtype)


def _unscaled(codes: tensor, scale: Any, form: str, inner: int, packed: int, working: ir.DType) -> tensor:
    """The values of a matrix whose axis `inner` is K, as one formula, so that only the operand itself is ever held."""
    if form != "e2m1" and form not in _FORMATS:
        raise ValueError(f"the format must be e2m1 or one of {', '.join(_FORMATS)}, not {form!r}")
    codes = tile.settled(reinterpreted(codes, _FORMATS.get(form, types.uint8)))
    if scale is None and codes.expr.dtype is working:
        return codes
    shape = shapes.replaced(codes.shape, packed % len(codes.shape), codes.shape[packed] * (1 + (form == "e2m1")))
    at = list(current().coordinates(shape))
    if form == "e2m1":
        pair = ir.cast(codes.at(shapes.replaced(at, packed % len(at), at[packed] // 2)), ir.UINT32)
        code = pair >> ir.cast(at[packed] % 2 * 4, ir.UINT32)
        # The code's bits, laid into a float16's sign and lowest exponent bits, give its value times 2^-14.
        half = ir.bitcast(ir.cast((code & 8) << 12 | (code & 7) << 9, ir.UINT16), ir.FLOAT16)
        value = ir.cast(half, ir.FLOAT32) * 2.0**14
    else:
        value = ir.cast(codes.expr, ir.FLOAT32)
    if scale is not None:
        outer = -3 - inner
        if list(scale.shape[:-1]) != [*shape[:-2], shape[outer]] or shape[inner] % scale.shape[-1]:
            raise ValueError(f"scales of shape {list(scale.shape)} do not fit a matrix of shape {shape}")
        factor = tile.settled(scale).at([*at[:-2], at[outer], at[inner] // (shape[inner] // scale.shape[-1])])
        if scale.dtype.is_int():
            factor = ir.bitcast(ir.cast(factor, ir.UINT8), ir.FLOAT8_E8M0FNU)
        value *= ir.cast(factor, ir.FLOAT32)
    return from_expr(ir.cast(value, working), shape)
