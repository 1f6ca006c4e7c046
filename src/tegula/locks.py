"""Locks that a fork cannot leave held."""

from __future__ import annotations

import os
import threading


def process_lock() -> threading.RLock:
    """A lock for a module's own state. The child of a fork finds it free: the thread that held it is not there."""
    lock = threading.RLock()
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock
