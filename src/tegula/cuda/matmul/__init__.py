"""Matrix products on the GPU: where the operands live, which instruction runs, and its code."""

from tegula import ir
from tegula.cuda.frame import Frame
from tegula.cuda.matmul.mma import lower_mma
from tegula.cuda.matmul.wgmma import lower_wait, lower_wgmma

__all__ = ["lower_matmul", "lower_wait"]


def lower_matmul(frame: Frame, product: ir.Matmul) -> None:
    (lower_wgmma if product.unit == "wgmma" else lower_mma)(frame, product)
