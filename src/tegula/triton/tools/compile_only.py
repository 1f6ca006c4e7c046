"""The source code for a kernel with a given signature, as `tegula compile` prints it."""

from __future__ import annotations

import ast

from tegula import compiler
from tegula.errors import ArgumentError
from tegula.triton.frontend import types
from tegula.triton.frontend.parameters import Constant, Kind, One
from tegula.triton.runtime.arguments import KernelParam
from tegula.triton.runtime.jit import JITFunction


def kernel_source(kernel: JITFunction, signature: str, target: str, num_warps: int = 4, num_stages: int = 3) -> str:
    """CUDA C++, or C for the target "cpu". This needs no GPU.

    The signature has a type or a value for each parameter, such as `"*fp16, *fp16, i32, 128"`. Parameters with
    defaults may be left out at its end. `i32:1` says that an integer is 1; other suffixes are ignored.
    """
    words = [word.strip() for word in signature.split(",") if word.strip()]
    if not sum(not param.has_default for param in kernel.params) <= len(words) <= len(kernel.params):
        names = ", ".join(kernel.arg_names)
        raise ArgumentError(
            f"{kernel.__name__} has {len(kernel.params)} parameters ({names}), but the signature has {len(words)}"
        )
    kinds = [_kind(param, word) for param, word in zip(kernel.params, words, strict=False)]
    kinds += [Constant.of(param.default) for param in kernel.params[len(words) :]]
    built = kernel.build(kinds, {"num_warps": num_warps, "num_stages": num_stages})
    return compiler.source(built.program, target, built.launcher.options)


def _kind(param: KernelParam, word: str) -> Kind:
    name, _, suffix = word.partition(":")
    try:
        kind = types.str_to_ty(name)
    except ValueError:
        try:
            return Constant.of(ast.literal_eval(word))
        except (ValueError, SyntaxError):
            raise ArgumentError(f"{word!r}, for `{param.name}`, is no type (*fp16, i32, ...) and no value") from None
    return Constant.of(kind) if param.is_constexpr else One(kind) if suffix == "1" and kind.is_int() else kind
