"""Hooks on the generated code, and questions about the device."""

import pytest
import torch

import tegula
import tegula.tilelang as tilelang
import tegula.tilelang.language as T
from tegula.runtime import use_target
from tegula.tilelang.carver import arch
from tegula.tilelang.engine import callback
from tegula.tilelang.utils import device as device_utils


@T.prim_func
def seven(out: T.Tensor((1,), "int32")):
    with T.Kernel(1, threads=1):
        out[0] = 7777


@pytest.fixture(autouse=True)
def no_hook_is_left():
    yield
    if callback.registry().get_global_func("tilelang_callback_cuda_postproc", allow_missing=True):
        callback.registry().remove_global_func("tilelang_callback_cuda_postproc")


def test_what_a_hook_returns_is_compiled_and_never_stale():
    for number in ("1234", "4321", "1234"):
        tilelang.register_cuda_postproc(lambda code, target: code.replace("7777", number) + f"// {target.arch}")
        (kernel,) = tilelang.compile(seven, target="cuda -arch=sm_80").compiled()
        assert number in kernel.ptx and kernel.source.endswith("// sm_80")
    assert "1234" in tilelang.lower(seven, target="cuda").kernel_source


def test_a_hook_that_changes_the_code_is_applied_or_refused(device):
    callback.register_cuda_postproc_callback(lambda code, _: code.replace("7777", "1234"))
    out = torch.zeros(1, dtype=torch.int32, device=device)
    if device == "cuda":
        tilelang.compile(seven)(out)
        assert out.item() == 1234
    else:
        with pytest.raises(tegula.CompileError, match=r"register_cuda_postproc changes the CUDA C\+\+ of seven"):
            tilelang.compile(seven)(out)


def test_a_hook_that_only_reads_is_called_everywhere(device):
    seen = []

    @callback.register_cuda_postproc_callback()
    def note(code, target):
        seen.append(code)
        return "// seen\n" + code

    for _ in ("compiled", "cached"):
        seen.clear()
        tilelang.compile(seven)(out := torch.zeros(1, dtype=torch.int32, device=device))
        assert out.item() == 7777 and "__global__" in seen[0]


def test_the_source_is_printed_or_saved(capsys, tmp_path):
    kernel = tilelang.compile(seven, target="cuda")
    kernel.print_source_code()
    kernel.print_source_code(file=tmp_path / "seven.cu")
    assert "7777" in capsys.readouterr().out and "7777" in (tmp_path / "seven.cu").read_text()


def test_faults_of_hooks_are_named():
    for hook, words in ((lambda code, _: None, "must return the code"), (lambda code, _: "?", "as the hook left it")):
        tilelang.register_cuda_postproc(hook)
        with pytest.raises(tegula.CompileError, match=words):
            tilelang.compile(seven, target="cuda").compiled()
    with pytest.raises(tegula.CompileError, match="register_c_postproc"):
        tilelang.register_c_postproc(hook)


def test_libraries_chain_hooks_through_tvm_ffi(run_script):
    done = run_script("""
        import tvm_ffi, tilelang, tvm
        tilelang.register_cuda_postproc(lambda code, target: code + "!")
        assert tvm_ffi.get_global_func("tilelang_callback_cuda_postproc")("a", None) == "a!"
        assert tvm.get_global_func("none", allow_missing=True) is None
    """)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("capability", "kib"), [(80, 163), (89, 99), (90, 227)])
def test_device_queries_describe_the_imitated_gpu(capability, kib):
    with use_target(f"emulator:sm_{capability}"):
        gpu = arch.get_arch()
        assert device_utils.get_max_dynamic_shared_memory() == kib << 10
        assert arch.driver.get_max_dynamic_shared_size_bytes(format="kb") == kib + 1
        assert (gpu.sm_version, gpu.smem_cap, gpu.reg_cap) == (capability, 48 << 10, 1 << 16)
        assert [arch.is_ampere_arch(gpu), arch.is_ada_arch(gpu), arch.is_hopper_arch(gpu)].count(True) == 1
        assert arch.is_tensorcore_supported_precision("float8_e5m2", "float32", gpu) == (capability >= 89)


@pytest.mark.targets("cuda")
def test_device_queries_agree_with_pytorch(target):
    known = torch.cuda.get_device_properties(0)
    assert device_utils.get_max_dynamic_shared_memory() == known.shared_memory_per_block_optin
    assert (arch.get_arch().name, arch.get_arch().l2_cache_size_bytes) == (known.name, known.L2_cache_size)
