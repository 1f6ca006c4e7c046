"""Tile ops, on small whole numbers so that every result is exact."""

import pytest
import torch

import tegula
import tegula.tilelang as tilelang
import tegula.tilelang.language as T


def whole(*shape, device, dtype=torch.float32, seed=0):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def same(got, want):
    torch.testing.assert_close(got.cpu(), want.cpu(), rtol=0, atol=0, equal_nan=True)


def test_gemm_with_transposes_dynamic_rows_and_ragged_edges(device):
    @tilelang.jit
    def product(a, b):
        m = T.dynamic("m")
        n, k = T.const("n, k")
        a: T.Tensor((k, m), T.float16)
        b: T.Tensor((n, k), T.float16)
        c = T.empty((m, n), T.float32)
        with T.Kernel(T.ceildiv(m, 64), T.ceildiv(n, 64)) as (row, column):
            a_tile = T.alloc_shared((32, 64), T.float16)
            b_tile = T.alloc_shared((64, 32), T.float16)
            total = T.alloc_fragment((64, 64), T.float32)
            for step in T.Pipelined(T.ceildiv(k, 32), num_stages=2):
                T.copy(a[step * 32, row * 64], a_tile)
                T.copy(b[column * 64, step * 32], b_tile)
                T.gemm(a_tile, b_tile, total, transpose_A=True, transpose_B=True, clear_accum=step == 0)
            T.copy(total, c[row * 64, column * 64])
        return c

    a, b = whole(72, 80, device=device, dtype=torch.float16), whole(40, 72, device=device, dtype=torch.float16, seed=1)
    same(product(a, b), a.float().T @ b.float().T)


def test_reductions(device):
    @tilelang.jit
    def kernel(x: T.Tensor((12, 40), T.float32)):
        rows, columns = T.empty((3, 12), T.float32), T.empty((1, 40), T.float16)
        with T.Kernel(1):
            values = T.alloc_fragment((12, 40), T.float32)
            staged = T.alloc_shared((12, 40), T.float32)
            line = T.alloc_fragment((12,), T.float32)
            kept = T.alloc_shared((1, 40), T.float16)
            T.copy(x, values)
            T.copy(x, staged)
            T.reduce_absmax(values, line, dim=1)
            T.copy(line, rows[0, :])
            T.reduce_sum(values, line, clear=False)
            T.copy(line, rows[1, :])
            T.reduce_min(staged[:, 8:24], line, dim=1)
            T.copy(line, rows[2, :])
            T.reduce_abssum(staged, kept, dim=0)
            T.copy(kept, columns)
        return rows, columns

    x = whole(12, 40, device=device)
    rows, columns = kernel(x)
    same(rows, torch.stack([x.abs().amax(1), x.abs().amax(1) + x.sum(1), x[:, 8:24].amin(1)]))
    same(columns, x.abs().sum(0, keepdim=True).half())


def test_a_maximum_passes_over_nan_unless_told_to_keep_it(device):
    @tilelang.jit
    def kernel(x: T.Tensor((2, 32), T.float32)):
        out = T.empty((2, 2), T.float32)
        with T.Kernel(1, threads=32):
            T.reduce_max(x, out[0, :], dim=1)
            T.reduce_max(x, out[1, :], dim=1, nan_propagate=True)
        return out

    x = torch.arange(64.0, device=device).view(2, 32)
    x[0, 5] = torch.nan
    same(kernel(x), torch.tensor([[31, 63], [torch.nan, 63]]))


def test_scans(device):
    @tilelang.jit
    def kernel(x: T.Tensor((6, 48), T.int32)):
        out = T.empty((2, 6, 48), T.int32)
        with T.Kernel(1):
            staged = T.alloc_shared((6, 48), T.int32)
            values = T.alloc_fragment((6, 48), T.int32)
            T.copy(x, staged)
            T.cummax(staged, values, dim=0)
            T.cumsum(staged, dim=1, reverse=True)
            T.copy(staged, out[0, 0, 0])
            T.copy(values, out[1, :, :])
        return out

    x = whole(6, 48, device=device, dtype=torch.int32)
    same(kernel(x), torch.stack([x.flip(1).cumsum(1).flip(1).int(), x.cummax(0).values]))


def test_reducers_gather_by_row_by_serial_index_and_by_computed_index(device):
    @tilelang.jit
    def kernel(x: T.Tensor((8, 64), T.int32)):
        out = T.empty((3, 8), T.int32)
        with T.Kernel(1, threads=64):
            sums = T.alloc_reducer((8,), T.int32, replication="all")
            peaks = T.alloc_reducer((8,), T.int32, op="max")
            bins = T.alloc_reducer((8,), T.int32)
            T.clear(sums)
            T.reducer_init(peaks, 3)
            T.reducer_init(bins)
            for half in T.serial(2):
                for i, j in T.Parallel(8, 32):
                    sums[i] += x[i, half * 32 + j]
            for i in T.serial(8):
                for j in T.Parallel(4):
                    T.reducer_update(peaks[i], x[i, j])
            for j in T.Parallel(64):
                T.reducer_update(bins[x[0, j] % 8], 1)
            T.finalize_reducer(sums)
            T.copy(sums, out[0, :])
            T.finalize_reducer(peaks, out[1, :])
            T.finalize_reducer(bins, out[2, :])
        return out

    x = whole(8, 64, device=device, dtype=torch.int32)
    same(kernel(x), torch.stack([x.sum(1), x[:, :4].amax(1).clamp(min=3), (x[0] % 8).bincount(minlength=8)]).int())


def test_views_and_reshapes(device):
    @tilelang.jit
    def kernel(x: T.Tensor((8, 32), T.float32)):
        sums, bits = T.empty((16,), T.float32), T.empty((512,), T.int16)
        with T.Kernel(1):
            values = T.alloc_fragment((8, 32), T.float32)
            staged = T.alloc_shared((256,), T.float32)
            T.copy(x, values)
            T.reduce_sum(T.reshape(values, (16, 16)), sums, dim=1)
            T.copy(T.reshape(x, (256,)), staged)
            T.copy(T.view(staged, (512,), T.int16), bits)
        return sums, bits

    x = whole(8, 32, device=device)
    sums, bits = kernel(x)
    same(sums, x.view(16, 16).sum(1))
    same(bits, x.flatten().view(torch.int16))


def test_a_copy_of_dynamic_length_stays_inside_its_slice(device):
    @tilelang.jit
    def kernel(x, out, start: T.int32, stop: T.int32):
        n = T.dynamic("n")
        x: T.Tensor((n,), T.float32)
        out: T.Tensor((2, n), T.float32)
        with T.Kernel(1):
            tile = T.alloc_fragment((64,), T.float32)
            T.copy(x[start:stop], out[0, start:stop])
            T.fill(tile, 9)
            T.copy(tile, out[1, start : start + stop % 10])

    x, out = whole(3000, device=device), torch.zeros(2, 3000, device=device)
    kernel(x, out, 5, 2507)
    want = torch.zeros_like(out)
    want[0, 5:2507], want[1, 5:12] = x[5:2507], 9
    same(out, want)


def test_a_parallel_loop_of_dynamic_length_may_outrun_a_tile_that_it_reads_under_a_condition(device):
    @tilelang.jit
    def kernel(out):
        n = T.dynamic("n")
        out: T.Tensor((n,), T.int32)
        with T.Kernel(1):
            head = T.alloc_shared((8,), T.int32)
            T.fill(head, 5)
            for i in T.Parallel(n):
                out[i] = head[i] if i < 8 else i

    out = torch.zeros(20, dtype=torch.int32, device=device)
    kernel(out)
    assert out.tolist() == [5] * 8 + list(range(8, 20))


def test_nested_parallel_loops_and_a_barrier_within_one(device):
    @tilelang.jit
    def kernel(x: T.Tensor((4, 48), T.float32)):
        out = T.empty((4, 48), T.float32)
        with T.Kernel(1):
            staged = T.alloc_shared((4, 48), T.float32)
            for i in T.Parallel(4):
                scale = x[i, 0]
                for j in T.Parallel(48):
                    staged[i, j] = x[i, j] * scale
                    T.sync_threads()
                    out[i, j] = staged[3 - i, 47 - j]
        return out

    x = whole(4, 48, device=device)
    same(kernel(x), (x * x[:, :1]).flip(0, 1))


def test_a_layout_on_a_tensor_moves_its_elements_and_a_safe_value_pads_it(device):
    @tilelang.jit
    def kernel(x: T.Tensor((6, 10), T.float32), blocked: T.Tensor((6, 10), T.float32)):
        padded = T.empty((8, 16), T.float32)
        with T.Kernel(1):
            tile = T.alloc_shared((8, 16), T.float32)
            T.annotate_safe_value({x: -7})
            T.annotate_layout({blocked: T.Layout((6, 10), lambda i, j: [j // 5, i, j % 5])})
            T.copy(x[0, 0], tile)
            T.copy(tile, padded)
            T.atomic_add(blocked[0, 0], tile)
        return padded

    x, blocked = whole(6, 10, device=device), torch.ones(6, 10, device=device)
    same(kernel(x, blocked), torch.nn.functional.pad(x, (0, 6, 0, 2), value=-7))
    same(blocked.view(2, 6, 5), x.view(6, 2, 5).transpose(0, 1) + 1)


@pytest.mark.targets("cuda", "emulator")
def test_a_fragment_layout_chooses_the_threads(device):
    @tilelang.jit
    def kernel():
        out = T.empty((8, 16), T.int32)
        with T.Kernel(1, threads=32):
            owners = T.alloc_fragment((8, 16), T.int32)
            T.annotate_layout({owners: T.Fragment((8, 16), forward_thread_fn=lambda i, j: j // 4 * 8 + i)})
            for i, j in T.Parallel(8, 16):
                owners[i, j] = T.get_thread_binding()
            T.copy(owners, out)
        return out

    assert kernel().tolist() == [[j // 4 * 8 + i for j in range(16)] for i in range(8)]


def test_persistent_workers_visit_each_tile_once(device):
    @tilelang.jit
    def kernel(visits: T.Tensor((5, 7), T.int32)):
        with T.Kernel(3, threads=1) as worker:
            for i, j in T.Persistent([5, 7], 3, worker, group_size=4):
                T.atomic_add(visits[i, j], 1)
            tiles = T.PersistentTileScheduler(5, 7, num_workers=3, swizzle_size=2)
            tiles.init(worker)
            while tiles.valid():
                T.atomic_add(visits[tiles.m_idx, tiles.n_idx], 10)
                tiles.next_tile()

    visits = torch.zeros(5, 7, dtype=torch.int32, device=device)
    kernel(visits)
    same(visits, torch.full_like(visits, 11))


def test_im2col_and_transpose(device):
    @tilelang.jit
    def kernel(image: T.Tensor((2, 5, 5, 4), T.float32)):
        out = T.empty((36, 18), T.float32)
        with T.Kernel(2, 3) as (down, across):
            patches = T.alloc_shared((9, 12), T.float32)
            T.im2col(image, patches, down, across, 3, 2, 1, 1)
            T.transpose(patches, out[across * 12 : across * 12 + 12, down * 9 : down * 9 + 9])
        return out

    image = whole(2, 5, 5, 4, device=device)
    patches = torch.nn.functional.unfold(image.permute(0, 3, 1, 2), 3, padding=1, stride=2)
    same(kernel(image), patches.view(2, 4, 9, 9).permute(2, 1, 0, 3).reshape(36, 18))


def test_tensors_made_from_a_table_of_pointers(device):
    @tilelang.jit
    def kernel(table: T.Tensor((2,), T.ptr), out: T.ptr, length: int):
        out = T.make_tensor(out, (2, length), T.float32)
        with T.Kernel(2) as which:
            T.copy(T.make_tensor(table[which], (length,), T.float32), out[which, :])

    rows, out = [whole(24, device=device, seed=seed) for seed in range(2)], torch.zeros(2, 24, device=device)
    kernel(torch.tensor([row.data_ptr() for row in rows], device=device), out.data_ptr(), 24)
    same(out, torch.stack(rows))


def test_a_sparse_product(device):
    @tilelang.jit
    def kernel(
        kept: T.Tensor((64, 16), T.float16), places: T.Tensor((64, 2), T.int16), b: T.Tensor((32, 32), T.float16)
    ):
        c = T.empty((64, 32), T.float32)
        with T.Kernel(1):
            tiles = [T.alloc_shared(tensor.shape, tensor.dtype) for tensor in (kept, places, b)]
            total = T.alloc_fragment((64, 32), T.float32)
            for tensor, tile in zip((kept, places, b), tiles, strict=True):
                T.copy(tensor, tile)
            T.gemm_sp(*tiles, total, clear_accum=True)
            T.copy(total, c)
        return c

    kept, b = whole(64, 16, device="cpu"), whole(32, 32, device="cpu", seed=1)
    chosen = torch.rand(64, 8, 4, generator=torch.Generator().manual_seed(0)).argsort()[..., :2].sort().values
    dense = torch.zeros(64, 8, 4).scatter(2, chosen, kept.view(64, 8, 2)).view(64, 32)
    places = (chosen.reshape(64, 2, 8) << 2 * torch.arange(8)).sum(2).to(torch.int16)
    same(kernel(kept.half().to(device), places.to(device), b.half().to(device)), dense @ b)


def test_a_safe_value_ends_with_its_block(device):
    @tilelang.jit
    def kernel(x: T.Tensor((2,), T.int32)):
        out = T.empty((3, 3), T.int32)
        with T.Kernel(1):
            with T.sblock("outer"):
                T.annotate_safe_value({x: -1})
                with T.sblock("inner"):
                    T.annotate_safe_value({x: -2})
                    T.copy(x[0:3], out[0, :])
                T.copy(x[0:3], out[1, :])
            T.copy(x[0:3], out[2, :])
        return out

    assert kernel(torch.tensor([5, 6], dtype=torch.int32, device=device)).tolist() == [[5, 6, n] for n in (-2, -1, 0)]


def test_an_assumption_about_sizes_is_checked_at_launch(device):
    n = T.dynamic("n")

    @tilelang.jit
    def kernel(x: T.Tensor((n,), T.float32)):
        with T.Kernel(1):
            T.assume(n % 4 == 0)
            if n > 100:
                T.assume(n % 8 == 0)
            T.fill(x, 1)

    good, bad = torch.zeros(4, device=device), torch.zeros(6, device=device)
    kernel(good)
    with pytest.raises(tegula.TegulaError, match=r"T.assume\(.*\) at line \d+ does not hold"):
        kernel(bad)
    assert good.tolist() == [1] * 4 and not bad.any()


@pytest.mark.parametrize("extra", [0, 8])
def test_buffers_that_an_option_leaves_empty(device, extra):
    @tilelang.jit
    def kernel(x: T.Tensor((2, 40), T.float32)):
        y = T.empty((2, 40), T.float32)
        with T.Kernel(1, threads=32):
            staged, tile = T.alloc_shared((2, extra), T.float32), T.alloc_fragment((2, extra), T.float32)
            own, unused = T.alloc_local(extra, T.float32), T.alloc_shared(0, T.float16)
            assert (staged.shape, unused.shape) == ((2, extra), (0,))
            T.copy(x, y)
            T.fill(tile, 1)
            T.clear(own)
            T.copy(x[:, 8 : 8 + extra], staged)
            for i, j in T.Parallel(2, extra):
                tile[i, j] += staged[i, j]
            T.copy(tile, y[:, :extra])
        return y

    x = whole(2, 40, device=device)
    same(kernel(x), torch.cat([x[:, 8 : 8 + extra] + 1, x[:, extra:]], 1))


def test_float32_operand_computed_from_tensors_of_dynamic_shape(device):
    @tilelang.jit
    def product(a, gate, b):
        m = T.dynamic("m")
        a: T.Tensor((m, 32), T.float16)
        gate: T.Tensor((m, 32), T.float32)
        b: T.Tensor((16, 32), T.float32)
        c = T.empty((m, 16), T.float32)
        with T.Kernel(T.ceildiv(m, 16), threads=32) as row:
            gated, total = T.alloc_fragment((16, 32), T.float32), T.alloc_fragment((16, 16), T.float32)
            b_tile = T.alloc_shared((16, 32), T.float32)
            T.copy(b, b_tile)
            for i, k in T.Parallel(16, 32):
                gated[i, k] = a[row * 16 + i, k] * gate[row * 16 + i, k]
            T.gemm(gated, b_tile, total, transpose_B=True, clear_accum=True)
            T.copy(total, c[row * 16, 0])
        return c

    a, gate = whole(40, 32, device=device, dtype=torch.float16), whole(40, 32, device=device, seed=1)
    b = whole(16, 32, device=device, seed=2)
    same(product(a, gate, b), (a * gate) @ b.T)
