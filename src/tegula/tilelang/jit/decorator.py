"""What `@tilelang.jit` makes of a function."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any, TypeVar

from tegula.frontend import observe
from tegula.frontend.origins import passes_arguments_on
from tegula.frontend.recorder import Recorder
from tegula.frontend.values import Memo, freeze, objects_in
from tegula.frontend.watch import Watch, never_fresh
from tegula.tilelang.frontend import functions
from tegula.tilelang.frontend.functions import PrimFunc
from tegula.tilelang.frontend.mistakes import KernelError, OutsideKernel
from tegula.tilelang.jit import eager
from tegula.tilelang.jit.kernel import JITKernel
from tegula.toolchain import host

ABSENT: Any = inspect.Parameter.empty
"""In place of a tensor that was left out, as it may be when only compiling."""

_T = TypeVar("_T")
_Binder = Callable[..., tuple[tuple[Any, ...], tuple[Any, ...], dict[str, Any]]]


class MissingArguments(TypeError):
    """A call that leaves out an argument with no default."""


@dataclass
class _Family:
    """The kernels for one set of compile-time arguments, by the sizes that their tensors give."""

    is_fresh: Watch | None
    """Of the run that found the sizes, if there was one."""
    sizes: list[eager.Size]
    kernels: dict[tuple[Any, ...], JITKernel] = field(default_factory=dict)


def _binder(name: str, signature: inspect.Signature, run_time: Iterable[str]) -> _Binder:
    """A function that sorts a call's arguments into those of the launch, those of the compiler, and other keywords."""
    extra = next((p.name for p in signature.parameters.values() if p.kind is p.VAR_KEYWORD), "_keywords")
    named = [p for p in signature.parameters.values() if p.name != extra]
    slots = [p.replace(default=ABSENT if p.kind is p.VAR_POSITIONAL else None, annotation=ABSENT) for p in named]
    header = inspect.Signature([*slots, inspect.Parameter(extra, inspect.Parameter.VAR_KEYWORD)])
    groups = ["".join(f"{p.name}, " for p in named if (p.name in run_time) is wanted) for wanted in (True, False)]
    scope: dict[str, Any] = {}
    exec(f"def bind{header}: return ({groups[0]}), ({groups[1]}), {extra}", scope)
    bind = scope["bind"]
    bind.__defaults__ = tuple(p.default for p in named if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    bind.__kwdefaults__ = {p.name: p.default for p in named if p.kind is p.KEYWORD_ONLY}
    bind.__name__ = bind.__qualname__ = name
    return bind  # type: ignore[no-any-return]


@passes_arguments_on
class JITImpl:
    """A function that is traced and compiled once for each set of compile-time arguments.

    If it returns a `@T.prim_func`, calling it gives the kernel. If it holds `T.Kernel` itself, calling it launches.
    """

    def __init__(self, func: Callable[..., Any], **options: Any) -> None:
        functools.update_wrapper(self, func)
        self.func, self.options = func, options
        self.signature = inspect.signature(func)
        self.source = functions.Source(inspect.unwrap(func))
        makes_functions = any(
            isinstance(node, ast.FunctionDef) and any("prim_func" in ast.unparse(d) for d in node.decorator_list)
            for node in ast.walk(self.source.tree)
        )
        self.declared = {} if makes_functions else self.source.run_time_parameters()
        """The parameters that are passed at launch."""
        self.is_eager: bool | None = False if makes_functions else True if self.declared else None
        """None until a first call shows which it is."""
        self._settings = [
            p.name
            for p in self.signature.parameters.values()
            if p.name not in self.declared and p.kind is not p.VAR_KEYWORD
        ]
        self._bind = _binder(func.__name__, self.signature, self.declared)
        self._families = Memo[_Family]()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        tensors, settings, keywords = self._bind(*args, **kwargs)
        kernel = self._kernel(tensors, settings, keywords)
        return kernel.launcher.run(*tensors) if self.is_eager else kernel

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for these arguments. In place of tensors, `T.const` sizes may be given by keyword."""
        __tracebackhide__ = True
        return self._kernel(*self._bind(*args, **kwargs))

    def get_tir(self, *args: Any, **kwargs: Any) -> PrimFunc:
        """The traced function for these arguments."""
        return self.compile(*args, **kwargs).prim_func

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        """The generated code for these arguments."""
        return self.compile(*args, **kwargs).get_kernel_source()

    def par_compile(
        self, configs: Iterable[Any], num_workers: int | None = None, ignore_error: bool = False
    ) -> list[Any]:
        """The kernels for several dicts or tuples of arguments, compiled side by side."""
        kernels = [
            self.compile(**config) if isinstance(config, Mapping) else self.compile(*config) for config in configs
        ]
        return compile_together(kernels, num_workers, ignore_error)

    def launch_arguments(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Those of a call's arguments that go to the kernel."""
        return self._bind(*args, **kwargs)[0]

    def _kernel(self, tensors: tuple[Any, ...], settings: tuple[Any, ...], keywords: dict[str, Any]) -> JITKernel:
        __tracebackhide__ = True
        key = (*map(freeze, settings), freeze(keywords)) if keywords else tuple(map(freeze, settings))
        # Inside another trace, what this one reads is that one's to watch, so it is traced as a part of that.
        families = self._families if observe.current.get() is observe.PLAIN else Memo()
        family = families.entries.get(key)
        if family is None or (family.is_fresh and not family.is_fresh()):
            family = families.add(key, self._new_family(key, settings, keywords, family is not None))
        sizes = tuple([size.of(tensors[size.place]) for size in family.sizes]) if family.sizes else ()
        if (kernel := family.kernels.get(sizes)) is None or not kernel.is_fresh():
            named, constants = self._arguments(settings, keywords)
            constants.update((size.name, value) for size, value in zip(family.sizes, sizes, strict=True))
            traced, is_fresh = self._recorded(key, partial(self._trace, named, constants, keywords), kernel is not None)
            kernel = family.kernels[sizes] = JITKernel(traced, **self.options)
            kernel.is_fresh = is_fresh
        return kernel

    def _recorded(self, key: Any, trace: Callable[[], _T], is_repeat: bool) -> tuple[_T, Watch]:
        __tracebackhide__ = True
        if observe.current.get() is not observe.PLAIN:
            return trace(), never_fresh
        with Recorder(lambda: self.source.loc).active(objects_in(key)) as recorder:
            result = trace()
        return result, recorder.finish(is_repeat)

    def _arguments(self, settings: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The compile-time arguments by their parameters' names, and all that might name a `T.const`."""
        named = dict(zip(self._settings, settings, strict=True))
        if missing := [name for name, value in named.items() if value is ABSENT]:
            raise MissingArguments(f"{self.func.__name__}() is missing the arguments {', '.join(missing)}")
        constants = {name: value for name, value in {**named, **keywords}.items() if value is not None}
        named.update((p.name, keywords) for p in self.signature.parameters.values() if p.kind is p.VAR_KEYWORD)
        return named, constants

    def _new_family(self, key: Any, settings: tuple[Any, ...], keywords: dict[str, Any], is_repeat: bool) -> _Family:
        __tracebackhide__ = True
        if not self.declared:
            return _Family(None, [])
        find = partial(eager.find_sizes, self.source, self.declared, *self._arguments(settings, keywords))
        sizes, is_fresh = self._recorded(key, find, is_repeat)
        return _Family(is_fresh, sizes)

    def _trace(self, named: dict[str, Any], constants: dict[str, Any], keywords: dict[str, Any]) -> PrimFunc:
        __tracebackhide__ = True
        if not self.is_eager:
            bound, reader = inspect.BoundArguments(self.signature, named), observe.current.get()
            if isinstance(reader, Recorder):
                reader.tape.hold(self.func)
            try:
                traced = reader.callee(self.func)(*bound.args, **{**bound.kwargs, **keywords})
            except OutsideKernel:
                if self.is_eager is False:
                    raise
            else:
                if not isinstance(traced, PrimFunc):
                    message = (
                        f"{self.func.__name__} must return a @T.prim_func or hold `with T.Kernel`, but gave {traced!r}"
                    )
                    raise KernelError(message, loc=self.source.loc)
                self.is_eager = False
                return traced
            self.is_eager = True
        return functions.build(self.source, self.declared, named, constants)


def compile_together(kernels: list[JITKernel], workers: int | None, ignore_error: bool) -> list[Any]:
    """Make the kernels' machine code on several threads. With `ignore_error`, one that fails becomes None."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(workers or host.core_count()) as pool:
        errors = [future.exception() for future in [pool.submit(kernel.compiled) for kernel in kernels]]
    for error in filter(None, [] if ignore_error else errors):
        raise error
    return [None if error else kernel for kernel, error in zip(kernels, errors, strict=True)]
