"""Lanes leave a loop of compare-and-swap one by one, so the barriers after it must not promise a whole warp."""

import pytest
import torch

import tegula.triton as triton
import tegula.triton.language as tl

pytestmark = pytest.mark.targets("emulator", "cuda")


@triton.jit
def peaks_and_sums(x, peaks, sums, SWAPS: tl.constexpr):
    few = tl.arange(0, 32)
    if SWAPS:
        tl.atomic_max(peaks + few // 7, tl.load(x + few), mask=few < 21)
    at = tl.arange(0, 256)
    tl.store(sums + at, tl.cumsum(tl.load(x + at), 0))


@pytest.mark.parametrize("swaps", [False, True])
def test_barriers_are_unaligned_only_after_a_loop_of_swaps(swaps, device):
    x = (torch.arange(256, device=device) % 5).half()
    peaks, sums = torch.zeros(5, device=device).half(), torch.zeros_like(x)
    ptx = peaks_and_sums[(1,)](x, peaks, sums, swaps).asm["ptx"]
    assert ("barrier.sync" in ptx, "bar.sync" in ptx) == (swaps, not swaps)
    assert torch.equal(sums, x.float().cumsum(0).half())
    assert peaks.tolist() == [4 * swaps] * 3 + [0, 0]
