"""Printing a kernel as CUDA C++ that needs no header."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from tegula import ir
from tegula.codegen import intrinsics, memory, syntax, user_wgmma
from tegula.codegen.addresses import early_addresses
from tegula.codegen.library import GPU_FILES, PROVIDED_HEADERS, Library, identifiers
from tegula.codegen.names import identifier
from tegula.codegen.printer import Printer
from tegula.codegen.syntax import Code, Level, c_type, storage_type
from tegula.hardware.operations import Among, Queue, Unit

SUPPORT = Path(__file__).with_name("support")

_USER_TYPES = {
    ir.FLOAT16: "half_t",
    ir.BFLOAT16: "bfloat16_t",
    ir.FLOAT8_E4M3FN: "fp8_e4_t",
    ir.FLOAT8_E5M2: "fp8_e5_t",
}
"""What the user's C++ calls the narrow floats."""
_PROVIDED = re.compile(rf"^[ \t]*#[ \t]*include[ \t]*[<\"](?:{PROVIDED_HEADERS.pattern})[>\"]", re.MULTILINE)
_CONSTRAINT_TYPES = {"c": "u16", "h": "u16", "r": "u32", "l": "u64", "f": "float", "d": "double"}


def symbol(kernel: ir.Kernel) -> str:
    """The name of the `__global__` function."""
    return f"{identifier(kernel.name)}_kernel"


def cuda_source(kernel: ir.Kernel, line_directives: bool = True) -> str:
    """A translation unit for NVRTC, of a kernel in thread-level IR."""
    printer = CudaPrinter(kernel, line_directives)
    printer.function()
    definitions = [variant.definition for variant in printer.variants.values() if variant.definition]
    text = "\n\n".join([*definitions, *printer.user_code(), printer.text()])
    barriers = _library().text_for("tg_unaligned_barriers") if printer.lanes_may_part else ""
    return barriers + _library().text_for(text) + text


@cache
def _library() -> Library:
    return Library(*GPU_FILES, SUPPORT / "intrinsics.h")


@cache
def _user_library() -> Library:
    return Library(SUPPORT / "user.h")


def _lanes_may_part(kernel: ir.Kernel) -> bool:
    """Whether lanes that shuffle may have left a loop that polls memory one by one.

    ptxas lets the other lanes pass such a loop. It also takes an aligned barrier as a promise that the warp is whole,
    and then leaves the shuffles near it unguarded.
    """
    statements = list(ir.walk(kernel.body))
    loops = (s for s in statements if isinstance(s, ir.While) or (isinstance(s, ir.For) and ir.jumps(s.body)))
    swaps = (s for s in statements if isinstance(s, ir.Atomic) and (memory.atomic_type(s) is None or s.op == "cas"))
    foreign = any(isinstance(stmt, ir.Extern | ir.Asm) for stmt in statements)
    shuffles = foreign or any(isinstance(s, ir.Call) and s.operation.unit is Unit.SHUFFLE for s in statements)
    return shuffles and (any(swaps) or any(map(_polls, ir.walk(loops))))


def _polls(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.Call) and stmt.operation.hinted == "load":
        return not {"volatile", "cv"}.isdisjoint(stmt.params)
    return isinstance(stmt, ir.Atomic) or any(
        memory.qualifier(each) in ("volatile", "cv") for each in ir.accesses(stmt)
    )


class CudaPrinter(Printer):
    """Prints the `__global__` function, and notes which intrinsics it calls."""

    def __init__(self, kernel: ir.Kernel, line_directives: bool = True) -> None:
        super().__init__(kernel, line_directives)
        self.variants: dict[str, intrinsics.Variant] = {}
        self._maps = {tensor_map.var for tensor_map in kernel.tensor_maps}
        calls = (stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Call))
        products = (call for call in calls if call.operation.completes is Queue.PRODUCTS)
        self._accumulators = {total.buffer.root for call in products for total in call.pointers(call.operation.writes)}
        self.lanes_may_part = _lanes_may_part(kernel)
        self.early_addresses = early_addresses(kernel.body)
        self.external_calls: list[str] = []
        self.names.reserve(symbol(kernel), *_USER_TYPES.values())

    def function(self) -> None:
        kernel = self.kernel
        parameters = [f"const __grid_constant__ tg_tensor_map {self.bind(each.var)}" for each in kernel.tensor_maps]
        parameters += map(self.parameter, ir.launch_vars(kernel))
        bounds = f"{kernel.threads}, {kernel.min_blocks}" if kernel.min_blocks else kernel.threads
        cluster = f" __cluster_dims__({kernel.cluster}, 1, 1)" if kernel.cluster > 1 else ""
        self.line(f'extern "C" __global__ __launch_bounds__({bounds}){cluster}')
        if len(listed := ", ".join(parameters)) > 80:
            listed = ",".join(f"\n    {parameter}" for parameter in parameters)
        with self.braces(f"void {symbol(kernel)}({listed})"):
            used = ir.free_vars(kernel.body)
            places = "threadIdx.x", "blockIdx.x", "blockIdx.y", "blockIdx.z"
            for var, place in zip((kernel.thread, *kernel.block_ids), places, strict=True):
                if var in used:
                    self.define(var, place)
            self.body()

    def user_code(self) -> list[str]:
        """The user's C++, after what it and the calls of it expect CUDA's and TileLang's headers to define."""
        sources = [_PROVIDED.sub("", source) for source in self.kernel.sources]
        code = "\n".join([*sources, *self.external_calls])
        products = user_wgmma.definitions(set(identifiers(code)))
        expected = _user_library().text_for(products + code)
        return [text.strip("\n") for text in (expected, products, *sources) if text]

    def declare(self, buffer: ir.Buffer, name: str) -> None:
        if buffer.scope is ir.Scope.SHARED and buffer in self.kernel.shared_offsets:
            pointer = f"{storage_type(buffer.dtype)}*"
            self.line(f"{pointer} const {name} = ({pointer})(tg_shared + {self.kernel.shared_offsets[buffer]});")
        else:
            super().declare(buffer, name)

    def initializer(self, buffer: ir.Buffer) -> str:
        return " TG_UNSET" if buffer in self._accumulators else ""

    def spell(self, node: ir.Expr, operands: Sequence[Code]) -> Code:
        code = super().spell(node, operands)
        return Code(f"&{code}", Level.PREFIX) if node in self._maps else code

    def _if(self, stmt: ir.If, declares: bool = False) -> None:
        if (access := self.early_addresses.get(stmt)) is not None:
            dtype, var = access.buffer.dtype, ir.Var("address", ir.ADDRESS)
            (pointer,), kind = self.arguments([access.buffer.at(*access.args)]), storage_type(dtype)
            self._pointers[var] = kind
            self.line(f"{kind}* const {self.bind(var)} = tg_computed_here({pointer});")
            element = access.moved(ir.Buffer(var.name, dtype, (ir.ONE,), ir.Scope.GLOBAL, base=var), [ir.ZERO])
            stmt = replace(stmt, then=ir.substitute_in(stmt.then, {access: element}))
        super()._if(stmt, declares)

    def variant(self, stmt: ir.Call) -> intrinsics.Variant:
        apart = self.lanes_may_part and stmt.operation.together is Among.COUNTED
        return intrinsics.variant(replace(stmt, params=("apart",)) if apart else stmt)

    def call(self, stmt: ir.Call) -> None:
        variant = self.variant(stmt)
        self.variants[variant.function] = variant
        self.finish_call(syntax.call(variant.function, *self.arguments(stmt.args)), stmt.result)

    def extern(self, stmt: ir.Extern) -> None:
        arguments, types = self.arguments(stmt.args), []
        for position, arg in enumerate(stmt.args):
            if kind := _USER_TYPES.get(arg.buffer.dtype if isinstance(arg, ir.Address) else arg.dtype):
                text = arguments[position]
                arguments[position] = f"({kind}*){text}" if isinstance(arg, ir.Address) else f"{kind}::of({text})"
                types.append(kind)
        call = str(syntax.call(stmt.name, *arguments))
        if stmt.result is not None and (kind := _USER_TYPES.get(stmt.result.dtype)):
            call = f"{kind}({call}).bits"
            types.append(kind)
        elif stmt.result is not None:
            call = f"({c_type(stmt.result.dtype)}){call}"
        self.external_calls += [stmt.name, *types]
        self.finish_call(call, stmt.result)

    def asm(self, stmt: ir.Asm) -> None:
        """Each operand passes through the type that its constraint wants, keeping its bits."""
        codes = self.values(*stmt.args)
        wanted = [constraint.lstrip("=+&") for constraint in stmt.constraints]
        registers = [self.names.fresh(f"{result.name}_register") for result in stmt.results]
        for register, result, letter in zip(registers, stmt.results, wanted, strict=False):
            self.line(f"{_CONSTRAINT_TYPES.get(letter, c_type(result.dtype))} {register};")
        outputs = [f'"{mode}"({name})' for mode, name in zip(stmt.constraints, registers, strict=False)]
        given = zip(wanted[len(registers) :], stmt.args, codes, strict=True)
        inputs = [f'"{letter}"({_to_register(code, arg.dtype, letter)})' for letter, arg, code in given]
        outputs, inputs = ([operand.replace('c"(', 'h"(', 1) for operand in side] for side in (outputs, inputs))
        text = f"{syntax.string(stmt.text)} : {', '.join(outputs)} : {', '.join(inputs)}"
        self.line(f"asm({text});" if stmt.pure else f'asm volatile({text} : "memory");')
        for register, result, letter in zip(registers, stmt.results, wanted, strict=False):
            self.define(result, _from_register(register, letter, result.dtype))


def _to_register(value: Code, dtype: ir.DType, letter: str) -> str:
    if letter not in _CONSTRAINT_TYPES:
        return str(value)
    wide_float = dtype in (ir.FLOAT32, ir.FLOAT64)
    if letter in "fd":
        return str(value) if wide_float else f"tg_f{32 if letter == 'f' else 64}_of_bits({value})"
    bits = syntax.call(f"tg_bits_of_f{dtype.bits}", value) if wide_float else value
    return str(syntax.converted(_CONSTRAINT_TYPES[letter], bits))


def _from_register(register: str, letter: str, dtype: ir.DType) -> str:
    wide_float = dtype in (ir.FLOAT32, ir.FLOAT64)
    if letter in "fd":
        return register if wide_float else f"tg_bits_of_f{32 if letter == 'f' else 64}({register})"
    return f"tg_f{dtype.bits}_of_bits({register})" if wide_float else f"({c_type(dtype)}){register}"
