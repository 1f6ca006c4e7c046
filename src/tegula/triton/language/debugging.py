"""Printing and asserting, while compiling and on the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tegula import ir
from tegula.environment import STRICT
from tegula.frontend import observe
from tegula.triton import knobs
from tegula.triton.errors import CompileTimeAssertionFailure
from tegula.triton.frontend import pointers, tile
from tegula.triton.frontend.arithmetic import truth, widened
from tegula.triton.frontend.trace import current

__all__ = ["device_assert", "device_print", "expect_zero", "static_assert", "static_print"]


def static_print(*values: Any, sep: str = " ", end: str = "\n", file: Any = None, flush: bool = False) -> None:
    """Print while compiling."""
    print(*values, sep=sep, end=end, file=file, flush=flush)


def static_assert(cond: Any, msg: str = "") -> None:
    """Refuse to compile unless a compile-time condition holds."""
    if not cond:
        raise CompileTimeAssertionFailure(f"static assertion failed: {msg}" if msg else "static assertion failed")


def _tuple_of(values: Sequence[ir.Expr]) -> list[str | ir.Expr]:
    return ["(", *[part for value in values for part in (", ", value)][1:], ")"]


def device_print(prefix: str, *args: Any, hex: bool = False) -> None:
    """Print a line for each element of each value, with the program's id and the element's index."""
    if not isinstance(prefix, str):
        raise TypeError(f"the first argument of device_print must be a string, not {prefix!r}")
    trace = current()
    program = ["pid ", *_tuple_of(trace.block_ids)]
    if not args:
        with tile.elements(()):
            trace.emit(ir.Print((*program, f" {prefix}")))
    for number, arg in enumerate(args):
        value = widened(tile.to_tensor(arg))
        label = (
            f" {prefix.rstrip().removesuffix(':')}".rstrip() + ": " + (f"(operand {number}) " if len(args) > 1 else "")
        )
        with tile.elements(value.shape) as coords:
            parts = (*program, " idx ", *_tuple_of(coords), label, pointers.as_number(value).at(coords))
            widths = (0, 0, 0, *(len(str(extent)) for extent in value.shape))
            as_float = value.dtype.is_floating() and trace.dialect.prints_hex_floats
            trace.emit(
                ir.Print(parts, (*widths, "hex-float" if as_float else "hex") if hex or value.buffer else widths)
            )


def is_debugging() -> bool:
    """Whether assertions are checked while the kernel runs."""
    return current().debug or knobs.runtime.debug


def device_assert(cond: Any, msg: str = "", mask: Any = None) -> None:
    """Stop the kernel if a condition fails. Only under `TRITON_DEBUG=1`, `debug=True` or `--strict`."""
    trace = current()
    if is_debugging() or observe.current.get().environment(STRICT, "") not in ("", "0"):
        holds = truth(cond) if mask is None else truth(cond) | ~truth(mask)
        with tile.elements(holds.shape) as coords:
            trace.emit(ir.Assert(holds.at(coords), str(msg)))


def expect_zero(x: Any, mask: Any) -> Any:
    """`x` itself, which is asserted to be zero where the mask holds."""
    device_assert(tile.to_tensor(x) == 0, "expect_zero expected x == 0 where mask is true", mask)
    return x
