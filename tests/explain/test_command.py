"""`tegula explain`."""

import textwrap

import pytest

from tegula.cli import main
from tegula.toolchain import driver

KERNELS = """
import sys
import triton
import triton.language as tl

@triton.jit
def fill(out, value):
    tl.store(out + tl.arange(0, 64), value)

@triton.jit
def spin(out, trips):
    total = tl.zeros((64,), tl.float32)
    for trip in range(trips):
        total = tl.sin(total + trip)
    tl.store(out + tl.arange(0, 64), total)
"""
WITHOUT_GPU = pytest.mark.skipif(bool(driver.devices()), reason="with a GPU every launch runs")


@pytest.fixture
def explain(run_tegula, tmp_path):
    def explain(text, *words, **options):
        (tmp_path / "script.py").write_text(KERNELS + textwrap.dedent(text))
        return run_tegula("explain", "script.py", *words, cwd=tmp_path, timeout=300, **options)

    return explain


@WITHOUT_GPU
def test_without_values_a_script_goes_on_past_a_large_launch(explain, tmp_path):
    script = """
        import torch
        print(sys.argv[1:], torch.cuda.get_device_capability())
        out = torch.zeros(64, device="cuda")
        fill[(1,)](out, 7.0)
        assert out.sum() == 7 * 64 and not torch.allclose(out, out + 1)
        spin[(1 << 20,)](out, 1 << 30)
        print("untouched", out.sum().item())

        huge = torch.ones(1, 1, device="cuda", dtype=torch.float16, requires_grad=True).expand(1 << 11, 1 << 11)
        (huge @ huge).sum().backward()
        torch.testing.assert_close(out, out + 1)
        fill[(1,)](out.double(), 1.0)
        assert out.sum() == 0
    """
    options = "--without-values", "--html", "page.html", "--target", "cuda:sm_80"
    done = explain(script, "--size", "3", *options, "--", "--html", "own")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("['--size', '3', '--html', 'own'] (8, 0)\nuntouched 448.0\n")
    assert "spin  script.py:11  for cuda:sm_80 (A100)" in done.stdout
    assert "spin would take long on the CPU" in done.stderr
    assert "stopped at its own check" in done.stderr and "3 kernels" in done.stderr
    assert (tmp_path / "page.html").read_text(encoding="utf-8").count("<main>") == 3


@WITHOUT_GPU
def test_a_script_ends_at_a_large_launch_whatever_would_run_next(explain, tmp_path):
    script = """
        import atexit, numpy, threading
        out = numpy.zeros(64, "float32")
        fill[(1,)](out, 7.0)
        print(out[0])
        atexit.register(numpy.save, "result.npy", out)

        def work():
            try:
                spin[(1 << 20,)](out, 1 << 30)
            finally:
                numpy.save("result.npy", out)

        (thread := threading.Thread(target=work)).start()
        thread.join()
        numpy.save("result.npy", out)
    """
    for _ in range(2):  # the second page replaces the first
        done = explain(script, "--html", "page.html")
        assert done.returncode == 0 and "The script was ended there" in done.stderr
    assert done.stdout.startswith("7.0\n") and "spin  script.py:11" in done.stdout
    assert (tmp_path / "page.html").exists() and not (tmp_path / "result.npy").exists()


def test_only_an_earlier_page_is_overwritten(tmp_path, capsys):
    (page := tmp_path / "index.html").write_text("<!doctype html><h1>Mine</h1>")
    with pytest.raises(SystemExit):
        main(["explain", "--html", str(page), __file__])
    assert "no page of this command's" in capsys.readouterr().err and "Mine" in page.read_text()


def test_a_failing_script_keeps_its_traceback_and_its_report(explain):
    script = """
        import numpy
        spin[(1,)](numpy.zeros(64, "float32"), 2)
        fill[(1,)](numpy.zeros(64, "float32"), 7.0)
        assert False, "its own fault"
    """
    done = explain(script, "--kernel", "fil", env={"TEGULA_DROPIN": "1"})
    assert done.returncode == 1
    assert "AssertionError: its own fault" in done.stderr and "runpy" not in done.stderr
    assert "fill  script.py:7" in done.stdout and "spin" not in done.stdout


def test_first_ends_the_script(explain):
    script = """
        import numpy
        while True:
            try:
                fill[(1,)](numpy.zeros(64, "float32"), 7.0)
            except BaseException:
                pass
    """
    done = explain(script, "--first", "1", "--target", "cpu")
    assert done.returncode == 0 and "for cpu" in done.stdout


def test_a_script_without_launches_is_told_so(explain):
    done = explain("", "--target", "cpu")
    assert (done.returncode, done.stderr) == (1, "tegula: script.py launched no kernel\n")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "name a script"),
        (["absent.py"], "there is no script"),
        ([__file__, "--target", "cuda:sm_10"], "is not a target"),
        ([__file__, "--html", "absent/page.html"], "an existing folder"),
        (["--html", "script.py", __file__], "no Python file"),
        ([__file__, "--first", "0"], "at least 1"),
    ],
)
def test_a_wrong_command_line_is_refused(words, complaint, capsys):
    with pytest.raises(SystemExit):
        main(["explain", *words])
    assert complaint in capsys.readouterr().err
