"""Writing a file that the user has named, so that no failure leaves half of it."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from pathlib import Path

_TELLING = 64 << 20


def has_content(path: str | os.PathLike[str]) -> bool:
    """Whether writing to a path would destroy anything. A device or a pipe holds nothing; an empty module counts."""
    return os.path.isfile(path) and (os.path.getsize(path) > 0 or Path(path).suffix == ".py")


def opening(path: str | os.PathLike[str]) -> str:
    """As much of a file's text as it takes to tell its kind."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read(_TELLING)


def replace_text(path: str | os.PathLike[str], text: str) -> None:
    """Give a file a new text at one stroke. Links are followed, and the file keeps its permissions."""
    data = text.encode(errors="replace")
    if not has_content(path):
        Path(path).write_bytes(data)
        return
    real = Path(path).resolve()
    draft = real.with_name(f".tegula-{secrets.token_hex(8)}")
    try:
        os.close(os.open(real, os.O_WRONLY))  # a rename would pass over a file's being read-only
        draft.write_bytes(data)
        shutil.copymode(real, draft)
        draft.replace(real)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
