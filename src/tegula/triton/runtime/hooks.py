"""Calling the hooks of `knobs.runtime`, with the arguments that Triton gives them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from tegula.triton import knobs
from tegula.triton.device import active
from tegula.triton.errors import TritonError
from tegula.triton.frontend.parameters import Constant, Kind
from tegula.triton.frontend.program import LaunchOptions

if TYPE_CHECKING:
    from tegula.triton.compiler.compiler import CompiledKernel
    from tegula.triton.runtime.jit import JITFunction
    from tegula.triton.runtime.specialization import Specialization


@contextmanager
def building(function: JITFunction, kinds: Sequence[Kind], options: LaunchOptions) -> Iterator[None]:
    """Call `jit_cache_hook` before a kernel is translated, and `jit_post_compile_hook` after."""
    before = knobs.runtime.jit_cache_hook or type(function).cache_hook
    after = knobs.runtime.jit_post_compile_hook or type(function).compiled_hook
    told = _description(function, kinds, options) if before or after else {}
    if before and before(**told):
        raise TritonError(f"jit_cache_hook asks to skip the compilation of {function.__name__}, which is not supported")
    yield
    if after:
        after(**told)


def _description(function: JITFunction, kinds: Sequence[Kind], options: LaunchOptions) -> dict[str, Any]:
    constants = {(place,): kind.value for place, kind in enumerate(kinds) if isinstance(kind, Constant)}
    spellings = ("constexpr" if isinstance(kind, Constant) else str(kind) for kind in kinds)
    signature, name = dict(zip(function.arg_names, spellings, strict=True)), function.__qualname__
    key = f"{signature} {constants} {options}"
    facts = {"key": key, "signature": signature, "constants": constants, "device": active.get_current_device()}
    return {
        "key": key,
        "repr": f"{name}[num_warps={options.num_warps}, num_stages={options.num_stages}]({signature})",
        "fn": SimpleNamespace(module=function.__module__, name=name, jit_function=function),
        "compile": {**facts, **asdict(options), "is_warmup": False},
        "is_manual_warmup": False,
        "already_compiled": False,
    }


def launch(kernel: Specialization, grid: Any, values: Sequence[Any]) -> CompiledKernel:
    """Launch, between `launch_enter_hook` and `launch_exit_hook`."""

    def get() -> dict[str, Any]:
        facts = {"name": kernel.program.kernels[0].name, "function": None, "stream": active.get_current_stream()}
        if kernel.launch_metadata is not None:
            metadata = kernel.compile(*kernel.arguments(grid, *values)).metadata
            facts |= kernel.launch_metadata(grid, metadata, dict(zip(kernel.arg_names, values, strict=True)))
        return facts

    if before := knobs.runtime.launch_enter_hook:
        before(SimpleNamespace(get=get))
    compiled = kernel.launch(grid, *values)
    if after := knobs.runtime.launch_exit_hook:
        after(SimpleNamespace(get=get))
    return compiled
