"""The same functions as `triton.language.extra.libdevice`."""

from typing import Any

from tegula.triton.language.extra import libdevice as _libdevice

__all__ = _libdevice.__all__


def __getattr__(name: str) -> Any:
    return getattr(_libdevice, name)
