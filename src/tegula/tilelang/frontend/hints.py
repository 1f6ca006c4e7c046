"""The `annotations` of tile ops. Most only steer TileLang's own lowering, but some are arguments by another route."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tegula.tilelang.frontend.mistakes import KernelError

_MEANINGFUL = frozenset({
    "barrier", "cluster_mask", "dst_block", "is_async_copy", "is_tcgen05", "is_tma_copy", "memory_order",
    "no_implicit_async_commit_wait", "use_2cta",
})  # fmt: skip


def check_annotations(annotations: Mapping[str, Any] | None, what: str) -> None:
    """Refuse those that would change what an op does."""
    if found := sorted(_MEANINGFUL & (annotations or {}).keys()):
        raise KernelError(f"{what} does not support the annotation {found[0]!r}", "use the op, or the argument, for it")
