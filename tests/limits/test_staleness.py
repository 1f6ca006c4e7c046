"""Whatever a kernel takes from the Python around it, the launch after a change sees the change."""

import gc
import importlib
import sys
import textwrap
import weakref

import numpy as np
import pytest

from tegula import CompileError, RetraceWarning, ir
from tegula.runtime import use_target
from tegula.runtime.watching import watched_by

pytestmark = pytest.mark.filterwarnings("error::tegula.RetraceWarning")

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
    "tilelang's factory": """import tegula.tilelang as tilelang, tegula.tilelang.language as T
helper = lambda function: function
@tilelang.jit
def make():
    value = {value}
    @T.prim_func
    def kernel(out: T.Tensor((1,), T.int32)):
        with T.Kernel(1):
            out[0] = value
    return kernel
def launch(out):
    make()(out)
""",
}
PRELUDE = """
import array, collections, contextlib, contextvars, copy, dataclasses, enum, functools, json, math, operator, os
import pathlib, random, threading, types
import numpy
"""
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
    "a long tuple that a helper returns": ("A = tuple([1] for _ in range(99))\n@helper\ndef get():\n    return A",
                                           "get()[7][0]", "A[7][0] = 2"),
    "a long list's item": ("A = [1] * 100_000\n@helper\ndef get(a):\n    return a[7]", "get(A)", "A[7] = 2"),
    "a name of the language": ("import tegula.tilelang as L\nL.tegula_test = 1", "L.tegula_test", "L.tegula_test = 2"),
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

# What a plain function does, which starts as 1 and is 2 after the statement.
READS = {
    "an environment variable": ("os.environ['TEGULA_TEST'] = '1'", "return int(os.environ['TEGULA_TEST'])",
                                "os.environ['TEGULA_TEST'] = '2'"),
    "a missing variable": ("", "return int(os.getenv('TEGULA_TEST', 1))", "os.environ['TEGULA_TEST'] = '2'"),
    "a mapping's get": ("", "return int(os.environ.get('TEGULA_TEST', 1))", "os.environ['TEGULA_TEST'] = '2'"),
    "a file": ("P = pathlib.Path(__file__ + '.txt'); P.write_text('1')", "return int(P.read_text())",
               "P.write_text('2')"),
    "an open file": ("P = __file__ + '.json'; pathlib.Path(P).write_text('[1]')",
                     "with open(P) as file:\n    return json.load(file)[0]", "pathlib.Path(P).write_text('[2]')"),
    "a file that appears": ("P = pathlib.Path(__file__).parent", "return 1 + (P / 'flag').exists()",
                            "(P / 'flag').touch()"),
    "a large array": ("A = numpy.ones((999, 999), 'int32')", "return int(A[7][9])", "A[7, 9] = 2"),
    "a large list": ("A = [1] * 100_000", "table = A\nreturn table[5] + len(table) - 100_000", "A[5] = 2"),
    "a large dict": ("A = dict.fromkeys(range(100_000), 1)", "return A.get(5) + (-1 in A)", "A[-1] = 0"),
    "an array's sum": ("A = numpy.zeros(2000, 'int32')", "return 1 + int(A.sum())", "A[1999] = 1"),
    "PyTorch's tensor": ("A = torch.ones(3)", "return int(A[1])", "A.data[1] = 2"),
    "PyTorch's tolist": ("A = torch.ones(3)", "return int(A.tolist()[1])", "A.numpy()[1] = 2"),
    "PyTorch's size": ("A = torch.ones(1, 1 << 20)", "return A.size(0)", "A.resize_(2, 1)"),
    "PyTorch's flag": ("F = torch.backends.cudnn; F.benchmark = True", "return 2 - F.benchmark", "F.benchmark = False"),
    "PyTorch's submodule": ("A = torch.nn.Sequential(torch.nn.Linear(1, 1))", "return A[0].in_features",
                    "A[0] = torch.nn.Linear(2, 1)"),
    "a deque": ("A = collections.deque([1])", "return max(A)", "A.append(2)"),
    "a chain of maps": ("B = dict(n=1); A = collections.ChainMap({}, B)", "return A['n']", "B['n'] = 2"),
    "a record of an array": ("A = numpy.ones(1, [('n', 'i4')]); R = A[0]", "return int(R['n'])", "A[0] = (2,)"),
    "a builtin": ("import builtins; builtins.tegula_test = 1", "return tegula_test", "builtins.tegula_test = 2"),
    "the function's own variables": ("A = 1", "n = A\nreturn vars()['n']", "global A; A = 2"),
    "what was there before an append": ("A = [0]", "A.append(1)\nn = sum(A)\nA.pop()\nreturn n", "A[0] = 1"),
    "a byte array": ("A = bytearray([1])", "return sum(A)", "A[0] = 2"),
    "a C array": ("A = array.array('i', [1])", "return A.tolist()[0]", "A[0] = 2"),
    "a context variable": ("A = contextvars.ContextVar('a', default=1)", "return A.get()", "A.set(2)"),
    "a thread's variable": ("A = threading.local(); A.n = 1", "return A.n", "A.n = 2"),
    "a function's attribute": ("def A(): pass\nA.n = 1", "return A.n", "A.n = 2"),
    "a function's code": ("def A(): return 1\ndef B(): return 2", "return A()", "A.__code__ = B.__code__"),
    "a library's function": ("A = numpy.floor", "return int(A(1.5))", "global A; A = numpy.ceil"),
    "the second lambda on a line": ("A = [1]; F = [lambda: 5, lambda: A[0]]", "return F[1]()", "A[0] = 2"),
    "a dataclass's ==": ("@dataclasses.dataclass\nclass C: n: int\nA = C(1)", "return 1 + (A != C(1))", "A.n = 2"),
    "a repr": ("A = types.SimpleNamespace(n=1)", "return int(f'{A}'[-2])", "A.n = 2"),
    "a dataclass's factory": ("N = 1\n@dataclasses.dataclass\nclass C:\n"
                              "    n: int = dataclasses.field(default_factory=lambda: N)", "return C().n",
                              "global N; N = 2"),
    "a copy": ("A = dict(n=[1])", "return copy.deepcopy(A)['n'][0]", "A['n'][0] = 2"),
    "vars": ("class C: pass\nA = C(); A.n = 1", "return vars(A)['n']", "A.n = 2"),
    "globals": ("A = 1", "return globals()['A']", "global A; A = 2"),
    "an attribute that appears": ("class A: pass", "return getattr(A, 'n', 1)", "A.n = 2"),
    "a getter": ("A = types.SimpleNamespace(n=1)", "return operator.attrgetter('n')(A)", "A.n = 2"),
    "a private name": ("class C:\n    __n = 1\n    def get(self): return self.__n", "return C().get()", "C._C__n = 2"),
    "super": ("N = 1\nclass B:\n    n = property(lambda self: N)\nclass C(B):\n    def f(self): return super().n",
              "return C().f()", "global N; N = 2"),
    "a class method": ("class C:\n    n = 1\n    @classmethod\n    def f(cls): return cls.n", "return C().f()",
                       "C.n = 2"),
    "__getattr__": ("D = dict(n=1)\nclass C:\n    def __getattr__(self, name): return D[name]\nA = C()", "return A.n",
                    "D['n'] = 2"),
    "an operator": ("N = 0\nclass C:\n    def __radd__(self, other): return other + N", "return 1 + C()",
                    "global N; N = 1"),
    "a sort's key": ("W = {1: 0, 2: 1}\ndef key(n): return W[n]", "return sorted([1, 2], key=key)[0]", "W[1] = 5"),
    "a generator's rows": ("A = [[1], [0]]", "return max(row for row in A)[0]", "A[1][0] = 2"),
    "nested unpacking": ("A = [[0, [1]]]", "for _, (n,) in A:\n    return n", "A[0][1][0] = 2"),
    "a truth": ("A = []", "return 2 if A else 1", "A.append(0)"),
    "an identity": ("A, B = object(), object()", "return 1 + (A is B)", "global A; A = B"),
    "a pattern": ("class K: n = 5", "match 4:\n    case K.n:\n        return 2\nreturn 1", "K.n = 4"),
    "an import": ("json.tegula_test = 1", "from json import tegula_test\nreturn tegula_test", "json.tegula_test = 2"),
    "a missing key": ("A = {}", "try:\n    return A['n']\nexcept KeyError:\n    return 1", "A['n'] = 2"),
    "a context manager": ("N = 1\n@contextlib.contextmanager\ndef A(): yield N", "with A() as n:\n    return n",
                          "global N; N = 2"),
    "a cache that is cleared": ("N = 1\nA = functools.cache(lambda: N)", "return A()",
                                "global N; N = 2; A.cache_clear()"),
    "an enum": ("E = enum.Enum('E', 'X Y'); A = E.X", "return A.value", "global A; A = E.Y"),
    "a negative zero": ("A = 0.0", "return 1 + (math.copysign(1, A) < 0)", "global A; A = -0.0"),
    "a closure's variable": ("def pair():\n    n = 1\n    def put(v):\n        nonlocal n\n        n = v\n"
                             "    return (lambda: n), put\nA, put = pair()", "return A()", "put(2)"),
}  # fmt: skip
CHANGES |= {name: (f"{before}\ndef read():\n{textwrap.indent(body, '    ')}", "read()", statement)
            for name, (before, body, statement) in READS.items()}  # fmt: skip


@pytest.fixture(autouse=True)
def _undo_what_the_cases_change(monkeypatch):
    monkeypatch.setenv("TEGULA_TEST", "")
    monkeypatch.delenv("TEGULA_TEST")
    for module in ("builtins", "json", "tegula.tilelang"):
        monkeypatch.setattr(f"{module}.tegula_test", None, raising=False)


@pytest.fixture
def module(load):
    """The globals of a file whose kernel writes `value`."""
    return lambda language, definitions, value: load(f"{PRELUDE}{HEADS[language].format(value=value)}{definitions}\n")


def program(launch):
    """What a launch would run. Leaving the C compiler out makes these many cases quick."""
    launches = []
    with watched_by(launches.append):
        launch(np.zeros(1, np.int32))
    return launches[0].program


def result(launch):
    [store] = [stmt for stmt in ir.walk(program(launch).kernels[0].body) if isinstance(stmt, ir.Store)]
    return store.value.value


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("language", HEADS)
def test_a_change_in_the_process(module, language, change):
    definitions, value, statement = CHANGES[change]
    definitions = "import torch\n" * change.startswith("PyTorch") + definitions
    names = module(language, f"{definitions}\ndef change():\n    {statement}", value)
    assert program(names["launch"]) is program(names["launch"])
    assert result(names["launch"]) == 1
    names["change"]()
    assert result(names["launch"]) == 2


UNREAD = {
    "another field": ("@dataclasses.dataclass\nclass C:\n    n: int = 1\n    steps: int = 0\nA = C()", "A.n",
                      "A.steps += 1"),
    "another item": ("A = [1] * 100_000", "A[5]", "A[6] = 2"),
    "an equal object": ("A = dict(n=1)", "A['n']", "global A; A = dict(n=1, m=2)"),
    "a branch not taken": ("A = 1\ndef read(): return 1 if True else A", "read()", "global A; A = 2"),
    "a builder's own state": ("S, L, D, G = [], threading.local(), {}, None\n"
                              "def read():\n    global G\n    S.append([getattr(L, 'state', None) or 1])\n"
                              "    L.state = D['k'] = G = S[-1]\n    n = L.state[0] * D['k'][0] * G[0] * len(S)\n"
                              "    S.pop()\n    L.state = G = None\n    return n", "read()", "read()"),
    "counters": ("N, SEEN, D = 0, [], dict(n=0)\ndef read():\n    global N\n    N += 1\n    SEEN.append([])\n"
                 "    D['n'] += 1\n    print(1)\n    return 1", "read()", "read()"),
}  # fmt: skip


@pytest.mark.parametrize("change", UNREAD)
@pytest.mark.parametrize("language", HEADS)
def test_what_was_not_read_may_change(module, language, change):
    definitions, value, statement = UNREAD[change]
    names = module(language, f"{definitions}\ndef change():\n    {statement}", value)
    first = program(names["launch"])
    names["change"]()
    assert program(names["launch"]) is first


@pytest.mark.parametrize("language", HEADS)
def test_a_trace_that_fills_its_own_cache_settles(module, language):
    definitions = "CACHE = {}\ndef read():\n    if 0 not in CACHE:\n        CACHE[0] = [1]\n    return CACHE[0][0]"
    names = module(language, definitions, "read()")
    assert result(names["launch"]) == 1
    assert program(names["launch"]) is program(names["launch"])
    names["CACHE"][0][0] = 2
    assert result(names["launch"]) == 2


@pytest.mark.parametrize(
    "definitions",
    [
        "A = [0]\ndef read():\n    table = A\n    table[0] += 1\n    return eval('table[0]')",
        "A = iter(range(9))\ndef read(): return next(A)",
        "import queue\nA = queue.Queue(); [*map(A.put, range(9))]\ndef read(): return A.get()",
        "N = 0\nexec('def read():\\n    global N\\n    N += 1\\n    return N')",
    ],
    ids=["eval", "an iterator", "a library", "no source"],
)
@pytest.mark.parametrize("language", HEADS)
def test_what_cannot_be_watched_is_traced_at_each_call(module, language, definitions):
    launch = module(language, definitions, "read()")["launch"]
    with pytest.warns(RetraceWarning, match="each call traces the kernel again"):
        first, second = result(launch), result(launch)
    assert first < second


@pytest.mark.parametrize("language", HEADS)
def test_too_much_to_watch_is_refused_and_a_tuple_is_not(module, language):
    definitions = "A = [1] * 100_000\ndef read():\n    return max(A)"
    with pytest.raises(CompileError, match=r"more than 8,192 values that may change.*\n +return max\(A\)"):
        result(module(language, definitions, "read()")["launch"])
    assert result(module(language, definitions.replace("[1]", "(1,)"), "read()")["launch"]) == 1


@pytest.mark.parametrize("language", HEADS)
def test_a_watch_keeps_nothing_alive_and_leaves_functions_as_they_were(module, language):
    names = module(language, "A = dict(t=numpy.ones(1))\ndef read(): return int(A['t'][0])", "read()")
    code, array = names["read"].__code__, weakref.ref(names["A"]["t"])
    assert result(names["launch"]) == 1
    names["A"].clear()
    gc.collect()
    assert array() is None
    assert names["read"].__code__ is code


@pytest.mark.parametrize("language", HEADS)
def test_the_target_that_a_kernel_asks_for(module, language):
    names = module(language, "from tegula.triton.language.target_info import is_cuda", "1 + is_cuda()")
    with use_target("cpu"):
        assert result(names["launch"]) == 1
    with use_target("emulator"):
        assert result(names["launch"]) == 2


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


MAKERS = {
    "triton": "def {name}():\n    @triton.jit\n    def kernel(out):\n"
    "        tl.store(out, {value})\n    return kernel[(1,)]\n",
    "tilelang": "def {name}():\n    @T.prim_func\n    def kernel(out: T.Tensor((1,), T.int32)):\n"
    "        with T.Kernel(1):\n            out[0] = {value}\n    return tilelang.compile(kernel)\n",
}


@pytest.mark.parametrize("language", MAKERS)
def test_a_kernel_that_is_defined_after_its_file_was_saved_again(load, language, tmp_path):
    head, maker = HEADS[language].split("\n")[0] + "\n", MAKERS[language]
    text = maker.format(name="one", value=1) + maker.format(name="two", value=2)
    names = load(head + text)
    (tmp_path / "kernels.py").write_text(
        "\n" * maker.count("\n") + head + text.replace("1)\n", "3)\n").replace("= 1", "= 3")
    )
    assert result(names["two"]()) == 2
    with pytest.raises(CompileError, match="has changed since"):
        result(names["one"]())


@pytest.mark.parametrize("language", HEADS)
def test_a_helper_never_runs_the_body_that_its_file_has_now(module, load, language, tmp_path):
    text = "A = [1]\ndef read():\n    return A[0] + 0\n"
    helper = load(text, "helper.py")["read"]
    (tmp_path / "helper.py").write_text(text.replace("0\n", "5\n"))
    launch = module(language, "", "read()")["launch"]
    getattr(launch, "__wrapped__", launch).__globals__["read"] = helper
    with pytest.warns(RetraceWarning, match="has changed since"):
        assert result(launch) == 1
