"""What happens to a process around its kernels: signals, forks and the interpreter's own options."""

import os
import signal
import subprocess
import sys

import pytest

KERNELS = """\
import os, signal, sys
import numpy as np
import tegula.tilelang as tilelang, tegula.tilelang.language as T, tegula.triton as triton, tegula.triton.language as tl

@triton.jit
def fill(x, VALUE: tl.constexpr):
    tl.store(x + tl.program_id(0) * 64 + tl.arange(0, 64), VALUE)

@tilelang.jit
def add(x, value):
    x: T.Tensor((4096,), T.int32)
    with T.Kernel(64) as block:
        for i in T.Parallel(64):
            x[block * 64 + i] += value

def twice(value):
    fill[(64,)](x := np.zeros(4096, np.int32), value)
    add(x, value)
    return set(x.tolist())
"""


@pytest.fixture
def run(tmp_path):
    def run(text, **settings):
        (script := tmp_path / "script.py").write_text(KERNELS + text)
        command, environment = [sys.executable, script], os.environ | settings
        return subprocess.run(command, env=environment, capture_output=True, text=True, start_new_session=True)

    return run


@pytest.fixture
def signalling_compiler(tmp_path):
    """Settings under which the first call of the C compiler sends a signal to the process's group, as Ctrl-C does."""

    def settings(name):
        script = f'#!/bin/sh\nmkdir "$0.called" 2>/dev/null && kill -{name} 0\nexec cc "$@"\n'
        (path := tmp_path / "cc").write_text(script)
        path.chmod(0o700)
        return {"CC": str(path), "TEGULA_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path)}

    return settings


def test_after_ctrl_c_in_a_compile_the_same_launch_works(run, signalling_compiler):
    text = """
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    twice(1)
except KeyboardInterrupt:
    print(twice(1))
"""
    done = run(text, **signalling_compiler("INT"))
    assert (done.stdout, done.stderr) == ("{2}\n", "")


def test_after_a_kill_in_a_compile_the_next_process_works(run, signalling_compiler):
    settings = signalling_compiler("KILL")
    assert run("twice(1)", **settings).returncode == -signal.SIGKILL
    done = run("print(twice(1))", **settings)
    assert (done.stdout, done.stderr) == ("{2}\n", "")


@pytest.mark.parametrize("where", ["cpu", "emulator"])
def test_a_forked_child_runs_old_kernels_and_compiles_new_ones(run, where):
    text = """
twice(1)
if child := os.fork():
    os.waitpid(child, 0)
print(twice(1), twice(2), flush=True)
"""
    assert run(text, TEGULA_TARGET=where).stdout == "{2} {4}\n" * 2


def test_python_may_drop_assertions_and_docstrings(run):
    done = run("print(twice(1))", PYTHONOPTIMIZE="2", PYTHONDONTWRITEBYTECODE="1")
    assert (done.stdout, done.stderr) == ("{2}\n", "")
