"""Rewrite a function so that it touches other objects only through the current `Reader`.

Python has few ways to look into an object: attributes, subscripts, calls, operators, truth, iteration, hashing and
formatting. Each becomes a call of a hook. Everything else only passes objects along.
"""

from __future__ import annotations

import ast
import operator
import os
from collections.abc import Collection, Iterable, Mapping
from contextvars import ContextVar
from types import CodeType
from typing import Any, TypeVar

from tegula.frontend.source import POSTPONED, Definition, deep_recursion, enclosing_class, finished, nested_code

_T = TypeVar("_T")

HOOKS = "_tegula_"
"""Starts the names that a front end's own rewriting adds. Their methods tell the reader themselves what they read."""
ANNOTATION = "<annotation>"
"""The file of an annotation that is evaluated from its text."""
OPERATORS: Mapping[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}
"""By the name of the special method."""


class Reader:
    """The hooks, with the meaning that they have in plain Python. `recorder.Recorder` also takes note."""

    def __init__(self) -> None:
        self.token = object()
        """Tells one trace from another, without keeping it alive."""

    def name(self, name: str, value: _T) -> _T:
        """A name that may be a global of the caller."""
        return value

    def environment(self, variable: str, default: str) -> str:
        """An environment variable that the language itself consults."""
        return os.environ.get(variable, default)

    def imported(self, module: str | None, level: int, *names: str) -> None:
        """Follows `from module import names`."""

    def attribute(self, owner: Any, name: str) -> Any:
        return getattr(owner, name)

    def item(self, owner: Any, key: Any) -> Any:
        return owner[key]

    def contains(self, item: Any, owner: Any) -> bool:
        return item in owner

    def identical(self, first: Any, second: Any) -> bool:
        return first is second

    def operate(self, name: str, *operands: Any) -> Any:
        return getattr(operator, f"__{name}__")(*operands)

    def callee(self, function: Any, is_used: bool = True) -> Any:
        """What to call in a function's place."""
        return function

    def bound(self, *names: str) -> None:
        """Follows an assignment to globals of the caller."""

    def assigned(self, owner: _T, name: str, is_update: bool = False) -> _T:
        """An object whose attribute is about to be set or deleted, or with `is_update` changed by `+=` or its kin."""
        return owner

    def stored(self, owner: Any, is_update: bool = False) -> Any:
        """What to set or delete an item of, in an object's place."""
        return owner

    def tested(self, value: _T) -> _T:
        """A value whose truth is asked."""
        return value

    def iterated(self, value: _T) -> _T:
        return value

    def hashed(self, value: _T) -> _T:
        return value

    def entered(self, value: _T) -> _T:
        """A context manager."""
        return value

    def returned(self, value: _T) -> _T:
        """What a function returns or yields, perhaps to a library."""
        return value

    def whole(self, value: _T, *others: object) -> _T:
        """Values of which anything may be read."""
        return value

    def unpacked(self, items: Iterable[Any], is_nested: bool) -> Iterable[Any]:
        """What a loop runs over, where its target unpacks each item."""
        return map(self.whole if is_nested else self.iterated, self.iterated(items))


PLAIN = Reader()
current: ContextVar[Reader] = ContextVar("reader", default=PLAIN)
_CURRENT = "<the current reader>"
"""In a tree, a constant that stands for `current`. So the code needs no new global, cell or parameter."""


class Unread(ast.Name):
    """A variable whose value only goes into its own next value. That is not noted, so a trace may count its runs."""


def counters(tree: ast.FunctionDef) -> frozenset[str]:
    """The variables that a function only updates, as in `calls += 1`."""
    nodes = list(ast.walk(tree))
    updated = {n.target.id for n in nodes if isinstance(n, ast.AugAssign) and isinstance(n.target, ast.Name)}
    return frozenset(updated - {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)})


def is_observed(code: CodeType) -> bool:
    return any(constant is current for constant in code.co_consts)


def observed(definition: Definition, tree: ast.FunctionDef, free: Collection[str]) -> CodeType:
    """Compile a function's tree, which a front end may have rewritten first."""
    code = definition.code
    names = {name for each in nested_code(code) for name in each.co_names}
    with deep_recursion():
        observer = _Observer(names, {*free, *code.co_varnames, *code.co_cellvars}, code)
        mark = ast.Expr(ast.Attribute(ast.Constant(_CURRENT), "name", ast.Load()))  # for `is_observed`
        tree.body = [ast.fix_missing_locations(ast.copy_location(mark, tree)), *observer.block(tree.body)]
        return definition.compiled(tree, free, {_CURRENT: current})


def evaluate(text: str, module: dict[str, Any], variables: Mapping[str, Any]) -> Any:
    """`eval`, for an annotation that is still text."""
    if current.get() is PLAIN:
        return eval(text, module, variables)
    tree = _Observer((), variables, None).visit(ast.parse(text.strip(), mode="eval"))
    code = compile(tree, ANNOTATION, "eval", dont_inherit=True)
    return eval(finished(code, {_CURRENT: current}), module, variables)


def _is_hook(node: ast.expr) -> bool:
    """Whether it is a front end's hook, or what one gives."""
    node = node.func if isinstance(node, ast.Call) else node
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id.startswith(HOOKS)


def _depth(target: ast.expr) -> int:
    """How many levels of a value an assignment unpacks."""
    if isinstance(target, ast.Tuple | ast.List):
        return 1 + max(map(_depth, target.elts), default=0)
    return _depth(target.value) if isinstance(target, ast.Starred) else 0


def _through(hook: str, *fields: str) -> Any:
    """A rule that passes some fields of a node through a hook."""

    def rule(self: _Observer, node: Any) -> Any:
        self.generic_visit(node)
        for field in fields:
            old = getattr(node, field)
            setattr(
                node,
                field,
                [self._wrapped(hook, each) for each in old] if type(old) is list else self._wrapped(hook, old),
            )
        return node

    return rule


class _Observer(ast.NodeTransformer):
    def __init__(self, names: Collection[str], variables: Collection[str], code: CodeType | None) -> None:
        self._names, self._variables = names, variables
        self._class = enclosing_class(code) if code else ""
        self._postpones = bool(code and code.co_flags & POSTPONED)
        self._place: dict[str, Any] = {}
        self._globals: set[str] = set()
        self._is_guarded = False
        """Inside `try`, where whether a call raises may matter even if its result does not."""

    def visit(self, node: ast.AST) -> Any:
        outer = self._place
        if hasattr(node, "lineno"):
            self._place = {name: getattr(node, name) for name in node._attributes}
        result = super().visit(node)
        self._place = outer
        return ast.copy_location(result, node) if isinstance(result, ast.AST) and result is not node else result

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        results = [self.visit(stmt) for stmt in body]
        return [new for result in results for new in (result if isinstance(result, list) else [result])]

    def _hook(self, method: str, *args: ast.expr | str | int | None) -> ast.Call:
        at = self._place
        at = {
            **at,
            "end_lineno": at["lineno"],
            "end_col_offset": at["col_offset"],
        }  # a method call counts as on its last line
        reader = ast.Call(ast.Attribute(ast.Constant(_CURRENT, **at), "get", ast.Load(), **at), [], [], **at)
        operands = [arg if isinstance(arg, ast.expr) else ast.Constant(arg, **at) for arg in args]
        return ast.Call(ast.Attribute(reader, method, ast.Load(), **at), operands, [], **at)

    def _wrapped(self, hook: str, node: ast.expr | None) -> Any:
        if node is None or isinstance(node, ast.Constant) or (hook == "tested" and _is_hook(node)):
            return node
        if isinstance(node, ast.Starred):
            return ast.Starred(self._hook("whole", node.value), ast.Load(), **self._place)
        return self._hook(hook, node)

    def _private(self, name: str) -> str:
        is_private = self._class.lstrip("_") and name.startswith("__") and not name.endswith("__")
        return f"_{self._class.lstrip('_')}{name}" if is_private else name

    visit_If = visit_While = visit_IfExp = visit_Assert = _through("tested", "test")
    visit_BoolOp = _through("tested", "values")
    visit_FormattedValue = visit_Interpolation = _through("whole", "value")
    visit_Return = visit_Yield = _through("returned", "value")
    visit_YieldFrom = _through("whole", "value")
    visit_Lambda = _through("returned", "body")
    visit_GeneratorExp = _through("returned", "elt")
    visit_Set = _through("hashed", "elts")
    visit_SetComp = _through("hashed", "elt")
    visit_DictComp = _through("hashed", "key")
    visit_withitem = _through("entered", "context_expr")

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_local = node.id.startswith(HOOKS) or (node.id in self._variables and node.id not in self._names)
        return (
            self._hook("name", self._private(node.id), node)
            if isinstance(node.ctx, ast.Load) and not is_local
            else node
        )

    def visit_Attribute(self, node: ast.Attribute, is_update: bool = False) -> ast.expr:
        if _is_hook(node):
            return node
        owner, name = self.visit(node.value), self._private(node.attr)
        if isinstance(node.ctx, ast.Load):
            return self._hook("attribute", owner, name)
        return ast.Attribute(self._hook("assigned", owner, name, is_update), node.attr, node.ctx)

    def visit_Subscript(self, node: ast.Subscript, is_update: bool = False) -> ast.expr:
        owner, key = self.visit(node.value), self.visit(node.slice)
        if isinstance(node.ctx, ast.Load):
            return self._hook("item", owner, key)
        return ast.Subscript(self._hook("stored", owner, is_update), key, node.ctx)

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        value = self.visit(node.value)
        return ast.Starred(self._hook("iterated", value) if isinstance(node.ctx, ast.Load) else value, node.ctx)

    def visit_keyword(self, node: ast.keyword) -> ast.keyword:
        value = self.visit(node.value)
        return ast.keyword(node.arg, value if node.arg else self._hook("iterated", value))

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        pairs = zip(node.keys, map(self.visit, node.values), strict=True)
        values = [value if key else self._hook("iterated", value) for key, value in pairs]
        return ast.Dict([key and self._wrapped("hashed", self.visit(key)) for key in node.keys], values)

    def visit_Call(self, node: ast.Call, is_used: bool = True) -> ast.expr:
        is_hook = _is_hook(node.func) and not isinstance(node.func, ast.Call)
        self.generic_visit(node)
        node.func = node.func if is_hook else self._hook("callee", node.func, is_used)
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        value = node.value
        return ast.Expr(self.visit_Call(value, self._is_guarded) if isinstance(value, ast.Call) else self.visit(value))

    def visit_Try(self, node: ast.Try | ast.TryStar) -> ast.AST:
        outer, self._is_guarded = self._is_guarded, True
        self.generic_visit(node)
        self._is_guarded = outer
        return node

    visit_TryStar = visit_Try

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return self._hook("operate", OPERATORS[type(node.op)], self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        operand = self.visit(node.operand)
        if isinstance(node.op, ast.Not) or isinstance(operand, ast.Constant):
            return ast.UnaryOp(node.op, self._wrapped("tested", operand))
        return self._hook("operate", OPERATORS[type(node.op)], operand)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        left, *rights = map(self.visit, (node.left, *node.comparators))
        match node.ops, rights:
            case [ast.Is() | ast.IsNot()], [ast.Constant()]:
                return ast.Compare(left, node.ops, rights)
            case [ast.Is() | ast.In() as op], [right]:
                return self._hook("identical" if isinstance(op, ast.Is) else "contains", left, right)
            case [ast.IsNot() | ast.NotIn() as op], [right]:
                return ast.UnaryOp(
                    ast.Not(), self._hook("identical" if type(op) is ast.IsNot else "contains", left, right)
                )
            case [op], [right]:
                return self._hook("operate", OPERATORS[type(op)], left, right)
        return ast.Compare(self._wrapped("whole", left), node.ops, [self._wrapped("whole", right) for right in rights])

    def visit_Global(self, node: ast.Global) -> ast.stmt:
        self._globals.update(node.names)
        return node

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        depth = max(map(_depth, node.targets))
        is_update = self._globals and any(isinstance(inner, Unread) for inner in ast.walk(node.value))
        self.generic_visit(node)
        node.value = self._wrapped("iterated" if depth == 1 else "whole", node.value) if depth else node.value
        names = [target.id for target in node.targets if isinstance(target, ast.Name) and target.id in self._globals]
        return [node, ast.Expr(self._hook("bound", *names), **self._place)] if names and not is_update else [node]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        node.target, node.value = self.visit(node.target), node.value and self.visit(node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        if not isinstance(node.target, ast.Name):
            target = getattr(self, f"visit_{type(node.target).__name__}")(node.target, is_update=True)
            return ast.AugAssign(
                ast.copy_location(target, node.target), node.op, self._wrapped("whole", self.visit(node.value))
            )
        old = Unread(node.target.id, ast.Load(), **self._place)
        return ast.Assign(
            [node.target], self._hook("operate", f"i{OPERATORS[type(node.op)]}", old, self.visit(node.value))
        )

    def visit_For(self, node: ast.For | ast.comprehension) -> ast.AST:
        depth = _depth(node.target)
        self.generic_visit(node)
        node.iter = self._hook("unpacked", node.iter, depth > 1) if depth else self._wrapped("iterated", node.iter)
        if isinstance(node, ast.comprehension):
            node.ifs = [self._wrapped("tested", test) for test in node.ifs]
        return node

    visit_comprehension = visit_For

    def visit_Match(self, node: ast.Match) -> ast.stmt:
        """A pattern cannot hold a call, so what it names is read with the subject."""
        patterns = (inner for case in node.cases for inner in ast.walk(case.pattern))
        named = [ast.parse(ast.unparse(p.value), mode="eval").body for p in patterns if isinstance(p, ast.MatchValue)]
        for inner in (inner for each in named for inner in ast.walk(each)):
            ast.copy_location(inner, node.subject)
        node.subject = self._hook("whole", *map(self.visit, (node.subject, *named)))
        for case in node.cases:
            case.guard, case.body = (
                case.guard and self._wrapped("tested", self.visit(case.guard)),
                self.block(case.body),
            )
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        hook = self._hook("imported", node.module, node.level, *(alias.name for alias in node.names))
        return [node, ast.copy_location(ast.Expr(hook), node)]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        """The body is rewritten if and when it is called."""
        node.decorator_list = [self._wrapped("callee", self.visit(each)) for each in node.decorator_list]
        self.visit(node.args)
        return node

    def visit_arg(self, node: ast.arg) -> ast.arg:
        node.annotation = node.annotation if self._postpones else node.annotation and self.visit(node.annotation)
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        outer, self._class = self._class, node.name
        self.generic_visit(node)
        self._class = outer
        return node
