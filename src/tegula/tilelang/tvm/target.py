"""Naming a device to compile for."""

from tegula.tilelang.backend.target import Target

__all__ = ["Target"]
