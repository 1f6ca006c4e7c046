"""Where Triton 1.x keeps its front end."""

from tegula.triton.dialect import require_triton_1
from tegula.triton.errors import CompilationError, OutOfResources
from tegula.triton.runtime import Autotuner, Config, JITFunction, TensorWrapper, reinterpret

__all__ = ["Autotuner", "CompilationError", "Config", "JITFunction", "OutOfResources", "TensorWrapper", "reinterpret"]

require_triton_1("triton.code_gen")
