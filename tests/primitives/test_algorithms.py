"""Each algorithm against NumPy or PyTorch: at the edges of tiles, with duplicates and with extreme values."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tegula.tilelang.language as T
from tegula import primitives
from tegula.primitives.inputs import take
from tegula.tuning import select_policy

pytestmark = pytest.mark.targets("cuda", "emulator", "cpu")


def same(got, *expected):
    for array, wanted in zip(got if isinstance(got, tuple) else [got], expected, strict=True):
        assert_array_equal(array, wanted, strict=True)


def lengths(run, algorithm, **sizes):
    """Nothing, one element, the edges of the policy's tile, and several tiles; on a GPU, hundreds of them."""
    policy = take("x", torch.zeros(1, device=run.device)).policy(algorithm, run.policy, **sizes)
    tile, modest = policy.tile, select_policy(algorithm, "bi-v100", **sizes)
    if run.policy is None and (policy.threads, policy.items) == (modest.threads, modest.items):
        pytest.skip("the default policy is the BI-V100's")
    many = 1_500_007 if run.device == "cuda" else 2 * tile + 5
    return [0, 1, tile - 1, tile, tile + 1, many]


def cut(length):
    """Offsets of segments that are empty, short and long."""
    inner = np.random.default_rng(length).integers(0, length // 3 + 1, 6)
    return np.sort(np.concatenate([[0, 0], inner, inner[:2] + 1, [length, length]]).clip(0, length))


def segments(offsets):
    return [slice(start, stop) for start, stop in itertools.pairwise(offsets)]


def heads(keys):
    return np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]])[: len(keys)])


def stable_order(keys, descending=False):
    return torch.sort(torch.from_numpy(keys), stable=True, descending=descending).indices.numpy()


def joined(parts, like):
    return np.concatenate([like[:0], *parts])


def test_for_each(each_policy, sample):
    def tally(i, totals, groups):
        if groups[i] >= 0:
            T.atomic_add(totals[groups[i]], 1)

    for n in lengths(each_policy, "for_each", type_size=4):
        groups, totals = sample(n, tame=True), torch.zeros(10, dtype=torch.int32, device=each_policy.device)
        each_policy.for_each(n, tally, totals, groups)
        assert totals.tolist() == np.bincount(groups[groups >= 0], minlength=10).tolist()


@pytest.mark.parametrize("name", ["transform", "transform_tile"])
def test_transform(each_policy, sample, name):
    for n in lengths(each_policy, name, type_size=4):
        x = sample(n)
        same(getattr(each_policy, name)(x, lambda v: v * 3 - 1), x * 3 - 1)


def test_adjacent_difference(each_policy, sample):
    for n in lengths(each_policy, "adjacent_difference", type_size=4):
        x = sample(n)
        same(each_policy.adjacent_difference(x), np.diff(x, prepend=np.int32(0)))


def test_batch_memcpy(each_policy, sample):
    for n in lengths(each_policy, "batch_memcpy", type_size=1):
        source, offsets = sample(n, "uint8"), cut(n)
        target, sizes = torch.zeros(n + 3, dtype=torch.uint8, device=each_policy.device), np.diff(offsets)
        each_policy.batch_memcpy(source, target, offsets[:-1], n + 2 - offsets[1:], sizes)
        backwards = joined([source[part] for part in reversed(segments(offsets))], source)
        same(target.cpu().numpy(), np.pad(backwards, (2, 1)))


def test_find(each_policy, sample):
    for n in lengths(each_policy, "find", type_size=4):
        x = np.ones(n, np.int32)
        assert each_policy.find(x, 0) == n
        for place in sorted({n - 1, n // 2, 0} - {-1, n}, reverse=True):
            x[place] = 0
            assert each_policy.find(x, 0) == place


def test_find_bound(each_policy, sample):
    for n, side in itertools.product(lengths(each_policy, "find_bound", type_size=4), ["left", "right"]):
        x, values = np.sort(sample(n // 2, "float32")), sample(n, "float32")
        same(each_policy.find_bound(x, values, side), np.searchsorted(x, values, side))


def test_reduce(each_policy, sample):
    for n in lengths(each_policy, "reduce", type_size=4):
        x = sample(n)
        same(each_policy.reduce(x), x.sum(dtype=np.int32))


def test_segmented_reduce(each_policy, sample):
    for n in lengths(each_policy, "segmented_reduce", type_size=4):
        x, offsets = sample(n), cut(n)
        expected = np.int32([x[part].max(initial=-5) for part in segments(offsets)])
        same(each_policy.segmented_reduce(x, offsets, "max", initial=-5), expected)


def test_histogram(each_policy, sample):
    for n in lengths(each_policy, "histogram", type_size=4):
        x = sample(n)
        inside = x[(x >= -7) & (x < 1 << 30)].astype(np.int64)
        expected = np.bincount((inside + 7) * 100 // ((1 << 30) + 7), minlength=100)
        same(each_policy.histogram(x, 100, -7, 1 << 30), expected)


def test_scan(each_policy, sample):
    for n in lengths(each_policy, "scan", type_size=4):
        x = sample(n)
        same(each_policy.scan(x), x.cumsum(dtype=np.int32))


def test_segmented_scan(each_policy, sample):
    for n in lengths(each_policy, "segmented_scan", type_size=4):
        x, offsets = sample(n), cut(n)
        same(
            each_policy.segmented_scan(x, offsets), joined([x[s].cumsum(dtype=np.int32) for s in segments(offsets)], x)
        )


def test_scan_by_key(each_policy, sample):
    for n in lengths(each_policy, "scan_by_key", key_size=2, accum_size=4):
        keys, x = sample(n, "int16", runs=True), sample(n)
        before, starts = x.cumsum(dtype=np.int32) - x, heads(keys)
        expected = before - np.repeat(before[starts], np.diff(starts, append=n)) + 7
        same(each_policy.scan_by_key(keys, x, exclusive=True, initial=7), expected)


def test_reduce_by_key(each_policy, sample):
    for n in lengths(each_policy, "reduce_by_key", key_size=4, accum_size=8):
        keys, x = sample(n, "float32", runs=True), sample(n, "int64")
        same(each_policy.reduce_by_key(keys, x), keys[heads(keys)], np.add.reduceat(x, heads(keys)))


def test_rle_encode(each_policy, sample):
    for n in lengths(each_policy, "rle_encode", item_size=4):
        x = sample(n, runs=True)
        same(each_policy.rle_encode(x), x[heads(x)], np.diff(heads(x), append=n))


def test_rle_non_trivial_runs(each_policy, sample):
    for n in lengths(each_policy, "rle_non_trivial_runs", item_size=1):
        x = sample(n, "int8", runs=True)
        sizes = np.diff(heads(x), append=n)
        same(each_policy.rle_non_trivial_runs(x), heads(x)[sizes > 1], sizes[sizes > 1])


def test_select_if(each_policy, sample):
    for n in lengths(each_policy, "select_if", input_size=4):
        x = sample(n)
        same(each_policy.select_if(x, lambda v: v % 2 == 0), x[x % 2 == 0])


def test_unique_by_key(each_policy, sample):
    for n in lengths(each_policy, "unique_by_key", key_size=8, value_size=2):
        keys, x = sample(n, "int64", runs=True), sample(n, "float16")
        same(each_policy.unique_by_key(keys, x), keys[heads(keys)], x[heads(keys)])


def test_three_way_partition(each_policy, sample):
    for n in lengths(each_policy, "three_way_partition", key_size=4):
        x = sample(n)
        parts = each_policy.three_way_partition(x, lambda v: v < 0, lambda v: v < 5)
        same(parts, x[x < 0], x[(x >= 0) & (x < 5)], x[x >= 5])


def test_merge(each_policy, sample):
    for n in lengths(each_policy, "merge", type_size=4):
        x, places, split = sample(n, "float32"), np.arange(n, dtype=np.int32), n // 3
        x = np.concatenate([np.sort(x[:split]), np.sort(x[split:])])
        order = stable_order(x)
        same(each_policy.merge(x[:split], x[split:], places[:split], places[split:]), x[order], places[order])


@pytest.mark.parametrize(("name", "size"), [("merge_sort", "type_size"), ("radix_sort", "key_size")])
def test_sorts(each_policy, sample, name, size):
    for n in lengths(each_policy, name, **{size: 4}):
        x = sample(n, "float32")
        same(getattr(each_policy, name)(x, np.arange(n)), x[stable_order(x)], stable_order(x))


@pytest.mark.parametrize("name", ["segmented_sort", "segmented_radix_sort"])
def test_segmented_sorts(each_policy, sample, name):
    for n in lengths(each_policy, name, key_size=2, value_size=8):
        x, offsets = sample(n, "float16"), cut(n)
        order = joined([part.start + stable_order(x[part], True) for part in segments(offsets)], offsets)
        same(getattr(each_policy, name)(x, offsets, np.arange(n), descending=True), x[order], order)


def test_topk(each_policy, sample):
    for n in lengths(each_policy, "topk", key_size=2):
        x = sample(n, "float16")
        for k in {0, n // 3, n} if n < 1000 else {300}:
            order = stable_order(x, descending=True)[:k]
            same(each_policy.topk(x, k), x[order], order)


def test_batched_topk(each_policy, sample):
    for n in lengths(each_policy, "batched_topk", key_size=1):
        x, k = sample(3 * n, "int8").reshape(3, n), min(n, 20)
        order = stable_order(x)[:, :k]
        same(each_policy.batched_topk(x, k, largest=False), np.take_along_axis(x, order, 1), order)


def test_every_algorithm_has_a_policy():
    from tegula.tuning.policies import RULES

    assert sorted(primitives.__all__) == sorted(RULES)
