"""Small kernels, and what `watch` says of one launch of them."""

import numpy as np
import pytest

import tegula.tilelang as tilelang
import tegula.tilelang.language as T
from tegula.explain import Report
from tegula.runtime.watching import watched_by


def product(m, n, k, tile_m=128, tile_n=128, stages=3, threads=128):
    @T.prim_func
    def product(a: T.Tensor((m, k), "float16"), b: T.Tensor((k, n), "float16"), c: T.Tensor((m, n), "float16")):
        with T.Kernel(T.ceildiv(n, tile_n), T.ceildiv(m, tile_m), threads=threads) as (col, row):
            left = T.alloc_shared((tile_m, 64), "float16")
            right = T.alloc_shared((64, tile_n), "float16")
            total = T.alloc_fragment((tile_m, tile_n), "float32")
            T.clear(total)  # </script><img src=x onerror=alert(1)> & "so on"
            for step in T.Pipelined(T.ceildiv(k, 64), num_stages=stages):
                T.copy(a[row * tile_m, step * 64], left)
                T.copy(b[step * 64, col * tile_n], right)
                T.gemm(left, right, total)
            T.copy(total, c[row * tile_m, col * tile_n])

    return tilelang.compile(product), [np.empty(shape, np.float16) for shape in ((m, k), (k, n), (m, n))]


@pytest.fixture(scope="session")
def explained():
    """The report on a launch of a product, which is not run. Each is compiled once."""
    reports = {}

    def explained(target, m=4096, n=4096, k=4096, **config):
        if (key := (target, m, n, k, *config.items())) not in reports:
            reports[key] = report = Report(target)
            kernel, args = product(m, n, k, **config)
            with watched_by(report.add):
                kernel(*args)
        return reports[key]

    return explained
