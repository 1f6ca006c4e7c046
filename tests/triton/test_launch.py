"""The host side: specialization, arguments, freshness, and what a launch returns."""

import shutil
import types

import numpy as np
import pytest
import torch

import tegula
import tegula.triton as triton
import tegula.triton.language as tl
from tegula import ir
from tegula.runtime import use_target
from tegula.triton.backends.compiler import GPUTarget
from tegula.triton.compiler import ASTSource
from tegula.triton.tools.compile_only import kernel_source

OFFSET = tl.constexpr(1)
SETTINGS = types.SimpleNamespace(scale=1)
TABLE = [0]


@triton.jit
def put(out, value, SCALE: tl.constexpr = 1):
    tl.store(out + tl.program_id(0) + 2 * tl.program_id(1), value * SCALE)


@triton.jit
def helper(x):
    return x


def from_table():
    return TABLE[0]


def test_arguments_of_every_width(device):
    out = torch.zeros(1, dtype=torch.float64, device=device)
    for value in (1, 7, -(2**31), 2**31, 2**63 + 2048, 0.25, True, np.int64(9)):
        put[(1,)](out, value)
        assert out.item() == value


def test_what_a_kernel_is_specialized_on():
    out = np.zeros(4, np.float32)
    first = put[(1,)](out, 7)
    assert put[(2,)](out[1:], value=16).program is first.program
    others = [put[(1,)](out, 1), put[(1,)](out, 7, 1.0), put[(1,)](out, 7, True), put[(1,)](out, 7, num_warps=1)]
    assert len({kernel.program for kernel in (first, *others)}) == 5
    assert put[(1,)](out, 1.0, 0.0).program is not put[(1,)](out, 1.0, -0.0).program
    assert np.signbit(out[0])


def test_parameters_may_have_any_name_and_be_keyword_only():
    @triton.jit
    def kernel(type, _key, num_warps: tl.constexpr, int=2, *, grid):
        tl.store(type, _key * int + grid + 100 * tl.extra.cuda.num_warps())

    kernel[(1,)](out := np.zeros(1, np.int32), 3, num_warps=2, grid=10)
    assert out[0] == 216


def test_do_not_specialize():
    kernel, out = triton.jit(do_not_specialize=["value"])(put.fn), np.zeros(1, np.int32)
    compiled = kernel[(1,)](out, 1)
    assert kernel[(1,)](out, 5) is compiled
    assert [var.name for var in compiled.program.unspecialized] == ["value"]


def test_grids(device):
    out = torch.zeros(5, device=device)
    put[(0, 3)](out, 9)
    assert not out.any()
    put[lambda meta: [2, meta["SCALE"]]](out, 3, SCALE=2)
    assert out.tolist() == [6, 6, 6, 6, 0]


@pytest.mark.parametrize(
    ("grid", "args", "kwargs", "message"),
    [
        (4, [2], {}, "a grid must be a tuple"),
        ((-1,), [2], {}, "grid_x"),
        ((1,), [2**64], {}, "integer overflow"),
        ((1,), [object()], {}, "argument `value` is a object"),
        ((1,), [torch.zeros(1, dtype=torch.complex64)], {}, "argument `value` has dtype torch.complex64"),
        ((1,), [2], {"BLOCK": 4}, "put has no parameter `BLOCK`"),
    ],
)
def test_bad_launches_write_nothing(grid, args, kwargs, message):
    out = torch.zeros(4)
    with pytest.raises(tegula.ArgumentError, match=message):
        put[grid](out, *args, **kwargs)
    assert not out.any()


def test_nothing_is_served_stale(monkeypatch):
    captured = 0

    @triton.jit
    def kernel(out):
        tl.store(out, helper(OFFSET) * SETTINGS.scale + captured + from_table())

    def result():
        kernel[(1,)](out := np.zeros(1, np.int32))
        return out[0]

    assert result() == 1
    monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(2))
    assert result() == 2
    monkeypatch.setattr(SETTINGS, "scale", 3)
    assert result() == 6
    captured = 10
    assert result() == 16
    monkeypatch.setattr(helper, "src", helper.src.replace("return x", "return -x"))
    assert result() == 4
    monkeypatch.setitem(globals(), "TABLE", table := [100])
    assert result() == 104
    table[0] = 200
    assert result() == 204


def test_a_compiled_kernel_shows_its_code_and_launches_again():
    with use_target("emulator"):
        compiled = put.warmup(torch.float32, 2.0, SCALE=3, grid=(1,), num_warps=2)
        assert ".entry put_kernel" in compiled.asm["ptx"]
        assert compiled.asm["ttir"] == ir.program_text(compiled.program)
        assert (compiled.metadata.num_warps, compiled.n_spills) == (2, 0)
        compiled[(1, 1, 1)](out := torch.zeros(1), 5.0)
    assert out.item() == 15


def test_a_launch_returns_the_code_that_it_ran():
    @triton.jit
    def copy(x, y):
        tl.store(y + tl.arange(0, 512), tl.load(x + tl.arange(0, 512)))

    x = torch.zeros(2, 516)
    with use_target("emulator"):
        aligned, shifted, again = (copy[(1,)](x[0, start:], x[1]) for start in (0, 1, 4))
    assert aligned is again
    assert aligned.program is shifted.program
    assert ["ld.global.v4" in kernel.asm["ptx"] for kernel in (aligned, shifted)] == [True, False]


def test_compiling_for_a_signature():
    source = ASTSource(put, {"out": "*fp16", "value": "i32"}, {"SCALE": 4})
    assert ".target sm_80" in triton.compile(source, GPUTarget("cuda", 80)).asm["ptx"]
    with pytest.raises(TypeError, match="cannot compile a file of Triton's IR"):
        triton.compile("kernel.ttgir")
    assert "__global__" in kernel_source(put, "*fp16, i32:16, 4", "cuda:sm_80")
    with pytest.raises(tegula.ArgumentError, match="'float', for `value`"):
        kernel_source(put, "*fp16, float", "cpu")


def test_repr_names_the_compiled_kernel():
    @triton.jit(repr=lambda given: f"fill_{given.signature['out']}_{given.constants['step']}x{given.constants['N']}")
    def fill(out, step, N: tl.constexpr):
        tl.store(out + tl.arange(0, N) * step, 7)

    with use_target("emulator"):
        kernel = fill[(1,)](out := torch.zeros(4), 1, 4)
    assert out.tolist() == [7] * 4
    assert kernel.name == "fill__fp32_1x4" and ".entry fill_fp32_1x4" in kernel.asm["ptx"]


@pytest.mark.skipif(not shutil.which("nvdisasm"), reason="no nvdisasm")
def test_machine_code_can_be_read():
    kernel = triton.compile(ASTSource(put, {"out": "*fp16", "value": "i32"}, {"SCALE": 4}), GPUTarget("cuda", 80))
    assert "STG.E.U16" in kernel.asm["sass"] and "sass" not in kernel.asm


def test_subnormals_survive_without_reflect_ftz(device):
    @triton.jit
    def powers(x):
        tl.store(x, tl.sqrt(tl.exp2(tl.load(x))))

    powers[(1,)](x := torch.tensor([-130.0], device=device), enable_reflect_ftz=False)
    assert x.item() == 2.0**-65


def test_driver_queries():
    active = triton.runtime.driver.active
    with use_target("emulator:sm_80"):
        assert active.get_current_target() == GPUTarget("cuda", 80, 32)
        assert active.utils.get_device_properties(0)["max_shared_mem"] == 163 << 10
        assert active.get_active_torch_device().type == "cpu"
        assert tl.target_info.cuda_capability_geq(8)
        assert not tl.target_info.cuda_capability_geq(9)


def test_helpers():
    assert [triton.next_power_of_2(n) for n in (0, 1, 2, 3, 1024, 1025)] == [0, 1, 2, 4, 1024, 2048]
    assert (triton.cdiv(9, 4), int(tl.constexpr(3) * 2)) == (3, 6)


@pytest.mark.targets("cpu", "emulator")
def test_printing_and_asserting(device, capfd, monkeypatch):
    monkeypatch.delenv("TEGULA_STRICT", raising=False)

    @triton.jit
    def kernel(x):
        tl.static_print("width", 2)
        values = tl.load(x + tl.arange(0, 2))
        tl.device_print("value", values)
        assert values < 5, "too large"

    kernel[(1,)](x := torch.tensor([3, 8], device=device))
    lines = sorted(capfd.readouterr().out.splitlines())
    assert lines == ["pid (0, 0, 0) idx (0) value: 3", "pid (0, 0, 0) idx (1) value: 8", "width 2"]
    with pytest.raises(tegula.KernelFault, match="too large"):
        kernel[(1,)](x, debug=True)


def test_modules_of_triton_1_say_how_to_turn_it_on():
    with pytest.raises(ImportError, match="TEGULA_TRITON=1"):
        import tegula.triton.code_gen  # noqa: F401
