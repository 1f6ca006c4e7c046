"""Support code kept in header files, of which only the pieces in use are printed.

A line `//: name ...` starts a piece and lists the identifiers that it defines. A piece is printed when one of them
occurs in the kernel, or in another piece that is printed. Lines `//|` make it a family, with one member for each
choice of a row from every table:

    //: tg_negate_${T}
    //| T U = i32 u32 | i64 u64
    TG_FN ${T} tg_negate_${T}(${T} a) { return (${T})-(${U})a; }

The first column of a table occurs in the name, and `-` is an empty cell. Tables above a file's first piece serve
every family in the file. Where several pieces define a name the last one wins, so later files override earlier ones.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from string import Template

_SUPPORT = Path(__file__).with_name("support")
GPU_FILES = (_SUPPORT / "common.h", _SUPPORT / "gpu.h", _SUPPORT / "gpu_memory.h")
"""The scalar support code for NVRTC."""
HOST_FILES = (_SUPPORT / "common.h", _SUPPORT / "host.h", _SUPPORT / "host_memory.h")
"""The same functions for the host's C or C++ compiler."""

PROVIDED_HEADERS = re.compile(
    r"cuda(_runtime(_api)?|_fp16|_bf16|_fp8)?\.h|c(stdint|stddef|stdio|stdlib|string|math|float|limits|assert)"
    r"|(stdint|stddef|stdio|stdlib|string|math|float|limits|assert)\.h|type_traits"
    r"|cutlass/(numeric_types|float8|half|bfloat16)\.h|tl_templates/cuda/[\w/]+\.h"
)
"""The headers that users' C++ need not find, since `user.h` has what is commonly wanted of them."""

_TOKEN = re.compile(r'//.*|^#line .*|"(?:\\.|[^"\\\n])*"|\b([A-Za-z_]\w*)', re.MULTILINE | re.ASCII)
_COLUMN = re.compile(r"\$\{(\w+)\}")

_Table = dict[str, dict[str, str]]
"""The rows, each under its first cell."""


def identifiers(code: str) -> list[str]:
    """The distinct identifiers outside strings and line comments, in order."""
    return [name for name in dict.fromkeys(_TOKEN.findall(code)) if name]


@dataclass(frozen=True)
class _Family:
    name: str
    text: str
    tables: dict[str, _Table]

    @cached_property
    def prefixes(self) -> tuple[str, ...]:
        """How the names of its members start."""
        start, *columns = _COLUMN.split(self.name)
        return tuple(start + key for key in self.tables[columns[0]]) if columns else (start,)

    def member(self, name: str) -> str | None:
        """The text that defines a name, if this family has it."""
        if not name.startswith(self.prefixes):
            return None
        pattern = _COLUMN.sub(lambda column: f"(?P<{column[1]}>{'|'.join(self.tables[column[1]])})", self.name)
        if (found := re.fullmatch(pattern, name)) is None:
            return None
        rows = [self.tables[column][key] for column, key in found.groupdict().items()]
        return Template(self.text).safe_substitute({column: cell for row in rows for column, cell in row.items()})


def _split_tables(lines: list[str]) -> tuple[dict[str, _Table], str]:
    tables: dict[str, _Table] = {}
    for line in lines:
        if line.startswith("//|"):
            head, _, rows = line[3:].partition("=")
            columns = head.split()
            for row in rows.split("|"):
                cells = ["" if cell == "-" else cell for cell in row.split()]
                tables.setdefault(columns[0], {})[cells[0]] = dict(zip(columns, cells, strict=True))
    return tables, "\n".join(line for line in lines if not line.startswith("//|")).strip()


@cache
def _read(path: Path) -> list[_Family]:
    preamble, *pieces = re.split(r"^//: ", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
    shared = _split_tables(preamble.splitlines())[0]
    families = []
    for piece in pieces:
        names, *lines = piece.splitlines()
        tables, text = _split_tables(lines)
        families += [_Family(name, text, shared | tables) for name in names.split()]
    return families


class Library:
    """The pieces of some header files."""

    def __init__(self, *paths: Path) -> None:
        self._families = [family for path in paths for family in _read(path)][::-1]
        self._prefixes = tuple({prefix for family in self._families for prefix in family.prefixes})
        self._pieces: dict[str, str | None] = {}

    def piece(self, name: str) -> str | None:
        """The text that defines a name, if there is any."""
        if not name.startswith(self._prefixes):
            return None
        if name not in self._pieces:
            members = (family.member(name) for family in self._families)
            self._pieces[name] = next((text for text in members if text is not None), None)
        return self._pieces[name]

    def text_for(self, code: str) -> str:
        """The pieces that some code needs, each after those that it needs itself."""
        seen: set[str] = set()
        ordered: list[str] = []

        def gather(text: str) -> None:
            for name in identifiers(text):
                if (piece := self.piece(name)) is not None and piece not in seen:
                    seen.add(piece)
                    gather(piece)
                    ordered.append(piece)

        gather(code)
        return "".join(f"{piece}\n\n" for piece in ordered if piece)
