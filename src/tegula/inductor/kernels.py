"""Compiling and launching Inductor's kernels.

Inductor's own launchers assume Triton's threads, grid and arguments, and Tegula's schedules change all three. So each
config becomes a `Launcher`. A worker compiles it for the launch that allows every fast path, leaves the machine code in
Tegula's cache, and sends the program back. What Inductor declares about alignment is left to the launcher's guards.
"""

from __future__ import annotations

import functools
import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from tegula import triton
from tegula.dropin.advice import around
from tegula.errors import CompileError, ToolchainError
from tegula.inductor.grids import grid_ranges, with_grid
from tegula.inductor.tiles import pointwise_shapes, reduction_shapes
from tegula.ir import pickling
from tegula.runtime import Launcher, placement, streams
from tegula.triton.compiler.compiler import ASTSource, triton_key
from tegula.triton.errors import as_triton_error
from tegula.triton.frontend.types import constexpr

_HEURISTICS = "torch._inductor.runtime.triton_heuristics"
_LAUNCH = """\
def launcher({parameters}stream):
    if {is_on_another_stream}:
        return _tegula_switch(stream, {parameters})
{grid_prefix}    _tegula_launcher.run({arguments})
"""


@dataclass
class Kernel:
    """One config of a kernel, compiled. Inductor reads `hash` and `n_regs`."""

    launcher: Launcher
    arg_names: list[str]
    constexprs: list[int]
    sources: Sequence[str]
    """Python for each of the launcher's arguments after the grid, where the kernel's n-th is `a{n}`."""
    hash: str
    n_regs: int | None
    n_spills: int
    shared: int

    def __getstate__(self) -> dict[str, Any]:
        launcher = self.launcher
        return {**vars(self), "launcher": pickling.dumps((launcher.program, launcher.options, launcher.target))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, launcher=Launcher(*pickling.loads(state["launcher"])))


@dataclass
class Result:
    """In place of Inductor's `CompileResult`."""

    kernel: Kernel
    config: Any
    compile_meta: dict[str, Any]
    inductor_meta: dict[str, Any]

    def make_launcher(self) -> Callable[..., None]:
        """A function of the arguments that are not constexprs, and of the stream."""
        heuristics, kernel = sys.modules[_HEURISTICS], self.kernel
        values, parameters, _ = heuristics.CompileResult._get_arg_lists(self, kernel.arg_names, kernel.constexprs)
        grid = heuristics.GridExpr.from_meta(self.inductor_meta, self.config)
        arguments = [re.sub(r"^a(\d+)", lambda place: values[int(place[1])], source) for source in kernel.sources]
        kernel.launcher.has_one_form = True
        scope: dict[str, Any] = {"_tegula_launcher": kernel.launcher, "math": math, "torch": torch}
        is_on_another_stream = "False"
        if self.compile_meta["device_type"] == "cuda":
            index = self.compile_meta["device"] or 0
            is_on_another_stream = f"stream != _tegula_stream({index})"
            scope.update(_tegula_stream=streams.torch_getter(), _tegula_switch=functools.partial(_switch, scope, index))
        text = _LAUNCH.format(
            parameters="".join(f"{name}, " for name in parameters),
            is_on_another_stream=is_on_another_stream,
            grid_prefix="".join(f"    {line}\n" for line in grid.prefix),
            arguments=", ".join(map(str, [grid.x_grid, grid.y_grid, grid.z_grid, *arguments])),
        )
        exec(compile(text, f"<launch of {kernel.launcher.program.name}>", "exec"), scope)
        launch: Callable[..., None] = scope["launcher"]
        vars(launch).update(n_regs=kernel.n_regs, n_spills=kernel.n_spills, shared=kernel.shared)
        vars(launch).update(config=self.config, cache_hash=kernel.hash, store_cubin=False)
        return launch


def _switch(scope: dict[str, Any], index: int, handle: int, *args: Any) -> None:
    stream = torch.cuda.ExternalStream(handle, index) if handle else torch.cuda.default_stream(index)
    with torch.cuda.stream(stream):
        scope["launcher"](*args, handle)


def _target(device: str) -> str:
    if device == "cpu":
        named = placement.named_target(None)
        return "emulator" if named and named.kind == "emulator" else "cpu"
    if device != "cuda":
        raise ToolchainError(f"Tegula has no back end for {device!r}")
    return "cuda"


def _compile(self: Any, cfg: Any) -> Result:
    """As a method of Inductor's autotuner."""
    if self.inductor_meta.get("store_cubin"):
        raise ToolchainError(
            "AOTInductor and cpp_wrapper launch Triton's binaries from C++, which cannot launch Tegula's:"
            " use torch.compile without cpp_wrapper"
        )
    function, meta = self.fn, self._create_compile_meta(cfg)
    kinds = ASTSource(function, meta["signature"], meta["constants"]).kinds()
    built = function.build(kinds, self._create_compile_options(cfg, meta), _target(meta["device_type"]))
    grid = sys.modules[_HEURISTICS].GridExpr.from_meta(self.inductor_meta, cfg)
    program = with_grid(built.program, grid_ranges(grid, function.src, meta["signature"]))
    launcher = Launcher(program, built.launcher.options, built.launcher.target)
    try:
        (binary,) = launcher.compiled()
    except CompileError as error:
        raise as_triton_error(error) from None
    registers, spilled = (binary.registers, binary.usage.spill_bytes) if binary.runs_on == "cuda" else (None, 0)
    usage = registers, spilled // 4, binary.shared_bytes
    kernel = Kernel(launcher, function.arg_names, function.constexprs, built.sources, triton_key(), *usage)
    return Result(kernel, cfg, meta, self.inductor_meta)


def _outline(function: triton.JITFunction) -> SimpleNamespace:
    """What Inductor keeps of a kernel that a worker has compiled. It loads the rest if it tries another config."""
    kept = {name: getattr(function, name) for name in ("__name__", "arg_names", "constexprs", "cache_key", "src")}
    return SimpleNamespace(**kept, fn=None, __globals__=None, used_global_vals=None, repr=lambda _: function.__name__)


def _run_and_settle(run: Callable[..., Any], tuner: Any, *args: Any, stream: int, **kwargs: Any) -> Any:
    """Once a config has been chosen, later launches skip the questions that led to it."""
    result = run(tuner, *args, stream=stream, **kwargs)
    is_watched = tuner.triton_interpret or tuner.dump_launch_params or tuner.dump_launch_tensors
    if kwargs or is_watched or type(tuner).__name__ != "CachingAutotuner":
        return result
    chosen, profiler, modes = tuner.launchers, torch.autograd.profiler, torch._C._len_torch_dispatch_stack
    (launch,) = chosen

    def settled(self: Any, *args: Any, stream: int, **kwargs: Any) -> Any:
        if self.launchers is not chosen:  # a later graph has the same kernel, and Inductor chooses afresh
            vars(self).pop("run", None)
            return self.run(*args, stream=stream, **kwargs)
        if kwargs or profiler._is_profiler_enabled or modes():
            return run(self, *args, stream=stream, **kwargs)
        return launch(*args, stream)

    tuner.run = MethodType(settled, tuner)
    return result


def adapt_autotuner(module: ModuleType) -> None:
    """Have Inductor's autotuner compile with Tegula."""
    module.CachingAutotuner._precompile_config = _compile

    @around(module, "cached_autotune")
    def with_shapes(decorate: Callable[..., Any], size_hints: Any, configs: Any, *args: Any, **kwargs: Any) -> Any:
        kind, types = kwargs.get("heuristic_type"), kwargs.get("triton_meta", {}).get("signature", {}).values()
        is_narrow = size_hints and not {"*bf16", "*fp16"}.isdisjoint(types)
        if is_narrow and kind is module.HeuristicType.POINTWISE:
            configs = pointwise_shapes(size_hints, configs, (kwargs.get("inductor_meta") or {}).get("num_load", 0))
        elif is_narrow and kind is module.HeuristicType.REDUCTION:
            configs = reduction_shapes(size_hints, configs)
        return decorate(size_hints, configs, *args, **kwargs)

    if not hasattr(module.CachingAutotuner, "_build_fast_launcher"):  # later releases have a short way of their own
        around(module.CachingAutotuner, "run")(_run_and_settle)

    @around(module.CachingAutotuner, "prepare_for_pickle")
    def with_outline(prepare: Callable[[Any], Any], tuner: Any) -> Any:
        tuner.fn = _outline(tuner.fn)
        return prepare(tuner)


def adapt_helpers(module: ModuleType) -> None:
    """Launches follow their tensors, so there is no driver to choose."""
    vars(module).update(set_driver_to_cpu=_nothing, set_driver_to_gpu=_nothing)
    for name, function in list(vars(module).items()):
        if "__triton_builtin__" in getattr(function, "__dict__", ()):
            setattr(module, name, _taking_constexprs(function))


def _nothing() -> None:
    pass


def _taking_constexprs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Triton hands compile-time values to its builtins as `tl.constexpr`, and Tegula as they are."""

    def builtin(*args: Any) -> Any:
        return function(*[arg if isinstance(arg, triton.language.tensor) else constexpr(arg) for arg in args])

    return builtin
