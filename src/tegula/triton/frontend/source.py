"""The text of a function under `@triton.jit`, and its syntax tree."""

from __future__ import annotations

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Callable
from functools import cached_property
from typing import Any

from tegula.errors import Loc
from tegula.frontend.source import POSTPONED, Definition, SourceError, surroundings
from tegula.triton.errors import CompilationError


class Source:
    """A function's text from its `def` on. It is that from which the function was defined, and may be replaced."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.signature = inspect.signature(function)
        self._parsed: tuple[str, ast.FunctionDef] | None = None
        inner = inspect.unwrap(function)
        self.file = inner.__code__.co_filename
        if inner.__code__.co_name == "<lambda>":
            raise CompilationError("a kernel must be defined with `def`", Loc(self.file, inner.__code__.co_firstlineno))
        try:
            self._definition = Definition(inner)
        except SourceError as error:
            raise CompilationError(error.message, error.loc, error.hint) from None
        self.surroundings: dict[str, Any] = {}
        """The variables that only the annotations in its body mention."""
        if "<locals>" in inner.__qualname__ and (sys.version_info >= (3, 14) or inner.__code__.co_flags & POSTPONED):
            notes = " ".join(re.findall(r"\w\s*:([^=\n]+)=", self._original[1]))
            self.surroundings = surroundings(inner, re.findall(r"\w+", notes))

    @cached_property
    def _original(self) -> tuple[int, str]:
        try:
            first, lines = self._definition.block
        except SourceError as error:
            raise CompilationError(error.message, error.loc, error.hint) from None
        start = next((index for index, line in enumerate(lines) if re.match(r"\s*def\s", line)), None)
        if start is None:
            raise CompilationError("a kernel must be defined with `def`", Loc(self.file, first))
        return first + start, textwrap.dedent("".join(lines[start:]))

    @cached_property
    def text(self) -> str:
        return self._original[1]

    @property
    def first_line(self) -> int:
        return self._original[0]

    @property
    def loc(self) -> Loc:
        return Loc(self.file, self.first_line)

    def tree(self) -> ast.FunctionDef:
        """The definition, with the line numbers of its file."""
        if self._parsed is None or self._parsed[0] is not self.text:
            # A comment or a string that reaches the margin keeps the rest from being dedented.
            indented = self.text[:1].isspace()
            try:
                node = ast.parse("\n" * (self.first_line - 1 - indented) + "if 1:\n" * indented + self.text).body[0]
            except SyntaxError as error:
                line = error.lineno or self.first_line
                raise CompilationError(f"invalid syntax: {error.msg}", Loc(self.file, line)) from None
            node = node.body[0] if isinstance(node, ast.If) else node
            if not isinstance(node, ast.FunctionDef):
                raise CompilationError("a kernel's source must start with `def`", self.loc)
            self._parsed = self.text, node
        return self._parsed[1]
