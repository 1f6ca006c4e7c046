"""Turning the user's names into C identifiers that are legal and distinct."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

from tegula.codegen.library import HOST_FILES, Library

_RESERVED = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class compl
    concept const const_cast consteval constexpr constinit continue co_await co_return co_yield decltype default delete
    do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires restrict return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile
    wchar_t while xor xor_eq main defined unix linux i386 NULL assert offsetof va_arg va_copy va_end va_start
    threadIdx blockIdx blockDim gridDim warpSize
""".split()  # noqa: SIM905
_SUPPORT = Library(*HOST_FILES)


def identifier(name: str) -> str:
    """A spelling in ASCII that keeps clear of the prefixes of the compilers and of the support code."""
    letters = (c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    spelled = "".join(c if c.isascii() else f"u{ord(c):04x}" for c in letters)
    plain = re.sub(r"[\W_]+", "_", spelled).strip("_") or "v"
    return f"v_{plain}" if re.match(r"\d|(tg|TG)(_|$)|cuda[A-Z]|CUDA|CU_", plain) else plain


class Names:
    """The identifiers in scope. Sibling scopes reuse names, and nothing is ever shadowed."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*_RESERVED, *reserved}
        self._suffixes: dict[str, int] = {}
        self._history: list[tuple[str, str, int]] = []

    def reserve(self, *names: str) -> None:
        self._taken.update(names)

    def fresh(self, wanted: str) -> str:
        stem = identifier(wanted)
        suffix = first = self._suffixes.get(stem, 0)
        while (name := f"{stem}_{suffix}" if suffix else stem) in self._taken or _SUPPORT.piece(name) is not None:
            suffix += 1
        self._taken.add(name)
        self._suffixes[stem] = suffix + 1
        self._history.append((name, stem, first))
        return name

    def mark(self) -> int:
        return len(self._history)

    def release(self, mark: int) -> None:
        """Free the names given out since `mark`."""
        while len(self._history) > mark:
            name, stem, self._suffixes[stem] = self._history.pop()
            self._taken.remove(name)
