"""Telling the kind of an argument, and the generated function that does so quickly for a whole launch."""

from __future__ import annotations

import builtins
import inspect
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from tegula import ir
from tegula.deferred import np
from tegula.errors import ArgumentError
from tegula.runtime import tracing
from tegula.runtime.arrays import adapt, is_torch
from tegula.triton import knobs
from tegula.triton.dialect import Dialect
from tegula.triton.errors import IntegerOverflow
from tegula.triton.frontend import types
from tegula.triton.frontend.parameters import Constant, Descriptor, Kind, One, Several, constant_key, key_of
from tegula.triton.frontend.program import LaunchOptions
from tegula.triton.frontend.types import Tuple, pointer_type
from tegula.triton.tools.tensor_descriptor import TensorDescriptor

if TYPE_CHECKING:
    from tegula.triton.runtime.jit import JITFunction

_TENSOR_CLASSES: set[type] = set()
"""The classes of PyTorch's tensors that have been seen. For these, `dtype` alone tells the kind."""


@cache
def element_type(dtype: Any) -> types.dtype:
    """The Triton type for one of PyTorch's or NumPy's."""
    if isinstance(dtype, types.dtype):
        return dtype
    if (found := types.OF_IR.get(ir.DTYPES.get(str(dtype).removeprefix("torch."), ir.INT4))) is None:
        raise TypeError(f"has dtype {dtype}, which Triton's language lacks")
    return found


@dataclass(frozen=True)
class KernelParam:
    """One parameter of a kernel."""

    num: int
    name: str
    default: Any
    keyword_only: bool
    annotation: str
    """The last word of its annotation, such as "constexpr" or "int64"."""
    do_not_specialize: bool
    do_not_specialize_on_alignment: bool

    @property
    def is_constexpr(self) -> bool:
        return "constexpr" in self.annotation

    @property
    def has_default(self) -> bool:
        return self.default is not inspect.Parameter.empty

    def kind(self, value: Any, dialect: Dialect) -> Kind:
        """What the kernel is specialized on, of this argument."""
        try:
            if not self.is_constexpr:
                return self._kind(value, dialect)
            hash(constant := Constant.of(value))
            if is_torch(value):
                raise TypeError("is annotated tl.constexpr, and so cannot be a tensor")
            return constant
        except (TypeError, BufferError) as error:
            complaint = ArgumentError if not isinstance(error, IntegerOverflow) else IntegerOverflow
            raise complaint(f"argument `{self.name}` {error}") from None

    def _kind(self, value: Any, dialect: Dialect) -> Kind:
        if is_torch(value):
            _TENSOR_CLASSES.add(type(value))
        if hasattr(value, "data_ptr") or isinstance(value, np.ndarray):
            return pointer_type(element_type(value.dtype), const=self.annotation == "const")
        if isinstance(value, Real | np.bool_):
            return self._number(value, dialect)
        if isinstance(value, TensorDescriptor):
            return Descriptor(pointer_type(element_type(value.base.dtype)), tuple(value.block_shape), value.padding)
        if isinstance(value, tuple | list):
            kinds = tuple(self._kind(item, dialect) for item in value)
            return Several(kinds, type(value) if isinstance(value, tuple) and hasattr(value, "_fields") else Tuple)
        if array := adapt(value):
            return pointer_type(element_type(array.dtype))
        if value is None or isinstance(value, str | types.dtype | types.constexpr) or callable(value):
            return Constant.of(value)
        raise TypeError(f"is a {type(value).__name__}, which a kernel cannot take")

    def _number(self, value: Any, dialect: Dialect) -> Kind:
        is_integer, declared = isinstance(value, Integral | np.bool_), _ANNOTATIONS.get(self.annotation)
        if declared and (is_integer or declared.is_floating()):
            return declared
        if not is_integer or isinstance(value, bool | np.bool_):
            return types.int1 if is_integer else types.float32
        if value == 1 and not self.do_not_specialize:
            return One(types.int32)
        for kind in dialect.argument_types:
            if kind.wrap(int(value)) == value:
                return types.OF_IR[kind]
        raise IntegerOverflow(f"is {value}: integer overflow, since it does not fit in 64 bits")


_ANNOTATIONS = {
    spelling: kind for kind in types.OF_IR.values() for spelling in (kind.codegen_name(), types.short_name(kind))
}


def annotation_word(annotation: Any) -> str:
    """An annotation, which may be a string, as its last word."""
    if isinstance(annotation, types.dtype):
        return annotation.codegen_name()
    if isinstance(annotation, type):
        return annotation.__name__
    text = str(annotation)
    return "constexpr" if "constexpr" in text else text.rpartition(".")[2]


# `$` stands for a prefix that keeps the binder's own names apart from the kernel's parameters.
_PREFIX = "_tegula_"
_BINDER = """\
def bind($grid, /, {parameters}**$options):
    if $tracing.THREADS and $tracing.active():
        return None
{hooked}    $key = ({keys}num_warps, num_stages, $options and $tuple($options.items()) or None)
    try:
        $kernel = $kernels[$key]
    except ($KeyError, $TypeError):
        $kernel = None
    if $kernel is None or not $kernel.is_current():
        $kernel = $specialize($key, ({names}), {{**$options, 'num_warps': num_warps, 'num_stages': num_stages}})
    if $callable($grid):
        $grid = $grid({{{meta}}})
    return {action}
"""
_HOOKED = """\
    if $pre_run_hooks or $knobs.watches_launches:
        return $run($grid, **{{'num_warps': num_warps, 'num_stages': num_stages, {meta}}}, **$options)
"""
_USUAL_KEY = (
    "{name}.dtype if ($class := $type({name})) in $tensors"
    " else {name} == 1 if $class is $int and -0x80000000 <= {name} <= 0x7FFFFFFF"
    " else $class if $class is $float or {name} is None else $key_of($params[{num}].kind({name}, $dialect))"
)
_CONSTANT_KEY = "{name} if $type({name}) is $int else $constant_key({name})"


def _heads(params: Sequence[KernelParam]) -> list[str]:
    """The kernel's parameters, then the usual options unless it has parameters of those names."""
    heads = [param.name + f"=$params[{param.num}].default" * param.has_default for param in params]
    options = {"num_warps", "num_stages"} - {param.name for param in params}
    heads += [f"{option}={getattr(LaunchOptions, option)}" for option in sorted(options)]
    positional = sum(not param.keyword_only for param in params)
    return [*heads[:positional], "*", *heads[positional:]] if heads[positional:] else heads


def generate_binder(
    function: JITFunction,
    kernels: dict[Hashable, Any],
    specialize: Callable[[Hashable, Sequence[Any], dict[str, Any]], Any],
    launches: bool,
) -> Callable[..., Any]:
    """A function of a grid and a kernel's arguments, which finds the specialization for them.

    It launches that and returns it, or else returns it with the grid and the arguments in order.
    """
    name, params, dialect = function.__name__, function.params, function.dialect
    names = "".join(f"{param.name}, " for param in params)
    meta = ", ".join(f"{param.name!r}: {param.name}" for param in params)
    keys = [(_CONSTANT_KEY if param.is_constexpr else _USUAL_KEY).format_map(vars(param)) for param in params]
    text = _BINDER.format(
        parameters="".join(f"{head}, " for head in _heads(params)),
        keys="".join(f"({key}), " for key in keys),
        names=names,
        meta=meta,
        hooked=_HOOKED.format(meta=meta) if launches else "",
        action=f"$kernel.launch($grid, {names})" if launches else f"$kernel, $grid, ({names})",
    )
    known: dict[str, Any] = {
        "tensors": _TENSOR_CLASSES,
        "constant_key": constant_key,
        "key_of": key_of,
        "tracing": tracing,
    }
    known.update(vars(builtins), kernels=kernels, specialize=specialize, params=params, dialect=dialect)
    known.update(pre_run_hooks=function.pre_run_hooks, knobs=knobs.runtime, run=function.run_with_hooks)
    namespace = {_PREFIX + word: known[word] for word in re.findall(r"\$(\w+)", text) if word in known}
    exec(compile(text.replace("$", _PREFIX), f"<arguments of {name}>", "exec"), namespace)
    binder: Callable[..., Any] = namespace["bind"]
    binder.__name__ = binder.__qualname__ = name
    return binder
