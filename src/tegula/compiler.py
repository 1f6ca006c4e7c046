"""From a program to machine code: the order of the steps for each target.

Back ends are imported where they are used, since a process that finds its kernels in the cache needs none of them.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

from tegula import ir
from tegula.assumptions import Guard, Remark, Witness
from tegula.environment import dump_folder
from tegula.errors import CompileError, InternalError, Loc, ResourceError
from tegula.hardware.devices import Gpu, Kind, Target
from tegula.passes.context import Context, Options
from tegula.pipeline import TILES, Dump
from tegula.toolchain import host, nvrtc

_T = TypeVar("_T")
_DRAFT = ("-DTG_DRAFT",)


@dataclass(frozen=True, eq=False)
class CompiledKernel:
    """A kernel's machine code, what its launch needs, and what the compiler has to say about it."""

    name: str
    runs_on: Kind
    """A kernel with thread-level code runs on the emulator even where the target is the CPU."""
    source: str
    """CUDA C++, or C for the CPU."""
    binary: bytes
    """A cubin, or a shared object for the CPU and the emulator."""
    symbol: str
    grid: tuple[ir.Expr, ...]
    threads: int
    cluster: int
    cooperative: bool
    shared_bytes: int
    tensor_maps: tuple[ir.TensorMap, ...]
    arguments: tuple[ir.Var, ...]
    remarks: tuple[Remark, ...]
    arch: str = ""
    """With `flags`, how NVRTC compiles the source. Empty if that is C."""
    flags: tuple[str, ...] = ()
    assembled: nvrtc.Output | None = None
    hooked: tuple[str, int, str] | None = None
    """With a hook on the source: the text and the capability that it was given, and the text that it gave."""

    @property
    def is_draft(self) -> bool:
        """Whether the C compiler has yet to optimize it."""
        return self.runs_on == "cpu" and self.flags == _DRAFT

    @cached_property
    def gpu_code(self) -> nvrtc.Output:
        """What NVRTC makes of the source. For a kernel on the emulator it is compiled when first asked for."""
        if not self.arch:
            return nvrtc.Output(b"", "", nvrtc.Usage())
        return self.assembled or nvrtc.compile_cuda(self.source, self.arch, self.flags)

    @property
    def ptx(self) -> str:
        return self.gpu_code.ptx

    @property
    def usage(self) -> nvrtc.Usage:
        """Registers, spills and ptxas's performance warnings."""
        return self.gpu_code.usage

    @property
    def registers(self) -> int:
        return self.usage.registers


@dataclass(frozen=True, eq=False)
class Variant:
    """A program's kernels, compiled for the launches that give these answers to these guards."""

    guards: Mapping[Guard, bool]
    kernels: tuple[CompiledKernel, ...]

    def serves(self, witness: Witness | None) -> bool:
        """Whether it is right for a launch or, without one, is the variant that hopes for the best."""
        return all((witness is None or witness.satisfies(guard)) == answer for guard, answer in self.guards.items())


@dataclass(frozen=True, eq=False)
class Translation:
    """A kernel at each step of its way to source text."""

    written: ir.Kernel
    planned: ir.Kernel
    """Its tile ops after the passes and, for a GPU, with their layouts, schedule, memory plan and barriers."""
    lowered: ir.Kernel
    gpu: Gpu | None
    """None for the CPU back end."""
    context: Context

    @cached_property
    def source(self) -> str:
        """CUDA C++ as the user's hook leaves it, or C for the CPU."""
        hook = self.context.options.hook
        return hook.rewrite(self.generated, self.gpu.capability) if hook and self.gpu else self.generated

    @cached_property
    def generated(self) -> str:
        """The same, before any hook."""
        if self.gpu is None:
            from tegula import cpu

            return self.context.record("print", lambda: cpu.source(self.lowered), str, "c")
        from tegula.codegen.cuda import cuda_source

        return self.context.record("print", lambda: cuda_source(self.lowered), str, "cu")

    @property
    def keeps_own_schedule(self) -> bool:
        return any(remark.code == "own-schedule" for remark in self.context.remarks)

    @property
    def flags(self) -> tuple[str, ...]:
        """For NVRTC."""
        return _nvrtc_flags(self.lowered, self.gpu, self.context.options) if self.gpu else ()

    @cached_property
    def assembled(self) -> nvrtc.Output:
        return self.assemble()

    def assemble(self, source: str | None = None, flags: tuple[str, ...] = ()) -> nvrtc.Output:
        """Run NVRTC on the source or on an annotated copy of it, and remark on what ptxas warns of."""
        assert self.gpu is not None
        with _blaming(self.lowered, self.source != self.generated):
            work = partial(nvrtc.compile_cuda, source or self.source, self.gpu.arch, self.flags + flags)
            output = self.context.record("nvrtc", work, lambda output: f"// {output.usage}\n{output.ptx}", "ptx")
        _remark_on_usage(output.usage, self.lowered.loc, self.context)
        return output


def host_vars(program: ir.Program) -> list[ir.Var]:
    """Every variable that a launch binds, in an order that is the same in every process."""
    found = {ir.MULTIPROCESSORS: None}
    for param in (*program.params, *program.allocated):
        parts = [param] if isinstance(param, ir.Var) else [param.base, *param.shape, *param.strides]
        nodes = ir.nodes(*(part for part in parts if part is not None))
        found.update((node, None) for node in nodes if isinstance(node, ir.Var))
    return list(found)


def compile_program(program: ir.Program, target: Target, options: Options, witness: Witness | None = None) -> Variant:
    """Compile for one launch or, without a witness, for the launches that allow every fast path."""
    translations = translate(program, target, options, witness, consult_ptxas=target.kind == "cuda")
    kernels = _for_the_user(lambda: tuple(_compile(translation, target) for translation in translations))
    return Variant({guard: answer for each in translations for guard, answer in each.context.guards.items()}, kernels)


def source(program: ir.Program, target: str, options: Options | None = None) -> str:
    """The program as CUDA C++, or as C for the target "cpu". This needs no compiler and no GPU."""
    kernels = translate(program, Target.parse(target), options or Options())
    return _for_the_user(lambda: "\n".join(kernel.source for kernel in kernels))


def translate(
    program: ir.Program, target: Target, options: Options, witness: Witness | None = None, consult_ptxas: bool = False
) -> list[Translation]:
    """The steps of `compile_program` up to source text. They need another compiler only to `consult_ptxas`."""
    contexts = _contexts(program, options, witness)
    best = (_best(kernel, target, context, consult_ptxas) for kernel, context in contexts)
    return _for_the_user(lambda: list(map(_with_another_block, best) if consult_ptxas else best))


def _contexts(program: ir.Program, options: Options, witness: Witness | None) -> list[tuple[ir.Kernel, Context]]:
    if os.environ.get("TEGULA_VERIFY") == "1":
        options = replace(options, verify=True)
    known = frozenset(host_vars(program))
    new_context, folder = partial(Context, options, known, program.unspecialized, witness), dump_folder()
    return [(kernel, new_context(dump=Dump(folder, kernel.name) if folder else None)) for kernel in program.kernels]


def _for_the_user(work: Callable[[], _T]) -> _T:
    """A mistake in a kernel is the user's to see, and the compiler's frames are not."""
    try:
        return work()
    except CompileError as error:
        if os.environ.get("TEGULA_DEBUG") == "1":
            raise
        raise error.with_traceback(None) from error.__cause__


def _best(written: ir.Kernel, target: Target, context: Context, consult_ptxas: bool) -> Translation:
    """The translation with the best schedule that ptxas can compile well, and with remarks on the candidates."""
    best = _translate(written, target, context)
    if not (candidates := context.candidates):
        return best
    from tegula.cuda.schedule.verdicts import most_promising, verdicts

    tried: dict[int, Translation] = {}
    usages: dict[int, nvrtc.Usage] = {}
    place = next(place for place, candidate in enumerate(candidates) if candidate.chosen)
    while consult_ptxas and not context.options.schedule and place not in tried:
        if tried:
            options = replace(context.options, schedule=place + 1)
            best = _translate(written, target, replace(context, options=options, guards={}, remarks=[]))
        tried[place], usages[place] = best, best.assembled.usage
        place = most_promising(candidates, usages)
    best = tried.get(place, best)
    for code, text in verdicts(best.context.candidates or candidates, usages):
        best.context.remark(code, text, written.loc)
    return best


def _with_another_block(translation: Translation) -> Translation:
    """ptxas does not aim for a count of resident blocks unless it is told one."""
    from tegula.cuda.schedule.verdicts import blocks_within_reach

    kernel, gpu, context = translation.lowered, translation.gpu, translation.context
    if gpu is None or context.options.max_registers > 0:
        return translation
    if not (blocks := blocks_within_reach(kernel, translation.assembled.usage, gpu)):
        return translation
    own = replace(context, remarks=list(context.remarks))
    tighter = replace(translation, lowered=replace(kernel, min_blocks=blocks), context=own)
    try:
        usage = tighter.assembled.usage
    except ResourceError:
        return translation
    return translation if usage.spill_bytes or usage.serialized_wgmma else tighter


def _as_written(kernel: ir.Kernel) -> ir.Kernel:
    """So that what the front end made is verified and dumped too."""
    return kernel


def _translate(written: ir.Kernel, target: Target, context: Context) -> Translation:
    from tegula import passes
    from tegula.passes.subnormals import flush_subnormals

    kernel = passes.optimize(context.run(TILES, [_as_written], written), context, all_regions=target.kind == "cpu")
    if context.options.flush_subnormals and target.kind != "cuda":
        kernel = context.run(TILES, [flush_subnormals], kernel)
    probes = [stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Probe)]
    if target.kind == "cpu":
        from tegula import cpu

        if not cpu.needs_threads(kernel):
            if context.options.fit_gpu and not probes and not cpu.surely_fits(kernel, target.model):
                _check_fit(written, target.model, replace(context, guards={}, remarks=[], dump=None))
            return Translation(written, kernel, cpu.lower(kernel, host.host_cpu(), context), None, context)
        context.remark(
            "emulated", "the kernel has thread-level code, so it runs on the GPU emulator", kernel.loc, missed=True
        )
    if probes:
        raise _not_debuggable(probes, target)
    from tegula import cuda

    gpu = target.model
    kernel = cuda.plan(kernel, gpu, context)
    return Translation(written, kernel, cuda.finish(kernel, gpu, context), gpu, context)


def _not_debuggable(probes: list[ir.Probe], target: Target) -> CompileError:
    loc = next((probe for probe in probes if json.loads(probe.event)["kind"] == "stop"), probes[0]).loc
    if target.kind == "cpu":
        return CompileError(
            "a debugger cannot step through a kernel that has thread-level code", loc, "print its values"
        )
    return CompileError(f"a kernel cannot stop in a debugger on the target {target.kind}", loc, "use the target cpu")


def _check_fit(written: ir.Kernel, gpu: Gpu, context: Context) -> None:
    from tegula import cuda, passes

    cuda.plan(passes.optimize(written, context), gpu, context)


def _compile(translation: Translation, target: Target) -> CompiledKernel:
    kernel, gpu, context = translation.lowered, translation.gpu, translation.context
    text, symbol, assembled = translation.source, "", None
    runs_on: Kind
    hooked = _hooked(translation, target)
    with _blaming(kernel):
        if gpu is None:
            from tegula import cpu

            runs_on, binary = "cpu", cpu.build(text, context.options.draft)
        elif target.kind == "cuda":
            from tegula.codegen import cuda

            assembled = translation.assembled
            runs_on, binary, symbol = "cuda", assembled.cubin, cuda.symbol(kernel)
        else:
            from tegula import emulator

            runs_on, binary = "emulator", emulator.build(kernel, checked=target.kind == "emulator")
    return CompiledKernel(
        name=kernel.name,
        runs_on=runs_on,
        source=text,
        binary=binary,
        symbol=symbol,
        grid=kernel.grid,
        threads=kernel.threads,
        cluster=kernel.cluster,
        cooperative=kernel.cooperative,
        shared_bytes=kernel.shared_bytes,
        tensor_maps=kernel.tensor_maps,
        arguments=tuple(ir.launch_vars(kernel)),
        remarks=tuple(context.remarks),
        arch=gpu.arch if gpu else "",
        flags=_DRAFT if gpu is None and context.options.draft else translation.flags,
        assembled=assembled,
        hooked=hooked,
    )


def _hooked(translation: Translation, target: Target) -> tuple[str, int, str] | None:
    """Only a GPU runs the text that a hook gives, so elsewhere the hook may change comments and no more."""
    if (hook := translation.context.options.hook) is None:
        return None
    if translation.gpu is None:
        context = replace(translation.context, guards={}, remarks=[], dump=None)
        translation = _translate(translation.written, Target("emulator"), context)
    assert translation.gpu is not None
    before, after = translation.generated, translation.source
    if target.kind != "cuda" and _tokens(before) != _tokens(after):
        message = f"the hook of {hook.name} changes the CUDA C++ of {translation.written.name}, which needs a GPU"
        raise CompileError(message, translation.written.loc)
    return before, translation.gpu.capability, after


def _tokens(source: str) -> list[str]:
    pieces = re.findall(r'//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\\n])*"|\w+|\S', source)
    return [piece for piece in pieces if not piece.startswith(("//", "/*"))]


def _nvrtc_flags(kernel: ir.Kernel, gpu: Gpu, options: Options) -> tuple[str, ...]:
    flags = ("--fmad=false",) * (not options.contract) + ("--ftz=true",) * options.flush_subnormals
    # Warps that trade registers among themselves would wait for ever under a lower cap than they planned for.
    trading = (isinstance(s, ir.Call) and s.operation.needs == "register_trading" for s in ir.walk(kernel.body))
    if options.max_registers <= 0 or any(trading):
        return flags
    room = gpu.registers_for(kernel.threads)
    return *flags, f"--maxrregcount={min(options.max_registers, room)}", "--ptxas-options=--override-directive-values"


def _remark_on_usage(usage: nvrtc.Usage, loc: Loc, context: Context) -> None:
    if usage.spill_bytes:
        text = f"each thread spills {usage.spill_bytes} bytes of registers; use smaller tiles or more threads"
        context.remark("spills", text, loc, missed=True)
    if usage.serialized_wgmma:
        context.remark(
            "serialized", f"ptxas serialized the wgmma instructions {usage.serialized_wgmma}", loc, missed=True
        )
    if usage.ignored_setmaxnreg:
        context.remark("trade-ignored", f"ptxas ignored setmaxnreg: {usage.ignored_setmaxnreg}", loc, missed=True)


@contextmanager
def _blaming(kernel: ir.Kernel, rewritten: bool = False) -> Iterator[None]:
    try:
        yield
    except host.BuildFailure as failure:
        if rewritten:
            message = f"the C++ of {kernel.name} does not compile as the hook left it:\n{failure.log.strip()}"
            raise CompileError(message, kernel.loc) from None
        raise _rejection(kernel, failure.log) from None


def _rejection(kernel: ir.Kernel, log: str) -> Exception:
    """Only a lack of registers, or text of the user's own, gets code rejected without a fault of Tegula's."""
    if "Insufficient registers" in log or "Register allocation failed" in log:
        hint = "use smaller tiles or fewer threads, and no cap on registers"
        return ResourceError(f"ptxas cannot fit {kernel.name} in the registers that its threads have", kernel.loc, hint)
    foreign = [stmt.loc for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Extern | ir.Asm)]
    if foreign or kernel.sources:
        loc = foreign[0] if len(set(foreign)) == 1 else kernel.loc
        return CompileError(f"the C++ or PTX in {kernel.name} does not compile:\n{log.strip()}", loc)
    return InternalError(f"the code generated for {kernel.name} ({kernel.loc}) does not compile:\n{log}")
