"""Functions beyond the core of the language."""

from tegula.triton.language.extra import cuda, libdevice

__all__ = ["cuda", "libdevice"]
