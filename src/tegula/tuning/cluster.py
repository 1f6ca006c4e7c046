"""Spreading a sweep over a Ray cluster. Each worker compiles and times whole trials on a device of its own."""

from __future__ import annotations

import importlib
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tegula.errors import LaunchError, ResourceError, ToolchainError
from tegula.runtime import Place, locate
from tegula.tuning import parcel, records
from tegula.tuning.trial import Rehearsal, Trial

TIMEOUT = "TEGULA_RAY_TIMEOUT"
_DEFAULT_SECONDS = 300
_START_SECONDS = 300


class WorkerLost(LaunchError):
    """A trial's worker died, or Ray lost it or its data."""


class _Worker:
    def start(self, target: str, device: str) -> float:
        place = locate(target=target)
        if place.index is not None and records.device_name(place) != device:
            raise LaunchError(f"it has {records.device_name(place)}, but the sweep is for {device}")
        return 0.0

    def time(self, kernel: bytes, target: str, warmup: float, rep: float, *memory: Any) -> float:
        place = locate(target=target)
        return Rehearsal(parcel.unpack(kernel, memory, target, place), place).stage().time(warmup, rep)


@dataclass(frozen=True)
class _Job:
    number: int | None
    """The trial that the worker is on. None while it starts, which does not count against any trial."""
    worker: Any
    deadline: float


def _connect(address: str) -> Any:
    """The module `ray`, joined to a running cluster at an address or "auto", unless it has joined one already."""
    try:
        ray = importlib.import_module("ray")
    except ImportError:
        raise ToolchainError("tuning on a cluster needs Ray: install it with `pip install 'tegula[ray]'`") from None
    if not ray.is_initialized():
        try:
            ray.init(address=address)
        except ConnectionError as error:
            raise ToolchainError(f"cannot join the Ray cluster at {address}: {error}") from None
    return ray


def time_trials(
    address: str, trials: Mapping[int, Trial], place: Place, warmup: float, rep: float
) -> Iterator[tuple[int, float | Exception]]:
    """Give each trial's milliseconds, or its error, as it ends. A worker that fails, dies or hangs is replaced.

    A worker may be lost through no fault of its trial's, so the trial gets a second one.
    """
    ray, limit = _connect(address), float(os.environ.get(TIMEOUT) or _DEFAULT_SECONDS)
    needs, slots = _resources(ray, place)
    spawn = ray.remote(**needs)(_Worker).remote
    target = f"cuda:sm_{place.target.gpu.capability}" if place.target.gpu else "cpu"
    packer, waiting = parcel.Packer(ray.put), list(trials)
    jobs: dict[Any, _Job] = {}
    retried: set[int] = set()
    try:
        while waiting or any(job.number is not None for job in jobs.values()):
            while len(jobs) < min(slots, len(waiting) + sum(job.number is not None for job in jobs.values())):
                worker = spawn()
                call = worker.start.remote(target, records.device_name(place))
                jobs[call] = _Job(None, worker, time.monotonic() + _START_SECONDS)
            first = min(jobs, key=lambda call: jobs[call].deadline)
            ready, _ = ray.wait(list(jobs), timeout=max(jobs[first].deadline - time.monotonic(), 0))
            call = ready[0] if ready else first
            result = _result(ray, call) if ready else TimeoutError(f"the trial took over {limit:g} s")
            job = jobs.pop(call)
            if waiting and isinstance(result, float | ResourceError):
                kernel, memory = packer.pack(trials[number := waiting.pop(0)])
                call = job.worker.time.remote(kernel, target, warmup, rep, *memory)
                jobs[call] = _Job(number, job.worker, time.monotonic() + limit)
            else:  # it is not needed, or its device may be unusable now
                ray.kill(job.worker)
            if job.number is None:
                if isinstance(result, Exception) and not (slots := slots - 1):
                    needed = "each needs Tegula, and a free device like this process's"
                    raise ToolchainError(f"no Ray worker could start ({result}): {needed}")
            elif isinstance(result, WorkerLost) and job.number not in retried:
                retried.add(job.number)
                waiting.append(job.number)
            else:
                yield job.number, result
    finally:
        for job in jobs.values():
            ray.kill(job.worker)


def _resources(ray: Any, place: Place) -> tuple[dict[str, float], int]:
    """What a worker holds, so that nothing disturbs its times: a GPU, or all of a node's cores. And how many fit."""
    kind = "CPU" if place.index is None else "GPU"
    nodes = [count for node in ray.nodes() if node["Alive"] and (count := int(node["Resources"].get(kind, 0)))]
    if not nodes:
        raise ToolchainError(f"the Ray cluster has no {kind}")
    if kind == "GPU":
        return {"num_gpus": 1, "num_cpus": 0}, sum(nodes)
    return {"num_cpus": max(nodes)}, nodes.count(max(nodes))


def _result(ray: Any, call: Any) -> float | Exception:
    try:
        return float(ray.get(call))
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ToolchainError):
            raise error.cause from None
        return error.cause if isinstance(error.cause, Exception) else LaunchError(str(error))
    except ray.exceptions.RayError:
        return WorkerLost("the worker died")
