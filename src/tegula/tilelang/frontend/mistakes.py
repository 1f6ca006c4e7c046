"""Mistakes in a kernel, reported at the user's line and without the compiler's frames."""

from __future__ import annotations

import os
import sysconfig
import traceback
from functools import cache
from types import TracebackType

from tegula.errors import CompileError, Loc, TegulaError
from tegula.frontend.observe import ANNOTATION, HOOKS

_COMPILER = tuple(
    os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), package, "")
    for package in ("tilelang", "frontend", "ir", "layout")
)


class KernelError(CompileError, ValueError, TypeError, RuntimeError, AssertionError):
    """A misuse of the language. It is also each of the built-in classes that TileLang raises for one."""

    def __init__(self, message: str, hint: str | None = None, loc: Loc | None = None) -> None:
        super().__init__(message, loc, hint)


class OutsideKernel(KernelError):
    """A part of the language was used while no function was being traced."""


@cache
def _libraries() -> tuple[str, ...]:
    return (*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), "<frozen")


def _place(frames: TracebackType | None) -> Loc | None:
    """The user's innermost line in a traceback, with the calls that led there."""
    loc = None
    for frame, line in traceback.walk_tb(frames):
        code = frame.f_code
        rewritten = HOOKS in code.co_varnames
        if code.co_filename.startswith((*_COMPILER, ANNOTATION)) or (
            not rewritten and code.co_filename.startswith(_libraries())
        ):
            continue
        if loc is None or (loc.file, loc.line) != (code.co_filename, line):
            loc = Loc(code.co_filename, line, loc)
    return loc


@cache
def _also(kind: type[Exception]) -> type[CompileError]:
    """A CompileError that handlers of `kind` still catch."""
    try:
        return type("CompileError", (CompileError, kind), {"__module__": "tegula"})
    except TypeError:
        return CompileError


def reported(error: Exception, definition: Loc) -> Exception:
    """What to raise for an exception that came out of a traced function."""
    if os.environ.get("TEGULA_DEBUG") == "1":
        return error
    if isinstance(error, CompileError):
        error.loc = error.loc or _place(error.__traceback__) or definition
        return error.with_traceback(None)
    if isinstance(error, TegulaError):
        return error
    kind = type(error)
    builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    return _also(builtin)(f"{kind.__name__}: {error}".removesuffix(": "), _place(error.__traceback__) or definition)
