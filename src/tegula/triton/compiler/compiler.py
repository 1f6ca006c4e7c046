"""What a launch returns, and what `triton.compile` makes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from tegula import ir, runtime
from tegula.errors import ArgumentError
from tegula.toolchain import store
from tegula.toolchain.sass import disassemble
from tegula.triton import knobs
from tegula.triton.device import GPUTarget, active
from tegula.triton.dialect import TRITON_1, Dialect
from tegula.triton.frontend import types
from tegula.triton.frontend.parameters import Constant, Descriptor, Kind
from tegula.triton.frontend.program import LaunchOptions
from tegula.triton.runtime import hooks

if TYPE_CHECKING:
    from tegula.triton.runtime.jit import JITFunction
    from tegula.triton.runtime.specialization import Specialization


def _knob(name: str) -> Any:
    return property(lambda _: getattr(knobs.runtime, name), lambda _, hook: setattr(knobs.runtime, name, hook))


class _WithHooks(type):
    """Older releases of Triton keep the launch hooks in the class."""

    launch_enter_hook, launch_exit_hook = _knob("launch_enter_hook"), _knob("launch_exit_hook")


class CompiledKernel(metaclass=_WithHooks):
    """The machine code of a launch. `kernel[grid](*args)` launches it again, with the same constexprs."""

    def __init__(self, specialization: Specialization, binary: runtime.CompiledKernel | None) -> None:
        self._specialization, self._binary = specialization, binary
        self.launcher, self.program = specialization.launcher, specialization.program
        self.name, self.dialect = self.program.kernels[0].name, specialization.dialect

    def __getitem__(self, grid: Any) -> Callable[..., CompiledKernel]:
        are_constant = self._specialization.are_constant

        def launch(*args: Any, stream: object = None) -> CompiledKernel:
            if stream is not None and stream != active.get_current_stream():
                raise ArgumentError("a kernel runs on the current stream: launch it under torch.cuda.stream(...)")
            if len(args) == are_constant.count(False):
                given = iter(args)
                args = tuple(None if is_constant else next(given) for is_constant in are_constant)
            if knobs.runtime.watches_launches:
                return hooks.launch(self._specialization, grid, args)
            return self._specialization.launch(grid, *args)

        return launch

    @property
    def binary(self) -> runtime.CompiledKernel:
        """Tegula's own record of the machine code, with the compiler's remarks."""
        return self._binary or self._specialization.compile().binary

    def _init_handles(self) -> None:
        """Triton's tutorials call this before they read `n_regs`. Nothing is left to do by then."""

    @property
    def asm(self) -> Mapping[str, Any]:
        """The kernel as "ttir" (Tegula's IR), "source" (CUDA C++, or C), "ptx", "cubin" and, unlisted, "sass"."""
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
        return SimpleNamespace(**asdict(self._specialization.options), **facts)


class _Stages(Mapping[str, Any]):
    """Each stage is made when it is asked for."""

    def __init__(self, kernel: CompiledKernel) -> None:
        self._kernel = kernel
        self._stages: dict[str, Callable[[], Any]] = {
            "ttir": partial(_ir_text, kernel.program, kernel.dialect),
            "source": lambda: kernel.binary.source,
            "ptx": lambda: kernel.binary.ptx,
            "cubin": lambda: kernel.binary.gpu_code.cubin,
        }

    def __getitem__(self, stage: str) -> Any:
        return disassemble(self._kernel.binary.gpu_code.cubin) if stage == "sass" else self._stages[stage]()

    def __contains__(self, stage: object) -> bool:
        return stage in self._stages

    def __iter__(self) -> Iterator[str]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)


def _ir_text(program: ir.Program, dialect: Dialect) -> str:
    """The IR. Programs for Triton 1.x read the parameters' types from a heading in that release's form."""
    if dialect is not TRITON_1:
        return ir.program_text(program)
    kinds = [(types.short_name(types.OF_IR[param.dtype]), param) for param in program.params[3:]]
    params = ", ".join(f"{kind}{'*' * isinstance(param, ir.Buffer)} {param.name} " for kind, param in kinds)
    return f"def void {program.name}({params})\n{ir.program_text(program)}"


@dataclass
class ASTSource:
    """A kernel, its constexprs, and types such as "*fp16", "i32" or "tensordesc<fp16[64, 64]>" for the rest."""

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
                kinds.append(_kind(spelling))
            elif param.has_default:
                kinds.append(Constant.of(param.default))
            else:
                raise ArgumentError(f"the signature gives neither a type nor a value for `{param.name}`")
        return tuple(kinds)


def _kind(spelling: str) -> Kind:
    if described := re.fullmatch(r"tensordesc<(\w+)\[([\d, ]+)\]>", spelling):
        block = tuple(map(int, described[2].split(",")))
        return Descriptor(types.pointer_type(types.str_to_ty(described[1])), block, "zero")
    return types.str_to_ty(spelling.partition(":")[0])


def triton_key() -> str:
    """What tells this compiler from the real Triton and from other releases of Tegula, in other tools' caches."""
    return f"tegula-{store.source_digest()}"


@dataclass(frozen=True)
class Backend:
    """What other tools ask of the compiler for a target."""

    target: GPUTarget

    def hash(self) -> str:
        return f"{self.target.backend}-{self.target.arch}"

    def parse_options(self, options: Mapping[str, Any]) -> LaunchOptions:
        """The options of a launch, with their defaults. Other keys are passed over."""
        return LaunchOptions(**{name: value for name, value in options.items() if hasattr(LaunchOptions, name)})


make_backend = Backend


def max_shared_mem(device: int | None) -> int:
    """The bytes of shared memory that a block may have."""
    return active.get_device_properties(device)["max_shared_mem"]


def compile(
    src: ASTSource, target: GPUTarget | None = None, options: Mapping[str, Any] | None = None
) -> CompiledKernel:
    """Compile a kernel for a signature. This needs no GPU."""
    if not isinstance(src, ASTSource):
        raise TypeError("Tegula cannot compile a file of Triton's IR: give triton.compile an ASTSource")
    if target is not None and target.backend not in ("cuda", "cpu"):
        raise ValueError(f"Tegula has no back end for {target.backend!r}")
    name = None if target is None else "cpu" if target.backend == "cpu" else f"cuda:sm_{target.arch}"
    return src.fn.build(src.kinds(), options or {}, name).compile()
