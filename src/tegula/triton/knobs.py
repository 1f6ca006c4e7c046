"""Triton's settings. Each is an environment variable: reading a knob reads it, and setting one sets it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Knob(Generic[_T]):
    variable: str
    parse: Callable[[str], _T]
    default: str = ""

    def __get__(self, group: object, owner: object = None) -> _T:
        return self.parse(os.environ.get(self.variable, self.default))

    def __set__(self, group: object, value: Any) -> None:
        if value is None:
            os.environ.pop(self.variable, None)
        else:
            os.environ[self.variable] = str(int(value) if isinstance(value, bool) else value)


def _is_on(text: str) -> bool:
    return text.lower() in ("1", "true", "on", "yes", "y")


class _Group:
    @contextmanager
    def scope(self) -> Iterator[None]:
        """Undo, at the end, what was set in this group meanwhile."""
        knobs = {name: knob for name, knob in vars(type(self)).items() if isinstance(knob, _Knob)}
        saved = {name: os.environ.get(knob.variable) for name, knob in knobs.items()}
        try:
            yield
        finally:
            for name, text in saved.items():
                setattr(self, name, text)


class _Runtime(_Group):
    debug = _Knob("TRITON_DEBUG", _is_on)
    interpret = False
    jit_post_compile_hook = None
    """Never called. Libraries read it in order to chain their own."""


class _Language(_Group):
    fp32_default = _Knob("TRITON_F32_DEFAULT", lambda text: text or None)
    default_fp_fusion = _Knob("TRITON_DEFAULT_FP_FUSION", _is_on, default="1")


class _Autotuning(_Group):
    print = _Knob("TRITON_PRINT_AUTOTUNING", _is_on)


runtime, language, autotuning = _Runtime(), _Language(), _Autotuning()
