"""Lower bulk copies to the copy engine's instructions."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from tegula import ir
from tegula.assumptions import Unsuited
from tegula.cuda.frame import Frame
from tegula.cuda.matmul import shapes
from tegula.cuda.schedule.tensor_maps import Transfer, describe, staged_piece
from tegula.errors import CompileError
from tegula.hardware.devices import WARP

_ALL_LANES = ir.Const(0xFFFFFFFF, ir.UINT32)


def lower_bulk_copy(frame: Frame, copy: ir.Copy) -> None:
    if not frame.gpu.tma:
        raise CompileError(f"{frame.gpu.arch} has no copy engine (TMA)", copy.loc, "use a plain copy")
    try:
        if copy.staging is not None:
            _store_from_registers(frame, copy, copy.staging)
        elif copy.barrier is not None:
            _load(frame, copy, copy.barrier)
        else:
            _store(frame, copy)
    except Unsuited as reason:
        raise CompileError(f"TMA cannot make this copy: {reason}", copy.loc, "use a plain copy") from None


def _map_var(frame: Frame, transfer: Transfer) -> ir.Var:
    """The kernel's parameter for a tensor map, which equal maps share."""
    wanted = transfer.tensor_map
    for known in frame.tensor_maps:
        if replace(wanted, var=known.var) == known:
            return known.var
    frame.tensor_maps.append(wanted)
    return wanted.var


def _load(frame: Frame, copy: ir.Copy, barrier: ir.Address) -> None:
    b, transfer = frame.b, describe(copy.source, copy.target, frame.context, parts=copy.multicast, trusting=True)
    tensor_map, shared = _map_var(frame, transfer), frame.flat(copy.target.buffer)
    with b.when(ir.equal(frame.thread, 0) if copy.issuer is None else copy.issuer):
        b.call("mbarrier_expect", barrier, shared.dtype.bytes_for(copy.target.size))
        if copy.multicast == 1:
            for box in transfer.boxes:
                b.call("tma_load", shared.at(box.shared), tensor_map, barrier, *box.coords)
            return
        rank, everyone = b.call_for(ir.INT32, "cluster_rank"), (1 << copy.multicast) - 1
        for number, box in enumerate(transfer.boxes):
            with b.when(ir.equal(rank, number * copy.multicast // len(transfer.boxes))):
                b.call("tma_load_multicast", shared.at(box.shared), tensor_map, barrier, everyone, *box.coords)


def _store(frame: Frame, copy: ir.Copy) -> None:
    b, transfer = frame.b, describe(copy.target, copy.source, frame.context, store=True, trusting=True)
    sides = zip(transfer.boxes[0].coords, transfer.tensor_map.box, strict=True)
    starts = [start >= 0 for start, side in sides if start.range.multiple % side]
    whole_boxes = ir.all_of(start for start in starts if not frame.context.assume(start))
    with b.when(ir.equal(frame.thread, 0)):
        with b.when(whole_boxes):
            _send(frame, transfer, copy.source.buffer)
        with b.when(~whole_boxes):  # the tensor begins in the middle of a box
            with ExitStack() as loops:
                coords = [loops.enter_context(b.for_("i", extent, unroll=False)) for extent in copy.source.shape]
                b.store(copy.target.at(*coords), copy.source.at(*coords).load)
            b.call("fence_proxy_async")
            b.call("fence_proxy_async_global")
            b.call("tma_store_commit")


def _send(frame: Frame, transfer: Transfer, shared: ir.Buffer, adds: bool = False) -> None:
    for box in transfer.boxes:
        # The engine clips a box at a tensor's far edges, but traps if it starts before the near ones.
        with frame.b.when(ir.all_of(coord >= 0 for coord in box.coords)):
            source = frame.flat(shared).at(box.shared)
            frame.b.call("tma_add" if adds else "tma_store", _map_var(frame, transfer), source, *box.coords)
    frame.b.call("tma_store_commit")


def _store_from_registers(frame: Frame, copy: ir.Copy, staging: ir.Buffer) -> None:
    """Each warp sends its rows of an accumulator out piece by piece, with no need to meet the other warps."""
    b, fragment, lane = frame.b, copy.source.buffer, frame.thread % WARP
    warps = fragment.layout and shapes.warps_of(fragment.layout)
    assert warps and staging.tiling
    (rows, columns), (down, across), (_, slots, height, width) = fragment.extents, warps, staging.extents
    pieces_across, registers, tiling = columns // across // width, frame.registers(fragment), staging.tiling
    first_lane = ir.equal(lane, 0)

    with b.unrolled("piece", rows // (height * down) * pieces_across) as piece:
        slot, held = (frame.warp, piece % slots), piece * (width // 2)

        def place(row: ir.Expr, column: ir.Expr) -> ir.Address:
            return frame.flat(staging).at(tiling.offset(staging.extents, (*slot, row, column)))

        with b.when(first_lane):
            with b.if_(ir.equal(piece, 0)):
                b.call("tma_store_wait", params=(0, 1))
            with b.else_():
                b.call("tma_store_wait", params=(slots - 1, 1))
        b.call("sync_warp", _ALL_LANES)
        if fragment.dtype.bits == 16:
            with b.unrolled("j", width // 16) as j:
                b.call("stmatrix", place(lane % 16, j * 16 + lane // 16 * 8), registers.at(held + j * 8), params=(4, 0))
        else:
            with b.unrolled("pair", width // 4) as pair:
                to = place(lane // 4 + pair % 2 * 8, pair // 2 * 8 + lane % 4 * 2)
                b.call("move", to, registers.at(held + pair * 2), params=(fragment.dtype.bytes_for(2),))
        b.call("fence_proxy_async")
        b.call("sync_warp", _ALL_LANES)
        row = (piece // pieces_across * down + frame.warp % down) * height
        column = (frame.warp // down * pieces_across + piece % pieces_across) * width
        with b.when(first_lane):
            transfer = describe(*staged_piece(copy.target, staging, slot, (row, column)), frame.context, True)
            _send(frame, transfer, staging, copy.adds)
