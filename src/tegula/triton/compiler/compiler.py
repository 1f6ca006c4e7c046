"""One specialization of a kernel: what a launch returns, and what `triton.compile` makes."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from tegula import ir, runtime
from tegula.errors import ArgumentError, CompileError
from tegula.runtime.arrays import adapt
from tegula.triton.device import GPUTarget, active
from tegula.triton.errors import as_triton_error
from tegula.triton.frontend import types
from tegula.triton.frontend.parameters import Constant, Kind
from tegula.triton.frontend.program import LaunchOptions, Traced

if TYPE_CHECKING:
    from tegula.triton.runtime.jit import JITFunction

_LAUNCH = """\
def is_current():
    try:
        return {current}
    except Exception:
        return False

def arguments(grid, {names}):
    return (*whole_grid(grid), {sources})

def launch(grid, {names}):
    if type(grid) is tuple and len(grid) == 1:
        x, = grid
        y = z = 1
    else:
        x, y, z = whole_grid(grid)
    try:
        launcher.run(x, y, z, {sources})
        return kernel
    except CompileError as error:
        failure = as_triton_error(error)
    raise failure
"""


def _whole_grid(grid: Any) -> tuple[Any, ...]:
    if not isinstance(grid, tuple | list) or not 1 <= len(grid) <= 3:
        raise ArgumentError(f"a grid must be a tuple of one to three sizes, not {grid!r}")
    return (*grid, 1, 1)[:3]


class CompiledKernel:
    """A kernel for one set of argument types and constexprs. `kernel[grid](*args)` launches it again."""

    launch: Callable[..., CompiledKernel]
    """Takes a grid and every argument in order."""
    arguments: Callable[..., tuple[Any, ...]]
    """Takes the same, and gives what `launcher` takes."""
    is_current: Callable[[], bool]
    """Whether the globals and helpers that it was built from are unchanged."""

    def __init__(self, traced: Traced, kinds: Sequence[Kind], options: LaunchOptions, target: str | None) -> None:
        self.program, self.name, self._kinds, self._options = traced.program, traced.program.name, kinds, options
        switches = runtime.Options(contract=options.enable_fp_fusion, max_registers=options.maxnreg or 0)
        self.launcher = runtime.Launcher(traced.program, switches, target)
        self._example: list[Any] = []
        namespace = {"launcher": self.launcher, "kernel": self, "whole_grid": _whole_grid}
        namespace.update(CompileError=CompileError, as_triton_error=as_triton_error)
        names = ", ".join(f"a{place}" for place in range(len(kinds)))
        text = _LAUNCH.format(
            current=traced.dependencies.test(namespace), names=names, sources=", ".join(traced.sources)
        )
        exec(builtins.compile(text, f"<launch of {self.name}>", "exec"), namespace)
        vars(self).update({name: namespace[name] for name in ("launch", "arguments", "is_current")})

    def describe_for(self, args: Sequence[Any]) -> None:
        """Make `asm` and its kin tell of the code for these arguments, without keeping the tensors alive."""
        arrays = [(arg, adapt(arg)) for arg in self.arguments((1,), *args)]
        self._example = [replace(array, owner=None, capsule=None) if array else arg for arg, array in arrays]

    def __getitem__(self, grid: Any) -> Callable[..., CompiledKernel]:
        def launch(*args: Any, stream: object = None) -> CompiledKernel:
            if stream is not None and stream != active.get_current_stream():
                raise ArgumentError("a kernel runs on the current stream: launch it under torch.cuda.stream(...)")
            if len(args) == sum(not isinstance(kind, Constant) for kind in self._kinds):
                given = iter(args)
                args = tuple(None if isinstance(kind, Constant) else next(given) for kind in self._kinds)
            return self.launch(grid, *args)

        return launch

    @property
    def binary(self) -> runtime.CompiledKernel:
        """Tegula's own record of the machine code, with the compiler's remarks."""
        try:
            return self.launcher.compiled(*self._example)[0]
        except CompileError as error:
            raise as_triton_error(error) from None

    def _init_handles(self) -> None:
        """Compile now."""
        _ = self.binary

    @property
    def asm(self) -> Mapping[str, Any]:
        """The kernel as "ttir" (Tegula's IR), "source" (CUDA C++, or C), "ptx" and "cubin"."""
        return _Stages(self)

    @property
    def n_regs(self) -> int:
        """The registers of each thread."""
        return self.binary.registers

    @property
    def n_spills(self) -> int:
        """The 32-bit words that each thread spills."""
        return self.binary.usage.spill_bytes // 4

    @property
    def metadata(self) -> SimpleNamespace:
        """The launch's options, with `name`, `target` and `shared` (in bytes)."""
        facts = {"name": self.name, "target": active.get_current_target(), "shared": self.binary.shared_bytes}
        return SimpleNamespace(**asdict(self._options), **facts)


class _Stages(Mapping[str, Any]):
    """Each stage is made when it is asked for."""

    def __init__(self, kernel: CompiledKernel) -> None:
        self._stages: dict[str, Callable[[], Any]] = {
            "ttir": partial(_ir_text, kernel.program),
            "source": lambda: kernel.binary.source,
            "ptx": lambda: kernel.binary.ptx,
            "cubin": lambda: kernel.binary.gpu_code.cubin,
        }

    def __getitem__(self, stage: str) -> Any:
        return self._stages[stage]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)


def _ir_text(program: ir.Program) -> str:
    """The IR, under a heading in the form of Triton 1.x."""
    kinds = [(types.short_name(types.OF_IR[param.dtype]), param) for param in program.params[3:]]
    params = ", ".join(f"{kind}{'*' * isinstance(param, ir.Buffer)} {param.name} " for kind, param in kinds)
    return f"def void {program.name}({params})\n{ir.program_text(program)}"


@dataclass
class ASTSource:
    """A kernel with a type such as "*fp16" or "i32" for each parameter, and values for its constexprs."""

    fn: JITFunction
    signature: Mapping[str, str]
    constexprs: Mapping[Any, Any] | None = None
    attrs: object = None
    """Ignored: alignment is checked at launch."""

    def kinds(self) -> tuple[Kind, ...]:
        """The kind of each of the kernel's arguments."""
        constants, kinds = self.constexprs or {}, list[Kind]()
        for param in self.fn.params:
            spelling = self.signature.get(param.name, "constexpr")
            if given := [constants[key] for key in (param.name, (param.num,), param.num) if key in constants]:
                kinds.append(Constant.of(given[0]))
            elif spelling != "constexpr":
                kinds.append(types.str_to_ty(spelling.partition(":")[0]))
            elif param.has_default:
                kinds.append(Constant.of(param.default))
            else:
                raise ArgumentError(f"the signature gives neither a type nor a value for `{param.name}`")
        return tuple(kinds)


def compile(
    src: ASTSource, target: GPUTarget | None = None, options: Mapping[str, Any] | None = None
) -> CompiledKernel:
    """Compile a kernel for a signature. This needs no GPU."""
    if target is not None and target.backend not in ("cuda", "cpu"):
        raise ValueError(f"Tegula has no back end for {target.backend!r}")
    name = None if target is None else "cpu" if target.backend == "cpu" else f"cuda:sm_{target.arch}"
    kernel = src.fn.build(src.kinds(), options or {}, name)
    kernel._init_handles()
    return kernel
