"""Gluon is not supported. Libraries import it beside Triton, so the refusal comes only when a kernel is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from tegula.triton.language.declarations import constexpr_function, must_use_result
from tegula.triton.paths import Gluon
from tegula.triton.runtime.jit import JITFunction

__all__ = ["GluonJITFunction", "constexpr_function", "jit", "must_use_result"]


class GluonJITFunction(JITFunction):
    """A kernel that is refused when it is launched, compiled or called."""

    def build(self, *args: Any, **kwargs: Any) -> NoReturn:
        Gluon(self.__name__).refuse(self._source.loc)

    __call__ = _binder = build


def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Make a kernel that is refused when it is launched."""
    return GluonJITFunction if fn is None else GluonJITFunction(fn)


__getattr__ = Gluon("triton.experimental.gluon").__getattr__
