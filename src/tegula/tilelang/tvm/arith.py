"""Reasoning about integer expressions."""

from typing import Any

from tegula.ir.simplify import proves, simplify
from tegula.tilelang.frontend.values import PrimExpr, binary, expr_of, truth, wrap


class Analyzer:
    """Tegula's simplifier, which needs no context: every variable carries its own range."""

    def simplify(self, expr: Any) -> PrimExpr:
        """The simplest form of an expression."""
        return wrap(simplify(expr_of(expr)))

    def can_prove(self, condition: Any) -> bool:
        """Whether a condition is sure to hold."""
        return proves(truth(condition))

    def can_prove_equal(self, lhs: Any, rhs: Any) -> bool:
        """Whether two expressions are sure to be equal."""
        return proves(binary("eq", lhs, rhs))
