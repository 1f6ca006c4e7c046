"""Small random programs, each made together with its result, and many of them joined into one kernel.

A family is a function that writes a `Case`. It works the result out in NumPy or with Python's integers, and nothing
here comes from Tegula.
"""

import random
import textwrap
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch


@dataclass
class Memory:
    """One allocation, and what it must hold afterwards."""

    dtype: str
    before: np.ndarray
    after: np.ndarray

    def tensor(self, values, device="cpu"):
        return torch.tensor(values).to(getattr(torch, self.dtype)).to(device)


@dataclass
class Case:
    """In its source, `$` stands for the suffix that keeps its names apart from those of its neighbours."""

    language: str
    threads: int
    rng: random.Random
    lines: list = field(default_factory=list)
    memories: list = field(default_factory=list)
    params: dict = field(default_factory=dict)
    """For each name its annotation, and a number or else a memory and the slice of it that is passed."""
    depth: int = 0

    def pick(self, *choices):
        return self.rng.choice(choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def integers(self, shape, low=-9, high=9):
        return np.random.default_rng(self.rng.getrandbits(32)).integers(low, high + 1, shape)

    def memory(self, values, dtype):
        values = np.array(values, np.float64 if "float" in dtype else np.int64)
        self.memories.append(Memory(dtype, values, values.copy()))
        return self.memories[-1]

    def view(self, name, memory, part=...):
        self.params[name] = f"T.Tensor({memory.before[part].shape}, {memory.dtype!r})", (memory, part)

    def tensor(self, name, values, dtype):
        """Declare a parameter, and give the array in which the family leaves its final values."""
        self.view(name, memory := self.memory(values, dtype))
        return memory.after

    def scalar(self, name, value, dtype="int32"):
        self.params[name] = f"T.{dtype}", value
        return f"{name}$"

    def add(self, *lines):
        self.lines += ["    " * self.depth + line for line in lines]

    @contextmanager
    def under(self, header):
        self.add(f"{header}:")
        self.depth += 1
        yield
        self.depth -= 1


def source_of(cases):
    language, threads = cases[0].language, cases[0].threads
    params = [(f"{name}_{n}", kind) for n, case in enumerate(cases) for name, (kind, _) in case.params.items()]
    body = "\n".join(line.replace("$", f"_{n}") for n, case in enumerate(cases) for line in case.lines)
    if language == "triton":
        return _TRITON.format(", ".join(name for name, _ in params), textwrap.indent(body, " " * 4), threads // 32)
    signature = "".join(f"    {name}: {kind},\n" for name, kind in params)
    return _TILELANG.format(signature, threads, textwrap.indent(body, " " * 8))


def arguments_of(case, tensors):
    """Given a tensor for each of its memories."""
    of = {id(memory): tensor for memory, tensor in zip(case.memories, tensors, strict=True)}
    return [of[id(value[0])][value[1]] if isinstance(value, tuple) else value for _, value in case.params.values()]


_TRITON = """\
import tegula.triton as triton
import tegula.triton.language as tl
from tegula.triton.language.extra import libdevice

@triton.jit
def plus(a, b):
    return a + b

@triton.jit
def kernel({}):
{}

def launch(*args):
    kernel[(1,)](*args, num_warps={})
"""

_TILELANG = """\
import tegula.tilelang as tilelang
import tegula.tilelang.language as T

@T.prim_func
def kernel(
{}):
    with T.Kernel(1, threads={}):
        t = T.get_thread_binding()
{}

launch = tilelang.compile(kernel)
"""
