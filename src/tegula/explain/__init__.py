"""What the compiler chose for the kernels that a program launches, and why."""

from tegula.explain.explanation import Explanation
from tegula.explain.report import Report, watch

__all__ = ["Explanation", "Report", "watch"]
