"""Reading a DLPack capsule."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

HOST_DEVICES = (1, 3)
"""Ordinary and pinned memory."""
CUDA_DEVICES = (2, 13)
"""Device and managed memory."""
LEGACY_STREAM = 1

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu", 17: "float4_e2m1fn"}
_READ_ONLY = 1

_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class Tensor(ctypes.Structure):
    """`DLTensor`."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )

    @property
    def dtype(self) -> str:
        name = _NAMES.get(self.code) or f"{_KINDS.get(self.code, f'code{self.code}_')}{self.bits}"
        return name if self.lanes == 1 else f"{name}_x{self.lanes}"


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


def export(producer: Any) -> tuple[object, Tensor, bool]:
    """A capsule, the tensor in it, and whether that is read-only. The memory lives as long as the capsule does.

    A producer on a GPU makes its data ready for the legacy default stream.
    """
    stream = LEGACY_STREAM if producer.__dlpack_device__()[0] in CUDA_DEVICES else None
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:
        capsule = producer.__dlpack__(stream=stream)
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return capsule, Tensor.from_address(address), False
    managed = _Versioned.from_address(address)
    if managed.version[0] != 1:
        raise BufferError(f"DLPack {managed.version[0]} is not supported")
    return capsule, managed.tensor, bool(managed.flags & _READ_ONLY)
