"""Proton is not supported, so no session can start. Its scopes do what they do without one, which is nothing."""

from __future__ import annotations

from contextlib import ContextDecorator
from typing import Any

from tegula.triton.paths import PROTON, Missing

__all__ = [
    "activate", "cpu_timed_scope", "deactivate", "enter_scope", "enter_state", "exit_scope", "exit_state", "finalize",
    "scope", "state",
]  # fmt: skip


def _without_a_session(*args: Any, **kwargs: Any) -> None:
    """There is nothing to record."""


class scope(ContextDecorator):
    """Names a stretch of a program, by `with` or as a decorator."""

    __init__ = __exit__ = _without_a_session

    def __enter__(self) -> scope:
        return self


cpu_timed_scope = state = scope
activate = deactivate = finalize = enter_scope = exit_scope = enter_state = exit_state = _without_a_session

__getattr__ = Missing("triton.profiler", *PROTON).__getattr__
