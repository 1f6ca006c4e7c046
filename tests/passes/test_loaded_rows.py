"""Tiles whose first row comes from memory are copies, whatever a masked row's number is."""

import pytest
import torch

import tegula.triton as triton
import tegula.triton.language as tl

pytestmark = pytest.mark.targets("cuda", "emulator", "cpu")


@triton.jit
def chosen_rows(a, b, c, starts, count, rows, stride, MASK: tl.constexpr):
    i = tl.arange(0, 64)
    left, total = tl.load(a + i[:, None] * 64 + i[None, :]), tl.zeros((64, 64), tl.float32)
    for step in range(count):
        row = tl.load(starts + step) + i[:, None]
        if MASK == "none":
            right = tl.load(b + row * stride + i[None, :])
        elif MASK == "end":  # the map has to reach back before the tensor, and some tiles lie wholly past its end
            right = tl.load(b + row * stride + i[None, :], row < rows, 0.0)
        else:
            live = (row < rows) & (row >= 0) if MASK == "bounds" else row - tl.load(starts + count) < rows
            right = tl.load(b + row * stride + i[None, :], live, 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + i[:, None] * 64 + i[None, :], total)


@pytest.mark.parametrize("stride", [72, 128])
@pytest.mark.parametrize(
    ("mask", "starts", "is_copy"),
    [
        ("none", [3, -100, 36, -17], True),
        ("bounds", [70, -30, 2**31 - 100, -(2**31), 2**29 - 5, 2**26, 5], True),
        ("end", [70, -30, 100, 4096], True),
        ("from memory", [70, 2**30, 5], False),
    ],
)
def test_rows_from_memory(device, target, mask, starts, is_copy, stride):
    a, whole = (torch.randint(-3, 4, shape, device=device).half() for shape in ((64, 64), (200, stride)))
    b, c = whole[100:], torch.empty(64, 64, device=device)
    table = torch.tensor([*starts, 0], dtype=torch.int32, device=device)
    remarks = chosen_rows[(1,)](a, b, c, table, len(starts), 100, stride, mask).binary.remarks
    rows = torch.tensor(starts, device=device)[:, None] + torch.arange(64, device=device)
    live = (rows >= (-100 if mask in ("none", "end") else 0)) & (rows < 100)
    right = whole[torch.where(live, rows, 0) + 100, :64] * live[..., None]
    assert torch.equal(c, a.float() @ right.float().sum(0))
    assert not (is_copy and any("stays a gather" in remark.text for remark in remarks))
    assert is_copy or any(remark.code == "tma-load" if target != "cpu" else remark.missed for remark in remarks)
    assert target == "cpu" or not is_copy or not any("not use TMA" in remark.text for remark in remarks)
