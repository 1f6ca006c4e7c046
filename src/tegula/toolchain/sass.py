"""Reading a cubin's machine code, with the CUDA toolkit's disassembler."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tegula.errors import ToolchainError


def disassemble(cubin: bytes) -> str:
    """The SASS. It is empty for code that is not a GPU's."""
    if not cubin:
        return ""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if not (program := shutil.which("nvdisasm") or shutil.which("nvdisasm", path=toolkit)):
        raise ToolchainError(f"showing SASS needs the CUDA toolkit's nvdisasm, on PATH or in {toolkit}")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        done = subprocess.run([program, "--print-code", path], capture_output=True, text=True, check=False)
    if done.returncode:
        raise ToolchainError(f"nvdisasm failed: {done.stderr.strip()}")
    return done.stdout
