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
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, start_new_session=True, timeout=200
        )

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


ENDLESS = """
import threading, time

@triton.jit
def spin(started, n):
    tl.atomic_xchg(started, 1)
    if tl.program_id(0) == tl.num_programs(0) - 1 or n < 1 << 40:
        a = tl.load(started).to(tl.float32)
        for _ in range(n):
            a = a * 0.5 + 1
        tl.store(started, a.to(tl.int32))

@tilelang.jit
def spin_threads(started, n: T.int64):
    started: T.Tensor((1,), T.int32)
    with T.Kernel(1, threads=32):
        T.atomic_add(started[0], 1)
        a = T.alloc_var(T.float32, T.get_thread_binding())
        for _ in T.serial(n):
            a = a * 0.5 + 1
        started[0] = T.cast(a, T.int32)

started = np.zeros(1, np.int32)
signal.signal(signal.SIGINT, signal.default_int_handler)

def wait_for_the_start():
    while not started[0]:
        time.sleep(0.01)
"""


@pytest.mark.parametrize(
    "launch", ["spin[(10**8,)](started, 10**5)", "spin[(64,)](started, 1 << 60)", "spin_threads(started, 1 << 60)"]
)
def test_ctrl_c_stops_a_launch_and_the_next_one_works(run, launch):
    text = f"""
threading.Thread(target=lambda: (wait_for_the_start(), os.kill(os.getpid(), signal.SIGINT))).start()
try:
    {launch}
except KeyboardInterrupt:
    print(twice(1))
"""
    done = run(ENDLESS + text, TEGULA_TARGET="cpu", TEGULA_NUM_THREADS="3")
    assert (done.stdout, done.stderr) == ("{2}\n", "")


@pytest.mark.parametrize("where", ["cpu", "emulator"])
def test_a_fork_while_another_thread_launches(run, where):
    text = """
threading.Thread(target=spin_threads, args=(started, 1 << 60), daemon=True).start()
wait_for_the_start()
if not (child := os.fork()):
    spin_threads(np.zeros(1, np.int32), 1)
    print(twice(1), flush=True)
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        os._exit(7)
    os._exit(0)
os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    done = run(ENDLESS + text, TEGULA_TARGET=where)
    assert (done.returncode, done.stdout) == (7, "{2}\n")


def test_a_fork_while_another_thread_compiles(run, tmp_path):
    text = """
import threading, time
(thread := threading.Thread(target=twice, args=(1,))).start()
while "tegula.cpu.lowering" not in sys.modules:  # its import has begun
    time.sleep(0)
if not (child := os.fork()):
    print(twice(2), flush=True)
    os._exit(0)
thread.join()
os.waitpid(child, 0)
"""
    assert run(text, TEGULA_TARGET="cpu", TEGULA_CACHE_DIR=str(tmp_path / "cache")).stdout == "{4}\n"


@pytest.mark.parametrize("where", ["cpu", "emulator"])
def test_a_dropped_kernel_frees_its_memory_maps(run, where):
    text = """
import gc

def maps():
    gc.collect()
    return open("/proc/self/maps").read().count("/tegula-")

triton.jit(fill.fn)[(1,)](np.zeros(64, np.int32), 0)
before = maps()
twice(1)
assert maps() > before
del fill, add
print(maps() - before)
"""
    assert run(text, TEGULA_TARGET=where).stdout == "0\n"
