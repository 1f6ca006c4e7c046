"""Trips of a parallel loop that update one element, and indices that pass the end of a buffer."""

import pytest
import torch

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
from tegula import compiler, ir
from tegula.errors import CompileError


def test_no_update_is_lost(device):
    @tilelang.jit
    def kernel(keys: T.Tensor((64,), T.int32), out: T.Tensor((4, 66), T.int32)):
        with T.Kernel(1, threads=64):
            held = T.alloc_var(T.int32)
            for i in T.Parallel(64):
                out[0, keys[i]] += 1
            for i in T.Parallel(64):
                for k in T.serial(3):
                    out[1, i + k] += 1
            for i, j in T.Parallel(64, 4):
                if j == keys[i]:
                    held = out[2, 0]
                    out[2, 0] = held + j
            for i, _ in T.Parallel(8, 5):
                out[3, i] = out[3, i] * 2 + 1

    keys = torch.arange(64, dtype=torch.int32, device=device) % 4
    kernel(keys, out := keys.new_zeros(4, 66))
    assert out.tolist() == [[16] * 4 + [0] * 62, [1, 2, *[3] * 62, 2, 1], [96] + [0] * 65, [31] * 8 + [0] * 58]


@pytest.mark.parametrize("pattern", ["flat", "strided", "unflattened", "one", "labelled", "idempotent", "paged"])
def test_trips_that_cannot_meet_stay_parallel(pattern):
    @T.prim_func
    def kernel(
        x: T.Tensor((4096,), T.float32), y: T.Tensor((64, 64), T.float32), keys: T.Tensor((8,), T.int32), n: T.int32
    ):
        with T.Kernel(4, threads=64) as block:
            for i, j in T.Parallel(8, 32):
                if pattern == "flat":
                    x[block * 256 + i * 32 + j] += 1
                if pattern == "strided":
                    x[i * n + j] += 1
                if pattern == "unflattened":
                    y[(block * 256 + i * 32 + j) // n, (block * 256 + i * 32 + j) % n] += 1
                if pattern == "one" and j == n:
                    x[i] += y[i, j]
                if pattern == "labelled" and block * 32 + j == keys[i]:
                    x[i] += y[i, j]
                if pattern == "idempotent":
                    x[i] = T.max(x[i], y[i, 0])
                if pattern == "paged":
                    y[keys[i], j] *= 2

    stmts = list(ir.walk(tilelang.compile(kernel).program.kernels[0].body))
    assert [stmt.shape for stmt in stmts if isinstance(stmt, ir.Parallel)] == [(8, 32)]
    assert not any(isinstance(stmt, ir.Atomic) for stmt in stmts)


def indexing(pattern, scope):
    @T.prim_func
    def kernel(out: T.Tensor((64,), T.float32), n: T.int32):
        with T.Kernel(2, threads=32) as block:
            tile, t = getattr(T, f"alloc_{scope}")((32,), T.float32), T.get_thread_binding()
            T.clear(tile)
            if pattern == "loop" and n > 0:
                for i in T.serial(33):
                    out[i] = tile[i]
            if pattern == "thread":
                out[t] = tile[t - 1]
            if pattern == "block":
                out[t] = tile[block * 32 + t]
            if pattern == "slice":
                for i in T.serial(3):
                    T.copy(out[0:16], tile[i * 16 : i * 16 + 16])
            if pattern == "guarded":
                for i in T.serial(64):
                    out[i] = tile[i] if i < 32 else 0
                    if i < n:
                        out[i] = tile[i]
            if pattern == "left":
                for i in T.serial(64):
                    if i == n:
                        break
                    out[i] = tile[i]
            T.copy(tile, out[0:32])

    return tilelang.compile(kernel).program


@pytest.mark.parametrize("scope", ["shared", "fragment", "local"])
@pytest.mark.parametrize("pattern", ["loop", "thread", "block", "slice"])
def test_an_index_that_is_known_to_pass_a_buffer_is_refused(pattern, scope):
    with pytest.raises(CompileError, match=r"index \[(-1|3\d|47)\] is outside `tile`"):
        compiler.source(indexing(pattern, scope), "cpu")


@pytest.mark.parametrize("pattern", ["guarded", "left"])
def test_an_index_that_may_stay_inside_is_not(pattern):
    assert "tile" in compiler.source(indexing(pattern, "shared"), "cuda")
