"""Command-line tools."""

from typing import Any

from tegula.tilelang import refusals


def __getattr__(name: str) -> Any:
    return refusals.module(f"tools.{name}") or refusals.internal("tilelang.tools", name)
