"""The user's own code, applied to each element: inline PTX, and functions of scalars."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from tegula import ir
from tegula.errors import CompileError
from tegula.ir.simplify import simplify
from tegula.triton.frontend import pointers, tile, types
from tegula.triton.frontend.arithmetic import convert, reinterpreted
from tegula.triton.frontend.tile import from_expr, tensor, to_tensor
from tegula.triton.frontend.trace import current
from tegula.triton.language import shapes

__all__ = ["extern_elementwise", "inline_asm_elementwise", "map_elementwise"]

_REGISTERS = {"h": ir.UINT16, "r": ir.UINT32, "l": ir.UINT64, "f": ir.FLOAT32, "d": ir.FLOAT64}
_IMMEDIATES = ("n", "i")

Groups = list[list[ir.Expr]]
"""For each operand or result, its elements in one group."""


def _in_groups(args: Sequence[Any], pack: int, compute: Callable[[Groups], Groups]) -> list[tensor]:
    """Compute on `pack` neighbouring elements of each operand at a time."""
    trace = current()
    given = [pointers.as_number(to_tensor(arg)) for arg in args]
    values = tile.broadcast_all(*given) if given else []
    shape = values[0].shape if values else types.Tuple()
    if pack < 1 or (shape[-1] if shape else 1) % pack:
        raise ValueError(f"pack={pack} must divide the last extent of the operands, which have shape {list(shape)}")
    with tile.elements([*shape[:-1], shape[-1] // pack] if shape else ()) as group:
        places = [[*group[:-1], group[-1] * pack + index] if shape else [] for index in range(pack)]
        results = compute([[trace.snapshot("operand", value.at(place)) for place in places] for value in values])
        fragments = [tile.new_fragment(items[0].dtype, shape) for items in results]
        for fragment, items in zip(fragments, results, strict=True):
            for place, item in zip(places, items, strict=True):
                trace.store(fragment.at(*tile.squeezed(place, shape)), item)
    return [tile.read(fragment, from_expr(ir.Const(0, fragment.dtype)), shape) for fragment in fragments]


def _bits(value: ir.Expr) -> ir.Expr:
    unsigned = ir.integer_type(value.dtype.bits, signed=False)
    return ir.cast(value, unsigned) if value.dtype is ir.BOOL else ir.bitcast(value, unsigned)


def _from_bits(bits: ir.Expr, kind: ir.DType) -> ir.Expr:
    low = ir.cast(bits, ir.integer_type(kind.bits, signed=False))
    return ir.cast(low, kind) if kind is ir.BOOL else ir.bitcast(low, kind)


def _per_register(kind: ir.DType, pack: int) -> int:
    """Elements narrower than 32 bits share registers."""
    return min(max(32 // kind.bits, 1), pack)


def _packed(items: Sequence[ir.Expr], register: ir.DType) -> ir.Expr:
    word = ir.integer_type(register.bits, signed=False)
    parts = (ir.cast(_bits(item), word) << index * item.dtype.bits for index, item in enumerate(items))
    return _from_bits(reduce(lambda a, b: a | b, parts), register)


def _operand(items: Sequence[ir.Expr], code: str) -> ir.Expr:
    """In the form that its constraint asks for."""
    if code not in _IMMEDIATES:
        return _packed(items, _REGISTERS[code[-1]])
    value = simplify(items[0])
    if not (isinstance(value, ir.Const) and value.dtype.is_integer):
        raise CompileError(f"the constraint {code!r} needs an integer that is known at compile time")
    return value


def inline_asm_elementwise(
    asm: str, constraints: str, args: Sequence[Any], dtype: Any, is_pure: bool, pack: int
) -> tensor | tuple[tensor, ...]:
    """Run PTX on `pack` elements at a time. Operands are `$0`, `$1`, ...: results first."""
    kinds = [kind.stored for kind in (dtype if isinstance(dtype, tuple) else [dtype])]
    codes = [code for code in constraints.replace(" ", "").split(",") if code and not code.startswith("~")]
    if unknown := [code for code in codes if code.lstrip("=&") not in _REGISTERS and code not in _IMMEDIATES]:
        raise CompileError(f"the constraint {unknown[0]!r} is not supported", hint="use h, r, l, f, d or n")
    text = re.sub(r"\$(?:(\d+)|\{(\d+)\})", lambda found: f"%{found[1] or found[2]}", asm.replace("%", "%%"))

    def compute(operands: Groups) -> Groups:
        counts = [_per_register(kind, pack) for kind in (*kinds, *(items[0].dtype for items in operands))]
        if (needed := sum(pack // count for count in counts)) != len(codes):
            raise ValueError(f"these results and operands need {needed} constraints, not {len(codes)}")
        left = iter(codes)
        outputs = [
            [ir.Var("word", _REGISTERS[next(left)[-1]]) for _ in range(pack // count)] for count in counts[: len(kinds)]
        ]
        inputs = [
            _operand(items[start : start + count], next(left))
            for items, count in zip(operands, counts[len(kinds) :], strict=True)
            for start in range(0, pack, count)
        ]
        words = tuple(word for output in outputs for word in output)
        spelled = tuple("n" if code in _IMMEDIATES else code for code in codes)
        current().emit(ir.Asm(text.replace("$$", "$"), spelled, tuple(inputs), words, bool(is_pure)))
        return [
            [_from_bits(_bits(word) >> index * kind.bits, kind) for word in output for index in range(count)]
            for kind, output, count in zip(kinds, outputs, counts, strict=False)
        ]

    operands = [pointers.as_number(to_tensor(arg)) for arg in args]
    if is_pure or pack != 1 or any(operand.shape for operand in operands):
        results = _in_groups(operands, pack, compute)
    else:  # every thread runs it, as in Triton: it may be a barrier, or depend on the thread's index
        results = [from_expr(result) for (result,) in compute([[operand.expr] for operand in operands])]
    results = list(map(reinterpreted, results, dtype if isinstance(dtype, tuple) else [dtype]))
    return tuple(results) if isinstance(dtype, tuple) else results[0]


def extern_elementwise(
    lib_name: str,
    lib_path: str,
    args: Sequence[Any],
    arg_type_symbol_dict: Mapping[tuple[types.dtype, ...], tuple[str, types.dtype]],
    is_pure: bool,
) -> tensor:
    """Call the function of libdevice whose symbol is listed for the arguments' types. No other library is linked."""
    from tegula.triton.language.extra import libdevice

    values = [to_tensor(arg) for arg in args]
    if (kinds := tuple(value.dtype for value in values)) not in arg_type_symbol_dict:
        raise TypeError(f"no symbol is listed for operands of type {', '.join(map(str, kinds))}")
    symbol, result = arg_type_symbol_dict[kinds]
    return convert(libdevice.of_symbol(symbol)(*values), result)


def map_elementwise(scalar_fn: Callable[..., Any], *args: Any, pack: int = 1) -> tensor | tuple[tensor, ...]:
    """Call a function of scalars, which may branch and loop, on `pack` elements of each operand at a time."""
    trace = current()

    def compute(operands: Groups) -> Groups:
        with trace.block() as stmts:
            given = scalar_fn(*(from_expr(item) for items in operands for item in items))
        if tile_op := next((stmt for stmt in ir.walk(stmts) if isinstance(stmt, ir.TileOp)), None):
            raise CompileError("a mapped function works on scalars, and cannot store or use tiles", tile_op.loc)
        trace.emit(*stmts)
        results = [shapes.item(to_tensor(result)).expr for result in (given if isinstance(given, tuple) else [given])]
        if len(results) % pack:
            raise ValueError(f"with pack={pack} the function must return a multiple of {pack} values")
        return [results[start : start + pack] for start in range(0, len(results), pack)]

    results = _in_groups(args, pack, compute)
    return results[0] if len(results) == 1 else tuple(results)
