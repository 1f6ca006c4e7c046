"""The autotuner behind both languages' decorators."""

from __future__ import annotations

import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tegula.errors import KernelFault, ResourceError, TegulaError, ToolchainError
from tegula.runtime import Place, streams, tracing, watching
from tegula.toolchain import driver, host, store
from tegula.tuning import records, timing
from tegula.tuning.trial import Trial

Config = TypeVar("Config")

AFRESH = "TEGULA_RETUNE"
CLUSTER = "TEGULA_RAY"
_TOO_LARGE = "does not fit: "


class TuningWarning(UserWarning):
    """A config failed, and the sweep went on without it."""


@dataclass(frozen=True)
class Outcome(Generic[Config]):
    """How one config did: its time, or why it has none."""

    config: Config
    milliseconds: float | None
    problem: str | None = None


@dataclass(frozen=True)
class Tuned(Generic[Config]):
    """The winner of a sweep."""

    config: Config
    milliseconds: float
    """Zero on the emulator, where nothing is timed."""
    outcomes: tuple[Outcome[Config], ...]


def autotune(
    name: str,
    configs: Sequence[Config],
    build: Callable[[Config], Trial],
    *,
    source: str,
    key: Any,
    place: Place,
    describe: Callable[[Any], Mapping[str, Any]] = dict,
    check: Callable[[Trial, Any], object] | None = None,
    bench: Callable[[timing.Call], Any] | None = None,
    warmup: float = 25,
    rep: float = 100,
    persist: bool = True,
) -> Tuned[Config]:
    """Find the fastest config of a kernel, leaving every tensor as it was. The winner is not launched.

    Each trial is stored as it ends, under the kernel's `name` and `source`, the `key` and the device, so a sweep that
    was done or begun before goes on where it stopped. A config that fails is reported and passed over; if all fail,
    the first error is raised. On the emulator the first config that works wins.

    Args:
        build: Traces the kernel for a config. It is called in the caller's thread.
        describe: Gives the values that tell a config from the others, in any process.
        check: Sees a trial and the result of one launch, and raises if that is wrong.
        bench: Gives the milliseconds that a call takes, in place of `timing.measure` with `warmup` and `rep`.
    """
    if not configs:
        raise ValueError(f"{name} has no configs to choose from")
    if tracing.active():
        raise TegulaError(f"{name} cannot be tuned while PyTorch traces it: call it once with real tensors first")
    record = records.Record(name, store.digest([source]), records.plain(key), records.device_name(place))
    persist &= place.target.kind != "emulator"
    if place.target.kind == "emulator" and watching.current():  # the watcher may not let so large a launch run
        check = None
    sweep = _Sweep(record, configs, describe, build, place, check, persist)
    with watching.watched_by(None):  # trials are not the program's own launches
        if place.target.kind == "emulator":
            sweep.take_first()
        else:
            sweep.time_all(warmup, rep, bench)
        return sweep.winner()


class _Sweep(Generic[Config]):
    """The state of one sweep. Configs go by their places in the list."""

    def __init__(
        self,
        record: records.Record,
        configs: Sequence[Config],
        describe: Callable[[Config], Mapping[str, Any]],
        build: Callable[[Config], Trial],
        place: Place,
        check: Callable[[Trial, Any], object] | None,
        persist: bool,
    ) -> None:
        self.record, self.configs, self.build, self.place = record, configs, build, place
        self.check, self.persist = check, persist
        self.descriptions = [records.plain(describe(config)) for config in configs]
        self.outcomes: dict[int, Outcome[Config]] = {}
        self.errors: dict[int, Exception] = {}
        self.checked: set[int] = set()
        self.advance: Callable[[], None] = lambda: None
        if persist and os.environ.get(AFRESH) != "1":
            self._recall()

    def _recall(self) -> None:
        records.recall(self.record)
        known = {records.text_of(trial["config"]): trial for trial in self.record.trials}
        texts = [records.text_of(description) for description in self.descriptions]
        for number, text in enumerate(texts):
            if (trial := known.get(text)) and texts.count(text) == 1:
                self.outcomes[number] = Outcome(self.configs[number], trial.get("milliseconds"), trial.get("problem"))
        if len(self.outcomes) == len(texts) and not self._ranking():  # the user needs the error itself
            self.outcomes.clear()

    def take_first(self) -> None:
        for number, config in enumerate(self.configs):
            with self._attempt(number):
                trial = self.build(config)
                trial.launcher.compiled(*trial.args)
                self._verify(number, trial)
                self._conclude(number, 0.0)
                return

    def time_all(self, warmup: float, rep: float, bench: Callable[[timing.Call], Any] | None) -> None:
        if not (pending := [number for number in range(len(self.configs)) if number not in self.outcomes]):
            return
        if (index := self.place.index) is not None and driver.is_capturing(index, streams.current(index)):
            raise TegulaError(f"{self.record.kernel} cannot be tuned in a CUDA graph: call it once before the capture")
        with _progress(self.record.kernel, 2 * len(pending)) as self.advance:
            if (address := os.environ.get(CLUSTER)) and bench is None:
                self._time_on_cluster(address, pending, warmup, rep)
            # Nothing is timed until all is compiled, since busy cores would disturb the times.
            for number, trial in self._compile([n for n in pending if n not in self.outcomes]).items():
                with self._attempt(number):
                    self._verify(number, trial)
                    self._conclude(number, trial.time(self.place, warmup, rep, bench))

    def _compile(self, pending: Sequence[int]) -> dict[int, Trial]:
        started: dict[int, tuple[Trial, Future[Any]]] = {}
        pool = ThreadPoolExecutor(host.core_count(), "tegula-compile")
        try:
            for number in pending:
                with self._attempt(number):
                    trial = self.build(self.configs[number])
                    started[number] = trial, pool.submit(trial.launcher.compiled, *trial.args)
            for number, (_, future) in started.items():
                with self._attempt(number):
                    future.result()
                self.advance()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return {number: trial for number, (trial, _) in started.items() if number not in self.outcomes}

    def _time_on_cluster(self, address: str, pending: Sequence[int], warmup: float, rep: float) -> None:
        """A trial with hooks cannot leave this process, and stays pending."""
        from tegula.tuning import cluster

        trials = {}
        for number in pending:
            with self._attempt(number):
                if (trial := self.build(self.configs[number])).call is None:
                    trials[number] = trial
        for number, result in cluster.time_trials(address, trials, self.place, warmup, rep):
            self.advance()
            if isinstance(result, Exception):
                self._fail(number, result)
            else:
                self._conclude(number, result)

    def _verify(self, number: int, trial: Trial) -> None:
        if self.check:
            trial.verify(self.check)
        self.checked.add(number)

    @contextmanager
    def _attempt(self, number: int) -> Iterator[None]:
        try:
            yield
        except ToolchainError:
            raise
        except Exception as error:
            self._fail(number, error)
            if isinstance(error, KernelFault) and self.place.target.kind != "cpu":
                # A GPU is unusable after a fault, and on the emulator the fault is what the user came for.
                error.add_note(f"while tuning {self.record.kernel} with {self._label(number)}")
                raise

    def _fail(self, number: int, error: Exception) -> None:
        self.errors[number] = error
        if isinstance(error, ResourceError):
            self._conclude(number, None, _TOO_LARGE + error.message.partition("\n")[0])
        else:
            self._conclude(number, None, f"{type(error).__name__}: {error}")

    def _conclude(self, number: int, milliseconds: float | None, problem: str | None = None) -> None:
        if milliseconds is not None and not 0 <= milliseconds < math.inf:
            milliseconds, problem = None, f"its time was given as {milliseconds}"
        self.outcomes[number] = Outcome(self.configs[number], milliseconds, problem)
        if self.persist:
            result = {"problem": problem} if milliseconds is None else {"milliseconds": milliseconds}
            self.record.add([{"config": self.descriptions[number], **result}])
            records.save(self.record)
        self.advance()

    def _label(self, number: int) -> str:
        return records.label(self.descriptions[number])

    def _ranking(self) -> list[tuple[float, int]]:
        return sorted((o.milliseconds, number) for number, o in self.outcomes.items() if o.milliseconds is not None)

    def winner(self) -> Tuned[Config]:
        """The fastest config that passes the check here and now, even if its time was taken elsewhere."""
        for milliseconds, number in self._ranking():
            if self.check and number not in self.checked:
                with self._attempt(number):
                    self._verify(number, self.build(self.configs[number]))
            if self.outcomes[number].problem is None:
                self._report_failures()
                return Tuned(self.configs[number], milliseconds, tuple(o for _, o in sorted(self.outcomes.items())))
        # A mistake in the kernel tells the user more than a config that is too large.
        errors = sorted(self.errors.items(), key=lambda item: (isinstance(item[1], ResourceError), item[0]))
        number, error = errors[0] if errors else (0, TegulaError(self.outcomes[0].problem))
        error.add_note(f"no config of {self.record.kernel} works; this is the error of {self._label(number)}")
        raise error

    def _report_failures(self) -> None:
        for number, error in sorted(self.errors.items()):
            if not isinstance(error, ResourceError):
                message = f"{self.record.kernel} failed with {self._label(number)}: {self.outcomes[number].problem}"
                warnings.warn(message, TuningWarning, stacklevel=4)


@contextmanager
def _progress(name: str, steps: int) -> Iterator[Callable[[], None]]:
    """A function that moves a bar on, where there is a terminal to show one."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich import console, markup, progress

    # No thread redraws it, so it cannot disturb a measurement.
    with progress.Progress(console=console.Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task(markup.escape(f"tuning {name}"), total=steps)
        yield lambda: bar.update(task, advance=1, refresh=True)
