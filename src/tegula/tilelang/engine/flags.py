"""Reading nvcc's flags, in each of their spellings. Those that cannot change a result are passed over."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tegula.tilelang.frontend.mistakes import KernelError

_SHORT_NAMES = {
    "define-macro": "D",
    "undefine-macro": "U",
    "include-path": "I",
    "system-include": "I",
    "isystem": "I",
    "pre-include": "include",
    "options-file": "optf",
    "ptxas-options": "Xptxas",
    "compiler-options": "Xcompiler",
}
_SWITCHES = ("fmad", "ftz", "prec-div", "prec-sqrt")
_WITH_A_VALUE = ("D", "U", "I", "include", "optf", "Xptxas", "Xcompiler", "maxrregcount", *_SWITCHES)


@dataclass
class Flags:
    """What some flags ask for."""

    macros: list[str] = field(default_factory=list)
    """Lines of `#define` and `#undef`, in order."""
    headers: list[str] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)
    switches: dict[str, bool] = field(default_factory=dict)
    fast_math: bool = False
    max_registers: int = 0

    def read(self, flags: Any) -> None:
        """Take in a string of flags, or a list of such strings. A later flag wins."""
        texts = [flags] if isinstance(flags, str) else flags or ()
        self._take(word for text in texts for word in ([str(text)] if _is_a_path(text) else shlex.split(text)))

    def _take(self, words: Iterable[str]) -> None:
        for name, value in _options(iter(words)):
            match name:
                case "D":
                    for macro, equals, text in (part.partition("=") for part in _items(value)):
                        self.macros += [f"#undef {macro.partition('(')[0]}", f"#define {macro} {text if equals else 1}"]
                case "U":
                    self.macros += [f"#undef {macro}" for macro in _items(value)]
                case "I":
                    self.folders += map(Path, _items(value))
                case "include":
                    self.headers += _items(value)
                case "Xptxas" | "Xcompiler":
                    self._take(value.replace(",", " ").split())
                case "use_fast_math":
                    self.fast_math = True
                case "maxrregcount" if value.isdecimal():
                    self.max_registers = int(value)
                case _ if name in _SWITCHES and value in ("true", "false"):
                    self.switches[name] = value == "true"
                case "optf":
                    raise KernelError("the flag --options-file is not supported", "list the flags in compile_flags")
                case _ if name in _WITH_A_VALUE:
                    raise KernelError(f"the flag --{name} does not take the value {value!r}")


def _is_a_path(text: Any) -> bool:
    """Such an item of a list is one word, whatever spaces it has."""
    return not isinstance(text, str) or text.startswith("/")


def _options(words: Iterator[str]) -> Iterator[tuple[str, str]]:
    """Each flag's short name and its value, which is joined to it, follows `=`, or is the next word."""
    for word in words:
        if re.fullmatch(r"-[DUI][^=].*", word, re.DOTALL):
            yield word[1], word[2:]
        elif word.startswith("-"):
            name, equals, value = word.lstrip("-").partition("=")
            name = _SHORT_NAMES.get(name, name)
            if name in _WITH_A_VALUE and not equals and not (value := next(words, "")):
                raise KernelError(f"the flag {word} needs a value")
            yield name, value


def _items(value: str) -> list[str]:
    """A value is a list, cut at the commas that are neither escaped, quoted nor in brackets."""
    items = re.findall(r'(?:\\.|"[^"]*"|\([^)]*\)|\{[^}]*\}|<[^>]*>|[^,])+', value)
    return [item.replace("\\,", ",") for item in items]
