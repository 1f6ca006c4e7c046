"""What the plugin does during a run: it counts kernels, limits sizes, and shows each fault at its line."""

from __future__ import annotations

import gc
import sys
from collections import Counter, defaultdict
from collections.abc import Generator
from contextlib import nullcontext
from typing import Any

import pytest

from tegula.environment import is_portable, is_strict, traps_nans
from tegula.pytest_plugin.tracebacks import at_the_kernels_line
from tegula.runtime import auditing


class Session:
    def __init__(self, target: str, largest: int | None) -> None:
        self._target, self._largest = target, largest
        self._launches = auditing.launches = Counter[tuple[str, str]]()

    def pytest_report_header(self) -> str:
        checks = {"strict": is_strict(), "portable": is_portable(), "trapping NaNs": traps_nans()}
        words = [f"tegula: kernels run on the target {self._target}", *(name for name, on in checks.items() if on)]
        return ", ".join(words) + "; only the emulator finds races and stray accesses" * (self._target == "cpu")

    def pytest_collection_finish(self) -> None:
        """Compiling makes many objects, and each full collection of them would go over all of PyTorch's too."""
        gc.freeze()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        with self._limit():
            return (yield)

    pytest_runtest_setup = pytest_runtest_call

    def _limit(self) -> Any:
        if self._largest is None or "torch" not in sys.modules:
            return nullcontext()
        from tegula.pytest_plugin.sizes import SizeLimit

        return SizeLimit(self._largest)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        if call.excinfo is not None and (error := at_the_kernels_line(call.excinfo.value)):
            call.excinfo = pytest.ExceptionInfo.from_exception(error)
        return (yield)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output["tegula"] = list(self._launches.items())

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._launches.update(dict(getattr(node, "workeroutput", {}).get("tegula", ())))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        by_place: dict[str, list[int]] = defaultdict(list)
        for (place, _), launches in sorted(self._launches.items()):
            by_place[place].append(launches)
        for place, counts in by_place.items():
            kernels, total = _counted(len(counts), "kernel", "s"), _counted(sum(counts), "launch", "es")
            terminalreporter.write_line(f"tegula: {kernels} ran on {place}, in {total}")
        if not by_place:
            terminalreporter.write_line("tegula: no kernel ran", yellow=True)


def _counted(count: int, noun: str, plural: str) -> str:
    return f"{count:,} {noun}{plural * (count != 1)}"
