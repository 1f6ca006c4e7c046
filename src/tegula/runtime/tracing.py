"""Whether PyTorch is only asking for the shapes of a function's results, with tensors that have no memory.

A launch in such a thread checks its arguments and allocates its outputs, and neither compiles nor runs anything.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

THREADS: list[int] = []
"""The threads that are tracing. On a hot path, ask `THREADS and active()`."""


def active() -> bool:
    """Whether this thread is tracing."""
    return threading.get_ident() in THREADS


@contextmanager
def shapes_only() -> Iterator[None]:
    THREADS.append(thread := threading.get_ident())
    try:
        yield
    finally:
        THREADS.remove(thread)
