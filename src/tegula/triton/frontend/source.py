"""The text of a function under `@triton.jit`, and its syntax tree."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any

from tegula.errors import Loc
from tegula.triton.errors import CompilationError


class Source:
    """A function's text from its `def` on. It is read when the function is defined, and may be replaced."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.signature = inspect.signature(function)
        self.file, self.first_line = function.__code__.co_filename, function.__code__.co_firstlineno
        try:
            lines, self.first_line = inspect.getsourcelines(function)
        except OSError:
            raise CompilationError(
                f"the source of {function.__name__} cannot be found",
                self.loc,
                "define it in a file or a notebook cell, not in a string, under %%time or at the bare prompt",
            ) from None
        start = next((index for index, line in enumerate(lines) if re.match(r"\s*def\s", line)), None)
        if start is None:
            raise CompilationError("a kernel must be defined with `def`", self.loc)
        self.first_line += start
        self.text = textwrap.dedent("".join(lines[start:]))
        self._parsed: tuple[str, ast.FunctionDef] | None = None

    @property
    def loc(self) -> Loc:
        return Loc(self.file, self.first_line)

    def tree(self) -> ast.FunctionDef:
        """The definition, with the line numbers of its file."""
        if self._parsed is None or self._parsed[0] is not self.text:
            # A comment or a string that reaches the margin keeps the rest from being dedented.
            indented = self.text[:1].isspace()
            try:
                node = ast.parse("if 1:\n" * indented + self.text).body[0]
            except SyntaxError as error:
                line = self.first_line + (error.lineno or 1) - 1 - indented
                raise CompilationError(f"invalid syntax: {error.msg}", Loc(self.file, line)) from None
            node = node.body[0] if isinstance(node, ast.If) else node
            if not isinstance(node, ast.FunctionDef):
                raise CompilationError("a kernel's source must start with `def`", self.loc)
            self._parsed = self.text, ast.increment_lineno(node, self.first_line - 1 - indented)
        return self._parsed[1]
