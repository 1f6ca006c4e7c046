"""What a kernel read from outside itself while it was built, so that a launch can tell when it is out of date."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

from tegula.deferred import np
from tegula.runtime.freshness import Watch

MISSING: Any = object()


class Dependencies:
    """The globals, closure variables and attributes that the front end read, each with the value that it had.

    These are known exactly, and are tested inline at each launch. A `Watch` covers what lies behind them.
    """

    def __init__(self) -> None:
        self._tests: dict[tuple[str, int, str], tuple[object, object]] = {}
        self._followed: list[object] = []

    def lookup(self, function: Callable[..., Any], name: str) -> Any:
        """What a name means to a Python function outside its own locals and the builtins, or `MISSING`."""
        if name in function.__code__.co_freevars:
            cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
            try:
                return self.attribute(cell, "cell_contents")
            except ValueError:
                return MISSING
        value = function.__globals__.get(name, MISSING)
        if value is not MISSING:
            self._note("{owner}[{name!r}] is {value}", function.__globals__, name, value)
        else:
            self._note("{name!r} not in {owner}", function.__globals__, name, value)
        return value

    def attribute(self, owner: object, name: str) -> Any:
        """Read an attribute of something that the user may change later."""
        value = getattr(owner, name)
        if not isinstance(value, MethodType | type(len)):
            comparison = "is" if getattr(owner, name) is value else "=="
            self._note(f"{{owner}}.{{name}} {comparison} {{value}}", owner, name, value)
        return value

    def follow(self, value: object) -> None:
        """Depend on all that a value holds, and that its Python code may read."""
        self._followed.append(value)

    def _note(self, test: str, owner: object, name: str, value: object) -> None:
        self._tests[test, id(owner), name] = owner, value
        self.follow(value)
        if isinstance(value, np.ndarray):
            self._tests["{owner}.tobytes() == {value}", id(value), ""] = value, value.tobytes()

    def test(self, namespace: dict[str, Any]) -> str:
        """A Python expression that is true while nothing has changed. What it names is added to `namespace`."""
        tests = []
        for index, ((test, _, name), (owner, value)) in enumerate(self._tests.items()):
            namespace[f"owner{index}"], namespace[f"value{index}"] = owner, value
            tests.append(test.format(owner=f"owner{index}", name=name, value=f"value{index}"))
        if not (watch := Watch(*self._followed)).is_empty:
            namespace["is_fresh"] = watch.is_fresh
            tests.append("is_fresh()")
        return " and ".join(tests) or "True"
