"""Kernels as `torch.library` custom ops, which autograd and `torch.compile` understand."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tegula import ir
from tegula.runtime import tracing
from tegula.runtime.arrays import is_torch
from tegula.runtime.launcher import Launcher

Function = Callable[..., Any]


def torch_op(
    name: str, kernel: Any = None, *, backward: Function | None = None, mutates_args: Sequence[str] = ()
) -> Any:
    """Register a kernel, or a function that launches kernels, as a custom op, and return the op.

    Without `kernel` this is a decorator. The op's fake implementation is the same function with its launches left out.

    Args:
        name: Such as "mylib::scale".
        kernel: A compiled TileLang kernel or a `Launcher`, whose parameters give the op's schema; or a function with
            type annotations, as `torch.library.custom_op` takes.
        backward: Takes the gradient of each output and then the op's own arguments, and returns a gradient (or None)
            for each argument. Its own launches should be ops too, for `torch.compile` to trace it.
        mutates_args: The arguments that a function writes to. Those of a kernel are worked out.
    """
    if kernel is None:
        return partial(torch_op, name, backward=backward, mutates_args=mutates_args)
    function, schema = kernel, None
    if isinstance(launcher := getattr(kernel, "launcher", kernel), Launcher):
        function, (schema, mutates_args) = _returning_tuples(launcher), _schema(launcher)
    op = _torch().library.custom_op(name, function, mutates_args=mutates_args, schema=schema)
    op.register_fake(partial(_fake, function))
    if backward is not None:
        op.register_autograd(partial(_backward, backward), setup_context=_keep_arguments)
    return op


def _torch() -> Any:
    return importlib.import_module("torch")


def _returning_tuples(launcher: Launcher) -> Function:
    def launch(*args: Any) -> Any:
        results = launcher.run(*args)
        return tuple(results) if isinstance(results, list) else results

    return launch


def _schema(launcher: Launcher) -> tuple[str, list[str]]:
    program, written = launcher.program, launcher.written()
    if aliased := [buffer.name for buffer in program.results if buffer in program.params]:
        raise ValueError(f"{program.name} returns its own argument `{aliased[0]}`, which a custom op may not do")
    params = []
    for place, param in enumerate(program.params):
        if isinstance(param, ir.Buffer):
            kind = f"Tensor(a{place}!)" if place in written else "Tensor"
        else:
            kind = "bool" if param.dtype is ir.BOOL else "float" if param.dtype.is_float else "SymInt"
        params.append(f"{kind} arg{place}")
    results = "Tensor" if len(program.results) == 1 else f"({', '.join(['Tensor'] * len(program.results))})"
    return f"({', '.join(params)}) -> {results}", [f"arg{place}" for place in written]


def _fake(function: Function, *args: Any, **kwargs: Any) -> Any:
    with tracing.shapes_only():
        try:
            return function(*args, **kwargs)
        except TypeError:  # it builds its kernel for the very sizes, and a symbolic one cannot be a key
            args, kwargs = _torch().utils._pytree.tree_map(_specialized, (args, kwargs))
            return function(*args, **kwargs)


def _specialized(value: Any) -> Any:
    if is_torch(value):
        return value.new_empty_strided([int(size) for size in value.shape], [int(step) for step in value.stride()])
    return int(value) if isinstance(value, _torch().SymInt) else value


def _keep_arguments(ctx: Any, inputs: Sequence[Any], output: Any, keyword_only_inputs: Any = None) -> None:
    """Autograd must have every tensor, also those in lists, to tell when one is changed in place."""
    leaves, ctx.structure = _torch().utils._pytree.tree_flatten((list(inputs), keyword_only_inputs or {}))
    ctx.save_for_backward(*(value if is_torch(value) else None for value in leaves))
    ctx.others = [None if is_torch(value) else value for value in leaves]


def _backward(backward: Function, ctx: Any, *gradients: Any) -> Any:
    trees = _torch().utils._pytree
    leaves = [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
    inputs, keywords = trees.tree_unflatten(leaves, ctx.structure)
    # Autograd often hands over a broadcast view, which few kernels take.
    dense = trees.tree_map(lambda gradient: gradient.contiguous() if is_torch(gradient) else gradient, gradients)
    return backward(*dense, *inputs, **keywords)
