"""Putting headers in place of the lines that include them, so that their text is part of the cache's key."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from tegula.codegen import syntax
from tegula.codegen.library import PROVIDED_HEADERS
from tegula.tilelang.frontend.mistakes import KernelError

_MOST_CHARACTERS = 8 << 20
_DEEPEST = 100
_DIRECTIVE = re.compile(
    r"""//.* | /\*[\s\S]*?\*/ | "(?:\\.|[^"\\\n])*"
    | ^[ \t]*\#[ \t]* (?: include\b[ \t]* (?: (?P<name>"[^"\n]+"|<[^>\n]+>) | (?P<macro>\w+) )
                       | (?P<opens>if) | (?P<closes>endif) | (?P<once>pragma[ \t]+once) )""",
    re.MULTILINE | re.VERBOSE,
)
_GUARD = re.compile(r"(?:\s|//.*\n|/\*[\s\S]*?\*/)*+#\s*ifndef\s+(\w+)\s+#\s*define\s+\1\b[\s\S]*#\s*endif.*\s*")


class Headers:
    """Expands the sources of one kernel, in order. A header that is not found is left for the C++ compiler."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self._included: set[Path] = set()
        """The headers that take effect once, and are sure to have done so."""
        self._guards: dict[Path, str] = {}
        self._open: list[Path] = []
        self._size = 0

    def forced(self, name: str) -> str:
        """The text for the flag `-include`."""
        if not PROVIDED_HEADERS.fullmatch(name) and self._find(name, Path()) is None:
            raise KernelError(f"compile_flags has -include {name}, and there is no such file")
        return self.expanded(f'#include "{name}"\n')

    def expanded(self, text: str, path: Path | None = None, conditions: int = 0) -> str:
        """`conditions` counts the `#if` lines that the text stands under."""

        def replacement(found: re.Match[str]) -> str:
            nonlocal conditions
            conditions += bool(found["opens"]) - bool(found["closes"])
            if found["macro"]:
                raise KernelError(f"#include {found['macro']} is not supported", "name the header itself")
            if not found["name"]:
                return "" if found["once"] else found[0]
            name, beside = found["name"][1:-1], path.parent if path else Path()
            header = self._find(name, beside if found["name"][0] == '"' else None)
            if header is None or (PROVIDED_HEADERS.fullmatch(name) and header.parent != beside.resolve()):
                return found[0]
            line = text.count("\n", 0, found.start()) + 1
            return f"{self._contents(header, conditions)}\n#line {line} {syntax.string(str(path or '<source>'))}\n"

        return _DIRECTIVE.sub(replacement, text)

    def _find(self, name: str, beside: Path | None) -> Path | None:
        folders = [Path()] if Path(name).is_absolute() else [*filter(None, [beside]), *self._folders]
        return next((path.resolve() for folder in folders if (path := folder / name).is_file()), None)

    def _contents(self, header: Path, conditions: int) -> str:
        if header in self._included:
            return ""
        text = header.read_text(encoding="utf-8-sig", errors="replace")
        pragma, guarded = any(found["once"] for found in _DIRECTIVE.finditer(text)), bool(_GUARD.fullmatch(text))
        if pragma or guarded:
            if header in self._open:
                return ""
            self._included.update([header] if conditions == 0 else [])
        self._size += len(text)
        if self._size > _MOST_CHARACTERS or len(self._open) > _DEEPEST:
            limit = f"{_MOST_CHARACTERS >> 20} MiB, or {_DEEPEST} levels"
            raise KernelError(f"with #include of {header}, the headers come to more than {limit}")
        self._open.append(header)
        text = f"#line 1 {syntax.string(str(header))}\n{self.expanded(text, header, conditions - guarded)}"
        self._open.pop()
        guard = self._guards.setdefault(header, f"TG_HEADER_{len(self._guards)}")
        return f"#ifndef {guard}\n#define {guard}\n{text}\n#endif" if pragma else text
