"""Writing a Python function line by line, with IR expressions as Python source.

Nothing of the user's text enters the source: variables get names of their own, and objects go into its globals.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tegula import ir
from tegula.errors import LaunchError

_FORMS = {
    **{op: f"({{}} {sign} {{}})" for op, sign in [("add", "+"), ("sub", "-"), ("mul", "*"), ("xor", "^")]},
    **{op: f"({{}} {sign} {{}})" for op, sign in [("lt", "<"), ("le", "<="), ("eq", "=="), ("ne", "!=")]},
    **{op: f"({{}} {sign} {{}})" for op, sign in [("and", "&"), ("or", "|"), ("floordiv", "//"), ("floormod", "%")]},
    "truncdiv": "({0} // {1} if {0} >= 0 else -(-{0} // {1}))",
    "truncmod": "({0} % {1} if {0} >= 0 else -(-{0} % {1}))",
    "min": "({0} if {0} < {1} else {1})",
    "max": "({0} if {0} > {1} else {1})",
    "select": "({1} if {0} else {2})",
    "shl": "({} << {})",
    "shr": "({} >> {})",
    "neg": "(-{})",
    "not": "(~{})",
    "cast": "{}",
}
_LOGIC = {"and": "({} and {})", "or": "({} or {})", "not": "(not {})", "cast": "({} != 0)"}
_DIVISIONS = ("floordiv", "floormod", "truncdiv", "truncmod")
_OVERFLOWING = ("add", "sub", "mul", "neg", "not", "shl", "cast")
_MEMO_SIZE = 2048
_LONGEST = 600
"""Characters of one expression, which keeps its nesting well within what Python's parser takes."""


def listing(items: Iterable[object]) -> str:
    """A tuple display."""
    return "(" + "".join(f"{item}, " for item in items).removesuffix(" ") + ")"


class Script:
    """The body of a function `run(*args)`."""

    def __init__(self, variables: Sequence[ir.Var]) -> None:
        self.names = {var: f"v{place}" for place, var in enumerate(variables)}
        self._lines = ["def run(*args):"]
        self._depth = 1
        self._globals: dict[str, Any] = {}
        self._remembered: dict[ir.Expr, str] = {}

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, heading: str) -> Iterator[None]:
        self.line(f"{heading}:")
        self._depth += 1
        outside = dict(self._remembered)
        yield
        self._depth -= 1
        self._remembered = outside

    def constant(self, label: str, value: object) -> str:
        """The name by which the function sees an object."""
        name = f"{label}_{len(self._globals)}"
        self._globals[name] = value
        return name

    def refuse(self, condition: str, error: Callable[..., Exception], *arguments: str) -> None:
        """Raise what `error` makes of some values, if a condition holds."""
        self.line(f"if {condition}: raise {self.constant('error', error)}({', '.join(arguments)})")

    def memoized(self, inputs: Iterable[ir.Expr], function: Callable[..., object], *arguments: str) -> str:
        """Source for a call whose result is true, and depends only on the variables of `inputs`.

        The arguments are evaluated, and the call is made, only for values of those that have not been seen lately.
        """
        known: dict[object, object] = {}

        def learn(key: object, *values: object) -> object:
            if len(known) >= _MEMO_SIZE:
                known.clear()
            known[key] = result = function(*values)
            return result

        key = f"({', '.join(sorted({self.names[var] for expr in inputs for var in expr.vars}))})"
        lookup = f"{self.constant('known', known.get)}({key})"
        return f"({lookup} or {self.constant('learn', learn)}({key}, {', '.join(arguments)}))"

    def finish(self, title: str) -> Callable[..., Any]:
        exec(compile("\n".join(self._lines), f"<launcher of {title!r}>", "exec"), self._globals)
        run: Callable[..., Any] = self._globals["run"]
        return run

    def remember(self, local: str, expr: ir.Expr) -> str:
        """Work an expression out now, for the rest of the block, and give the name or the number that holds it."""
        if expr.args and expr not in self._remembered:
            self.line(f"{local} = {self.value(expr)}")
            self._remembered[expr] = local
        return self.value(expr)

    def value(self, expr: ir.Expr) -> str:
        """Source for the value of an expression. It raises `LaunchError` if there is none, as on dividing by zero."""
        return self._source(expr, partial(_evaluate, expr, required=True))

    def truth(self, condition: ir.Expr) -> str:
        """Source for a condition. One that has no value counts as false, as it does for a `Witness`."""
        return self._source(condition, partial(_evaluate, condition, required=False))

    def _source(self, root: ir.Expr, evaluate: Callable[..., object]) -> str:
        """Integer arithmetic is spelled out. The IR's own evaluator gets the rest, and the cases that it leaves out."""
        texts = dict(self._remembered)
        conditions: list[str] = []
        for node in ir.nodes(root, skip=texts.__contains__):
            if (text := self._spell(node, [texts[arg] for arg in node.args])) is None or len(text) > _LONGEST:
                break
            texts[node] = text
            if isinstance(node, ir.Apply) and node.op in _DIVISIONS and node.args[1].range.low <= 0:
                conditions.append(f"{texts[node.args[1]]} > 0")
        if root in texts and not conditions:
            return texts[root]
        values = ", ".join(f"{self.constant('var', var)}: {self.names[var]}" for var in root.vars)
        general = f"{self.constant('evaluate', evaluate)}({{{values}}})"
        return f"({texts[root]} if {' and '.join(conditions)} else {general})" if root in texts else general

    def _spell(self, node: ir.Expr, operands: list[str]) -> str | None:
        match node:
            case _ if node.dtype.is_float:
                return None
            case ir.Var():
                return self.names[node]
            case ir.Const(value):
                return f"({value})" if value < 0 else str(value)
            case ir.Apply("shl" | "shr", (_, count)) if not count.range.within(0, node.dtype.bits):
                return None
            case ir.Apply(op) if op in _LOGIC and node.dtype is ir.BOOL:
                return _LOGIC[op].format(*operands)
            case ir.Apply(op) if op in _FORMS:
                text, (low, high) = _FORMS[op].format(*operands), node.dtype.limits
                if op in _OVERFLOWING and _may_wrap(node):
                    return f"(({text} + {-low} & {high - low}) - {-low})" if low else f"({text} & {high})"
                return text
        return None


def _may_wrap(node: ir.Apply) -> bool:
    """A value that may have wrapped is given its type's whole range, so a narrower one shows that it has not."""
    low, high = node.dtype.limits
    if node.op == "cast":
        return not node.args[0].range.within(low, high)
    return node.range.low == low and node.range.high + max(node.range.multiple, 1) > high


def _evaluate(expr: ir.Expr, values: dict[ir.Var, ir.Number], required: bool) -> ir.Number:
    value = ir.value_of(expr, values)
    if value is None and required:
        given = ", ".join(f"{var.name} = {values[var]}" for var in sorted(values, key=lambda var: var.order))
        raise LaunchError(f"`{expr}` cannot be worked out before the launch, with {given or 'no variables'}")
    return False if value is None else value
