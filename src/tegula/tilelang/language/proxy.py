"""The types of parameters, and tensors made from pointers."""

from __future__ import annotations

import re
from typing import Any

from tegula.tilelang.frontend import buffers
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.parameters import Handle, check_hints, global_buffer, match, tensor_at
from tegula.tilelang.frontend.trace import current
from tegula.tilelang.frontend.values import size_symbol
from tegula.tilelang.language.customize import alias

__all__ = [
    "Buffer", "FragmentBuffer", "LocalBuffer", "SharedBuffer", "StridedTensor", "Tensor", "const", "dynamic", "handle",
    "make_tensor", "make_tensor_from_addr", "match_buffer", "ptr", "symbolic",
]  # fmt: skip


class TensorType:
    """Describes a tensor, as `T.Tensor(shape, dtype)` or `T.Tensor[shape, dtype]`."""

    def __call__(
        self, shape: Any, dtype: Any = "float32", data: Any = None, strides: Any = None, **hints: Any
    ) -> buffers.Buffer:
        check_hints(hints)
        if isinstance(data, buffers.Pointer):
            return alias(data, shape, dtype, strides)
        return (
            global_buffer("tensor", shape, dtype, strides) if data is None else tensor_at(data, shape, dtype, strides)
        )

    def __getitem__(self, key: Any) -> buffers.Buffer:
        with_type = isinstance(key, tuple) and any(isinstance(part, tuple | list | str) for part in key)
        return self(*key) if with_type else self(key)

    def __or__(self, other: Any) -> TensorType:
        return self

    def from_ptr(self, pointer_var: Any, shape: Any, dtype: Any = "float32", strides: Any = None) -> buffers.Buffer:
        """The tensor at a pointer."""
        return make_tensor(pointer_var, shape, dtype, strides)


class StridedTensorType(TensorType):
    """Describes a tensor with strides, in elements."""

    def __call__(self, shape: Any, strides: Any, dtype: Any = "float32", **hints: Any) -> buffers.Buffer:  # type: ignore[override]
        check_hints(hints)
        return global_buffer("tensor", shape, dtype, strides)


Tensor = Buffer = FragmentBuffer = SharedBuffer = LocalBuffer = TensorType()
StridedTensor = StridedTensorType()
ptr = handle = Handle()


def make_tensor(ptr: Any, shape: Any, dtype: Any = "float32", strides: Any = None, **hints: Any) -> buffers.Buffer:
    """The tensor at a pointer parameter, at an address read from a table, or at another buffer's element."""
    return Tensor(shape, dtype, ptr.data if isinstance(ptr, buffers.Buffer) else ptr, strides, **hints)


make_tensor_from_addr = make_tensor


def match_buffer(
    param: Any, shape: Any, dtype: Any = "float32", data: Any = None, strides: Any = None, **hints: Any
) -> buffers.Buffer:
    """Give a `T.handle` parameter its shape and type."""
    check_hints(hints)
    return (match if isinstance(param, Handle) else make_tensor)(param, shape, dtype, strides)


def _names(text: str) -> list[str]:
    return re.split(r"[\s,]+", text.strip(" ,"))


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """A size that each launch takes from its tensors, or several for names apart by commas or spaces."""
    symbols = tuple(size_symbol(word, dtype) for word in _names(name))
    return symbols if len(symbols) > 1 else symbols[0]


symbolic = dynamic


def const(name: str, dtype: Any = "int32") -> Any:
    """As `dynamic`, but the kernel is compiled anew for each value. Only for `@tilelang.jit` on the kernel itself."""
    trace = current()
    if trace.constants is None:
        raise KernelError("T.const needs @tilelang.jit directly on the kernel", "use T.dynamic, or a Python number")
    for word in _names(name):
        if word not in trace.constants:
            if not trace.probing:
                raise KernelError(f"no tensor's shape or strides give T.const('{word}') a value", f"pass {word}=...")
            trace.constants[word] = size_symbol(word, dtype)
    values = tuple(trace.constants[word] for word in _names(name))
    return values if len(values) > 1 else values[0]
