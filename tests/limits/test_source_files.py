"""However a file is saved and whatever its names are, a kernel gives the same result and its text stays text."""

import codecs
import re

import pytest
import torch

from tegula import CompileError, KernelFault

pytestmark = pytest.mark.targets("cpu", "emulator", "cuda")

MODULES = {
    "triton": '''import tegula.triton as triton
import tegula.triton.language as tl

def make():
    @triton.jit(debug=True)
    def KERNEL(SOURCE, RESULT, COUNT):
        """Twice the
source."""
        INDEX = tl.arange(0, 32)
# a comment at the margin, café \\
        TILE = tl.load(SOURCE + INDEX)
        for STEP in range(COUNT):
            TILE += STEP
        pass
        tl.store(RESULT + INDEX, \\
            TILE * 2)

    return lambda *arguments: KERNEL[(1,)](*arguments, num_warps=1)
''',
    "tilelang": '''import tegula.tilelang as tilelang
import tegula.tilelang.language as T

def make():
    @T.prim_func
    def KERNEL(SOURCE: T.Tensor((32,), "int32"), RESULT: T.Tensor((32,), "int32"), COUNT: T.int32):
        """Twice the
source."""
        with T.Kernel(1, threads=32):
            TILE = T.alloc_shared((32,), "int32")
# a comment at the margin, café \\
            T.copy(SOURCE, TILE)
            for STEP in T.serial(COUNT):
                for INDEX in T.Parallel(32):
                    TILE[INDEX] += STEP
            pass
            for INDEX in T.Parallel(32):
                RESULT[INDEX] = \\
                    TILE[INDEX] * 2

    return tilelang.compile(KERNEL)
''',
}
PLACEHOLDERS = ("KERNEL", "SOURCE", "RESULT", "COUNT", "INDEX", "TILE", "STEP")
AWKWARD_PATH = 'a "b" \\ c??/%s */ é\n.py'
AWKWARD_TEXT = '100% %s %n "é" \\n */ ??/ {x} \\'


def renamed(source, names):
    new = dict(zip(PLACEHOLDERS, names.split(), strict=True))
    return re.sub("|".join(PLACEHOLDERS), lambda found: new[found[0]], source)


def launch(module, device):
    x = torch.arange(32, dtype=torch.int32, device=device)
    module["make"]()(x, y := torch.zeros_like(x), 3)
    assert torch.equal(y, (x + 3) * 2)


SAVED = {
    "CRLF, a BOM and tabs": lambda text: codecs.BOM_UTF8 + text.replace("    ", "\t").replace("\n", "\r\n").encode(),
    "Latin-1, a form feed and no last newline": lambda text: f"# coding: latin-1\n\f\n{text.rstrip()}".encode(
        "latin-1"
    ),
    "non-ASCII names": lambda text: renamed(text, "ядро größe grüße 数 λ 块 é"),
    "C++ keywords": lambda text: renamed(text, "main template new int this register auto"),
    "names of the toolchain": lambda text: renamed(text, "exp threadIdx NULL linux tg_shl_i32 __shared__ i32"),
}


@pytest.mark.parametrize("language", MODULES)
@pytest.mark.parametrize("style", SAVED)
def test_the_result_does_not_depend_on_the_spelling(load, device, language, style):
    launch(load(SAVED[style](MODULES[language]), AWKWARD_PATH), device)


def with_statement(language, statement):
    return MODULES[language].replace("pass", statement), MODULES[language].split("pass")[0].count("\n") + 1


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("language", MODULES)
@pytest.mark.parametrize("style", list(SAVED)[:2])
def test_an_error_shows_the_right_line(load, device, language, style):
    source, line = with_statement(language, "missing_name('é')")
    with pytest.raises(CompileError) as raised:
        launch(load(SAVED[style](source), AWKWARD_PATH), device)
    assert f"{AWKWARD_PATH}:{line + 2 * style.startswith('Latin')}:" in str(raised.value)
    assert "missing_name('é')" in str(raised.value)


@pytest.mark.parametrize("language", MODULES)
def test_printed_text_stays_text(load, device, language, capfd):
    call = {"triton": "tl.device_print({!r}, COUNT)", "tilelang": "T.print(COUNT, {!r})"}[language]
    launch(load(with_statement(language, call.format(AWKWARD_TEXT))[0]), device)
    assert AWKWARD_TEXT in capfd.readouterr().out


@pytest.mark.targets("cpu", "emulator")
@pytest.mark.parametrize("language", MODULES)
def test_an_assertion_reports_its_text_and_its_file(load, device, language):
    call = {"triton": "tl.device_assert(COUNT < 0, {!r})", "tilelang": "T.device_assert(COUNT < 0, {!r})"}[language]
    source, line = with_statement(language, call.format(AWKWARD_TEXT))
    with pytest.raises(KernelFault) as raised:
        launch(load(source, AWKWARD_PATH), device)
    assert AWKWARD_TEXT in str(raised.value)
    assert f"{AWKWARD_PATH}:{line}" in str(raised.value)
