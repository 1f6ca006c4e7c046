"""Trying one candidate: running it, checking it and timing it, and leaving the caller's tensors as they were."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tegula.runtime import Launcher, Place
from tegula.runtime.arrays import Array, is_torch
from tegula.tuning import timing


@dataclass(frozen=True)
class Trial:
    """A kernel as one config makes it, and the arguments to try it on."""

    launcher: Launcher
    args: Sequence[Any]
    call: Callable[[], Any] | None = None
    """What to run in place of `launcher(*args)`, where hooks must run with it."""

    def run(self) -> Any:
        """Launch it once, and give the result."""
        return self.call() if self.call else self.launcher.run(*self.args)

    def verify(self, check: Callable[[Trial, Any], object]) -> None:
        """Launch it once, and let `check` see the result and the arguments before they are restored."""
        with self._preserving():
            check(self, self.run())

    def time(self, place: Place, warmup: float, rep: float, bench: Callable[[timing.Call], Any] | None = None) -> float:
        """Its median time in milliseconds, with each launch starting from the same data; or what `bench` says."""
        with self._preserving() as restore:
            if bench is None:
                return statistics.median(timing.measure(self.run, warmup, rep, restore, place))
            said = bench(self.run)
            return float(said[0] if isinstance(said, Sequence) else said)

    @contextmanager
    def _preserving(self) -> Iterator[Callable[[], None]]:
        written = [self.args[place] for place in self.launcher.written()]
        restorers = [_save(tensor) for tensor in written if not isinstance(tensor, int | None)]

        def restore() -> None:
            for restorer in restorers:
                restorer()

        try:
            yield restore
        finally:
            restore()


def _save(tensor: Any) -> Callable[[], object]:
    """Copy a tensor, and give the function that puts the copy back."""
    if isinstance(tensor, Array):
        return _save(tensor.owner)
    if not is_torch(tensor):
        if hasattr(tensor, "data_ptr"):
            return _save(tensor.base)
        saved = tensor.copy()
        return lambda: tensor.__setitem__(..., saved)
    torch = sys.modules["torch"]
    # `data` hides the writes from autograd. A broadcast axis cannot be written to, and 8-bit floats may lack `copy_`.
    view = tensor.data[tuple(slice(None if step else 1) for step in tensor.stride())]
    view = view.view(torch.uint8) if view.itemsize == 1 else view
    saved = view.clone()

    def restore() -> None:
        with torch.inference_mode(view.is_inference()):
            view.copy_(saved)

    return restore
