"""Python's own statements and operators, inside a kernel."""

import numpy as np
import pytest
import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("choices", [{1: 0, 3: 0}, frozenset((1, 3)), range(1, 4, 2), (1, 3)])
def test_membership_of_a_run_time_value(device, choices):
    @tilelang.jit
    def member(out):
        out: T.Tensor((4,), T.int32)
        with T.Kernel(4, threads=1) as (block,):
            out[block] = 1 if block in choices else 2

    member(out := ints([0] * 4, device))
    assert out.tolist() == [2, 1, 2, 1]


def test_loops_branches_and_variables(device):
    @tilelang.jit
    def collatz(starts):
        count = T.const("count")
        starts: T.Tensor((count,), T.int32)
        out = T.empty((3, count), T.int32)
        with T.Kernel(count, threads=1) as (block,):
            value = T.alloc_var(T.int32, starts[block])
            steps = T.alloc_var(T.int32)
            while True:
                if value == 1:
                    break
                value = value // 2 if value % 2 == 0 else 3 * value + 1
                steps += 1
            out[0, block] = steps
            total = T.alloc_var(T.int32)
            for i in range(starts[block], -3, -2):
                if 2 < i <= 5 or i in (9, 11):
                    continue
                total = total * 3 + i
            out[1, block] = total
            total, steps = steps, total
            out[2, block] = total - min(steps, 7, starts[block])
        return out

    def expected(start):
        value, steps, total = start, 0, 0
        while value != 1:
            value, steps = 3 * value + 1 if value % 2 else value // 2, steps + 1
        for i in range(start, -3, -2):
            total = total if 2 < i <= 5 or i in (9, 11) else total * 3 + i
        return [steps, total, steps - min(total, 7, start)]

    starts = [1, 6, 7, 13]
    assert collatz(ints(starts, device)).T.tolist() == [expected(start) for start in starts]


def test_a_name_keeps_the_value_that_it_was_given(device):
    @T.macro
    def swap(a: T.Ref, b: T.Ref):
        a, b = b, a

    @T.macro
    def overwrite_then_use(cells, value):
        cells[2] = 100
        return value + 1

    @tilelang.jit
    def kernel(cells: T.Tensor((5,), T.int32)):
        with T.Kernel(1, threads=1):
            first = cells[0]
            swap(cells[0], cells[1])
            cells[3] = first
            cells[-1] = overwrite_then_use(cells, cells[2])

    cells = ints([1, 2, 3, 0, 0], device)
    kernel(cells)
    assert cells.tolist() == [2, 1, 100, 1, 4]


def test_an_arm_that_is_not_chosen_has_no_effect(device):
    @tilelang.jit
    def kernel(counters: T.Tensor((3,), T.int32), out: T.Tensor((8,), T.int32)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                out[i] = T.if_then_else(i < 3, T.atomic_add(counters[0], 1, return_prev=True) * 0, 7)
                if i >= 6 and T.atomic_add(counters[1], 1, return_prev=True) >= 0:
                    out[i] = 9
                if i >= 1 or T.atomic_add(counters[2], 1, return_prev=True) < 0:
                    out[i] += 10

    counters, out = ints([0] * 3, device), ints([0] * 8, device)
    kernel(counters, out)
    assert counters.tolist() == [3, 2, 1]
    assert out.tolist() == [0, 10, 10, 17, 17, 17, 19, 19]


def test_python_loops_and_inner_functions_run_while_tracing(device):
    @tilelang.jit
    def polynomial(x, coefficients):
        x: T.Tensor((16,), T.int32)
        out = T.empty((16,), T.int32)
        with T.Kernel(1, threads=32):

            def clipped(value):
                return value if value < 50 else 50

            for i in T.Parallel(16):
                if x[i] == 3:
                    out[i] = -1
                    continue
                total = 0
                for coefficient in coefficients:
                    if coefficient is None:
                        break
                    total = total * x[i] + coefficient
                out[i] = clipped(total)
        return out

    got = polynomial(ints(range(16), device), [1, -4, 2, None, 5])
    assert got.tolist() == [-1 if x == 3 else min(x * x - 4 * x + 2, 50) for x in range(16)]


def test_return_ends_a_block_and_a_loop_repeats_a_kernel(device):
    @T.prim_func
    def kernel(out: T.Tensor((4,), T.int32), enabled: T.int32):
        for trip in T.serial(3):
            with T.Kernel(4, threads=1) as block:
                if block < trip:
                    return
                out[block] = out[block] * 10 + trip + 1
        if enabled > 0:
            with T.Kernel(1, threads=1):
                out[0] = -out[0]

    out = ints([0] * 4, device)
    tilelang.compile(kernel)(out, 1)
    assert out.tolist() == [-1, 12, 123, 123]


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("int8", "int32", "int32"),
        ("uint32", "int32", "uint32"),
        ("uint8", "int16", "int16"),
        ("int64", "float16", "float16"),
        ("bfloat16", "float32", "float32"),
        ("float8_e4m3fn", "bfloat16", "bfloat16"),
        ("bool", "bool", "int32"),
    ],
)
def test_promotion(left, right, result):
    a, b = T.Var("a", left), T.Var("b", right)
    assert (a + b).dtype == (b * a).dtype == result


def test_literals_are_32_bits_wide_but_are_not_rounded_on_the_way():
    assert (T.Var("x", "float16") * 0.5).dtype == "float32"
    assert (T.Var("x", "uint8") & 15).dtype == "int32"
    assert (T.Var("x", "float64") * 0.1).b.value == 0.1


def test_scalar_functions(device):
    @tilelang.jit
    def kernel(x: T.Tensor((8,), T.float32)):
        out = T.empty((8, 8), T.float32)
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                out[0, i] = T.round(x[i])
                out[1, i] = T.round(x[i], "ties-away-from-zero")
                out[2, i] = x[i] % 2
                out[3, i] = T.sigmoid(x[i])
                out[4, i] = x[i] ** 3
                out[5, i] = T.clamp(x[i], -1, 2)
                out[6, i] = T.reinterpret(T.reinterpret(x[i], T.uint32) ^ T.uint32(1 << 31), T.float32)
                out[7, i] = T.truncdiv(T.int32(x[i] * 2), 3)
        return out

    x = np.array([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 3.25, 7], np.float32)
    away = np.sign(x) * np.floor(abs(x) + 0.5)
    expected = [np.rint(x), away, x % 2, 1 / (1 + np.exp(-x)), x**3, x.clip(-1, 2), -x, np.trunc(np.trunc(x * 2) / 3)]
    np.testing.assert_allclose(kernel(torch.from_numpy(x).to(device)).cpu(), expected, rtol=1e-6)


def test_slices_and_vector_types_work_lane_by_lane(device):
    @tilelang.jit
    def kernel(x: T.Tensor((8,), T.float16), out: T.Tensor((8,), T.float16), word: T.Tensor((1,), T.uint32)):
        with T.Kernel(1, threads=1):
            out[0:4] = x[4:8] * T.float16(2)
            T.stg64(out[4], T.ldg64(x[0]))
            pair = T.alloc_var(T.float16x2)
            pair = T.float16x2(x[1], x[2])
            word[0] = T.reinterpret(pair, T.uint32)

    x = torch.arange(8, dtype=torch.float16, device=device)
    out, word = torch.zeros_like(x), torch.zeros(1, dtype=torch.uint32, device=device)
    kernel(x, out, word)
    assert out.tolist() == [8, 10, 12, 14, 0, 1, 2, 3]
    assert word.view(torch.float16).tolist() == [1, 2]


def test_long_sums_and_long_chains_of_branches(tmp_path):
    arms = "".join(f"        {'el' * bool(n)}if x[0] == {n}:\n            x[1] = {n * n}\n" for n in range(40))
    path = tmp_path / "long.py"
    path.write_text(
        "@T.prim_func\ndef kernel(x: T.Tensor((3,), 'int32')):\n    with T.Kernel(1, threads=1):\n"
        f"{arms}        x[2] = {' + '.join(f'(x[0] ^ {n})' for n in range(1000))}\n"
    )
    exec(compile(path.read_text(), str(path), "exec"), scope := {"T": T})
    x = np.array([37, 0, 0], np.int32)
    tilelang.compile(scope["kernel"])(x)
    assert x.tolist() == [37, 37 * 37, sum(37 ^ n for n in range(1000))]


def test_negative_lanes_of_an_index_count_from_the_end(device):
    @tilelang.jit
    def kernel(x: T.Tensor((8,), T.int32), start: T.int32):
        out = T.empty((4,), T.int32)
        with T.Kernel(1, threads=1):
            out[0:4] = x[T.Ramp(start, 1, 4)]
        return out

    assert kernel(ints(range(8), device), -2).tolist() == [6, 7, 0, 1]


def test_infinity_of_an_8_bit_float(device):
    @tilelang.jit
    def kernel():
        out = T.empty((4,), T.float8_e5m2)
        with T.Kernel(1):
            T.fill(out, T.infinity(T.float8_e5m2))
        return out

    assert kernel().float().tolist() == [np.inf] * 4
