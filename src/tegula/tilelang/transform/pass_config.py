"""The keys of `pass_configs`."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from contextvars import ContextVar, Token
from typing import Any

_NAMED_BY_RULE = """
    disable_warp_specialized disable_tma_lower disable_wgmma enable_fast_math disable_fast_math device_compile_flags
    disable_thread_storage_sync emit_line_directives disable_buffer_init_check disable_data_race_check
    disable_prelower_semantic_check ptxas_register_usage_level enable_ptxas_verbose_output config_index_bitwidth
    enable_reducer_plan_verbose layout_cost_model reducer_force_baseline disable_vectorize_256 enable_async_copy
    enable_lower_ldgstg enable_lower_ldgstg_predicated enable_vectorize_planner_verbose disable_shuffle_elect
    debug_merge_shared_memory_allocations enable_aggressive_shared_memory_merge disable_shared_memory_reuse
    disable_loop_unswitching loop_unswitching_allow_non_trivial_else if_stmt_binding_inline_replayable_binds
    force_let_inline ast_print_enable layout_visualization_enable layout_visualization_formats enable_dump_ir
    storage_rewrite_detect_inplace disable_out_of_bound_warning pass_profile pass_profile_threshold_ms
    disable_dynamic_tail_split dynamic_alignment
"""
_KEYS = {
    **{f"TL_{name.upper()}": f"tl.{name}" for name in _NAMED_BY_RULE.split()},
    "TL_DISABLE_SAFE_MEMORY_ACCESS": "tl.disable_safe_memory_legalize",
    "TL_DUMP_IR_DIR": "tl.dump_ir_path",
    "TL_SIMPLIFY": "tl.Simplify",
    "TL_SIMPLIFY_ENABLE_LET_INLINE": "enable_simplify_let_inline",
    "TIR_DISABLE_CSE": "tirx.disable_cse_tir",
    "TIR_SIMPLIFY": "tirx.Simplify",
    **{
        f"TIR_{name.upper()}": f"tirx.{name}"
        for name in ("disable_storage_rewrite", "disable_vectorize", "use_async_copy", "merge_static_smem", "noalias")
    },
    "CUDA_KERNELS_OUTPUT_DIR": "cuda.kernels_output_dir",
}

PassConfigKey: Any = enum.StrEnum("PassConfigKey", _KEYS)  # type: ignore[misc]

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
