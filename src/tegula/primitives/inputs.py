"""Checking the arguments of a primitive and choosing its policy, on the host, before anything runs."""

from __future__ import annotations

import functools
import numbers
import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tegula import ir
from tegula.errors import ArgumentError
from tegula.primitives.elements import Element
from tegula.primitives.formulas import Function
from tegula.primitives.operations import Operation, operation
from tegula.runtime import placement
from tegula.runtime.arrays import is_torch, torch_type
from tegula.toolchain import driver
from tegula.tuning.budgets import present_budget
from tegula.tuning.policies import Policy, select_policy

Array = Any
"""A PyTorch tensor or a NumPy array."""
PolicyChoice = Policy | str | os.PathLike[str] | None
"""A policy, or the device whose policy to take. With None, one that suits where the kernels will run."""

DTYPES = [name for name, dtype in ir.DTYPES.items() if dtype.bits >= (16 if dtype.is_float else 8)]
NARROW_LIMIT = (1 << 31) - (1 << 26)
"""Up to so many scalars are counted in 32 bits, with room to round up to whole tiles."""
_WIDEST = 64
_CPU_TILE_BYTES, _CPU_LIMIT = 16 << 10, 128 << 10


@dataclass(slots=True)
class Input:
    """A checked array, in contiguous memory."""

    name: str
    data: Array
    element: Element
    length: int

    @property
    def index(self) -> str:
        return index_type(self.length * self.element.fields)

    @property
    def size(self) -> int:
        return self.element.size

    def beside(self, name: str, array: Array) -> Input:
        """Check another array, which has an element for each of this one's."""
        other = take(name, array)
        if other.length != self.length:
            raise ArgumentError(f"{name} has {other.length} elements, but {self.name} has {self.length}")
        return other

    def alike(self, name: str, array: Array) -> Input:
        """Check another array, whose elements have this one's type."""
        other = take(name, array)
        if other.element != self.element:
            raise ArgumentError(f"{name} holds {_text(other.element)}, but {self.name} holds {_text(self.element)}")
        return other

    def upload(self, array: NDArray[Any]) -> Array:
        """A small array of the host's, on this one's device."""
        return self.data.new_tensor(array, dtype=torch_type(array.dtype.name)) if is_torch(self.data) else array

    def policy(self, algorithm: str, choice: PolicyChoice, **sizes: int) -> Policy:
        if choice is None:
            device, target = getattr(self.data, "device", None), os.environ.get(placement.VARIABLE)
            return _default_policy(algorithm, device, target, **sizes)
        if isinstance(choice, Policy):
            return choice
        if not isinstance(choice, str | os.PathLike):
            raise ArgumentError(f"policy must be a Policy or the name of a device, not {choice!r}")
        return select_policy(algorithm, choice, **sizes)


@functools.cache
def _default_policy(algorithm: str, device: Any, target: str | None, **sizes: int) -> Policy:
    on_gpu = getattr(device, "type", None) == "cuda" and driver.devices()
    named = placement.named_target(target)
    if named.kind == "cpu" if named else not on_gpu:
        size = sum(value for name, value in sizes.items() if name.endswith("_size"))
        return Policy(1, _CPU_TILE_BYTES // max(size, 4), limit=_CPU_LIMIT)
    return select_policy(algorithm, present_budget(device.index) if on_gpu else "h100", **sizes)


def _text(element: Element) -> str:
    return f"records of {element.width} {element.dtype}" if element.width else element.dtype


def index_type(count: int) -> str:
    return "int32" if count <= NARROW_LIMIT else "int64"


@functools.cache
def dtype_name(dtype: Any, what: str) -> str:
    """The name of a PyTorch or NumPy type that the primitives support."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise ArgumentError(f"{what} has the unsupported dtype {name}: the dtypes are {', '.join(DTYPES)}")
    return name


def take(name: str, array: Array, records: bool = True) -> Input:
    """Check an array of scalars, or with `records` also one of rows."""
    if is_torch(array):
        if array.is_nested or array.layout is not sys.modules["torch"].strided:
            raise ArgumentError(f"{name} must be a dense tensor, but is sparse or nested")
        data = array.contiguous().resolve_neg()
    elif isinstance(array, np.ndarray):
        data = np.ascontiguousarray(array)
    else:
        raise ArgumentError(f"{name} must be a PyTorch tensor or a NumPy array, not a {type(array).__name__}")
    shape = array.shape
    if len(shape) == 1:
        return Input(name, data, _element(array.dtype, name, None), shape[0])
    if records and len(shape) == 2 and 1 <= shape[1] <= _WIDEST:
        return Input(name, data, _element(array.dtype, name, shape[1]), shape[0])
    also = f", or two for records of 1 to {_WIDEST} fields" if records else ""
    raise ArgumentError(f"{name} must have one dimension{also}, but has shape {tuple(shape)}")


@functools.cache
def _element(dtype: Any, what: str, width: int | None) -> Element:
    return Element(dtype_name(dtype, what), width)


@dataclass(slots=True)
class Pairs:
    """Keys, and perhaps a value for each."""

    keys: Input
    values: Input | None

    @staticmethod
    def take(
        keys: Array, values: Array | None, records: bool = True, names: tuple[str, str] = ("keys", "values")
    ) -> Pairs:
        checked = take(names[0], keys, records)
        return Pairs(checked, None if values is None else checked.beside(names[1], values))

    @property
    def data(self) -> list[Array]:
        return [side.data for side in (self.keys, self.values) if side]

    @property
    def types(self) -> tuple[str, Element, Element | None]:
        """Of an index, a key and a value."""
        fields = max(side.element.fields for side in (self.keys, self.values) if side)
        return index_type(self.keys.length * fields), self.keys.element, self.values.element if self.values else None

    def policy(self, algorithm: str, choice: PolicyChoice, **more: int) -> Policy:
        value_size = self.values.size if self.values else 0
        return self.keys.policy(algorithm, choice, key_size=self.keys.size, value_size=value_size, **more)


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ArgumentError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(value)


def whole_numbers(name: str, values: Any) -> NDArray[np.int64]:
    """A sequence of integers on the host, from wherever it is."""
    array = np.asarray(values.cpu() if is_torch(values) else values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ArgumentError(f"{name} must be one row of integers, not {array.dtype} of shape {array.shape}")
    return array.astype(np.int64)


def segment_offsets(offsets: Any, of: Input) -> NDArray[np.int64]:
    """Check the starts of consecutive segments, with the end of the last."""
    array = whole_numbers("offsets", offsets)
    if not array.size or array[0] != 0 or array[-1] != of.length:
        found = f"run from {array[0]} to {array[-1]}" if array.size else "are empty"
        raise ArgumentError(f"offsets must run from 0 to {of.length}, the length of {of.name}, but {found}")
    if (falls := np.flatnonzero(array[1:] < array[:-1])).size:
        at = falls[0]
        raise ArgumentError(f"offsets must not decrease, but offsets[{at}] is {array[at]} and the next {array[at + 1]}")
    return array


def operator_for(
    op: str | Function, of: Input, initial: Any = None, dtype: Any = None, needs_start: str = ""
) -> tuple[Operation, tuple[Any, ...]]:
    """An operation, and the launch arguments for its initial value. `needs_start` says why it must have a start."""
    found = operation(op, of.element, None if dtype is None else dtype_name(dtype, "the result"), initial is not None)
    if initial is None:
        if needs_start and found.neutral is None:
            raise ArgumentError(f"{needs_start} needs `initial`, since the identity of your operator is not known")
        return found, ()
    return found, fields_of("initial", initial, found.result)


def fields_of(name: str, value: Any, element: Element) -> tuple[Any, ...]:
    """One element that the caller gives as a number, or as a sequence of them for a record."""
    value = value.tolist() if hasattr(value, "tolist") else value
    fields = tuple(value) if isinstance(value, tuple | list) else (value,) * element.fields
    low, high = (0, 0) if element.is_float else ir.DTYPES[element.dtype].limits
    fit = (isinstance(x, int | float) if element.is_float else isinstance(x, int) and low <= x <= high for x in fields)
    if len(fields) != element.fields or not all(fit):
        raise ArgumentError(f"{name} must be like an element of {_text(element)}, not {value!r}")
    return fields
