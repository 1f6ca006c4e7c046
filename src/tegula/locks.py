"""Keeping a fork safe while other threads use Tegula."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS = 10
"""How long a fork waits. The thread that it waits for could be waiting for the one that forks."""


def process_lock() -> threading.RLock:
    """A lock for a module's own state. The child of a fork finds it free: the thread that held it is not there."""
    lock = threading.RLock()
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


class _Gate:
    def __init__(self) -> None:
        self.changed, self.inside, self.forks = threading.Condition(), Counter[int](), 0

    def close(self) -> None:
        self.changed.acquire()
        self.forks += 1
        self.changed.wait_for(lambda: self.inside.keys() <= {threading.get_ident()}, _PATIENCE_SECONDS)

    def open(self) -> None:
        self.forks -= 1
        self.changed.notify_all()
        self.changed.release()

    def renew(self) -> None:
        own = {thread: depth for thread, depth in self.inside.items() if thread == threading.get_ident()}
        self.changed, self.inside, self.forks = threading.Condition(), Counter(own), 0


_gate = _Gate()
os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=_gate.renew)


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Make a fork in another thread wait for this work.

    Tracing and compiling import modules, take Python's own locks and open pipes. A child would find those held for
    ever, and would hold the pipes open.
    """
    thread = threading.get_ident()
    with _gate.changed:
        _gate.changed.wait_for(lambda: not _gate.forks or thread in _gate.inside)
        _gate.inside[thread] += 1
    try:
        yield
    finally:
        with _gate.changed:
            _gate.inside -= Counter([thread])
            _gate.changed.notify_all()
