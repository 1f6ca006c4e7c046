"""The types and the primitive functions of the language, gathered where Triton keeps them."""

# ruff: noqa: F403, F405

from tegula.triton.frontend import ranges as _ranges
from tegula.triton.frontend import tile as _tile
from tegula.triton.frontend import types as _types
from tegula.triton.frontend.tile import tensor as tensor
from tegula.triton.frontend.tile import to_tensor as to_tensor
from tegula.triton.frontend.types import *
from tegula.triton.language import declarations as _declarations
from tegula.triton.language.basics import *
from tegula.triton.language.blocks import *
from tegula.triton.language.debugging import *
from tegula.triton.language.declarations import must_use_result as must_use_result
from tegula.triton.language.elementwise import *
from tegula.triton.language.memory import *
from tegula.triton.language.products import *
from tegula.triton.language.reductions import *
from tegula.triton.language.shapes import *

TRITON_MAX_TENSOR_NUMEL = _tile.MAX_ELEMENTS
range = _ranges.Range
static_range = _ranges.StaticRange
tuple = _types.Tuple
CONSTEXPR_0 = constexpr(0)
pi32_t = pointer_type(int32)
_unwrap_if_constexpr = _types.unwrap
_aggregate = _declarations.aggregate
builtin = _declarations.constexpr_function
