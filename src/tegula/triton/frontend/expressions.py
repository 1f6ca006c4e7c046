"""Evaluating a kernel's expressions. Compile-time values are plain Python, and the rest are tensors."""

from __future__ import annotations

import ast
import builtins
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from tegula import ir
from tegula.errors import CompileError
from tegula.frontend.function import Source
from tegula.frontend.inquiry import MISSING
from tegula.frontend.observe import OPERATORS
from tegula.frontend.probes import is_breakpoint
from tegula.triton.errors import UnsupportedLanguageConstruct
from tegula.triton.frontend import tile
from tegula.triton.frontend.arithmetic import truth
from tegula.triton.frontend.showing import shown
from tegula.triton.frontend.structures import Composite, Unbound, rebuilt
from tegula.triton.frontend.tile import tensor
from tegula.triton.frontend.trace import current
from tegula.triton.frontend.types import Tuple, constexpr, constexpr_type
from tegula.triton.language.python import BUILTINS

_LONGEST_COPY = 32
"""A longer list from outside the kernel stays as it is, so that only the items that are used have to be watched."""


def plain(value: Any, whatever_the_length: bool = False) -> Any:
    """A value as kernels hold it: without `constexpr` wrappers, and with one kind of sequence."""
    if isinstance(value, constexpr):
        return plain(current().recorder.attribute(value, "value"), whatever_the_length)
    if not isinstance(value, tuple | list | Composite):
        return value
    recorder = current().recorder
    if isinstance(value, Composite):
        return recorder.whole(value) if recorder.tape.tracks(value) else value
    is_long_list = isinstance(value, list) and len(value) > _LONGEST_COPY
    if is_long_list and recorder.tape.tracks(value) and not whatever_the_length:
        return value
    items = [plain(item, whatever_the_length) for item in recorder.iterated(value)]
    return rebuilt(value if hasattr(value, "_fields") else Tuple(), items)


def condition_of(value: Any) -> ir.Expr:
    """The truth of a value, which is `TRUE` or `FALSE` where it is known while compiling."""
    if not isinstance(value, tensor):
        return ir.TRUE if current().recorder.tested(value) else ir.FALSE
    if value.numel != 1:
        raise CompileError(f"a condition must be a scalar, not {value}", hint="use tl.where to choose by element")
    return current().snapshot("condition", truth(value).expr)


class Evaluator:
    """The variables of one call of a function, and the meaning of expressions over them."""

    def __init__(self, source: Source, arguments: Mapping[str, Any]) -> None:
        self.source, self.trace = source, current()
        self.scope, self.recorder = dict(arguments), self.trace.recorder

    def locate(self, node: ast.expr | ast.stmt) -> None:
        if self.trace.loc.line != node.lineno:
            self.trace.loc = replace(self.trace.loc, line=node.lineno)

    def evaluate(self, node: ast.expr) -> Any:
        if (rule := getattr(self, f"_{type(node).__name__}", None)) is None:
            self.locate(node)
            raise UnsupportedLanguageConstruct(f"`{ast.unparse(node)}` is not supported in a kernel")
        return rule(node)

    def operate(self, node: ast.expr | ast.stmt, op: ast.AST, *operands: Any) -> Any:
        self.locate(node)
        if isinstance(op, ast.MatMult) and any(isinstance(operand, tensor) for operand in operands):
            raise UnsupportedLanguageConstruct("tensors have no operator @", hint="use tl.dot")
        match op, operands:
            case ast.Not(), [value]:
                return ~truth(value) if isinstance(value, tensor) else not self.recorder.tested(value)
            case ast.Is() | ast.IsNot(), _:
                return self.recorder.identical(*operands) is isinstance(op, ast.Is)
            case ast.In() | ast.NotIn(), [item, items]:
                items = tuple(self._unpacked(items)) if isinstance(item, tensor) else items  # it has no hash
                return self.recorder.contains(item, items) is isinstance(op, ast.In)
        return plain(self.recorder.operate(OPERATORS[type(op)], *(plain(operand, True) for operand in operands)))

    def bind(
        self, target: ast.expr, value: Any, typed: Callable[[str | None, Any], Any] = lambda _, value: value
    ) -> None:
        """Assign to a name, to an item of a tuple, or to several of these. `typed` sees each name with its value."""
        match target:
            case ast.Name(name):
                self.scope[name] = value = typed(name, value)
                if self.trace.probes:
                    self.trace.probes.bind(name, shown(value))
            case ast.Tuple(targets) | ast.List(targets):
                values = list(self._unpacked(value))
                for index, item in enumerate(targets):
                    if isinstance(item, ast.Starred) and len(values) >= len(targets) - 1:
                        rest = slice(index, index + len(values) - len(targets) + 1)
                        values[rest] = [Tuple(values[rest])]
                if len(values) != len(targets):
                    fault = "too many" if len(values) > len(targets) else "not enough"
                    raise ValueError(f"{fault} values to unpack (expected {len(targets)}, got {len(values)})")
                for item, part in zip(targets, values, strict=True):
                    self.bind(item.value if isinstance(item, ast.Starred) else item, part, typed)
            case ast.Subscript(owner, index) if isinstance(whole := plain(self.evaluate(owner), True), tuple):
                items = list(whole)
                items[self.evaluate(index)] = typed(None, value)
                self.bind(owner, rebuilt(whole, items))
            case _:
                raise UnsupportedLanguageConstruct(
                    f"cannot assign to `{ast.unparse(target)}`",
                    hint="tensors are values: make a new one with tl.where, or write memory with tl.store",
                )

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        name = node.id
        value = self.scope.get(name, MISSING)
        if value is MISSING:
            value = plain(self._outside(name))
        if value is MISSING:
            value = BUILTINS.get(name) or plain(self.recorder.global_variable(vars(builtins), name))
        if value is MISSING:
            value = Unbound("is not defined")
        if isinstance(value, Unbound):
            self.locate(node)
            raise NameError(f"{name} {value.reason}")
        return value

    def _outside(self, name: str) -> Any:
        """What a name means to the function outside its own locals and the builtins, or `MISSING`."""
        function = self.source.function
        if name not in function.__code__.co_freevars:
            value = self.source.surroundings.get(name, MISSING)
            if value is MISSING:
                return self.recorder.global_variable(function.__globals__, name)
            self.recorder.tape.hold(value)
            return value
        self.recorder.tape.hold(cell := (function.__closure__ or ())[function.__code__.co_freevars.index(name)])
        try:
            return self.recorder.attribute(cell, "cell_contents")
        except ValueError:
            return MISSING

    def _Attribute(self, node: ast.Attribute) -> Any:
        owner = self.evaluate(node.value)
        self.locate(node)
        return self.attribute(node, owner)

    def attribute(self, node: ast.Attribute, owner: Any) -> Any:
        try:
            return plain(self.recorder.attribute(owner, node.attr))
        except AttributeError:
            if node.attr == "value" and not isinstance(owner, tensor):
                return owner
            if node.attr == "values" and isinstance(owner, list):
                return plain(owner, True)
            if node.attr == "type" and not isinstance(owner, tensor):
                return constexpr_type(owner)
            if not isinstance(owner, int | float):
                raise
        return plain(getattr(tile.to_tensor(owner), node.attr))

    def _Subscript(self, node: ast.Subscript) -> Any:
        owner, index = self.evaluate(node.value), self.evaluate(node.slice)
        self.locate(node)
        return self.item(owner, index)

    def item(self, owner: Any, index: Any) -> Any:
        return plain(self.recorder.item(owner, index))

    def _Lambda(self, node: ast.Lambda) -> Callable[..., Any]:
        """It sees the variables as they are now."""
        given, scope = node.args, dict(self.scope)
        if given.vararg or given.kwarg or given.kwonlyargs or given.defaults:
            raise UnsupportedLanguageConstruct("a lambda in a kernel can only have plain positional parameters")
        names = [parameter.arg for parameter in (*given.posonlyargs, *given.args)]

        def function(*values: Any) -> Any:
            if len(values) != len(names):
                raise TypeError(f"this lambda takes {len(names)} arguments, but is given {len(values)}")
            outer, self.scope = self.scope, scope | dict(zip(names, map(plain, values), strict=True))
            result, self.scope = self.evaluate(node.body), outer
            return result

        return function

    def _Slice(self, node: ast.Slice) -> slice:
        return slice(*(part and self.evaluate(part) for part in (node.lower, node.upper, node.step)))

    def _unpacked(self, value: Any) -> Iterator[Any]:
        return map(plain, self.recorder.iterated(value))

    def _items(self, nodes: list[ast.expr]) -> Iterator[Any]:
        for node in nodes:
            yield from (
                self._unpacked(self.evaluate(node.value)) if isinstance(node, ast.Starred) else [self.evaluate(node)]
            )

    def _Tuple(self, node: ast.Tuple | ast.List) -> Tuple:
        return Tuple(self._items(node.elts))

    _List = _Tuple

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Tuple:
        def items(loops: list[ast.comprehension]) -> Iterator[Any]:
            if not loops:
                yield self.evaluate(node.elt)
                return
            source = self.recorder.iterated(self.evaluate(loops[0].iter))
            self.locate(node)
            for item in self.trace.unrolling.trips(source):
                self.bind(loops[0].target, plain(item))
                if all(self.recorder.tested(self.evaluate(test)) for test in loops[0].ifs):
                    yield from items(loops[1:])

        outer, self.scope = self.scope, dict(self.scope)
        result, self.scope = Tuple(items(node.generators)), outer
        return result

    _GeneratorExp = _ListComp

    def _JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(map(self.evaluate, node.values))

    def _FormattedValue(self, node: ast.FormattedValue) -> str:
        value = self.recorder.whole(self.evaluate(node.value))
        if node.conversion >= 0:
            value = {"r": repr, "s": str, "a": ascii}[chr(node.conversion)](value)
        return format(value, self.evaluate(node.format_spec) if node.format_spec else "")

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self.operate(node, node.op, self.evaluate(node.operand))

    def _BinOp(self, node: ast.BinOp) -> Any:
        chain = [node]  # a long sum leans to the left, deeper than Python may recurse
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.evaluate(chain[-1].left)
        for link in reversed(chain):
            value = self.operate(link, link.op, value, self.evaluate(link.right))
        return value

    def _Compare(self, node: ast.Compare) -> Any:
        def results() -> Iterator[Any]:
            left = self.evaluate(node.left)
            for op, comparator in zip(node.ops, node.comparators, strict=True):
                yield self.operate(node, op, left, left := self.evaluate(comparator))

        return _connected(results(), both=True)

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        return _connected(map(self.evaluate, node.values), both=isinstance(node.op, ast.And))

    def _Call(self, node: ast.Call, is_used: bool = True) -> Any:
        function, args = self.evaluate(node.func), list(self._items(node.args))
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            kwargs.update({keyword.arg: value} if keyword.arg else self.recorder.iterated(value))
        self.locate(node)
        if not is_used and (hint := getattr(function, "hint_if_unused", None)) is not None:
            raise CompileError(f"the result of {ast.unparse(node.func)} is not used", hint=hint)
        return self.invoke(function, args, kwargs, is_used)

    def invoke(self, function: Any, args: list[Any], kwargs: dict[str, Any], is_used: bool) -> Any:
        if is_breakpoint(function):
            return self.trace.stop()
        if function is constexpr:
            return constexpr(*args, **kwargs).value
        return plain(self.recorder.callee(function, is_used)(*args, **kwargs))


def _connected(values: Iterator[Any], both: bool) -> Any:
    """`and` or `or`: compile-time values cut it short as in Python, and tensors combine by element."""
    tensors, value = [], None
    for value in values:
        if isinstance(value, tensor):
            tensors.append(value)
        elif bool(current().recorder.tested(value)) != both:
            return value
    if len(tensors) < 2:
        return tensors[0] if tensors else value
    return reduce(operator.and_ if both else operator.or_, map(truth, tensors))
