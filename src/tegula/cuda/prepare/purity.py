"""Find the calls of the user's C++ that only compute, so that they cost a schedule nothing.

The test is on the text, and errs toward no: one word that could wait, signal, or ask about the launch rules it out.
"""

from __future__ import annotations

import re
from dataclasses import replace

from tegula import ir
from tegula.codegen.library import PROVIDED_HEADERS

_COMMENTS = re.compile(r"""("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/""", re.DOTALL)
_HARMLESS_LINES = re.compile(
    rf'^[ \t]*#[ \t]*(?:line\b.*|include[ \t]*[<"](?:{PROVIDED_HEADERS.pattern})[>"])', re.MULTILINE
)
"""What a provided header has beyond arithmetic must still be named to be used."""
_BEYOND_ARITHMETIC = re.compile(
    r"sync|\bbar\b|barrier|fence|membar|wait|arrive|atom|\bred\.|__shared__|\.shared|mma|tma|bulk|ballot|vote|elect"
    r"|block(?:idx|dim)|grid|cta|ntid|cluster|cooperative|maxnreg|exit|volatile\b(?!\s*\()|\btl\b|#\s*include|##|\\\n",
    re.IGNORECASE,
)


def mark_pure_calls(kernel: ir.Kernel) -> ir.Kernel:
    names = {stmt.name for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Extern)}
    if not names:
        return kernel
    sources = _COMMENTS.sub(lambda match: match[1] or " ", "\n".join(kernel.sources))
    if _BEYOND_ARITHMETIC.search(_HARMLESS_LINES.sub("", sources)):
        return kernel

    def rule(stmt: ir.Stmt) -> ir.Stmt:
        pure = type(stmt) is ir.Extern and not _BEYOND_ARITHMETIC.search(stmt.name)
        return replace(stmt, pure=True) if pure and isinstance(stmt, ir.Extern) else stmt

    return replace(kernel, body=ir.transform(kernel.body, rule))
