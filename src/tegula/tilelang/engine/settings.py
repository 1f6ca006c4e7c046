"""Turning `out_idx`, `pass_configs` and `compile_flags` into a program and the compiler's options."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tegula import ir
from tegula.passes.context import Options
from tegula.tilelang.engine.callback import source_hook
from tegula.tilelang.frontend.buffers import Buffer
from tegula.tilelang.frontend.functions import PrimFunc
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.transform import PassConfigKey as Key


def output_places(func: PrimFunc, out_idx: Any) -> list[int]:
    """The places in `func.params` of the tensors that a call allocates and returns."""
    passed, count = len(func.program.params), len(func.params)
    places = [] if out_idx is None else list(out_idx) if isinstance(out_idx, Sequence) else [out_idx]
    if places and func.program.results:
        raise KernelError(
            "out_idx conflicts with the tensors that the function returns", "drop out_idx", func.program.loc
        )
    for place in places:
        if not -count <= place < count or not isinstance(func.params[place], Buffer):
            message = f"out_idx={out_idx} must name tensors among the {count} parameters of {func.program.name}"
            raise KernelError(message, loc=func.program.loc)
    return [place % count for place in places] or list(range(passed, count))


def _with_outputs(program: ir.Program, places: list[int]) -> ir.Program:
    outputs = tuple(param for place in places if isinstance(param := program.params[place], ir.Buffer))
    params = tuple(param for param in program.params if param not in outputs)
    given = {var for param in params for var in param.vars}
    for output in outputs:
        for var in {var for size in output.shape for var in size.vars} - given:
            message = f"the output {output.name} cannot be allocated, since no input gives `{var.name}` a value"
            raise KernelError(message, "pass it as an argument, not through out_idx", program.loc)
    return replace(program, params=params, allocated=program.allocated + outputs, results=outputs)


def _approximate(node: ir.Expr) -> ir.Expr:
    """Fast math. `T.ieee_fdiv` and its kin stay exact: they mark their result by an unfused product with one."""
    match node:
        case ir.Apply("mul_rn", (ir.Apply("fast_div" | "fast_sqrt" as op, operands), ir.Const(1.0))):
            return ir.apply(op.removeprefix("fast_"), *operands)
    if isinstance(node, ir.Apply) and node.dtype is ir.FLOAT32 and f"fast_{node.op}" in ir.OPERATORS:
        return ir.apply(f"fast_{node.op}", *node.args)
    return node


def _unsynchronized(body: ir.Block) -> ir.Block:
    """The body with its shared buffers left to the program's own barriers."""
    managed: dict[ir.Buffer, ir.Buffer] = {}
    for buffer in ir.buffers(body):
        if buffer.scope is ir.Scope.SHARED:
            managed[buffer] = replace(buffer, managed=True, origin=buffer.origin and managed[buffer.origin])
    return ir.replace_buffers(body, managed)


def _words(flags: Any) -> list[str]:
    return [word for flag in ([flags] if isinstance(flags, str) else flags or ()) for word in shlex.split(flag)]


def _definitions(flags: list[str]) -> tuple[str, ...]:
    pairs = (flag[2:].partition("=") for flag in flags if flag.startswith("-D"))
    return tuple(f"#define {name} {value if equals else 1}\n" for name, equals, value in pairs)


def configure(
    func: PrimFunc, out_idx: Any, pass_configs: Mapping[Any, Any] | None, compile_flags: Any
) -> tuple[ir.Program, Options]:
    """Settings for TVM's own passes, and flags that only steer nvcc, cannot change a result and are passed over."""
    if not isinstance(func, PrimFunc):
        raise KernelError(f"expected a function marked @T.prim_func, not a {type(func).__name__}")
    given = {**func.attrs.get("tilelang_pass_configs", {}), **(pass_configs or {})}
    config = {str(key): value for key, value in given.items()}
    sources = func.attrs.get("tilelang_compile_flags"), compile_flags, config.get(Key.TL_DEVICE_COMPILE_FLAGS)
    flags = [word for source in sources for word in _words(source)]
    fast = config.get(Key.TL_ENABLE_FAST_MATH, config.get(Key.TL_DISABLE_FAST_MATH) is False)
    fast = fast or any(flag.lstrip("-") == "use_fast_math" for flag in flags)

    def configured(kernel: ir.Kernel) -> ir.Kernel:
        body = ir.map_exprs(kernel.body, lambda expr: ir.rewrite(expr, _approximate)) if fast else kernel.body
        body = _unsynchronized(body) if config.get(Key.TL_DISABLE_THREAD_STORAGE_SYNC) else body
        return replace(kernel, body=body, sources=kernel.sources and _definitions(flags) + kernel.sources)

    places = output_places(func, out_idx)
    program = _with_outputs(func.program, places) if places and not func.program.results else func.program
    limits = [int(flag.partition("=")[2]) for flag in flags if flag.lstrip("-").startswith("maxrregcount=")]
    options = Options(
        tma=not config.get(Key.TL_DISABLE_TMA_LOWER),
        wgmma=not config.get(Key.TL_DISABLE_WGMMA),
        producer=not config.get(Key.TL_DISABLE_WARP_SPECIALIZED),
        contract=not any(flag.lstrip("-") == "fmad=false" for flag in flags),
        max_registers=limits[-1] if limits else 0,
        hook=source_hook(),
    )
    return replace(program, kernels=tuple(map(configured, program.kernels))), options
