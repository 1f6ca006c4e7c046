"""Each mistake is reported at its own line, with what to change."""

import importlib
import traceback

import pytest

import tegula
import tegula.tilelang as tilelang
import tegula.tilelang.language as T

TEMPLATE = """\
import tegula.tilelang.language as T

def helper(value):
    return 1 if value > 0 else 0

def build():
    @T.prim_func
    def kernel(x: T.Tensor((64, 64), "float16"), n: T.int32):
        with T.Kernel(2) as block:
            tile = T.alloc_shared((64, 32), "float16")
            total = T.alloc_fragment((64, 64), "float32")
{}
"""

MISTAKES = [
    ("T.gemm(tile, tile, total)", "tile is 64x32, tile is 64x32, total is 64x64"),
    ("T.gemm(x, tile, total)", "x is global"),
    ("T.copy(total, tile)", "total gives (64, 64) but tile takes (64, 32)"),
    ("T.copy(tile, x[0:8, 0:32])", "the shapes differ"),
    ("T.reduce_sum(total, tile, dim=1)", "the output tile has shape (64, 32)"),
    ("T.reduce_sum(total, tile, dim=2)", "dim=2 is out of bounds"),
    ("T.reshape(tile, (8, 8))", "tile holds 32768 bits"),
    ("T.annotate_layout({x: lambda i, j: [i, j * 2]})", "x holds 65536 bits"),
    ("T.alloc_shared((n, 4), 'float16')", "must be known while compiling"),
    ("T.alloc_shared((-4,), 'float16')", "cannot be negative"),
    ("T.alloc_shared((0,), 'float16')[0] = 1", "index 0 is outside"),
    ("T.alloc_shared((4,), 'float17')", "'float17' is not a data type"),
    ("x[block] = 1", "takes 2 indices, not 1"),
    ("x[0, 0.5] = 1", "must be an integer"),
    ("tile[64, 0] = 1", "index 64 is outside tile"),
    ("x[0, 0] = n / 2", "use // to round down"),
    ("x[0, 0] = x[0, 1] & 1", "`&` needs integers"),
    ("x[0, 0] = tile", "tile is a buffer"),
    ("x[0, 0] = [1, 2][block]", "Python needs its value now"),
    ("x[0, 0] = undefined", "NameError"),
    ("x[0, 0] = T.dynamic('loose')", "nothing gives `loose` a value"),
    ("T.coppy(x, tile)", "did you mean T.copy?"),
    ("T.copy(x, tile, colour=1)", "unexpected keyword argument 'colour'"),
    ("T.tcgen05_gemm(tile, tile, total)", "T.tcgen05_gemm is a Blackwell feature"),
    ("T.tvm_mfma()", "T.tvm_mfma is a feature of AMD GPUs"),
    ("assert 64 % 48 == 0, 'uneven'", "uneven"),
    ("scale = 1\nif block > 0:\n    scale = 2\nx[0, 0] = scale", "`scale` is used outside the branch"),
    ("mass = 0\nfor i in T.serial(4):\n    mass = mass + x[0, i]\nx[0, 0] = mass", "mass = T.alloc_var"),
    ("for i in T.Parallel(4):\n    T.gemm(tile, tile, total)", "cannot be inside T.Parallel"),
    ("for i in T.Parallel(4):\n    break", "`break` cannot end it"),
    ("for i in (1, 2):\n    if block > i:\n        break", "cannot leave a Python loop"),
    ("chosen = tile\nif block > 0:\n    chosen = total\nT.clear(chosen)", "`chosen` is used outside the branch"),
    ("while block < n: x[0, 0] = 1", "nothing in this loop can change its condition"),
    ("x[0, 0] = T.cast(x[0, 1], 'float8_e5m2', sat=False)", "always saturates"),
    ("x[0, 0] = T.cast(x[0, 1], 'float8_e5m2', round='rs', rbits=n)", "stochastic rounding is a Blackwell feature"),
    ("x[0, 0] = T.ieee_add(x[0, 1], x[0, 2], 'up')", "is not a rounding mode"),
    ("T.annotate_layout({tile: lambda i, j: [j, i]})\nT.call_extern('', 'f', tile)", "not in its annotated layout"),
    ("T.Tensor((8,), 'float16', tile.data, elem_offset=8)", "elem_offset= is not supported"),
    ("with T.Kernel(1): pass", "kernels cannot be nested"),
]


def failure_of(tmp_path, body):
    path = tmp_path / "kernel.py"
    path.write_text(TEMPLATE.format("\n".join(" " * 12 + line for line in body.splitlines())))
    scope = {}
    exec(compile(path.read_text(), str(path), "exec"), scope)
    with pytest.raises(tegula.CompileError) as caught:
        scope["build"]()
    return caught.value, f"{path}:{len(path.read_text().splitlines())}"


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize(("body", "text"), MISTAKES, ids=[text for _, text in MISTAKES])
def test_a_mistake_names_its_line(tmp_path, body, text):
    error, last_line = failure_of(tmp_path, body)
    assert str(error).startswith(f"{last_line}: ")
    assert body.splitlines()[-1].strip() in str(error)
    assert text in str(error)


def test_a_mistake_in_a_helper_shows_the_call_and_not_the_compiler(tmp_path):
    error, last_line = failure_of(tmp_path, "x[0, 0] = helper(block)")
    assert error.loc.line == 4 and f"called from {last_line}" in str(error) and "@T.macro" in str(error)
    frames = [frame.name for frame in traceback.extract_tb(error.__traceback__) if "tegula" in frame.filename]
    assert len([name for name in frames if name != "failure_of"]) <= 3 and error.__context__ is None


def test_a_name_that_seems_to_be_carried_round_a_loop_draws_a_warning():
    def kernel(x: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=1):
            total = 0
            for i in T.serial(4):
                total += x[i]
                x[i] = total

    with pytest.warns(SyntaxWarning, match="starts again from the first value of `total`"):
        T.prim_func(kernel)


def test_a_function_without_source_says_so():
    with pytest.raises(tegula.CompileError, match="source of kernel cannot be found"):
        exec("@T.prim_func\ndef kernel(): pass", {"T": T})


def test_other_hardware_and_internals_are_refused_by_name():
    @T.prim_func
    def kernel(x: T.Tensor((4,), "float32")):
        x[0] = 1

    for target in ("hip", "metal", "cuda -arch=sm_75"):
        with pytest.raises(ValueError, match=f"{target} is not supported"):
            tilelang.compile(kernel, target=target)
    with pytest.raises(tegula.CompileError, match="tilelang.transform.LowerTileOp is one of"):
        tilelang.transform.LowerTileOp()
    with pytest.raises(tegula.CompileError, match="tilelang.rocm.language.gemm belongs to another back end"):
        importlib.import_module("tegula.tilelang.rocm.language").gemm()
