"""Emitting a loop's steps, with one instruction for several trips where there is one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from tegula import ir
from tegula.cuda.layouts.ownership import prime_digits
from tegula.cuda.layouts.vectors import Run, run_of
from tegula.cuda.lowering.nest import Nest
from tegula.cuda.lowering.pairs import stored_in_pairs
from tegula.hardware.devices import WARP
from tegula.layout import Digit

Kind = Literal["load", "store", "async", "add", "pair", "halves"]
_MATRIX = 8
"""The side of the matrices of 16-bit elements that `ldmatrix` and `stmatrix` move."""


@dataclass(frozen=True)
class Wide:
    """One instruction does a run of trips."""

    kind: Kind
    run: Run
    source: ir.Address | None = None
    valid: ir.Expr = ir.TRUE
    """For an asynchronous copy: where it reads, and whether it does, or else writes zeros."""


@dataclass(frozen=True)
class Matrices:
    """A warp moves 8 x 8 matrices between shared memory and registers that are laid out as the tensor cores' are."""

    kind: Kind
    digits: tuple[Digit, ...]
    """The nest's, cut and ordered so that a pair comes first, and then those that number one instruction's matrices."""
    count: int
    transposed: bool


@dataclass(frozen=True)
class Step:
    """Statements to do in each trip of a nest in which the guard holds."""

    nest: Nest
    guard: ir.Expr
    body: ir.Block
    wide: Wide | Matrices | None = None
    """A faster way, for a body of one statement."""
    fill: ir.Expr | None = None
    """For a load, what its register gets where the guard fails."""
    stands_alone: bool = False


def matrices_for(kind: Kind, access: ir.Access, nest: Nest) -> Matrices | None:
    """How `ldmatrix` or `stmatrix` can make an access, if it can."""
    frame, lanes = nest.frame, prime_digits(nest.layout.threads)[:5]
    if access.buffer.scope is not ir.Scope.SHARED or access.buffer.dtype.bits != 16 or len(lanes) < 5:
        return None
    column, row = lanes[0].axis, lanes[2].axis
    if row is None or column is None or not frame.group.is_whole_warps or (kind == "store" and not frame.gpu.stmatrix):
        return None
    if lanes != prime_digits([Digit(4, column, 2), Digit(_MATRIX, row, 1)]) or any(i.reads_memory for i in access.args):
        return None
    pair, digits = Digit(2, column, 1), prime_digits(nest.digits)
    if pair not in digits or not frame.divergence.vars.isdisjoint(access.vars - set(nest.vars)):
        return None
    for axis in (column, row):
        run = run_of(access, ir.TRUE, nest.vars[axis], _MATRIX, frame.context)
        if run and run.provided is ir.TRUE:
            numbering = [digit for digit in digits if digit.extent == 2 and digit != pair][:2]
            rest = [digit for digit in digits if digit != pair and digit not in numbering]
            merged = replace(nest.layout, registers=tuple(rest)).registers
            return Matrices(kind, (pair, *numbering, *merged), 1 << len(numbering), axis == row)
    return None


def emit_steps(steps: Sequence[Step]) -> None:
    """Emit the steps in order. Neighbours that are done trip by trip share their loops."""
    for is_plain, neighbours in groupby(steps, lambda step: step.wide is None and not step.stands_alone):
        group = list(neighbours)
        if is_plain:
            guarded = [(guard, [s for step in same for s in step.body]) for guard, same in groupby(group, _guard_of)]
            body = [
                s for guard, stmts in guarded for s in (stmts if guard is ir.TRUE else [ir.If(guard, tuple(stmts))])
            ]
            group[0].nest.frame.b.loc = group[0].body[0].loc
            group[0].nest.emit(body)
        else:
            for step in group:
                _emit(step)


def _guard_of(step: Step) -> ir.Expr:
    return step.guard


def _emit(step: Step) -> None:
    nest, wide, stmt = step.nest, step.wide, step.body[0]
    b = nest.frame.b
    b.loc = stmt.loc
    if step.fill is not None:
        assert isinstance(stmt, ir.Store)
        if isinstance(wide, Wide) and isinstance(step.fill, ir.Const) and _load_words(nest, wide, stmt, step.fill):
            return
        nest.emit([replace(stmt, value=step.fill)])
    if wide is None:
        nest.emit(step.body, step.guard)
    elif isinstance(wide, Matrices):
        assert isinstance(stmt, ir.Store)
        _move_matrices(nest, wide, stmt)
    else:
        assert isinstance(stmt, ir.Store | ir.Atomic)
        run = wide.run
        starts = nest.in_steps_of(run.var, run.width)
        if wide.kind == "halves" and isinstance(stmt, ir.Store):
            starts.emit(stored_in_pairs(stmt, run.var), run.guard)
            return
        if run.provided is ir.TRUE:
            starts.emit([_instruction(wide, stmt)], run.guard)
            return
        whole = b.allocate("whole_vectors", ir.BOOL).at()
        b.store(whole, True)
        starts.emit([ir.Store(whole, whole.load & run.provided)], run.guard)
        if wide.kind == "load" and nest.layout.thread_count > 1:  # a warp that went both ways would wait twice
            lanes = b.call_for(ir.UINT32, "active_mask")  # either way is right, so any lanes will do
            b.store(whole, b.call_for(ir.BOOL, "vote", lanes, whole.load, params=("all",)))
        with b.if_(whole.load):
            starts.emit([_instruction(wide, stmt)], run.guard)
        with b.else_():
            nest.emit(step.body, step.guard)


def _load_words(nest: Nest, wide: Wide, stmt: ir.Store, fill: ir.Const) -> bool:
    """Choose between narrow elements and their fill by the word. Else each is unpacked for that, and packed again."""
    run, bits = wide.run, fill.dtype.bits
    count = run.width * bits // 32
    if bits not in (8, 16) or fill.dtype is ir.BOOL or not count or run.provided is not ir.TRUE:
        return False
    pattern = ir.cast(ir.bitcast(fill, ir.integer_type(bits, signed=False)), ir.UINT32) * (0xFFFFFFFF // (2**bits - 1))
    load, words = _instruction(wide, stmt), nest.frame.b.allocate("words", ir.UINT32, (count,))
    body = (
        *(ir.Store(words.at(word), pattern) for word in range(count)),
        ir.If(run.guard, (replace(load, args=(words.at(0), load.args[1])),)),
        ir.Call("pin", (words.at(0),), (count,)),
        ir.Call("move", (stmt.target, words.at(0)), (4 * count,)),
    )
    nest.in_steps_of(run.var, run.width).emit(body)
    return True


def _instruction(wide: Wide, stmt: ir.Store | ir.Atomic) -> ir.Call:
    """For a run, in terms of its first trip."""
    target, value = stmt.target, stmt.value if isinstance(stmt, ir.Store) else stmt.operands[0]
    size = target.buffer.dtype.bytes_for(wide.run.width)
    if wide.kind == "pair":
        low, var = value.args[0], wide.run.var
        return ir.Call("convert_pair", (target, low, ir.substitute(low, {var: var + 1})))
    if wide.source is not None:
        return ir.Call("cp_async", (target, wide.source, wide.valid), (size,))
    assert isinstance(value, ir.Load)
    if wide.kind == "add":
        return ir.Call("reduce_add", (target, value.address), (wide.run.width,))
    hints = target.hints + value.hints
    return ir.Call(f"{wide.kind}_global" if hints else "move", (target, value.address), (size, *hints))


def _move_matrices(nest: Nest, plan: Matrices, stmt: ir.Store) -> None:
    """Each lane gives the address of one row of one of the matrices."""
    assert isinstance(stmt.value, ir.Load)
    frame, places = nest.frame, (stmt.target, stmt.value.address)
    registers, shared = places if plan.kind == "load" else places[::-1]
    pair, *numbering = plan.digits[: plan.count.bit_length()]
    column, row = nest.var_of(pair), nest.var_of(prime_digits(nest.layout.threads)[2])
    lane = frame.thread % WARP
    shifts: dict[ir.Var, ir.Expr] = {row: row - lane // 4, column: column - lane % 4 * 2}
    shifts[column if plan.transposed else row] += lane % _MATRIX
    for bit, digit in enumerate(numbering):
        var = nest.var_of(digit)
        shifts[var] = shifts.get(var, var) + lane // (_MATRIX << bit) % 2 * digit.stride
    address = ir.substitute(shared, shifts)
    args = (registers, address) if plan.kind == "load" else (address, registers)
    call = ir.Call("ldmatrix" if plan.kind == "load" else "stmatrix", args, (plan.count, int(plan.transposed)))
    # Accesses by an element's own thread get no barrier, but here the whole warp makes them.
    frame.b.call("sync_warp", ir.Const(-1, ir.UINT32))
    replace(nest, digits=plan.digits[1 + len(numbering) :]).emit([call])
    frame.b.call("sync_warp", ir.Const(-1, ir.UINT32))
