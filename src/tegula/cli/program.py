"""The end of a command line that names a program: `SCRIPT [ARGS ...]` or `-m MODULE [ARGS ...]`."""

from __future__ import annotations

import argparse
import os


def add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its own arguments")


def named_program(arguments: argparse.Namespace) -> list[str]:
    """The script or module, and its own arguments. A command line that names none is refused."""
    words: list[str] = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not words:
        arguments.refuse("name a script, or a module after -m")
    if not arguments.module and not os.path.exists(words[0]):
        arguments.refuse(f"there is no script {words[0]!r}; a module goes after -m")
    return words
