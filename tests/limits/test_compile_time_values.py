"""What Python may do with a kernel's values while it is traced, and which arguments give the same kernel."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
from tegula import CompileError, KernelFault

pytestmark = pytest.mark.filterwarnings("error::tegula.RetraceWarning")


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setenv("TEGULA_TARGET", "cpu")


def in_triton(function, which):
    @triton.jit
    def kernel(out, n):
        tl.store(out, function((tl.program_id(0), n, tl.load(out), tl.cast(5, tl.int32))[which]))

    kernel[(1,)](out := np.zeros(1, np.int32), 5)
    return out[0]


def in_tilelang(function, which):
    @tilelang.jit
    def kernel(out, n: T.int32):
        out: T.Tensor((1,), "int32")
        with T.Kernel(8) as block:
            out[0] = function((block, n, out[0], T.int32(5))[which])

    kernel(out := np.zeros(1, np.int32), 5)
    return out[0]


LOOKUPS = {
    "get": lambda i: {5: 1}.get(i, 0),
    "a set": lambda i: int(i in {0, 5}),
    "a list": lambda i: int(i in [0, 5]),
    "index": lambda i: [9, 5].index(i),
    "a tuple as a key": lambda i: {(5, 0): 1}.get((i, 0), 0),
    "distinct values": lambda i: len({i, 5}),
}


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
@pytest.mark.parametrize("launch", [in_triton, in_tilelang])
def test_a_lookup_takes_a_constant_and_refuses_a_run_time_value(launch, lookup):
    for which in range(3):  # an index, a parameter, and a value from memory
        with pytest.raises(CompileError, match=r"test_compile_time_values.py:\d+: .*known only"):
            launch(lookup, which)
    assert launch(lookup, 3) == 1


@dataclasses.dataclass(frozen=True)
class Scale:
    value: float
    sign: int = dataclasses.field(default=1, compare=False)


def in_triton_with():
    @triton.jit
    def kernel(out, ARGUMENT: tl.constexpr):
        tl.store(out, ARGUMENT.value * ARGUMENT.sign)

    return lambda out, argument: kernel[(1,)](out, argument)


def in_tilelang_with():
    @tilelang.jit
    def kernel(out, argument):
        out: T.Tensor((1,), "float32")
        with T.Kernel(1):
            out[0] = argument.value * argument.sign

    return kernel


@pytest.mark.parametrize("make", [in_triton_with, in_tilelang_with])
@pytest.mark.parametrize(
    "pair", [(Scale(0.0), Scale(-0.0)), (Scale(np.float32(0)), Scale(-np.float32(0))), (Scale(1.0), Scale(1.0, -1))]
)
def test_arguments_that_are_equal_but_trace_differently(make, pair):
    kernel, out = make(), np.zeros(1, np.float32)
    for argument, is_negative in zip(pair, (False, True), strict=True):
        kernel(out, argument)
        assert np.signbit(out[0]) == is_negative


@pytest.mark.parametrize("make", [in_triton_with, in_tilelang_with])
def test_an_argument_is_watched_and_not_kept_alive(make):
    class Layer:
        sign = 1

    kernel, out, layer = make(), np.zeros(1, np.float32), Layer()
    for layer.value in (1.0, 2.0):
        kernel(out, layer)
        assert out[0] == layer.value
    held = weakref.ref(layer)
    del layer
    gc.collect()
    assert held() is None


def test_knobs_that_change_after_a_launch():
    @triton.jit
    def check(x):
        tl.device_assert(tl.load(x) > 0, "positive")

    first = check[(1,)](x := np.zeros(1))
    with triton.knobs.language.scope():
        triton.knobs.language.default_fp_fusion = False
        assert first.metadata.enable_fp_fusion
        assert not check[(1,)](x).metadata.enable_fp_fusion
    with triton.knobs.runtime.scope(), pytest.raises(KernelFault, match="positive"):
        triton.knobs.runtime.debug = True
        check[(1,)](x)
    check[(1,)](x)


ANNOTATED = {
    "triton": """import tegula.triton as triton, tegula.triton.language as tl
def make(language):
    @triton.jit
    def fill(out):
        COUNT: language.constexpr = 4
        tl.store(out + tl.arange(0, COUNT), 1)
    return fill[(1,)]
launch = make(tl)
""",
    "tilelang": """import tegula.tilelang as tilelang, tegula.tilelang.language as T
def make(width, kind):
    @tilelang.jit
    def fill(out):
        out: T.Tensor((width,), kind)
        with T.Kernel(1):
            T.fill(out, 1)
    return fill
launch = make(4, T.int32)
""",
}


@pytest.mark.parametrize("head", ["", "from __future__ import annotations\n"], ids=["plain", "postponed"])
@pytest.mark.parametrize("language", ANNOTATED)
def test_a_variable_that_only_an_annotation_mentions(load, language, head):
    load(head + ANNOTATED[language])["launch"](out := np.zeros(4, np.int32))
    assert out.all()


def test_a_global_that_only_a_postponed_annotation_mentions_is_watched(load):
    text = """from __future__ import annotations
import tegula.tilelang as tilelang, tegula.tilelang.language as T
SHAPE = [4]
@tilelang.jit(out_idx=[0])
def make():
    @T.prim_func
    def fill(out: T.Tensor(SHAPE, "int32")):
        with T.Kernel(1):
            T.fill(out, 1)
    return fill
"""
    names = load(text)
    assert names["make"]() is names["make"]()
    names["SHAPE"][0] = 8
    assert len(names["make"]()()) == 8
