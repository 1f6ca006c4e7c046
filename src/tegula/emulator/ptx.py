"""The user's inline PTX as expressions, where it is straight-line arithmetic on scalar registers."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial

from tegula import ir
from tegula.errors import CompileError

_TYPES = {"pred": ir.BOOL, "f16": ir.FLOAT16, "bf16": ir.BFLOAT16, "f32": ir.FLOAT32, "f64": ir.FLOAT64}
_TYPES |= {f"{letter}{bits}": ir.integer_type(bits, letter == "s") for letter in "sub" for bits in (16, 32, 64)}
_INSTRUCTION = re.compile(r"(?:@(!?)(%?\w+)\s+)?([\w.]+)\s+(%?\w+)\s*,(.*)", re.DOTALL)

Model = Callable[..., ir.Expr]


def _operators(text: str) -> dict[str, Model]:
    """From words such as `ex2=exp2`, or `sin` where PTX and the IR agree on the name."""
    return {word.partition("=")[0]: partial(ir.apply, word.rpartition("=")[2]) for word in text.split()}


_ON_FLOATS = _operators("add=add_rn mul=mul_rn div fma sqrt rsqrt ex2=exp2 lg2=log2 sin cos tanh min max abs neg")
_ON_FLOATS |= {"sub": lambda a, b: ir.apply("add_rn", a, -b), "rcp": partial(ir.apply, "div", 1.0)}
_ON_INTEGERS = _operators("add sub mul.lo=mul mul.hi=mulhi min max abs neg and or xor not")
_COMPARISONS: dict[str, Model] = {
    **_operators("eq lt le"),
    "gt": lambda a, b: b < a,
    "ge": lambda a, b: b <= a,
    "ne": lambda a, b: (a < b) | (b < a),  # false for a NaN
}
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def as_assignments(asm: ir.Asm) -> list[ir.Let]:
    """What the results are. Raises `CompileError` at the first instruction that has no model here."""
    registers = {f"%{number}": value for number, value in enumerate(asm.args, len(asm.results))}
    text = re.sub(r"//.*|/\*(?s:.*?)\*/", "", asm.text.replace("%%", "%"))
    depth = 0
    for line in text.split(";"):
        braces, instruction = re.split(r"(?=[^\s{}]|\Z)", line.rstrip(), maxsplit=1)
        depth += braces.count("{") - braces.count("}")
        try:
            if instruction.startswith(".reg") and depth > 1:  # it may hide another register
                raise ValueError
            if instruction and not instruction.startswith(".reg"):
                _execute(instruction, registers)
        except (KeyError, ValueError):
            raise CompileError(
                f"inline PTX runs only on a GPU, unless it is plain arithmetic, which `{instruction}` is not",
                asm.loc,
                "write it with the language's own operations to run it here",
            ) from None
    values = (registers.get(f"%{number}", ir.ZERO) for number in range(len(asm.results)))
    return [
        ir.Let(var, _seen_as(value, var.dtype), loc=asm.loc) for var, value in zip(asm.results, values, strict=True)
    ]


def _seen_as(value: ir.Expr, dtype: ir.DType) -> ir.Expr:
    """A register has bits, and each instruction says what they mean."""
    if value.dtype is dtype:
        return value
    bits = ir.bitcast(value, ir.integer_type(value.dtype.bits, False)) if value.dtype.is_float else value
    return ir.bitcast(ir.cast(bits, ir.integer_type(dtype.bits, False)), dtype)


def _operand(text: str, dtype: ir.DType, registers: dict[str, ir.Expr]) -> ir.Expr:
    if text in registers:
        return _seen_as(registers[text], dtype)
    if text[:2].lower() in ("0f", "0d"):
        return _seen_as(ir.Const(int(text[2:], 16), ir.UINT64), dtype)
    return ir.Const(float(text) if dtype.is_float else dtype.wrap(int(text.removesuffix("U"), 0)), dtype)


def _flushed(value: ir.Expr) -> ir.Expr:
    if value.dtype is not ir.FLOAT32:
        return value
    return ir.select(ir.apply("abs", value) < 2.0**-126, ir.apply("copysign", 0.0, value), value)


def _execute(instruction: str, registers: dict[str, ir.Expr]) -> None:
    if not (parts := _INSTRUCTION.fullmatch(instruction)):
        raise ValueError
    negated, guard, opcode, target, rest = parts.groups()
    *words, last = opcode.split(".")
    sources, flush = [source.strip() for source in rest.split(",")], _flushed if "ftz" in words else lambda value: value
    model, dtypes = _model([word for word in words if word != "ftz"], _TYPES[last], len(sources))
    value = flush(model(*(flush(_operand(*pair, registers)) for pair in zip(sources, dtypes, strict=True))))
    if guard:
        old = _seen_as(registers[target], value.dtype) if target in registers else ir.Const(0, value.dtype)
        value = ir.select(~registers[guard] if negated else registers[guard], value, old)
    registers[target] = value


def _model(words: list[str], dtype: ir.DType, count: int) -> tuple[Model, Sequence[ir.DType]]:
    """What an opcode computes, and the types of its operands. `dtype` is its last suffix, and `words` the others."""
    match words:
        case ["mov"]:
            return lambda value: value, [dtype]
        case ["selp"]:
            return lambda a, b, chosen: ir.select(chosen, a, b), [dtype, dtype, ir.BOOL]
        case ["setp", relation]:
            return _COMPARISONS[relation], [dtype, dtype]
        case ["shl" | "shr" as op]:
            return lambda a, n: ir.apply(op, a, ir.cast(ir.minimum(n, dtype.bits), dtype)), [dtype, ir.UINT32]
        case ["cvt", result] | ["cvt", "rn", result]:
            return lambda value: ir.cast(value, _TYPES[result]), [dtype]
        case ["cvt", rounding, result]:
            return lambda value: ir.cast(ir.apply(_TO_WHOLE[rounding], value), _TYPES[result]), [dtype]
        case [op] | [op, "rn" | "approx" | "full"] if dtype in (ir.FLOAT32, ir.FLOAT64):
            return _ON_FLOATS[op], [dtype] * count
    if dtype.is_float:
        raise ValueError
    return _ON_INTEGERS[".".join(words)], [dtype] * count
