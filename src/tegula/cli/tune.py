"""Tune a program's kernels ahead of time, and list, export or import the results.

The program runs as under `tegula run`. Each trial is stored as it ends, so the same command goes on where an
interrupted one stopped. With no program, only the stored results are dealt with.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tegula.cli.program import add_program
from tegula.errors import TegulaError
from tegula.toolchain import store
from tegula.tuning import records, tuner


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "tegula tune [OPTIONS] [(SCRIPT | -m MODULE) [ARGS ...]]"
    parser.add_argument("--target", help="as for `tegula run`")
    parser.add_argument("--afresh", action="store_true", help="time every config again")
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="spread the trials over a running Ray cluster: auto or host:port"
    )
    parser.add_argument("--import", dest="imports", metavar="FILE", action="append", help="take results in first")
    parser.add_argument("--export", metavar="FILE", help="add all results to this file at the end")
    add_program(parser)


def execute(arguments: argparse.Namespace) -> int:
    if not store.enabled():
        arguments.refuse("results are kept in the cache, which TEGULA_CACHE=0 turns off")
    try:
        results: list[records.Record] = []
        if arguments.export:
            records.exported_before(arguments.export)
            if os.path.isdir(arguments.export) or not Path(arguments.export).parent.is_dir():
                arguments.refuse(f"--export takes a file in an existing folder, not {arguments.export!r}")
        for path in arguments.imports or ():
            print(f"imported {records.import_results(path)} results from {path}")
            results += records.read(path)
        results += records.stored_results()
        if arguments.program:
            with tempfile.TemporaryDirectory(prefix="tegula-") as folder:
                if status := _run(arguments, folder):
                    return status
                results += [record for path in sorted(Path(folder).glob("*.json")) for record in records.read(path)]
        # The file comes first, since the listing ends the command if its reader goes away.
        exported = records.export_results(arguments.export, results) if arguments.export else None
        print("\n".join(map(_summary, records.merged(results))) or "no tuning results are stored")
        if exported is not None:
            print(f"exported {exported} results to {arguments.export}")
    except BrokenPipeError:
        raise
    except (OSError, ValueError) as error:
        raise TegulaError(str(error)) from None
    return 0


def _run(arguments: argparse.Namespace, folder: str) -> int:
    settings = {
        tuner.AFRESH: "1" if arguments.afresh else None,
        tuner.CLUSTER: arguments.ray,
        records.COLLECTED: folder,
    }
    options = (["--target", arguments.target] if arguments.target else []) + (["-m"] if arguments.module else [])
    command = [sys.executable, "-m", "tegula", "run", *options, *arguments.program]
    sys.stdout.flush()
    status = subprocess.call(command, env={**os.environ, **{name: value for name, value in settings.items() if value}})
    return status if status >= 0 else 128 - status


def _summary(record: records.Record) -> str:
    configs = {records.text_of(trial["config"]) for trial in record.trials}
    failed = configs - {records.text_of(trial["config"]) for trial in record.trials if "milliseconds" in trial}
    counts = f"{len(configs)} configs" + (f", {len(failed)} unusable" if failed else "")
    best = record.best
    choice = f"{best['milliseconds']:.4g} ms with {records.label(best['config'])}" if best else "no config works"
    return f"{record.kernel} {records.text_of(record.key)} on {record.device}\n  {choice} ({counts})"
