"""Kernels in IPython's cells, and kernels with no source at all."""

import html
import sys

import numpy as np
import pytest

from tegula import CompileError

interactive = pytest.importorskip("IPython.core.interactiveshell")

IMPORTS = """
import numpy as np
import tegula.tilelang as tilelang
import tegula.tilelang.language as T
import tegula.triton as triton
import tegula.triton.language as tl
x, y = np.arange(64, dtype=np.float32), np.zeros(64, np.float32)
"""
# For each language: a helper, a kernel that calls it, and a launch.
CELLS = {
    "tilelang": (
        "@T.macro\ndef change(value):\n    return value * 2\n",
        """@tilelang.jit
def make(n):
    @T.prim_func
    def mapped(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                y[i] = change(x[i])
    return mapped
""",
        "make(64)(x, y)",
    ),
    "triton": (
        "@triton.jit\ndef change(value):\n    return value * 2\n",
        """@triton.jit
def mapped(x, y, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(y + at, change(tl.load(x + at)))
""",
        "mapped[(1,)](x, y, 64)",
    ),
}
pytestmark = pytest.mark.parametrize("language", CELLS)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs cells in a fresh shell, and gives the value of the last."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell replaces it
    shell = interactive.InteractiveShell.instance()

    def run(*cells):
        for cell in cells:
            outcome = shell.run_cell(cell, store_history=True)
            outcome.raise_error()
        return outcome.result

    run(IMPORTS)
    yield run
    shell.cleanup()
    interactive.InteractiveShell.clear_instance()


def test_a_kernel_calls_a_helper_of_another_cell_and_follows_its_edits(run, language):
    helper, kernel, launch = CELLS[language]
    np.testing.assert_array_equal(run(helper, kernel, launch, "y"), 2 * np.arange(64))
    np.testing.assert_array_equal(run(helper.replace("* 2", "* 3"), launch, "y"), 3 * np.arange(64))
    np.testing.assert_array_equal(run(kernel.replace("change(", "1 + change("), launch, "y"), 3 * np.arange(64) + 1)


@pytest.mark.parametrize("prefix", ["%pwd\n\n", "%%capture\n"])
def test_a_kernel_may_share_its_cell_with_a_magic(run, language, prefix):
    np.testing.assert_array_equal(run(prefix + "\n".join(CELLS[language]), "y"), 2 * np.arange(64))


def test_an_error_quotes_the_line_of_its_cell(run, language):
    helper, kernel, launch = CELLS[language]
    with pytest.raises(CompileError, match=r"(?s)>:3: .*missing.*return value \* missing"):
        run(helper.replace("* 2", "* missing"), kernel, launch)


def test_a_report_shows_itself_with_the_source_of_both_cells(run, language):
    helper, kernel, launch = CELLS[language]
    cell = f"from tegula.explain import watch\nwith watch() as report:\n    {launch}"
    shown = run(helper, kernel, cell, "get_ipython().display_formatter.format(report)[0]")
    assert "mapped" in shown["text/plain"]
    assert "mapped(x" in html.unescape(shown["text/html"])


def test_a_timed_cell_keeps_no_source_and_the_error_says_so(run, language):
    with pytest.raises(CompileError, match="under %%time"):
        run("%%time\n" + "\n".join(CELLS[language]))


def test_without_source_the_error_says_so(language):
    with pytest.raises(CompileError, match=r"(?s)source of \w+ (cannot be found|is not available).*file"):
        exec(IMPORTS + "\n".join(CELLS[language]), {"__name__": "nowhere"})
