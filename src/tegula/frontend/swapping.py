"""Giving the user's functions their observed code while a trace runs.

The code is swapped in the function itself, so it is observed whoever calls it: a descriptor, an operator or a library.
In another thread it does meanwhile what the original does.
"""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass
from types import CodeType, FunctionType

from tegula.frontend.observe import counters, is_observed, observed
from tegula.frontend.source import Definition
from tegula.locks import process_lock


@dataclass(frozen=True)
class Observed:
    """What stands in for some code."""

    code: CodeType
    counters: frozenset[str]
    """The variables of its closure that need no watching."""


_lock = process_lock()
_observed: dict[int, Observed] = {}
"""By the identity of the original."""
_originals: dict[FunctionType, CodeType] = {}
_borrowers = Counter[FunctionType]()


def original_code(function: FunctionType) -> CodeType:
    return _originals.get(function) or function.__code__


def _observe(function: FunctionType) -> Observed:
    code = function.__code__
    if is_observed(code):  # a lambda that an earlier trace made
        return Observed(code, frozenset())
    if id(code) not in _observed:
        tree = (definition := Definition(function)).tree()
        updated = counters(tree) if code.co_freevars else frozenset()
        _observed[id(code)] = Observed(observed(definition, tree, code.co_freevars), updated)
        weakref.finalize(code, _observed.pop, id(code), None).atexit = False
    return _observed[id(code)]


def borrow(function: FunctionType) -> Observed:
    """Swap a function's code until `give_back`. Raises `SourceError` if there is no source to rewrite."""
    with _lock:
        stand_in = _observed.get(id(original_code(function))) or _observe(function)
        _originals.setdefault(function, function.__code__)
        _borrowers[function] += 1
        function.__code__ = stand_in.code
        return stand_in


def give_back(function: FunctionType) -> None:
    with _lock:
        _borrowers[function] -= 1
        if not _borrowers[function]:
            function.__code__ = _originals[function]
            del _borrowers[function], _originals[function]
