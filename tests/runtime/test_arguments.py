"""What a launcher accepts, what it binds, and how it refuses."""

import gc
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

from tegula import ArgumentError, CompileError, LaunchError, ir
from tegula.runtime import Launcher, locate, use_target


@pytest.fixture(params=["numpy", "torch"])
def zeros(request):
    if request.param == "numpy":
        return lambda *shape, dtype="float32": np.zeros(shape, dtype)
    return lambda *shape, dtype="float32": torch.zeros(shape, dtype=getattr(torch, dtype))


@pytest.fixture(scope="module")
def scale(programs):
    return Launcher(programs.scale())


def test_a_launch_on_every_target(programs, device):
    launcher = Launcher(programs.scale(allocate=True))
    for count in (300, 1, 256):
        x = torch.arange(count + 1, dtype=torch.float32, device=device)[1:]
        assert torch.equal(launcher(x, 3), x * 3)


def test_outputs_are_of_the_callers_library(programs, zeros):
    x = zeros(5) + 2
    y = Launcher(programs.scale(allocate=True))(x, 1.5)
    assert type(y) is type(x)
    assert y.tolist() == [3.0] * 5


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda zeros: zeros(8, dtype="float16"), "`y` must have dtype float32, but has float16"),
        (lambda zeros: zeros(9), r"`y` must have shape \(n,\) = \(8,\), but has \(9,\)"),
        (lambda zeros: zeros(8, 1), r"`y` must have shape \(n,\), but has \(8, 1\)"),
        (lambda zeros: zeros(16)[::2], r"`y` must be contiguous, but has strides \(2,\)"),
        (lambda zeros: [0.0] * 8, "`y` must be a tensor of float32, but is a list"),
        (lambda zeros: None, "`y` must be a tensor of float32, but is None"),
        (lambda zeros: torch.zeros(8, device="meta"), "`y` must be on device cpu.* but is on meta"),
        (lambda zeros: torch.zeros(8).to_sparse(), "`y` cannot be used: it is sparse"),
        (lambda zeros: np.zeros(8, ">f4"), "`y` must have dtype float32, but has byte-swapped float32"),
        (lambda zeros: np.zeros(33, np.uint8)[1:].view(np.float32), "`y` cannot be used: .* not aligned"),
        (lambda zeros: np.broadcast_to(np.zeros(8, np.float32), 8), "`y` must be writable"),
    ],
)
def test_a_wrong_tensor_is_named_even_after_a_good_launch(scale, zeros, spoil, message):
    scale(zeros(8), zeros(8), 1.0)
    with pytest.raises(ArgumentError, match=f"^scale: argument {message}"):
        scale(zeros(8), spoil(zeros), 1.0)


def test_the_count_of_arguments(scale, zeros):
    scale(zeros(8), zeros(8), 1.0)
    with pytest.raises(ArgumentError, match=r"scale takes 3 arguments \(x, y, factor\), but got 2"):
        scale(zeros(8), zeros(8))


def test_a_read_only_input_is_fine(scale):
    scale(np.broadcast_to(np.ones(8, np.float32), 8), y := np.zeros(8, np.float32), 2)
    assert y.tolist() == [2] * 8


def test_scalars(programs):
    count = ir.Var("count", ir.INT32, ir.Range(0, 96, 8))
    launcher = Launcher(programs.report([count], [count]))
    for value in (16, np.int64(16), torch.tensor(16), np.array([16])):
        assert launcher(value).tolist() == [16]
    for value in (104, -8, 12):
        with pytest.raises(ArgumentError, match=f"`count` must be a multiple of 8 from 0 to 96, but is {value}"):
            launcher(value)
    for value in (16.0, "16", None, np.zeros(2, int)):
        with pytest.raises(ArgumentError, match="`count` must be a number of type int32"):
            launcher(value)


def test_symbols_are_solved_for(programs, zeros):
    n, m = programs.size(), programs.size("m")
    a, b = ir.tensor("a", ir.FLOAT32, [m * n, ir.ceildiv(n, 2)]), ir.tensor("b", ir.FLOAT32, [n * 2 + 1])
    launcher = Launcher(programs.report([a, b], [n, m]))
    assert launcher(zeros(15, 3), zeros(11)).tolist() == [5, 3]
    with pytest.raises(ArgumentError, match=r"`b` must have shape .* = \(11,\), but has \(12,\)"):
        launcher(zeros(15, 3), zeros(12))
    with pytest.raises(ArgumentError, match=r"`a` must have shape .* = \(15, 3\), but has \(16, 3\)"):
        launcher(zeros(16, 3), zeros(11))
    with pytest.raises(ArgumentError, match=r"`b` has shape \(0,\) .* so n = -1, which must be from 0 to"):
        launcher(zeros(15, 3), zeros(0))


def test_a_symbol_that_no_argument_tells(programs, zeros):
    n = programs.size()
    with pytest.raises(CompileError, match="`a` needs `n`"):
        Launcher(programs.report([ir.tensor("a", ir.FLOAT32, [n // 4])], [n]))(zeros(3))


def test_strides_are_bound_and_axes_of_one_element_are_free(programs, zeros):
    rows, other, pitch = programs.size("rows"), programs.size("other"), programs.size("pitch")
    a, b = ir.tensor("a", ir.FLOAT32, [rows, 4], [pitch, 1]), ir.tensor("b", ir.FLOAT32, [other, 4], [pitch, 1])
    launcher = Launcher(programs.report([a, b], [pitch]))
    assert launcher(zeros(3, 10)[:, :4], zeros(2, 10)[:, 2:6]).tolist() == [10]
    assert launcher(zeros(1, 4), zeros(2, 10)[:, :4]).tolist() == [10]
    assert launcher(zeros(2, 10)[:, :4], zeros(1, 4)).tolist() == [10]
    with pytest.raises(
        ArgumentError, match=r"`b` must have strides \(pitch, 1\) = \(10, 1\), but has strides \(4, 1\)"
    ):
        launcher(zeros(3, 10)[:, :4], zeros(2, 4))


@pytest.mark.parametrize("negated", [lambda z: z.conj().imag, lambda z: z.real._neg_view()])
def test_a_pending_negation_is_refused_in_a_warm_launch_too(programs, device, negated):
    launcher, z = Launcher(programs.scale(allocate=True)), torch.tensor([1 + 2j], device=device)
    assert [launcher(part, 1.0).item() for part in (z.real, z.imag, z.real)] == [1, 2, 1]
    with pytest.raises(ArgumentError, match="resolve_neg"):
        launcher(negated(z), 1.0)


def test_packed_and_small_types(programs):
    n = programs.size()
    packed = Launcher(programs.report([ir.tensor("w", ir.FLOAT4_E2M1FN, [2, n])], [n]))
    assert packed(torch.zeros(2, 3, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)).tolist() == [6]
    assert packed(torch.zeros(2, 3, dtype=torch.int8)).tolist() == [6]
    assert packed(np.zeros((2, 3), np.int32)).tolist() == [24]
    with pytest.raises(ArgumentError, match="packed"):
        packed(np.zeros((2, 6), ml_dtypes.float4_e2m1fn))

    x = ir.tensor("x", ir.FLOAT8_E4M3FN, [1])
    small = Launcher(programs.report([x], [x[0]], ir.BFLOAT16))
    assert small(np.array([1.5], ml_dtypes.float8_e4m3fn)).dtype == ml_dtypes.bfloat16
    assert small(torch.tensor([1.5]).to(torch.float8_e4m3fn)).tolist() == [1.5]
    with pytest.raises(ArgumentError, match="but has float8_e4m3fnuz"):  # the same bits mean other numbers
        small(torch.tensor([1.5]).to(torch.float8_e4m3fnuz))


def test_a_pointer_takes_anything_that_has_an_address(programs, monkeypatch):
    monkeypatch.setenv("TEGULA_TARGET", "cpu")  # a bare address would go to a GPU, if there is one

    class Wrapper:
        def __init__(self, base):
            self.base, self.data_ptr = base, base.data_ptr

    p = ir.tensor("p", ir.INT32, [ir.UNBOUNDED])
    launcher, x = Launcher(programs.report([p], [p[1]])), torch.tensor([[0.0, 2.0], [3.0, 4.0]])
    for value in (x, x.t(), x.numpy(), Wrapper(x), x.data_ptr()):
        assert launcher(value).tolist() == [0x4000_0000]


def test_a_tensor_that_is_not_used_may_be_left_out(programs, zeros):
    n, m = programs.size(), programs.size("m")
    launcher = Launcher(programs.report([ir.tensor("a", ir.FLOAT32, [n, m]), ir.tensor("b", ir.FLOAT32, [n])], [n]))
    for a in (None, zeros(3, 2), None):
        assert launcher(a, zeros(3)).tolist() == [3]


@pytest.mark.parametrize("versioned", [True, False])
def test_dlpack(programs, versioned):
    class Foreign:
        def __init__(self, inner):
            self.inner, self.__dlpack_device__ = inner, inner.__dlpack_device__

        def __dlpack__(self, stream=None, **newer):
            if newer and not versioned:
                raise TypeError("unexpected keyword")
            return self.inner.__dlpack__(**newer)

    x = ir.tensor("x", ir.BFLOAT16, [2, 2], [1, 3])
    launcher = Launcher(programs.report([x], [x[0, 0], x[1, 0], x[0, 1]]))
    assert launcher(Foreign(torch.arange(6).bfloat16().view(2, 3)[:, 1:].t())).tolist() == [1, 2, 4]


def test_results_may_be_parameters(programs, zeros):
    program = programs.scale()
    x, y = zeros(4), zeros(4)
    first, second = Launcher(replace(program, results=program.params[1::-1]))(x, y, 1.0)
    assert first is y and second is x


def test_requirements(programs):
    n = programs.size()
    launcher = Launcher(programs.report([n], [n], requires=((n < 5, "n must be small"),)))
    assert launcher(4).tolist() == [4]
    with pytest.raises(ArgumentError, match="report: n must be small"):
        launcher(5)


def test_an_empty_grid_raises_before_any_kernel_runs_or_is_skipped(programs, device):
    n, y = programs.size(), ir.tensor("y", ir.INT32, [2])
    kernels = programs.elementwise(1, y, lambda i: 1), programs.elementwise(n, y, lambda i: 2)
    program, out = ir.Program("two", (y, n), kernels), torch.zeros(2, dtype=torch.int32, device=device)
    with pytest.raises(LaunchError, match=r"example.py:7: the grid of kernel is \(0, 1, 1\)"):
        Launcher(program)(out, 0)
    assert out.tolist() == [0, 0]
    skipping = Launcher(replace(program, skip_empty=True))
    for count, value in [(0, 1), (1, 2)]:
        skipping(out, count)
        assert out.tolist() == [value, value]


@pytest.mark.parametrize(
    ("asked", "ambient", "chosen"),
    [
        (None, "auto", "cpu"),
        (None, "emulator", "emulator:sm_90a"),
        ("cuda", "cpu", "cpu"),
        ("cuda:sm_80", "emulator", "emulator:sm_80"),
        ("emulator", "emulator:sm_80", "emulator:sm_80"),
        ("cpu", "emulator", "cpu"),
    ],
)
def test_who_chooses_the_target(asked, ambient, chosen):
    with use_target(ambient):
        assert str(locate(np.zeros(1), 3, target=asked).target) == chosen


def test_a_warm_launcher_follows_the_target(programs):
    launcher, x = Launcher(programs.report([ir.tensor("x", ir.FLOAT32, [1])], [ir.MULTIPROCESSORS])), torch.zeros(1)
    from tegula import cpu, emulator

    for name, count in [
        ("cpu", cpu.thread_count()),
        ("emulator", emulator.MULTIPROCESSORS),
        ("cpu", cpu.thread_count()),
    ]:
        with use_target(name):
            assert launcher(x).tolist() == [count]


def test_an_unknown_target(programs):
    with pytest.raises(ValueError, match="'cuda:sm_70' is not a target"):
        Launcher(programs.scale(), target="cuda:sm_70")


def test_launches_leak_nothing(scale):
    x, y = torch.zeros(8), torch.zeros(8)
    scale(x, y, 1.0)
    gc.collect()
    blocks, references = sys.getallocatedblocks(), sys.getrefcount(x)
    for _ in range(100_000):
        scale(x, y, 1.0)
    gc.collect()
    assert sys.getallocatedblocks() - blocks < 200
    assert sys.getrefcount(x) == references
