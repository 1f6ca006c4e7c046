"""Layouts that a program gives to its buffers and loops."""

from tegula.tilelang.layout.fragment import *
from tegula.tilelang.layout.layout import *
from tegula.tilelang.layout.swizzle import *
