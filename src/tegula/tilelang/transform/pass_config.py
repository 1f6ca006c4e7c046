"""The keys of `pass_configs`."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from contextvars import ContextVar, Token
from typing import Any


class PassConfigKey(enum.StrEnum):
    """Each key equals its string: `TL_DISABLE_WGMMA` is "tl.disable_wgmma"."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[str]) -> str:
        return name.lower().replace("tl_", "tl.", 1).replace("tir_", "tirx.", 1)

    # Those that Tegula follows.
    TL_DISABLE_WARP_SPECIALIZED = enum.auto()
    TL_DISABLE_TMA_LOWER = enum.auto()
    TL_DISABLE_WGMMA = enum.auto()
    TL_ENABLE_FAST_MATH = enum.auto()
    TL_DISABLE_FAST_MATH = enum.auto()
    TL_DEVICE_COMPILE_FLAGS = enum.auto()
    TL_DISABLE_THREAD_STORAGE_SYNC = enum.auto()

    # It is refused.
    TIR_ADD_LOWER_PASS = enum.auto()

    # Those that steer TVM's passes or ask for reports. They cannot change a result.
    TL_AST_PRINT_ENABLE = enum.auto()
    TL_CONFIG_INDEX_BITWIDTH = enum.auto()
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = enum.auto()
    TL_DISABLE_BUFFER_INIT_CHECK = enum.auto()
    TL_DISABLE_DATA_RACE_CHECK = enum.auto()
    TL_DISABLE_DYNAMIC_TAIL_SPLIT = enum.auto()
    TL_DISABLE_LOOP_UNSWITCHING = enum.auto()
    TL_DISABLE_OUT_OF_BOUND_WARNING = enum.auto()
    TL_DISABLE_PRELOWER_SEMANTIC_CHECK = enum.auto()
    TL_DISABLE_SHARED_MEMORY_REUSE = enum.auto()
    TL_DISABLE_SHUFFLE_ELECT = enum.auto()
    TL_DISABLE_VECTORIZE_256 = enum.auto()
    TL_DYNAMIC_ALIGNMENT = enum.auto()
    TL_EMIT_LINE_DIRECTIVES = enum.auto()
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = enum.auto()
    TL_ENABLE_ASYNC_COPY = enum.auto()
    TL_ENABLE_DUMP_IR = enum.auto()
    TL_ENABLE_LOWER_LDGSTG = enum.auto()
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = enum.auto()
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = enum.auto()
    TL_ENABLE_REDUCER_PLAN_VERBOSE = enum.auto()
    TL_ENABLE_VECTORIZE_PLANNER_VERBOSE = enum.auto()
    TL_FORCE_LET_INLINE = enum.auto()
    TL_IF_STMT_BINDING_INLINE_REPLAYABLE_BINDS = enum.auto()
    TL_LAYOUT_COST_MODEL = enum.auto()
    TL_LAYOUT_VISUALIZATION_ENABLE = enum.auto()
    TL_LAYOUT_VISUALIZATION_FORMATS = enum.auto()
    TL_LOOP_UNSWITCHING_ALLOW_NON_TRIVIAL_ELSE = enum.auto()
    TL_PASS_PROFILE = enum.auto()
    TL_PASS_PROFILE_THRESHOLD_MS = enum.auto()
    TL_PTXAS_REGISTER_USAGE_LEVEL = enum.auto()
    TL_REDUCER_FORCE_BASELINE = enum.auto()
    TL_STORAGE_REWRITE_DETECT_INPLACE = enum.auto()
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_CPU_PARALLEL = enum.auto()
    TL_CPU_PARALLEL_MIN_TRIP = enum.auto()
    TL_CUDA_COMPILER = enum.auto()
    TL_ENABLE_AUTO_SCHEDULE = enum.auto()
    TL_ENABLE_AUTO_WARP_SPECIALIZATION = enum.auto()
    TL_ENABLE_FP32X2_REDUCTION = enum.auto()
    TL_SIMPLIFY_APPLY_CONSTRAINTS_TO_BOOLEAN_BRANCHES = "apply_constraints_to_boolean_branches"
    TL_SIMPLIFY_CONVERT_BOOLEAN_TO_AND_OF_ORS = "convert_boolean_to_and_of_ors"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_PROVE_CONDITIONAL = "propagate_knowns_to_prove_conditional"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_SIMPLIFY_EXPRESSIONS = "propagate_knowns_to_simplify_expressions"
    TL_SIMPLIFY_TRANSITIVELY_PROVE_INEQUALITIES = "transitively_prove_inequalities"
    ARITH_Z3_RLIMIT = "arith.z3_rlimit"
    TIR_ENABLE_DEBUG = enum.auto()
    TIR_ENABLE_EQUIV_TERMS_IN_CSE = "tir.enable_equiv_terms_in_cse_tir"
    TL_DUMP_IR_DIR = "tl.dump_ir_path"
    TL_SIMPLIFY = "tl.Simplify"
    TL_SIMPLIFY_ENABLE_LET_INLINE = "enable_simplify_let_inline"
    TIR_DISABLE_CSE = "tirx.disable_cse_tir"
    TIR_SIMPLIFY = "tirx.Simplify"
    TIR_DISABLE_STORAGE_REWRITE = enum.auto()
    TIR_DISABLE_VECTORIZE = enum.auto()
    TIR_USE_ASYNC_COPY = enum.auto()
    TIR_MERGE_STATIC_SMEM = enum.auto()
    TIR_NOALIAS = enum.auto()
    CUDA_KERNELS_OUTPUT_DIR = "cuda.kernels_output_dir"


_entered: ContextVar[PassContext | None] = ContextVar("pass context", default=None)


class PassContext:
    """Gives `pass_configs` to the calls of `tilelang.lower` inside a `with`."""

    def __init__(self, opt_level: int = 2, config: Mapping[Any, Any] | None = None, **options: Any) -> None:
        self.config = dict(config or {})
        self._tokens: list[Token[PassContext | None]] = []

    @staticmethod
    def current() -> PassContext:
        """The innermost context entered by `with`, or an empty one."""
        return _entered.get() or PassContext()

    def __enter__(self) -> PassContext:
        self._tokens.append(_entered.set(self))
        return self

    def __exit__(self, *error: object) -> None:
        _entered.reset(self._tokens.pop())
