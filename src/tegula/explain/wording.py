"""Expressions, names and sizes, in the words that the terminal and the page share."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tegula import ir

_TYPE_MARKS = re.compile(r"(?<=\d):u?int\d+\b|\bu?int\d+\((\w+)\)")


def expression(expr: ir.Expr, longest: int = 200) -> str:
    """Without its integer types; and an ellipsis if it is too long to be worth reading."""
    text = _TYPE_MARKS.sub(lambda found: found[1] or "", ir.expr_text(expr))
    return text if len(text) <= longest else "…"


def names(buffers: Iterable[ir.Buffer]) -> str:
    return ", ".join(dict.fromkeys(buffer.name for buffer in buffers))


def tile(buffer: ir.Buffer) -> str:
    return f"{buffer.dtype.name}[{', '.join(map(str, buffer.extents))}]"


def size(nbytes: int) -> str:
    return f"{nbytes} B" if nbytes < 1024 else f"{nbytes / 1024:.1f} KiB".replace(".0 ", " ")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def swizzle(buffer: ir.Buffer) -> str:
    return f"{buffer.tiling.swizzle}-byte swizzle" if buffer.tiling else ""


def shortened(listing: str, most: int = 5) -> str:
    """A list of names, with no more than so many spelled out."""
    items = listing.split(", ")
    return listing if len(items) <= most else f"{', '.join(items[: most - 1])} and {len(items) - most + 1} more"
