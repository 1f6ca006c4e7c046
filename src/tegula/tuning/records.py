"""Tuning results as versioned JSON: in the disk cache as they are measured, and in files that can be shipped."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from tegula.runtime import Place
from tegula.toolchain import driver, host, store

FORMAT = "tegula-tuning"
VERSION = 1
SHIPPED = "TEGULA_TUNING"
"""The environment variable that lists exported files to take results from."""

_PREFIX = "tuning-"
_FILE = "results.json"


@dataclass
class Record:
    """What is known of one sweep: of a kernel, for a key such as its shapes, on a kind of device."""

    kernel: str
    source: str
    """A hash of the kernel's text."""
    key: Any
    device: str
    trials: list[dict[str, Any]] = field(default_factory=list)
    """Each has a "config", and either "milliseconds" or a "problem"."""

    @property
    def entry(self) -> str:
        return _PREFIX + store.digest([self.kernel, self.source, text_of(self.key), self.device])

    @property
    def best(self) -> dict[str, Any] | None:
        """The fastest trial."""
        timed = [trial for trial in self.trials if "milliseconds" in trial]
        return min(timed, key=lambda trial: trial["milliseconds"], default=None)

    def add(self, trials: Iterable[dict[str, Any]]) -> None:
        """Take trials in, in place of any others of the same configs."""
        self.trials = list({text_of(trial["config"]): trial for trial in (*self.trials, *trials)}.values())


def plain(value: Any) -> Any:
    """A value as JSON holds it. What JSON has no form for is named by its text."""
    match value:
        case float() if not math.isfinite(value):
            return str(value)
        case None | int() | float() | str():
            return value
        case Mapping():
            return {str(key): plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case set() | frozenset():
            return sorted(map(plain, value), key=text_of)
    return f"{value.__module__}.{value.__qualname__}" if hasattr(value, "__qualname__") else repr(value)


def text_of(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def label(config: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in config.items())


def device_name(place: Place) -> str:
    """What results are valid for: a model of GPU and the instructions used on it, or a processor and its cores."""
    if place.index is not None and place.target.gpu:
        return f"{driver.device(place.index).name}, sm_{place.target.gpu.capability}"
    return f"cpu {store.digest(host.host_cpu().features)[:8]}, {host.core_count()} cores"


def dumps(records: Iterable[Record]) -> str:
    return json.dumps({"format": FORMAT, "version": VERSION, "results": list(map(asdict, records))}, indent=1) + "\n"


def loads(text: str | bytes) -> list[Record]:
    """Raises `ValueError` for anything that `dumps` would not write."""
    with contextlib.suppress(RecursionError):
        match json.loads(text):
            case {"format": str(name), "version": version, "results": list(results)} if name == FORMAT:
                if version != VERSION:
                    raise ValueError(f"version {version!r} of {FORMAT} cannot be read; this is version {VERSION}")
                return list(map(_record, results))
    raise ValueError(f"not a {FORMAT} document")


def _record(item: Any) -> Record:
    match item:
        case {"kernel": str(kernel), "source": str(source), "key": key, "device": str(device), "trials": list(trials)}:
            return Record(kernel, source, key, device, list(map(_trial, trials)))
    raise ValueError(f"a result is malformed: {item!r:.200}")


def _trial(item: Any) -> dict[str, Any]:
    match item:
        case {"config": dict(config), "milliseconds": int(time) | float(time)} if 0 <= time < math.inf:
            return {"config": config, "milliseconds": time}
        case {"config": dict(config), "problem": str(problem)}:
            return {"config": config, "problem": problem}
    raise ValueError(f"a trial is malformed: {item!r:.200}")


def save(record: Record) -> None:
    store.write_entry(record.entry, {_FILE: dumps([record]).encode()})


def _stored(entry: str) -> list[Record]:
    files = store.read_entry(entry)
    with contextlib.suppress(ValueError):  # another version's
        return loads(files[_FILE]) if files else []
    return []


def recall(record: Record) -> None:
    """Add the trials that shipped files and then the cache hold for a sweep."""
    paths = filter(None, os.environ.get(SHIPPED, "").split(os.pathsep))
    shipped = [_shipped(path, os.stat(path).st_mtime_ns).get(record.entry) for path in paths]
    for other in filter(None, [*shipped, *_stored(record.entry)]):
        record.add(other.trials)


@cache
def _shipped(path: str, _modified: int) -> dict[str, Record]:
    return {record.entry: record for record in _read(path)}


def _read(path: str | os.PathLike[str]) -> list[Record]:
    try:
        return loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def stored_results() -> list[Record]:
    """Every result in the disk cache."""
    found = [record for entry in store.entries() if entry.key.startswith(_PREFIX) for record in _stored(entry.key)]
    return sorted(found, key=lambda record: (record.kernel, record.device, text_of(record.key)))


def export_results(path: str | os.PathLike[str]) -> int:
    """Write every result in the disk cache to one file, and count them."""
    records = stored_results()
    Path(path).write_text(dumps(records))
    return len(records)


def import_results(path: str | os.PathLike[str]) -> int:
    """Merge an exported file into the disk cache, and count its results. A malformed file raises `ValueError`."""
    records = _read(path)
    for record in records:
        (merged,) = _stored(record.entry) or [record]
        merged.add(record.trials)
        save(merged)
    return len(records)
