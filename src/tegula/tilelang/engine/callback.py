"""Hooks on the generated code. They are kept in `tvm_ffi`'s registry, where libraries look in order to chain them."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from tegula.passes.context import SourceHook
from tegula.tilelang import ffi
from tegula.tilelang.backend.target import Target
from tegula.tilelang.frontend.mistakes import KernelError

Postproc = Callable[[str, Target], str]

_CUDA = "tilelang_callback_cuda_postproc"
_REFUSED = {
    "tilelang_callback_c_host_postproc": "Tegula generates no host C to rewrite",
    "tilelang_callback_cuda_compile": "Tegula compiles through NVRTC itself",
    "tilelang_callback_cuda_validate": "Tegula has no TVM module to show",
}


def registry() -> Any:
    """The real `tvm_ffi` if that is installed, and otherwise Tegula's."""
    return importlib.import_module("tvm_ffi") if importlib.util.find_spec("tvm_ffi") else ffi


def register_cuda_postproc(func: Postproc, override: bool = True) -> None:
    """Have `func(code, target)` rewrite the CUDA C++ of each function that is compiled from now on."""
    registry().register_global_func(_CUDA, func, override=override)


def register_hip_postproc(func: Postproc, override: bool = True) -> None:
    """The same for code for AMD's GPUs, of which there is never any."""
    registry().register_global_func("tilelang_callback_hip_postproc", func, override=override)


def register_metal_postproc(func: Postproc, override: bool = True) -> None:
    """The same for code for Apple's GPUs, of which there is never any."""
    registry().register_global_func("tilelang_callback_metal_postproc", func, override=override)


def register_c_postproc(func: Postproc, override: bool = True) -> None:
    """Refused: a launch goes through no C."""
    raise KernelError("register_c_postproc is not supported: Tegula generates no host C to rewrite")


def _decorator(register: Callable[[Postproc, bool], None], func: Any = None, override: bool = True) -> Any:
    if not callable(func):
        return partial(_decorator, register, override=override if func is None else func)
    register(func, override)
    return func


register_cuda_postproc_callback = partial(_decorator, register_cuda_postproc)
register_hip_postproc_callback = partial(_decorator, register_hip_postproc)
register_metal_postproc_callback = partial(_decorator, register_metal_postproc)
register_c_postproc_callback = partial(_decorator, register_c_postproc)


def source_hook() -> SourceHook | None:
    """The hook that is registered now, for the compiler."""
    registered = partial(sys.modules.get("tvm_ffi", ffi).get_global_func, allow_missing=True)
    for name, reason in _REFUSED.items():
        if registered(name):
            raise KernelError(f"the hook {name} is not supported: {reason}")
    if (postproc := registered(_CUDA)) is None:
        return None

    def rewrite(code: str, capability: int) -> str:
        if not isinstance(result := postproc(code, Target(f"cuda -arch=sm_{capability}")), str):
            raise KernelError(f"the hook of register_cuda_postproc must return the code, not {type(result).__name__}")
        return str(result)

    return SourceHook("register_cuda_postproc", rewrite)
