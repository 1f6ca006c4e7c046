"""A lowered kernel as C, and that C as a shared object."""

from __future__ import annotations

import platform
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tegula import ir
from tegula.codegen.library import HOST_FILES, Library
from tegula.codegen.names import identifier
from tegula.codegen.printer import Printer
from tegula.codegen.syntax import Code, call, infix, prefix, storage_type, string, tag
from tegula.cpu.costs import CACHE_LINE, may_be_long, work
from tegula.cpu.launch import MOST_WORK
from tegula.toolchain import host

SMALL_BYTES = 512
"""A buffer up to this size goes on the stack, from where the C compiler can move it to registers."""
STACK_BYTES = 16 << 10
"""What all such buffers together may take."""

_SUPPORT = Path(__file__).with_name("support")
_LIBRARY = Library(*HOST_FILES, *(_SUPPORT / name for name in ("kernel.h", "math.h", "matmul.h")))
_FLAGS = ("-std=gnu11", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math")


def source(kernel: ir.Kernel, line_directives: bool = True) -> str:
    """The C for a kernel that `lower` gave."""
    printer = _CpuPrinter(kernel, line_directives)
    printer.function()
    return _LIBRARY.text_for(printer.text()) + printer.text()


def _effort(kernel: ir.Kernel) -> int:
    """The work of a block, from which the pool tells whether other threads are worth waking."""
    statements = list(ir.walk(kernel.body))
    if any(isinstance(stmt, ir.Probe) for stmt in statements):
        return 0
    if any(isinstance(stmt, ir.While) and _may_wait(stmt) for stmt in statements):
        return MOST_WORK
    return 0 if any(isinstance(stmt, ir.Print) for stmt in statements) else min(work(kernel.body), MOST_WORK - 1)


def _may_wait(loop: ir.While) -> bool:
    """Whether it may be waiting for another block."""
    return any(
        isinstance(stmt, ir.Atomic) or any("volatile" in access.hints for access in ir.accesses(stmt))
        for stmt in ir.walk([loop])
    )


def build(source: str, draft: bool = False) -> bytes:
    """Compile for this processor. A draft takes a quarter of the time, and gives the same values more slowly."""
    flags = [
        *_FLAGS,
        *host.native_flags(),
        *(["-Og", "-DTG_DRAFT", "-DTG_LINKAGE="] if draft else ["-O2", "-fopenmp-simd"]),
    ]
    if not draft and not host.find_compiler().is_clang:
        flags.append("-fpeel-loops")  # keeps the few vectors of a reduction in registers
    if platform.machine().lower() in ("x86_64", "amd64") and host.host_cpu().vector_bytes == 64:
        flags.append("-mprefer-vector-width=512")
    return host.cached_library(source, "c", [*flags, "-lm"])


def load_products(source: str) -> None:
    """Give the process the micro-kernels that a draft of this source calls."""
    for name in re.findall(r"^TG_PRODUCT void (\w+)", source, re.MULTILINE):
        _load_product(name)


@cache
def _load_product(name: str) -> None:
    host.load_library(build("#define TG_LINKAGE\n" + _LIBRARY.text_for(name)), lasting=True)


class _CpuPrinter(Printer):
    """Prints a function that runs one block, with its tiles in the running thread's arena."""

    def __init__(self, kernel: ir.Kernel, line_directives: bool) -> None:
        super().__init__(kernel, line_directives)
        self._arena_bytes = self._stack_bytes = 0
        self._in_vector_loop = False

    def function(self) -> None:
        kernel, name = self.kernel, f"{identifier(self.kernel.name)}_kernel"
        self.names.reserve(name)
        blocks = ", ".join(f"int {self.bind(var)}" for var in kernel.block_ids)
        with self.braces(f"static void {name}(const tg_Slot* tg_args, char* tg_tiles, tg_Fault* tg_fault, {blocks})"):
            for slot, var in enumerate(ir.launch_vars(kernel)):
                declaration = self.parameter(var)
                conversion = "(void*)" if "*" in declaration else ""
                self.line(f"{declaration} = {conversion}tg_args[{slot}].as_{tag(var.dtype)};", located=False)
            if any(map(_may_spend, ir.walk(kernel.body))):
                self.line("i64 tg_spent = 0;", located=False)
            self.body()
        self.line("", located=False)
        self.line(f"const tg_Kernel tg_kernel = {{{name}, {self._arena_bytes}, {_effort(kernel)}}};", located=False)

    def declare(self, buffer: ir.Buffer, name: str) -> None:
        element, count = storage_type(buffer.dtype), max(buffer.nbytes // buffer.dtype.bytes_for(1), 1)
        if self.is_scalar(buffer):
            super().declare(buffer, name)
        elif buffer.nbytes <= SMALL_BYTES and self._stack_bytes + buffer.nbytes <= STACK_BYTES:
            self._stack_bytes += buffer.nbytes
            self.line(f"TG_ALIGNED({CACHE_LINE if buffer.nbytes >= CACHE_LINE else 16}) {element} {name}[{count}];")
        else:
            self.line(f"{element}* const {name} = ({element}*)(tg_tiles + {self._arena_bytes});")
            # An odd count of lines keeps tiles that are walked together out of each other's cache sets.
            self._arena_bytes += (-(-buffer.nbytes // CACHE_LINE) | 1) * CACHE_LINE

    def spell(self, node: ir.Expr, operands: Sequence[Code]) -> Code:
        code = super().spell(node, operands)
        if isinstance(node, ir.Load) and node.dtype is ir.BOOL and node.args and not node.hints:
            return infix(prefix("*(u8*)&", code), "!=", Code("0"))  # GCC has vectors of bytes, but not of bools
        return code

    def statement(self, stmt: ir.Stmt) -> None:
        if isinstance(stmt, ir.Probe):
            self._probe(stmt)
            return
        if self._in_vector_loop or not (isinstance(stmt, ir.For) and stmt.vectorize):
            super().statement(stmt)
            return
        if may_be_long(stmt):  # nothing may leave a loop of vectors, so its work is counted beforehand
            self.line(f"tg_spend({self.values(ir.maximum(stmt.stop, stmt.start) - stmt.start)[0]})", located=False)
        self._in_vector_loop = True
        super().statement(stmt)
        self._in_vector_loop = False

    def _probe(self, stmt: ir.Probe) -> None:
        count, codes = len(stmt.args), self.values(*stmt.args, *self.kernel.block_ids)
        slots = "".join(f"{{.as_{tag(arg.dtype)} = {code}}}, " for arg, code in zip(stmt.args, codes, strict=False))
        stops = call("tg_probe", string(stmt.event), f"(const tg_Slot[]){{{slots}{{0}}}}", str(count), *codes[count:])
        self.line(f'if ({stops}) tg_assert_failed("stopped", "", 0);')

    def start_trip(self, loop: ir.For | ir.While) -> None:
        if not self._in_vector_loop and may_be_long(loop):
            self.line(f"tg_spend({min(work(loop.body) + 1, MOST_WORK)})", located=False)

    def loop_hint(self, loop: ir.For) -> str | None:
        return "#pragma omp simd" if loop.vectorize else None


def _may_spend(stmt: ir.Stmt) -> bool:
    """Some atomics are printed as loops too."""
    return isinstance(stmt, ir.Atomic) or (isinstance(stmt, ir.For | ir.While) and may_be_long(stmt))
