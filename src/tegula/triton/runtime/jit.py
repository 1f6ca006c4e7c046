"""`@triton.jit`: a function that is specialized and compiled when it is launched."""

from __future__ import annotations

import functools
import hashlib
import inspect
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from types import MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from tegula.errors import ArgumentError, CompileError
from tegula.frontend.function import Source
from tegula.frontend.mistakes import is_debugging
from tegula.frontend.origins import passes_arguments_on
from tegula.runtime import tracing
from tegula.runtime.specializing import Specializations
from tegula.triton import dialect, knobs
from tegula.triton.compiler.compiler import CompiledKernel
from tegula.triton.errors import UnsupportedLanguageConstruct, as_triton_error
from tegula.triton.frontend import types
from tegula.triton.frontend.parameters import Constant, Kind, One, key_of, spelling
from tegula.triton.frontend.program import LaunchOptions, trace_kernel
from tegula.triton.frontend.statements import inline
from tegula.triton.frontend.structures import leaves
from tegula.triton.frontend.trace import is_tracing
from tegula.triton.language.declarations import ConstexprFunction as ConstexprFunction
from tegula.triton.language.declarations import constexpr_function as constexpr_function
from tegula.triton.paths import internal
from tegula.triton.runtime import background, bundled, hooks, shortcuts
from tegula.triton.runtime.arguments import KernelParam, annotation_word, generate_binder
from tegula.triton.runtime.specialization import Specialization

if TYPE_CHECKING:
    from tegula.tuning import Trial

type_canonicalisation_dict = types.CANONICAL
DependenciesFinder = internal("runtime.jit.DependenciesFinder")
_OPTIONS = frozenset(field.name for field in fields(LaunchOptions))


@dataclass(eq=False)
class TensorWrapper:
    """A tensor whose memory a kernel sees as another element type."""

    base: Any
    dtype: Any

    def data_ptr(self) -> int:
        return int(self.base.data_ptr())

    def __getattr__(self, name: str) -> Any:
        if name not in ("data", "device", "element_size", "is_cuda", "numel", "shape", "stride"):
            raise AttributeError(f"a TensorWrapper has no attribute {name!r}")
        return getattr(self.base, name)

    def cpu(self) -> TensorWrapper:
        return TensorWrapper(self.base.cpu(), self.dtype)

    def clone(self) -> TensorWrapper:
        return TensorWrapper(self.base.clone(), self.dtype)

    def new_empty(self, size: Any) -> TensorWrapper:
        return TensorWrapper(self.base.new_empty(size), self.dtype)

    def to(self, device: Any) -> TensorWrapper:
        return TensorWrapper(self.base.to(device), self.dtype)


def reinterpret(tensor: Any, dtype: Any) -> Any:
    """Let a kernel see a tensor's memory as another element type."""
    base = tensor.base if isinstance(tensor, TensorWrapper) else tensor
    if not hasattr(base, "data_ptr"):
        raise TypeError(f"cannot reinterpret a {type(tensor).__name__}")
    return base if base.dtype == dtype else TensorWrapper(base, dtype)


def mangle_type(arg: Any, specialize: bool = False) -> Any:
    """An argument's type as a signature spells it."""
    param = KernelParam(
        0, "arg", None, False, "", do_not_specialize=not specialize, do_not_specialize_on_alignment=True
    )
    return spelling(param.kind(arg, dialect.chosen()))


@dataclass(frozen=True)
class MockTensor:
    """Stands for an aligned tensor of some dtype, in `warmup`."""

    dtype: Any
    shape: Sequence[int] = (1,)

    def stride(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @staticmethod
    def wrap_dtype(arg: Any) -> Any:
        return MockTensor(arg) if type(arg).__name__ == "dtype" and type(arg).__module__ == "torch" else arg

    @staticmethod
    def data_ptr() -> int:
        return 0


class KernelInterface:
    """Something that `kernel[grid](*args)` launches. A subclass defines `run`."""

    arg_names: list[str]
    fn: Any
    """What it wraps."""

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        """Launch, or with `warmup` only compile."""
        raise NotImplementedError(f"{type(self).__name__} does not define `run`")

    def trial(self, *args: Any, grid: Any, **kwargs: Any) -> Trial:
        """What a launch would run, for the autotuner to compile and time."""
        trial: Trial = self.fn.trial(*args, grid=grid, **kwargs)
        return trial

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> Any:
        """Compile without launching. A `torch.dtype` may stand for a tensor."""
        return self.run(*map(MockTensor.wrap_dtype, args), grid=grid, warmup=True, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.run, grid=grid, warmup=False)

    def __class_getitem__(cls, _: object) -> type[KernelInterface]:
        return cls


class JITCallable:
    """What Triton derives its kernels from, for `isinstance`."""


@passes_arguments_on
class JITFunction(JITCallable, KernelInterface):
    """A kernel, or a function that kernels call. Its text is `src`, which may be replaced."""

    cache_hook: Callable[..., Any] | None = None
    compiled_hook: Callable[..., Any] | None = None
    """Where older releases of Triton keep `knobs.runtime.jit_cache_hook` and `jit_post_compile_hook`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        version: object = None,
        do_not_specialize: Collection[int | str] | None = None,
        do_not_specialize_on_alignment: Collection[int | str] | None = None,
        debug: bool | None = None,
        noinline: bool | None = None,
        repr: Callable[..., str] | None = None,
        launch_metadata: Callable[..., Any] | None = None,
    ) -> None:
        if not inspect.isfunction(fn):
            raise TypeError(f"triton.jit takes a function, not {fn!r}")
        self.fn, self.debug, self.dialect = fn, debug, dialect.chosen()
        self.is_interpreted = knobs.runtime.interpret
        self._source = Source(inspect.unwrap(fn), as_triton_error)
        self.__name__, self.__qualname__, self.__doc__ = fn.__name__, fn.__qualname__, fn.__doc__
        self.__module__, self.__globals__, self.signature = fn.__module__, fn.__globals__, self._source.signature
        self.arg_names, self.__signature__ = list(self.signature.parameters), self.signature
        self.params = [
            KernelParam(
                num,
                name,
                parameter.default,
                keyword_only=parameter.kind is parameter.KEYWORD_ONLY,
                annotation=annotation_word(parameter.annotation),
                do_not_specialize=not {num, name}.isdisjoint(do_not_specialize or ()),
                do_not_specialize_on_alignment=not {num, name}.isdisjoint(do_not_specialize_on_alignment or ()),
            )
            for num, (name, parameter) in enumerate(self.signature.parameters.items())
        ]
        self.constexprs = [param.num for param in self.params if param.is_constexpr]
        self.launch_metadata, self._repr = launch_metadata, repr
        self.pre_run_hooks: list[Callable[..., Any]] = []
        self._by_key = Specializations[Specialization]()
        self._shortcuts: list[shortcuts.Shortcut] = []
        self._by_kinds = Specializations[Specialization]()

    def __repr__(self) -> str:
        return f"JITFunction({self.fn.__module__}:{self.fn.__qualname__})"

    def repr(self, specialization: Any) -> str:
        """The name of the compiled kernel, for something that has the `constants` and the `signature` of a launch."""
        return self._repr(specialization) if self._repr else self.__name__

    def _label(self, kinds: Mapping[str, Kind]) -> str:
        constants = {name: kind.value for name, kind in kinds.items() if isinstance(kind, Constant)}
        ones = {name: 1 for name, kind in kinds.items() if isinstance(kind, One)}
        signature = {name: spelling(kind) for name, kind in kinds.items()}
        return self.repr(SimpleNamespace(constants=constants | ones, signature=signature))

    @property
    def src(self) -> str:
        return self._source.text

    @src.setter
    def src(self, text: str) -> None:
        self._source.text = text

    def _unsafe_update_src(self, text: str) -> None:
        self.src = text

    @property
    def cache_key(self) -> str:
        """A digest of the function's own text."""
        return hashlib.sha256(self.src.encode()).hexdigest()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            raise RuntimeError(
                f"{self.__name__} can only be called from a kernel; launch it as {self.__name__}[grid](...)"
            )
        return inline(self._source, args, kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., CompiledKernel]:
        if self.pre_run_hooks:
            return super().__getitem__(grid)
        return MethodType(self._launch, grid)  # quicker than `partial`

    def add_pre_run_hook(self, hook: Callable[..., Any]) -> None:
        """Have a function called with the arguments of each launch, before it."""
        self.pre_run_hooks.append(hook)

    def run_with_hooks(self, grid: Any, /, *args: Any, **kwargs: Any) -> CompiledKernel | None:
        for hook in self.pre_run_hooks:
            hook(*args, **kwargs)
        return None if tracing.active() else hooks.launch(*self._bind(grid, *args, **kwargs))

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if not warmup:
            return (self.run_with_hooks if self.pre_run_hooks else self._launch)(grid, *args, **kwargs)
        for hook in self.pre_run_hooks:
            hook(*args, **kwargs)
        if tracing.active():
            return None
        kernel, _, values = self._bind(None, *args, **kwargs)
        is_mock = any(isinstance(leaf, MockTensor) for leaf in leaves(values))
        return background.run(kernel.compile, *() if is_mock else kernel.arguments((1,), *values))

    def trial(self, *args: Any, grid: Any, **kwargs: Any) -> Trial:
        from tegula.tuning import Trial

        kernel, sizes, values = self._bind(grid, *args, **kwargs)
        return Trial(kernel.launcher, kernel.arguments(sizes, *values))

    @functools.cached_property
    def _launch(self) -> Callable[..., CompiledKernel]:
        return self._binder(launches=True)

    @functools.cached_property
    def _bind(self) -> Callable[..., tuple[Specialization, Any, tuple[Any, ...]]]:
        return self._binder(launches=False)

    def _binder(self, launches: bool) -> Callable[..., Any]:
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in self.signature.parameters.values()):
            raise UnsupportedLanguageConstruct(
                "a kernel cannot take *args or **kwargs", self._source.loc, "pass a tuple"
            )
        return generate_binder(self, self._by_key, self._specialize, launches, self._shortcuts * launches)

    def review(self, kernel: Specialization, grid: Any, values: Sequence[Any], options: Sequence[Any]) -> None:
        """Give a specialization that is launched often a shortcut, if there is room for one."""
        kept = [each for each in self._shortcuts if each.inlined.is_current and each.kernel.is_fresh()]
        if len(kept) < shortcuts.MOST and (new := shortcuts.Shortcut.of(kernel, grid, values, options)):
            self._shortcuts = [*kept, new]
            self._launch = self._binder(launches=True)

    def _specialize(self, key: Hashable, args: Sequence[Any], options: dict[str, Any]) -> Specialization:
        """The kernel for arguments whose quick key is new or out of date. Several keys may lead to one kernel."""
        kinds = tuple(param.kind(arg, self.dialect) for param, arg in zip(self.params, args, strict=True))
        chosen = self._options(options)

        def trace(is_repeat: bool) -> Specialization:
            with hooks.building(self, kinds, chosen):
                build = functools.partial(self.build, options=options, is_repeat=is_repeat)
                return bundled.specialize(self.__name__, build, kinds, args)

        try:
            return self._by_key.add(key, self._by_kinds.find((tuple(map(key_of, kinds)), chosen), trace))
        except CompileError as error:  # it names the user's line, and the frames below this one say nothing more
            failure = error if is_debugging() else error.with_traceback(None)
        raise failure

    def _options(self, given: Mapping[str, Any]) -> LaunchOptions:
        if unknown := sorted(given.keys() - _OPTIONS):
            raise ArgumentError(f"{self.__name__} has no parameter `{unknown[0]}`, and a launch has no such option")
        options = {name: types.unwrap(value) for name, value in given.items() if value is not None}
        defaults: dict[str, Any] = {"debug": self.debug, "enable_fp_fusion": knobs.language.default_fp_fusion}
        return LaunchOptions(**defaults | options).settled()

    def build(
        self, kinds: Sequence[Kind], options: Mapping[str, Any], target: str | None = None, is_repeat: bool = False
    ) -> Specialization:
        """Translate the kernel for some kinds of argument. Machine code is made when it is first needed."""
        chosen = self._options(options)
        opaque = [
            param.name for param in self.params if param.do_not_specialize or param.do_not_specialize_on_alignment
        ]
        named = dict(zip(self.arg_names, kinds, strict=True))
        label = functools.partial(self._label, named)
        traced = trace_kernel(self._source, named, chosen, self.dialect, opaque, label, is_repeat, self.is_interpreted)
        return Specialization(self, traced, kinds, chosen, target, self.is_interpreted)


@passes_arguments_on
def jit(
    fn: Callable[..., Any] | None = None,
    *,
    version: object = None,
    repr: Callable[..., str] | None = None,
    launch_metadata: Callable[..., Any] | None = None,
    do_not_specialize: Collection[int | str] | None = None,
    do_not_specialize_on_alignment: Collection[int | str] | None = None,
    debug: bool | None = None,
    noinline: bool | None = None,
) -> Any:
    """Make a function a kernel, which `kernel[grid](*args)` launches and other kernels may call.

    `do_not_specialize` names parameters on whose values no compiled code should depend, and `debug` turns on
    `tl.device_assert`. `launch_metadata` adds to what launch hooks are told, and `repr` names each compiled
    kernel. `version` and `noinline` are ignored.
    """

    def decorate(function: Callable[..., Any]) -> JITFunction:
        return JITFunction(
            function, version, do_not_specialize, do_not_specialize_on_alignment, debug, noinline, repr, launch_metadata
        )

    return decorate if fn is None else decorate(fn)
