"""The IR as text. It is complete: two programs that differ in anything print differently, so it also keys the cache.

Only the commonest statements have a syntax of their own. Every other op, and every field that such a syntax leaves
out, is printed from its declaration. A long subexpression is written once, as `%n`, so text grows with the number of
distinct nodes.
"""

from __future__ import annotations

import dataclasses
import enum
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from tegula.errors import NOWHERE, Loc
from tegula.ir import ranges
from tegula.ir.buffer import UNBOUNDED, Buffer, Region
from tegula.ir.expr import Access, Address, Apply, Const, Expr, Var, nodes
from tegula.ir.kernel import MULTIPROCESSORS, Kernel, Program
from tegula.ir.stmt import Block, For, If, Let, Parallel, Role, Stmt, Store, While
from tegula.ir.types import BOOL, FLOAT32, INT32, DType
from tegula.ir.visit import roles

_LONGEST = 120
"""The most characters that a subexpression may take before it gets a name."""
_ATOM = 9
_INFIX = {
    **{op: (sign, 1) for op, sign in (("or", "|"), ("xor", "^"), ("and", "&"))},
    **{op: (sign, 2) for op, sign in (("lt", "<"), ("le", "<="), ("eq", "=="), ("ne", "!="))},
    **{op: (sign, 3) for op, sign in (("shl", "<<"), ("shr", ">>"))},
    **{op: (sign, 4) for op, sign in (("add", "+"), ("sub", "-"))},
    **{op: (sign, 5) for op, sign in (("mul", "*"), ("div", "/"), ("floordiv", "//"), ("floormod", "%"))},
}
_RESERVED = ("True", "False", "inf", "nan", "UNBOUNDED", "MULTIPROCESSORS")


def expr_text(expr: Expr) -> str:
    """An expression on one line."""
    printer = _Printer(lines=False)
    text = printer.expr(expr)
    return f"{text} where {'; '.join(printer.definitions)}" if printer.definitions else text


def block_text(block: Block) -> str:
    """Statements alone, without the declarations of what they use."""
    printer = _Printer(lines=False)
    printer.block(block, 0)
    return "\n".join(printer.output)


def kernel_text(kernel: Kernel, lines: bool = False) -> str:
    """A kernel, after its buffers and variables. With `lines`, everything shows where it came from."""
    printer = _Printer(lines)
    printer.kernel(kernel)
    return printer.finish()


def program_text(program: Program, lines: bool = False) -> str:
    """A program, after its buffers and variables. With `lines`, everything shows where it came from."""
    printer = _Printer(lines)
    printer.line(0, f"program {program.name!r}{printer.rest(program, ('name', 'kernels'))}", program.loc)
    for kernel in program.kernels:
        printer.kernel(kernel)
    return printer.finish()


class _Names:
    """Gives each thing the user's name for it, numbered from its second use on."""

    def __init__(self) -> None:
        self.given: dict[Any, str] = {}
        self._uses = Counter(_RESERVED)

    def of(self, thing: Var | Buffer) -> str:
        if thing not in self.given:
            stem = thing.name if thing.name.isidentifier() else repr(thing.name)
            self.given[thing] = f"{stem}.{self._uses[stem]}" if self._uses[stem] else stem
            self._uses[stem] += 1
        return self.given[thing]


class _Printer:
    def __init__(self, lines: bool) -> None:
        self.output: list[str] = []
        self.definitions: list[str] = []
        """Named subexpressions that the next line must be preceded by."""
        self._lines = lines
        self._vars, self._buffers = _Names(), _Names()
        self._undeclared: list[Buffer] = []
        self._texts: dict[Expr, tuple[str, int]] = {}
        self._defined = 0

    def finish(self) -> str:
        body, self.output = self.output, []
        for buffer in self._undeclared:  # a view's declaration adds its origin to the list
            self._declare(buffer)
        # Variables are listed by age, which decides the order of a kernel's arguments and of the terms of a sum.
        known = sorted(self._vars.given, key=lambda var: var.order)
        self.output += [f"var {self._vars.of(var)}: {_type_text(var)}" for var in known]
        return "\n".join([*self.output, *body, ""])

    def line(self, depth: int, text: str, loc: Loc = NOWHERE) -> None:
        indent = "  " * depth
        self.output += [indent + definition for definition in self.definitions]
        self.definitions.clear()
        self.output.append(f"{indent}{text}  # {_loc_text(loc)}" if self._lines and loc != NOWHERE else indent + text)

    def kernel(self, kernel: Kernel) -> None:
        self.line(0, f"kernel {kernel.name!r}{self.rest(kernel, ('name', 'body'))}:", kernel.loc)
        self.block(kernel.body, 1)

    def block(self, block: Block, depth: int) -> None:
        for stmt in block:
            inner = [name for name, role in roles(type(stmt)) if role is Role.BLOCK]
            head, shown = self._head(stmt)
            self.line(depth, head + self.rest(stmt, (*shown, *inner)) + ":" * bool(inner), stmt.loc)
            for place, name in enumerate(inner):
                if place and getattr(stmt, name):
                    self.line(depth, f"{name}:")
                self.block(getattr(stmt, name), depth + 1)

    def _head(self, stmt: Stmt) -> tuple[str, tuple[str, ...]]:
        """How a statement begins, and the fields which that shows."""
        match stmt:
            case Let(var, value):
                return f"let {self.expr(var)} = {self.expr(value)}", ("var", "value")
            case Store(target, value):
                return f"{self.expr(target).removeprefix('&')} = {self.expr(value)}", ("target", "value")
            case If(condition) | While(condition):
                return f"{type(stmt).__name__.lower()} {self.expr(condition)}", ("condition",)
            case For(var, start, stop):
                return f"for {self.expr(var)} in range{self.value((start, stop))}", ("var", "start", "stop")
            case Parallel(coords, shape):
                return f"parallel {self.value(coords)} in {self.value(shape)}", ("vars", "shape")
        return type(stmt).__name__, ()

    def rest(self, record: Any, shown: Collection[str]) -> str:
        """The other fields of a dataclass, leaving out those at their defaults."""
        parts = []
        for field in dataclasses.fields(record):
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            if field.name not in shown and field.name != "loc" and (value := getattr(record, field.name)) != default:
                parts.append(f"{field.name}={self.value(value)}")
        return f" {{{', '.join(parts)}}}" if parts else ""

    def value(self, value: Any) -> str:
        match value:
            case Expr():
                return self.expr(value)
            case Buffer():
                return f"@{self._buffer(value)}"
            case Region(corner, shape, axes):
                tile = "x".join(map(str, shape)) + ("" if axes == tuple(range(len(corner.args))) else f" along {axes}")
                return f"{self.expr(corner).removeprefix('&')}<{tile}>"
            case DType():
                return value.name
            case enum.Enum():
                return value.name
            case tuple() | list():
                return f"({', '.join(map(self.value, value))})"
            case frozenset():
                return self.value(sorted(value, key=lambda var: var.order))
            case Mapping():
                return self.value(list(value.items()))
            case _ if dataclasses.is_dataclass(value):
                return type(value).__name__ + self.rest(value, ())
        return repr(value)

    def _buffer(self, buffer: Buffer) -> str:
        if buffer not in self._buffers.given:
            self._undeclared.append(buffer)
        return self._buffers.of(buffer)

    def _declare(self, buffer: Buffer) -> None:
        shown = ["name", "dtype", "shape", "scope"]
        if buffer.strides == dataclasses.replace(buffer, strides=()).strides:
            shown.append("strides")
        shape = ", ".join(map(self.expr, buffer.shape))
        head = f"{buffer.scope.value} {self._buffer(buffer)}: {buffer.dtype}[{shape}]"
        self.line(0, head + self.rest(buffer, shown), buffer.loc)

    def expr(self, root: Expr) -> str:
        for node in nodes(root, skip=self._texts.__contains__):
            self._texts[node] = self._node(node)
        return self._texts[root][0]

    def _operand(self, node: Expr, least: int = 0) -> str:
        """A finished node as part of another, in parentheses if it binds less tightly than `least`."""
        text, level = self._texts[node]
        if len(text) > _LONGEST:
            self._defined += 1
            self.definitions.append(f"%{self._defined} = {text}")
            text, level = self._texts[node] = f"%{self._defined}", _ATOM
        return text if level >= least else f"({text})"

    def _node(self, node: Expr) -> tuple[str, int]:
        match node:
            case Const(value):
                plain = str(value) if node.dtype in (BOOL, INT32, FLOAT32) else f"{value}:{node.dtype}"
                return "UNBOUNDED" if node is UNBOUNDED else plain, _ATOM
            case Var():
                return "MULTIPROCESSORS" if node is MULTIPROCESSORS else self._vars.of(node), _ATOM
            case Access(buffer, indices):
                hints = f"{{{', '.join(map(repr, node.hints))}}}" if node.hints else ""
                element = f"{self._buffer(buffer)}[{', '.join(map(self._operand, indices))}]{hints}"
                return "&" * isinstance(node, Address) + element, _ATOM
            case Apply(op, (a, b)) if op in _INFIX:
                sign, level = _INFIX[op]
                chains = level > 3 or (level == 1 and isinstance(a, Apply) and a.op == op)
                return f"{self._operand(a, level + (not chains))} {sign} {self._operand(b, level + 1)}", level
        assert isinstance(node, Apply)
        typed = f"{node.op}<{node.dtype}>" if "cast" in node.op else node.op
        return f"{node.dtype if node.op == 'cast' else typed}({', '.join(map(self._operand, node.args))})", _ATOM


def _type_text(var: Var) -> str:
    if var.dtype.is_float or var.range == ranges.whole(var.dtype):
        return var.dtype.name
    low, high, multiple = var.range
    return f"{var.dtype} in {low}..{high}" + (f" by {multiple}" if multiple != 1 else "")


def _loc_text(loc: Loc) -> str:
    return f"{loc.file!r}:{loc.line}" + (f" from {_loc_text(loc.caller)}" if loc.caller else "")
