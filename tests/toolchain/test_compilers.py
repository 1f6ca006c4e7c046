"""The host's compilers and NVRTC."""

import os
import sys
import tempfile

import pytest

from tegula import ToolchainError
from tegula.toolchain import host, nvrtc


@pytest.mark.parametrize(("language", "linkage"), [("c", ""), ("c++", 'extern "C"')])
def test_build_and_load(language, linkage):
    binary = host.build_library(f"{linkage} int answer(void) {{ return N; }}", language, ["-DN=42"])
    assert host.load_library(binary).answer() == 42
    assert host.load_library(binary) is host.load_library(binary)


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd_create")
def test_loading_needs_no_temporary_folder(monkeypatch):
    binaries = [host.build_library(f"int answer(void) {{ return {number}; }}") for number in (1, 2)]
    monkeypatch.setattr(tempfile, "tempdir", "/nonexistent")
    assert [host.load_library(binary).answer() for binary in binaries] == [1, 2]


@pytest.fixture
def failing_compiler(monkeypatch, tmp_path):
    """Makes `CC` fail with a message whenever its temporary folder matches a pattern."""

    def install(pattern, message):
        script = f'#!/bin/sh\ncase "$TMPDIR" in {pattern}) echo "{message}" >&2; exit 1;; esac\nexec cc "$@"\n'
        (path := tmp_path / "cc").write_text(script)
        path.chmod(0o700)
        monkeypatch.setenv("CC", str(path))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return install


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a folder in memory")
def test_building_needs_no_room_on_the_disk(failing_compiler, monkeypatch, tmp_path):
    failing_compiler(f"{tmp_path}/*", "ld: final link failed: No space left on device")
    assert host.load_library(host.build_library("int answer(void) { return 3; }")).answer() == 3
    monkeypatch.setattr(tempfile, "tempdir", "/nonexistent")
    assert host.load_library(host.build_library("int answer(void) { return 4; }")).answer() == 4


@pytest.mark.parametrize(
    "message", ["cc: fatal error: Killed signal terminated program cc1", "No space left on device"]
)
def test_a_compiler_that_cannot_finish_is_not_taken_to_reject_the_source(failing_compiler, message):
    failing_compiler("*", message)
    with pytest.raises(ToolchainError, match=message):
        host.build_library("")


def test_rejected_source():
    with pytest.raises(host.BuildFailure, match="nonsense"):
        host.build_library("nonsense f(void);")
    with pytest.raises(host.BuildFailure, match="nonsense"):
        nvrtc.compile_cuda("nonsense f();", "sm_80")


def test_a_missing_compiler_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(ToolchainError, match=r"no C\+\+ compiler .*apt install"):
        host.build_library("", "c++")
    monkeypatch.setenv("CC", "no-such-cc -O2")
    with pytest.raises(ToolchainError, match="CC=no-such-cc -O2 is not a program"):
        host.build_library("")


def test_a_missing_nvrtc_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    monkeypatch.setattr(nvrtc, "_library", nvrtc._library.__wrapped__)
    with pytest.raises(ToolchainError, match=r"pip install 'tegula\[cuda\]'"):
        nvrtc.compile_cuda("", "sm_80")


CROWDED = """
extern "C" __global__ void k(volatile float* a) {
  float held[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) held[i] = a[i];
#pragma unroll
  for (int i = 0; i < 64; ++i) a[i] = held[63 - i];
}
"""


def test_spills_are_reported():
    roomy, tight = (nvrtc.compile_cuda(CROWDED, "sm_80", flags).usage for flags in ([], ["--maxrregcount=32"]))
    assert roomy.registers > 64 and roomy.spill_bytes == 0
    assert tight.registers <= 32 and tight.spill_bytes > 0


def test_ptxas_warnings_are_reported():
    source = r"""
    extern "C" __global__ void k(float* out, unsigned long long tile) {
      float d[4] = {};
      asm volatile("setmaxnreg.inc.sync.aligned.u32 232; wgmma.fence.sync.aligned;");
      for (int i = 0; i < 2; ++i) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(tile));
        d[0] *= out[i];
      }
      asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
      out[0] = d[0] + d[1] + d[2] + d[3];
    }
    """
    usage = nvrtc.compile_cuda(source, "sm_90a").usage
    assert usage.serialized_wgmma.startswith("due to")
    assert "'" not in usage.serialized_wgmma
    assert usage.ignored_setmaxnreg
