"""The wheel, installed outside the checkout in an environment that has the required dependencies and nothing else."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytest.importorskip("hatchling")
ROOT = Path(__file__).parents[2]

PROGRAM = """\
import importlib.util
import numpy as np
import tilelang, tilelang.language as T, triton, triton.language as tl
import tegula.primitives

assert importlib.util.find_spec("torch") is None and "site-packages" in tegula.__file__

@tilelang.jit(out_idx=[-1])
def squares(n):
    @T.prim_func
    def kernel(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 64), threads=64) as block:
            for i in T.Parallel(64):
                y[block * 64 + i] = x[block * 64 + i] * x[block * 64 + i]
    return kernel

@triton.jit
def negate(x, n, TILE: tl.constexpr):
    i = tl.arange(0, TILE)
    tl.store(x + i, -tl.load(x + i, i < n), i < n)

y = squares(100)(np.arange(100, dtype=np.float32))
negate[(1,)](y, 100, 128)
print(int(tegula.primitives.reduce(y)))
"""


def link_requirements(requirements, site):
    """Install distributions that are here already, as links, so that the test needs no network."""
    for requirement in requirements or ():
        if ";" not in requirement:
            found = importlib.metadata.distribution(re.match(r"[\w.-]+", requirement)[0])
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(found.locate_file(top))
            link_requirements(found.requires, site)


@pytest.fixture(params=["the checkout", "a git URL"])
def wheel(request, tmp_path_factory):
    if request.param == "a git URL" and not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("not a git clone")
    folder = tmp_path_factory.mktemp("wheel")
    source = ROOT if request.param == "the checkout" else "git+" + ROOT.as_uri().replace("///", "//localhost/")
    options = "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", folder
    subprocess.run([sys.executable, "-m", "pip", "wheel", *options, source], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_runs_both_languages_without_pytorch_and_beside_another_triton(wheel, tmp_path):
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert tops == {"tegula", "tegula_dropin.pth"}

    def run(*command, **settings):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | settings
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/tegula"
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-deps", "--no-compile", wheel)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    link_requirements(next(importlib.metadata.distributions(name="tegula", path=[str(site)])).requires, site)
    (tmp_path / "program.py").write_text(PROGRAM)
    (site / "triton.py").write_text("owner = 'another package'")

    assert run(python, "-c", "import tegula.triton, triton; print(triton.owner)") == "another package\n"
    assert run(command, "run", "--target", "emulator", "program.py") == "-328350\n"
    assert run(python, "-I", "program.py", TEGULA_DROPIN="1") == "-328350\n"
    assert "tegula[cuda]" in run(command, "doctor", COLUMNS="400")
