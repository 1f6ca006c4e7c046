"""The printer of thread-level IR for the C family. A subclass adds the kernel's frame and its target's own ops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from tegula import ir
from tegula.codegen import memory, syntax
from tegula.codegen.library import identifiers
from tegula.codegen.names import Names
from tegula.codegen.operators import bitcast, operation
from tegula.codegen.sharing import Sharing
from tegula.codegen.syntax import Code, Level, c_type, storage_type, tag
from tegula.errors import NOWHERE, CompileError, InternalError, Loc

MOST_PRINTED_VALUES = 32
"""What one `printf` takes on a GPU."""


class Printer:
    """Collects the lines of one kernel. `Library.text_for` gives the support code that they call."""

    def __init__(self, kernel: ir.Kernel, line_directives: bool = True) -> None:
        self.kernel = kernel
        self.loc = kernel.loc
        """Where the lines being printed come from."""
        statements = list(ir.walk(kernel.body))
        external = [*kernel.sources, *(stmt.name for stmt in statements if isinstance(stmt, ir.Extern))]
        self.names = Names(identifiers("\n".join(external)))
        self._line_directives = line_directives
        self._lines: list[str] = []
        self._next_line: tuple[str, int] | None = None
        self._announced: tuple[str, int] | None = None
        self._depth = 0
        self._bound: dict[ir.Var | ir.Buffer, str] = {}
        self._shadowed: list[tuple[ir.Var | ir.Buffer, str | None]] = []
        self._pointers: dict[ir.Var, str] = {}
        self._places: dict[ir.Access, tuple[ir.Expr, ...]] = {}
        self._buffers = ir.buffers(kernel.body)
        self._sharing = Sharing(self, (expr for stmt in statements for expr in ir.expressions(stmt)))

    # What a subclass writes the frame with.

    def text(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)

    def line(self, text: str, located: bool = True) -> None:
        """Add a line of code, after a `#line` directive if the C compiler would place it elsewhere than `loc`."""
        place = self.loc.file, self.loc.line
        moved = place != self._next_line or place != self._announced  # tools look for each source line's own directive
        if self._line_directives and located and self.loc != NOWHERE and self.loc.line > 0 and moved:
            self._lines.append(f"#line {self.loc.line} {syntax.string(self.loc.file)}")
            self._next_line = self._announced = place
        self._lines.append("  " * self._depth + text if text else "")
        if self._next_line:
            self._next_line = self._next_line[0], self._next_line[1] + 1 + text.count("\n")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Indent, and end the life of whatever is bound or named inside."""
        names, shared, bound = self.names.mark(), self._sharing.mark(), len(self._shadowed)
        self._depth += 1
        yield
        self._depth -= 1
        self.names.release(names)
        self._sharing.release(shared)
        while len(self._shadowed) > bound:
            key, outer = self._shadowed.pop()
            if outer is None:
                del self._bound[key]
            else:
                self._bound[key] = outer

    @contextmanager
    def braces(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        with self.scope():
            yield
        self.line("}", located=False)

    def bind(self, key: ir.Var | ir.Buffer) -> str:
        """Give a variable or a root buffer a name for the rest of the scope."""
        outer = self._bound.get(key)
        if outer is not None and isinstance(key, ir.Var):
            self._sharing.forget(key)
        self._shadowed.append((key, outer))
        name = self._bound[key] = self.names.fresh(key.name)
        return name

    def parameter(self, var: ir.Var) -> str:
        """Bind one of the kernel's arguments and give its declaration. A tensor's address becomes a typed pointer."""
        owner = next((buffer for buffer in self._buffers if buffer.base is var), None)
        if owner is None:
            return f"{c_type(var.dtype)} {self.bind(var)}"
        self._pointers[var] = storage_type(owner.dtype)
        return f"{self._pointers[var]}* {self.bind(var)}"

    def define(self, var: ir.Var, value: Code | str) -> None:
        self.line(f"const {c_type(var.dtype)} {self.bind(var)} = {value};")

    def body(self) -> None:
        """Print the kernel's statements."""
        self._block_with_buffers(self.kernel.body)

    def values(self, *exprs: ir.Expr) -> list[Code]:
        """The operands of one statement. This may add lines, so call it before printing that statement."""
        return self._sharing.print(exprs)

    def arguments(self, exprs: Sequence[ir.Expr]) -> list[str]:
        """The same for a call, in which an `Address` is a pointer to its element's type."""
        pairs = zip(exprs, self.values(*exprs), strict=True)
        return [str(code.uncast if isinstance(expr, ir.Address) else code) for expr, code in pairs]

    # What a subclass may override.

    def declare(self, buffer: ir.Buffer, name: str) -> None:
        """Declare a root buffer that is not global, as an array or a pointer, or as a scalar if `is_scalar`."""
        if buffer.scope is not ir.Scope.LOCAL:
            raise InternalError(f"{buffer!r} has no place in memory")
        if self.is_scalar(buffer):
            self.line(f"{storage_type(buffer.dtype)} {name};")
        else:
            count = max(buffer.nbytes // buffer.dtype.bytes_for(1), 1)
            self.line(f"TG_ALIGNED(16) {storage_type(buffer.dtype)} {name}[{count}]{self.initializer(buffer)};")

    def initializer(self, buffer: ir.Buffer) -> str:
        """What follows a local array's name and size."""
        return ""

    def element(self, access: ir.Access, array: Code, index: Code) -> Code:
        """An element that is loaded, stored or pointed at. For 4-bit types it is the byte."""
        return Code(f"{array.at(Level.ATOM)}[{index}]")

    def loop_hint(self, loop: ir.For) -> str | None:
        """The pragma that goes before a loop."""
        return None if loop.unroll is None else "#pragma unroll" if loop.unroll else "#pragma unroll 1"

    def start_trip(self, loop: ir.For | ir.While) -> None:
        """Print what a target does at the top of a loop's body."""

    def call(self, stmt: ir.Call) -> None:
        raise CompileError(f"`{stmt.name}` is not available on this target", stmt.loc)

    def extern(self, stmt: ir.Extern) -> None:
        self.finish_call(syntax.call(stmt.name, *self.arguments(stmt.args)), stmt.result)

    def asm(self, stmt: ir.Asm) -> None:
        raise CompileError("inline PTX runs only on a GPU", stmt.loc)

    def finish_call(self, call: Code | str, result: ir.Var | None) -> None:
        if result is None:
            self.line(f"{call};")
        else:
            self.define(result, call)

    # Expressions.

    @staticmethod
    def is_scalar(buffer: ir.Buffer) -> bool:
        return buffer.scope is ir.Scope.LOCAL and not buffer.shape

    def operands(self, node: ir.Expr) -> Sequence[ir.Expr]:
        """For an access: the index into the C array, which half of a byte it is, and a computed base address."""
        if not isinstance(node, ir.Access):
            return node.args
        if node not in self._places:
            index, base = memory.flat_index(node), node.buffer.root.base
            index, *half = (index // 2, index % 2) if node.buffer.dtype.bits < 8 else (index,)
            if isinstance(base, ir.Const):  # C compilers turn an access that is based on a null pointer into a trap
                index, base = ir.ZERO, base + ir.cast(index, ir.ADDRESS) * node.buffer.dtype.bytes_for(1)
            self._places[node] = (index, *half) if base is None else (index, *half, base)
        return self._places[node]

    def spell(self, node: ir.Expr, operands: Sequence[Code]) -> Code:
        """The code of one node, given that of its `operands`."""
        match node:
            case ir.Const(value):
                return syntax.literal(value, node.dtype)
            case ir.Var():
                if node not in self._bound:
                    raise InternalError(f"{self.loc}: `{node.name}` is used where it is not bound")
                return _as_address(Code(self._bound[node])) if node in self._pointers else Code(self._bound[node])
            case ir.Apply():
                return operation(node, operands)
            case ir.Address():
                return _as_address(syntax.prefix("&", self._element(node, operands)))
        assert isinstance(node, ir.Load)
        value, dtype = self._element(node, operands), node.dtype
        if hint := memory.qualifier(node):
            value = syntax.call(f"tg_load_{hint}_{'u8' if dtype.bits < 8 else tag(dtype)}", syntax.prefix("&", value))
        return bitcast(syntax.call("tg_nibble", value, operands[1]), ir.UINT4, dtype) if dtype.bits < 8 else value

    def temporary(self, dtype: ir.DType, value: Code) -> Code:
        name = self.names.fresh("t")
        self.line(f"const {c_type(dtype)} {name} = {value};")
        return Code(name)

    def _element(self, access: ir.Access, operands: Sequence[Code]) -> Code:
        buffer, root = access.buffer, access.buffer.root
        wanted = storage_type(buffer.dtype)
        if root.base is not None:
            array = operands[-1].uncast or operands[-1]
            own = self._pointers.get(root.base) if isinstance(root.base, ir.Var) else None
        else:
            array, own = Code(self._bound[root]), storage_type(root.dtype)
            if self.is_scalar(root):
                if buffer is root:
                    return array
                array = syntax.prefix("&", array)
        return self.element(access, array if own == wanted else syntax.converted(f"{wanted}*", array), operands[0])

    # Statements.

    def block(self, block: Iterable[ir.Stmt]) -> None:
        for stmt in block:
            self._locate(stmt.loc)
            self.statement(stmt)

    def _locate(self, *places: Loc) -> None:
        """Move to the last of some places that is known."""
        self.loc = next((loc for loc in reversed(places) if loc != NOWHERE), self.loc)

    def _block_with_buffers(self, block: ir.Block) -> None:
        """A block, each of whose buffers is declared just before the first statement that uses it.

        That is never inside a loop, whose trips may pass values on, but it is inside the one branch that uses a buffer.
        """
        users: dict[ir.Buffer, list[ir.Stmt]] = {}
        for stmt in block:
            for buffer in _owned_buffers([stmt]):
                users.setdefault(buffer, []).append(stmt)
        first_used: dict[ir.Stmt, list[ir.Buffer]] = {}
        for buffer, (first, *others) in users.items():
            if buffer not in self._bound and (others or not _in_one_branch(buffer, first)):
                first_used.setdefault(first, []).append(buffer)
        for stmt in block:
            for buffer in first_used.pop(stmt, ()):
                self._locate(stmt.loc, buffer.loc)
                self.declare(buffer, self.bind(buffer))
            if isinstance(stmt, ir.If):
                self._locate(stmt.loc)
                self._if(stmt, declares=True)
            else:
                self.block([stmt])

    def statement(self, stmt: ir.Stmt) -> None:
        match stmt:
            case ir.Let(var, value):
                self.define(var, *self.values(value))
            case ir.Store():
                self._store(stmt)
            case ir.Atomic():
                self._atomic(stmt)
            case ir.Call():
                self.call(stmt)
            case ir.Extern():
                self.extern(stmt)
            case ir.Asm():
                self.asm(stmt)
            case ir.Print():
                self._print(stmt)
            case ir.Assert(condition, message):
                (failed,) = self.values(~condition)
                place = f"{syntax.string(stmt.loc.file)}, {stmt.loc.line}"
                self.line(f"if ({failed}) tg_assert_failed({syntax.string(message)}, {place});")
            case ir.If():
                self._if(stmt)
            case ir.For():
                self._for(stmt)
            case ir.While():
                self._while(stmt)
            case ir.Break() | ir.Continue() | ir.Return():
                self.line(f"{type(stmt).__name__.lower()};")
            case _:
                raise InternalError(f"{stmt.loc}: {type(stmt).__name__} was not lowered")

    def _store(self, stmt: ir.Store) -> None:
        buffer = stmt.target.buffer
        value, *place = self.values(stmt.value, *self.operands(stmt.target))
        element = self._element(stmt.target, place)
        if buffer.dtype.bits < 8:  # another thread may be writing the other half of the byte
            kind = "local" if buffer.scope is ir.Scope.LOCAL else "atomic"
            self.line(f"tg_store_nibble_{kind}(&{element}, {place[1]}, {value});")
        elif hint := memory.qualifier(stmt.target):
            self.line(f"tg_store_{hint}_{tag(buffer.dtype)}(&{element}, {value});")
        else:
            self.line(f"{element} = {value};")

    def _atomic(self, stmt: ir.Atomic) -> None:
        dtype, native = stmt.target.buffer.dtype, memory.atomic_type(stmt)
        if native is not None and stmt.mask is ir.TRUE:
            self.finish_call(self._atomic_call(stmt, native), stmt.result)
            return
        (mask,) = self.values(stmt.mask)
        if old := stmt.result is not None and self.names.fresh("old"):
            self.line(f"{c_type(dtype)} {old} = 0;")
        with self.braces("" if stmt.mask is ir.TRUE else f"if ({mask})"):
            if native is None:
                loop, outcome = memory.swap_loop(stmt)
                self._block_with_buffers(loop)
                if old:
                    self.line(f"{old} = {self.values(outcome)[0]};")
            else:
                call = self._atomic_call(stmt, native)
                self.line(f"{old} = {call};" if old else f"{call};")
        if stmt.result is not None and old:
            self.define(stmt.result, old)

    def _atomic_call(self, stmt: ir.Atomic, native: ir.DType) -> Code:
        dtype = stmt.target.buffer.dtype
        args = self.arguments([stmt.target, *(ir.bitcast(operand, native) for operand in stmt.operands)])
        call = syntax.call(memory.atomic_function(stmt, native), *args)
        return call if stmt.result is None or native is dtype else bitcast(call, native, dtype)

    def _print(self, stmt: ir.Print) -> None:
        pattern, values, forms = "", list[ir.Expr](), iter(stmt.forms)
        for part in stmt.parts:
            if isinstance(part, str):
                pattern += part.replace("%", "%%").replace("\0", "\\0")
                continue
            if len(values) == MOST_PRINTED_VALUES:
                self.line(f"{syntax.call('tg_print', syntax.string(pattern), *self.values(*values))};")
                pattern, values = "", []
            conversion, value = _printed(part, next(forms, 0))
            pattern += conversion
            values.append(value)
        self.finish_call(syntax.call("tg_print", syntax.string(pattern + "\n"), *self.values(*values)), None)

    def _if(self, stmt: ir.If, declares: bool = False) -> None:
        block = self._block_with_buffers if declares else self.block
        self.line(f"if ({self.values(stmt.condition)[0]}) {{")
        with self.scope():
            block(stmt.then)
        if stmt.otherwise:
            self.line("} else {", located=False)
            with self.scope():
                block(stmt.otherwise)
        self.line("}", located=False)

    def _for(self, loop: ir.For) -> None:
        start, stop, step = self.values(loop.start, loop.stop, loop.step)
        dtype = loop.var.dtype
        passes_limit = loop.stop.range.high - 1 + loop.step.range.high > dtype.limits[1]
        overshoots = passes_limit and dtype.bits < 64
        if hint := self.loop_hint(loop):
            self.line(hint, located=False)
        self._depth -= 1  # the counter's scope starts at the header
        with self.scope():
            counter = self.names.fresh(f"{loop.var.name}_wide") if overshoots else self.bind(loop.var)
            test = syntax.infix(Code(counter), "<", stop)
            advance = f"++{counter}" if loop.step.range[:2] == (1, 1) else f"{counter} += {step}"
            if passes_limit and not overshoots:  # there is no wider counter
                left = f"(u64)({stop}) - (u64){counter}"
                advance = f"{counter} = {left} > (u64)({step}) ? {counter} + ({step}) : ({stop})"
            with self.braces(f"for ({'i64' if overshoots else c_type(dtype)} {counter} = {start}; {test}; {advance})"):
                if overshoots:
                    self.define(loop.var, f"({c_type(dtype)}){counter}")
                self.start_trip(loop)
                self.block(loop.body)
        self._depth += 1

    def _while(self, loop: ir.While) -> None:
        with self.braces("while (true)"):
            self.start_trip(loop)
            if loop.condition is not ir.TRUE:
                self.line(f"if ({self.values(~loop.condition)[0]}) break;")
            self.block(loop.body)


def _as_address(pointer: Code) -> Code:
    return syntax.converted("u64", pointer)._replace(uncast=pointer)


def _owned_buffers(block: Iterable[ir.Stmt]) -> list[ir.Buffer]:
    """The root buffers that need a declaration, those that a computed base address points into as well."""
    found = ir.buffers(block)
    for buffer in found:
        if buffer.base is not None:
            found += [node.buffer.root for node in ir.nodes(buffer.base) if isinstance(node, ir.Access)]
    return [buffer for buffer in dict.fromkeys(found) if buffer.origin is None and buffer.scope is not ir.Scope.GLOBAL]


def _in_one_branch(buffer: ir.Buffer, stmt: ir.Stmt) -> bool:
    if not isinstance(stmt, ir.If) or buffer in ir.own_effects(stmt).touches:
        return False
    return (buffer in ir.effects(*stmt.then).touches) != (buffer in ir.effects(*stmt.otherwise).touches)


def _printed(value: ir.Expr, form: int | str) -> tuple[str, ir.Expr]:
    """A value's conversion for `printf`, and the argument that goes with it."""
    dtype = value.dtype
    if form == "hex":
        bits = ir.bitcast(value, ir.integer_type(dtype.bits, signed=False))
        return f"0x%0{dtype.bits // 4}llx", ir.cast(bits, ir.UINT64)
    if form == "hex-float":
        return "%a", ir.cast(value, ir.FLOAT64)
    width = form or ""
    if dtype.is_float:
        return f"%{width}f", ir.cast(value, ir.FLOAT64)
    return (f"%{width}llu", value) if dtype is ir.UINT64 else (f"%{width}lld", ir.cast(value, ir.INT64))
