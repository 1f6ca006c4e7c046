"""Gluon is not supported. Libraries import it beside Triton, so the refusal comes only when a kernel is used."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from tegula.errors import Loc
from tegula.triton.errors import UnsupportedLanguageConstruct
from tegula.triton.language.declarations import constexpr_function
from tegula.triton.runtime.jit import JITFunction

__all__ = ["constexpr_function", "jit"]


def _refuse(what: str, loc: Loc | None = None) -> NoReturn:
    raise UnsupportedLanguageConstruct(
        f"{what} is Gluon, which Tegula does not support",
        loc,
        "write plain Triton, or TileLang for explicit layouts and schedules",
    )


@dataclass(frozen=True)
class Missing:
    """A name of Gluon's language. It may be imported and passed around, but not called."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(self.name)


class _Kernel(JITFunction):
    def build(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(self.__name__, self._source.loc)

    __call__ = build


def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Make a kernel that is refused when it is launched."""
    return _Kernel if fn is None else _Kernel(fn)
