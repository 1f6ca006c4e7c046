"""`tegula compile`."""

import pytest

from tegula.tilelang.tools.compile_only import compile_file

KERNELS = """\
import tilelang.language as T
import triton
import triton.language as tl

@T.prim_func
def clear(x: T.Tensor((64,), "float32")):
    with T.Kernel(1, threads=64):
        for i in T.Parallel(64):
            x[i] = 0

@triton.jit
def twice(x):
    return 2 * x

@triton.jit
def double(x, n, TILE: tl.constexpr):
    i = tl.arange(0, TILE)
    tl.store(x + i, twice(tl.load(x + i, i < n)), i < n)
"""


@pytest.fixture
def files(tmp_path):
    (source := tmp_path / "kernels.py").write_text(KERNELS)
    (output := tmp_path / "out.cu").write_text("stale")
    return source, output


@pytest.mark.parametrize(
    ("options", "line", "on_gpu"),
    [
        ([], 9, False),
        (["--target", "cuda:sm_90"], 9, True),
        (["--target", "cuda", "--kernel", "double", "--signature", "*fp16,i32,128"], 18, True),
    ],
)
def test_source_leads_back_to_the_file(run_tegula, files, options, line, on_gpu):
    source, output = files
    done = run_tegula("compile", source, "-o", output, *options)
    assert done.returncode == 0, done.stderr
    assert f'#line {line} "{source}"' in output.read_text()
    assert ("__global__" in output.read_text()) == on_gpu


def test_a_factory_that_needs_arguments_is_named_in_one_line(run_tegula, tmp_path):
    (source := tmp_path / "factory.py").write_text("import tilelang\n@tilelang.jit\ndef make(m, n): pass\n")
    done = run_tegula("compile", source, "-o", tmp_path / "out.c")
    assert done.returncode == 1 and done.stderr.startswith("error: make() is missing the arguments m, n")


@pytest.mark.parametrize(
    ("name", "text"),
    [("helper.py", "x = 1"), ("__init__.py", ""), ("mine.cu", "__global__ void mine() {}"), ("notes.txt", "keep")],
)
def test_only_an_earlier_output_is_overwritten(files, name, text, capsys):
    source, output = files
    (other := output.with_name(name)).write_text(text)
    for given in (source, source.with_name("absent.py")):
        assert compile_file(given, other, lambda module: "new") == 2
        assert other.read_text() == text
    assert "holds no generated source" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["c", "cuda"])
def test_an_earlier_output_may_have_any_name(run_tegula, files, target):
    source, output = files
    for _ in range(2):
        assert run_tegula("compile", source, "-o", output.with_name("out.txt"), "--target", target).returncode == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--signature", "*fp16"], "(twice, double): choose one with --kernel"),
        (["--signature", "*fp16", "--kernel", "double"], "has 3 parameters"),
        (["--kernel", "absent"], "defines no `absent`"),
    ],
)
def test_a_failure_leaves_no_output(run_tegula, files, options, message):
    source, output = files
    done = run_tegula("compile", source, "-o", output, *options)
    assert done.returncode == 1 and message in done.stderr and not output.exists()
