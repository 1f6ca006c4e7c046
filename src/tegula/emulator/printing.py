"""A kernel's CUDA for the host's compiler: the same statements, with each access and each call naming its site."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from tegula import ir
from tegula.codegen import intrinsics, memory, syntax
from tegula.codegen.cuda import CudaPrinter, symbol
from tegula.codegen.library import HOST_FILES, Library
from tegula.codegen.syntax import Code, c_type, storage_type, tag
from tegula.emulator import ptx
from tegula.emulator.launch import MACHINE
from tegula.emulator.sites import Manner, Sites, Use
from tegula.errors import CompileError
from tegula.toolchain import host

_HERE = Path(__file__).parent
_FLAGS = ("-std=gnu++17", "-w", "-fno-strict-aliasing", "-fno-exceptions", "-fno-asynchronous-unwind-tables")
_LINKING = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ("-nostdlib", "-lgcc", "-Wl,-Bsymbolic")
_SHORT_LOOP = 128
"""Trips. Four such loops inside each other end within about a second, so they need not look for Ctrl-C."""
_ABOUT_ASSEMBLY = re.compile(r"\basm\b|[Aa]ssembl|constraint")
_UNCACHED = frozenset({"cg", "wt"})
_ATOMIC_USES: dict[str, Use] = {"load": "ATOMIC_READS", "store": "ATOMIC_WRITES", "exchange": "ATOMIC_WRITES"}


def compile_kernel(kernel: ir.Kernel, checked: bool) -> bytes:
    """A checked kernel is not optimized, since it spends longer in the compiler than running."""
    try:
        return host.build_library(
            host_source(kernel, checked), "c++", (*_FLAGS, *_LINKING, "-O0" if checked else "-O1")
        )
    except host.BuildFailure as failure:
        calls = [stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Extern)]
        if calls and _ABOUT_ASSEMBLY.search(failure.log):
            raise _needs_a_gpu(kernel, calls) from None
        raise


def _needs_a_gpu(kernel: ir.Kernel, calls: list[ir.Extern]) -> CompileError:
    """Blame the first call of a function that is defined beside some PTX."""
    with_ptx = "".join(source for source in kernel.sources if re.search(r"\b(asm|__asm__|wgmma_[rs]s)\b", source))
    call = next((call for call in calls if call.name.partition("<")[0].rpartition("::")[2] in with_ptx), calls[0])
    return CompileError(f"the source of `{call.name}` has inline PTX, which needs a GPU", call.loc)


def host_source(kernel: ir.Kernel, checked: bool) -> str:
    """The kernel, between the models that it calls and the tables that describe it."""
    printer = _HostPrinter(kernel, checked)
    printer.function()
    generic = (each for each in printer.variants.items() if _library().piece(each[0]) is None)
    models = [_model_call(printer.intrinsic_names[function], variant) for function, variant in generic]
    user_code = printer.user_code()
    builtins = _builtins().text_for("\n".join([*user_code, *printer.external_calls]))
    tables = printer.sites.definitions(checked)
    text = "\n".join([*models, builtins, *user_code, printer.text(), _entry(kernel), *tables, ""])
    return _abi() + _library().text_for(text) + text


@cache
def _abi() -> str:
    return (MACHINE / "abi.h").read_text(encoding="utf-8")


@cache
def _library() -> Library:
    return Library(*HOST_FILES, _HERE / "prelude.h")


@cache
def _builtins() -> Library:
    return Library(_HERE / "builtins.h")


def _model_call(name: str, variant: intrinsics.Variant) -> str:
    constants = [syntax.string(value) if isinstance(value, str) else str(value) for value in variant.constants]
    return f"#define {variant.function}(...) tg_model_{name}({', '.join([*constants, '##__VA_ARGS__']).lstrip('#')})"


def _entry(kernel: ir.Kernel) -> str:
    """Each argument has a slot of 64 bits, in which a float is a double."""
    pointers = {buffer.base: storage_type(buffer.dtype) for buffer in reversed(ir.buffers(kernel.body))}
    values = [f"*(const tg_tensor_map*)&slots[{slot}]" for slot in range(len(kernel.tensor_maps))]
    for slot, var in enumerate(ir.launch_vars(kernel), len(values)):
        value = f"tg_f64_of_bits(slots[{slot}])" if var.dtype.is_float else f"slots[{slot}]"
        if syntax.is_narrow_float(var.dtype):
            value = f"tg_f32_to_{tag(var.dtype)}(tg_f64_to_odd_f32({value}))"
        values.append(f"({pointers[var]}*){value}" if var in pointers else f"({c_type(var.dtype)}){value}")
    return f"static void tg_entry(const u64* slots) {{ {syntax.call(symbol(kernel), *values)}; }}"


class _HostPrinter(CudaPrinter):
    def __init__(self, kernel: ir.Kernel, checked: bool) -> None:
        super().__init__(kernel, line_directives=bool(kernel.sources))
        self.early_addresses = {}  # each access must name its own tensor
        self.sites = Sites(kernel)
        self.intrinsic_names: dict[str, str] = {}
        self._checked = checked
        self._target: Manner | None = None
        """How the statement uses the address that is being printed."""
        self._statement: ir.Stmt | None = None
        self._atomic_written: ir.Atomic | None = None
        """The program's own atomic, which may be printed as a loop of others."""

    def declare(self, buffer: ir.Buffer, name: str) -> None:
        super().declare(buffer, name)
        if self._checked and buffer.scope is ir.Scope.LOCAL and buffer.shape:  # so that a missing value shows
            self.line(f"__builtin_memset({name}, 0xff, sizeof {name});")

    def statement(self, stmt: ir.Stmt) -> None:
        self._statement = stmt
        if isinstance(stmt, ir.Assert):
            self._mark_site()
        if not isinstance(stmt, ir.Store | ir.Atomic):
            super().statement(stmt)
            return
        outer = self._atomic_written
        if isinstance(stmt, ir.Store):
            self._target = _manner(stmt.target)
        else:
            self._atomic_written = outer or stmt
        super().statement(stmt)
        self._target, self._atomic_written = None, outer
        if self._checked and stmt.target.buffer.scope is not ir.Scope.LOCAL:
            self.line("tg_written();")

    def start_trip(self, loop: ir.For | ir.While) -> None:
        if isinstance(loop, ir.While) or loop.stop.range.high - loop.start.range.low > _SHORT_LOOP:
            self.line("if (tg_attention) tg_attend();", located=False)

    def call(self, stmt: ir.Call) -> None:
        self.intrinsic_names[self.variant(stmt).function] = stmt.name
        super().call(stmt)

    def asm(self, stmt: ir.Asm) -> None:
        for assignment in ptx.as_assignments(stmt):
            super().statement(assignment)

    def arguments(self, exprs: Sequence[ir.Expr]) -> list[str]:
        stmt = self._statement
        if isinstance(stmt, ir.Extern):
            texts = super().arguments(exprs)
        else:
            # An address is printed here each time, since the text that is remembered for it would have no site.
            parts = [self.operands(expr) if isinstance(expr, ir.Address) else [expr] for expr in exprs]
            codes = iter(self.values(*(part for each in parts for part in each)))
            pairs = [(expr, [next(codes) for _ in each]) for expr, each in zip(exprs, parts, strict=True)]
            texts = [self._pointer(e, own) if isinstance(e, ir.Address) else str(own[0]) for e, own in pairs]
        if not isinstance(stmt, ir.Atomic):
            self._mark_site()
        return texts

    def spell(self, node: ir.Expr, operands: Sequence[Code]) -> Code:
        if not isinstance(node, ir.Address):
            return super().spell(node, operands)
        self.sites.escaped.add(node.buffer.root)
        target, self._target = self._target, None
        code = super().spell(node, operands)
        self._target = target
        return code

    def element(self, access: ir.Access, array: Code, index: Code) -> Code:
        if isinstance(access, ir.Load):
            manner = _manner(access)
        elif self._target is not None:
            manner = self._target
        else:
            return super().element(access, array, index)
        if manner.use == "POINTS":
            return Code(f"(tg_place{{{array}, {index}, {self.sites.add(self.loc, access.buffer, manner)}}})")
        if not self._needs_site(access, manner):
            return super().element(access, array, index)
        site = self.sites.add(self.loc, access.buffer, manner)
        return syntax.call("TG_AT", storage_type(access.buffer.dtype), array, index, str(site))

    def _needs_site(self, access: ir.Access, manner: Manner) -> bool:
        buffer = access.buffer
        if buffer.scope is not ir.Scope.LOCAL:
            return self._checked or manner.use.startswith("ATOMIC")
        inside = self.operands(access)[0].range.within(0, buffer.root.nbytes // buffer.dtype.bytes_for(1) - 1)
        return self._checked and (buffer.root in self.sites.multiplied or not inside)

    def _pointer(self, address: ir.Address, operands: Sequence[Code]) -> str:
        stmt, manner = self._statement, Manner()
        if isinstance(stmt, ir.Atomic):
            manner = Manner(
                _ATOMIC_USES.get(stmt.op, "ATOMIC_UPDATES"),
                polls=stmt.result is not None,
                observes=(self._atomic_written or stmt).result in self._used,
                acquires=stmt.order not in ("relaxed", "release") and stmt.op != "store",
                releases=stmt.order not in ("relaxed", "acquire"),
                replaces=stmt.op == "store",
                block_only=stmt.reach == "cta",
            )
        elif isinstance(stmt, ir.Call) and stmt.operation.hinted == "store":
            manner = Manner(uncached=not _UNCACHED.isdisjoint(stmt.params))
        self._target = manner
        element = self._element(address, operands)
        if self.is_scalar(address.buffer) and address.buffer.origin is None and manner.use == "POINTS":
            element = self.element(address, syntax.prefix("&", element), Code("0"))
        self._target = None
        return str(element) if manner.use == "POINTS" else f"&{element}"

    @cached_property
    def _used(self) -> set[ir.Var]:
        return {var for stmt in ir.walk(self.kernel.body) for expr in ir.expressions(stmt) for var in expr.vars}

    def _mark_site(self) -> None:
        self.line(f"tg_now.site = {self.sites.add(self.loc)};")


def _manner(access: ir.Access) -> Manner:
    """For a load or a store. Half a byte of shared memory is written atomically, since others share the byte."""
    reads = isinstance(access, ir.Load)
    volatile = memory.qualifier(access) in ("volatile", "cv") and access.buffer.scope is not ir.Scope.LOCAL
    if volatile or (access.buffer.dtype.bits < 8 and access.buffer.scope is ir.Scope.SHARED):
        if reads:
            return Manner("ATOMIC_READS", polls=volatile, observes=volatile)
        return Manner("ATOMIC_WRITES", replaces=True)
    return Manner("READS") if reads else Manner("WRITES", uncached=memory.qualifier(access) in _UNCACHED)
