"""Whatever a kernel takes from the Python around it, the launch after a change sees the change."""

import dataclasses
import importlib
import sys

import numpy as np
import pytest

from tegula.runtime.freshness import Watch

HEADS = {
    "triton": """import tegula.triton as triton, tegula.triton.language as tl
helper = triton.jit
@triton.jit
def kernel(out):
    tl.store(out, {value})
def launch(out):
    kernel[(1,)](out)
""",
    "tilelang": """import tegula.tilelang as tilelang, tegula.tilelang.language as T
helper = T.macro
@tilelang.jit
def launch(out):
    out: T.Tensor((1,), T.int32)
    with T.Kernel(1):
        out[0] = {value}
""",
}
HELPERS = "@helper\ndef one():\n    return 1\n@helper\ndef two():\n    return 2\n"
CHANGES = {
    "a global": ("A = 1", "A", "global A; A = 2"),
    "a global that hides a builtin": (f"{HELPERS}@helper\ndef min(a, b): return 2\nmine = min\ndel min", "min(1, 5)",
                                      "global min; min = mine"),
    "a helper": (HELPERS, "one()", "global one; one = two"),
    "a helper's global": ("A = 1\n@helper\ndef get():\n    return A", "get()", "global A; A = 2"),
    "a helper in a table": (f"{HELPERS}TABLE = dict(f=one)", "TABLE['f']()", "TABLE['f'] = two"),
    "a nested entry": ("A = dict(sizes=[0, [1]])", "A['sizes'][1][0]", "A['sizes'][1][0] = 2"),
    "a length": ("A = [0]", "len(A)", "A.append(0)"),
    "a class attribute": ("class A: size = 1", "A.size", "A.size = 2"),
    "an inherited attribute": ("class A: size = 1\nclass B(A): pass\nb = B()", "b.size", "A.size = 2"),
    "an attribute that hides its class's": ("class A: size = 1\na = A()", "a.size", "a.size = 2"),
    "a slot": ("import dataclasses\n@dataclasses.dataclass(slots=True)\nclass A: size: int\na = A(1)", "a.size",
               "a.size = 2"),
    "a property": ("class A:\n    half = 2\n    size = property(lambda self: self.half // 2)\na = A()", "a.size",
                   "A.half = 4"),
    "an array's element": ("import numpy\nA = numpy.ones(3, 'int32')", "int(A[1])", "A[1] = 2"),
    "a table's length in an attribute": ("import types\nA = types.SimpleNamespace(x=[0])", "len(A.x)", "A.x += [0]"),
    "an attribute by its name": ("class A: size = 1", "getattr(A, 'size')", "A.size = 2"),
    "an entry's type": ("A = [1]", "1 + isinstance(A[0], float)", "A[0] = 1.0"),
    "a list in a tuple": ("A = ([1],)", "A[0][0]", "A[0][0] = 2"),
    "a plain function's nested attribute": ("class A:\n    class B: size = 1\ndef get(): return A.B.size", "get()",
                                            "A.B.size = 2"),
    "a plain function's default": ("A = [1]\ndef get(a=A): return a[0]", "get()", "A[0] = 2"),
    "a partial's global": ("import functools\nA = 1\ndef add(b): return A + b\nget = functools.partial(add, 0)",
                           "get()", "global A; A = 2"),
    "a callable object": ("class A:\n    size = 1\n    def __call__(self): return self.size\na = A()", "a()",
                          "a.size = 2"),
    "a method's method": ("class A:\n    size = 1\n    def f(self): return self.size\n"
                          "    def get(self): return self.f()\na = A()", "a.get()", "a.size = 2"),
    "a special method": ("class A:\n    size = 1\n    def __getitem__(self, k): return self.size\na = A()", "a[0]",
                         "a.size = 2"),
    "a constructor's global": ("N = 1\nclass A:\n    def __init__(self): self.size = N", "A().size", "global N; N = 2"),
}  # fmt: skip


def result(launch):
    launch(out := np.zeros(1, np.int32))
    return out[0]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("language", HEADS)
def test_a_change_in_the_process(load, language, change):
    definitions, value, statement = CHANGES[change]
    module = load(f"{HEADS[language].format(value=value)}{definitions}\ndef change():\n    {statement}\n")
    assert result(module["launch"]) == 1
    module["change"]()
    assert result(module["launch"]) == 2


def test_an_assertion_in_a_test_file_does_not_lead_into_pytest():
    def factory(size):
        assert size % 256 == 0

    assert len(Watch(factory)._entries) < 10


def test_a_field_that_the_kernel_cannot_read_may_change():
    @dataclasses.dataclass
    class Settings:
        size: int = 1
        steps: int = 0

        def __call__(self):
            self.steps += 1

    settings = Settings()
    watch = Watch(lambda: settings.size)
    settings()
    assert watch.is_fresh()
    settings.size = 2
    assert not watch.is_fresh()


@pytest.mark.parametrize("language", HEADS)
def test_a_helper_in_another_file_is_edited_and_reloaded(load, language, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "edited", raising=False)
    path, head = tmp_path / "edited.py", HEADS[language].split("\n@")[0]
    path.write_text(f"{head}\n@helper\ndef get():\n    return 1\n")
    source = "import edited\n" + HEADS[language].format(value="edited.get()")
    assert result(launch := load(source)["launch"]) == 1
    path.write_text(f"{head}\n@helper\ndef get():\n    return 2\n")
    importlib.reload(sys.modules["edited"])
    assert result(launch) == result(load(source)["launch"]) == 2


@pytest.mark.parametrize("language", HEADS)
def test_a_file_that_is_edited_after_its_import_gives_the_kernel_that_was_imported(load, language, tmp_path):
    launch = load(HEADS[language].format(value=1))["launch"]
    (tmp_path / "kernels.py").write_text("\n\n" + HEADS[language].format(value=2))
    assert result(launch) == 1
