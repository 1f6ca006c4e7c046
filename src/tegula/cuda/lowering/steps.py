"""Cutting a loop's body into steps, each of which becomes a loop of its own.

The trips are independent, so they may all do one step before any does the next. Loads come first, into registers, so
that they are in flight together; and each access to memory can be as wide as its own addresses allow.

No step reads a register that a guard has left unset, even for a result that is dropped: ptxas 13.0 has been seen to
miscompile that.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import copysign

from tegula import ir
from tegula.cuda.frame import layout_of
from tegula.cuda.layouts.vectors import Run, in_memory, run_of, runs_along, widest_run
from tegula.cuda.lowering.nest import Nest
from tegula.cuda.lowering.pairs import unpacks
from tegula.cuda.lowering.stores import on_first_copy, without_shared_bytes
from tegula.cuda.lowering.wide import Kind, Matrices, Step, Wide, matrices_for
from tegula.ir.simplify import simplify
from tegula.passes.bounds import in_bounds
from tegula.passes.facts import Facts
from tegula.passes.tiles import repeats

_PAIRED = (ir.FLOAT16, ir.BFLOAT16, ir.FLOAT8_E4M3FN, ir.FLOAT8_E5M2)
_LEAST_ASYNC_BITS = 32
_ADDED_TOGETHER = {ir.FLOAT32: 4, ir.FLOAT16: 8, ir.BFLOAT16: 8}
_ADDED_IN_PAIRS = {ir.FLOAT16: 2}
"""How many elements one atomic instruction adds. Integers and float64 have no vector forms."""


def is_pair_conversion(value: ir.Expr) -> bool:
    """Whether one instruction can round two such values."""
    match value:
        case ir.Apply("cast", (operand,)):
            return operand.dtype is ir.FLOAT32 and value.dtype in _PAIRED
    return False


@dataclass
class Cutter:
    """Collects the steps of one loop."""

    nest: Nest
    facts: Facts
    written: frozenset[ir.Buffer]
    asynchronous: bool
    first_copy: ir.Expr
    """Holds on one of the threads that run the same trips."""
    inside: dict[ir.Var, ir.Expr]
    """For each variable that runs into padding, the condition that it has not."""

    def __post_init__(self) -> None:
        self.steps: list[Step] = []
        self.context = self.nest.frame.context
        self._values: dict[ir.Var, ir.Expr] = {}
        self._fetched: dict[tuple[ir.Expr | None, ...], ir.Expr] = {}
        self._goes_to_memory: dict[ir.Expr, bool] = {}

    def cut(self, block: ir.Block, guard: ir.Expr) -> None:
        for stmt in block:
            self.nest.frame.b.loc = stmt.loc
            if self._values:
                stmt = ir.substitute_in((stmt,), self._values)[0]
            match stmt:
                case ir.If(condition, then, otherwise):
                    condition = self._held(self._with_loads_fetched(condition, guard), "holds", guard)
                    self.cut(then, guard & condition)
                    self.cut(otherwise, guard & ~condition)
                case ir.Let(var, value):
                    self._values[var] = self._held(self._with_loads_fetched(value, guard), var.name, guard)
                case ir.Store(target) if in_memory(target):
                    self._store(stmt, guard & self.first_copy)
                case ir.Store(target, value):
                    target, value = self._address(target, guard), self._with_loads_fetched(value, guard)
                    self._assign(target, value, guard)
                case ir.Atomic("add", result=None, order="relaxed") if self._add_vectors(stmt, guard & self.first_copy):
                    pass
                case ir.For() | ir.While():
                    self._scalar(on_first_copy(without_shared_bytes((stmt,)), self.first_copy), guard)
                case _:
                    self._other(ir.map_operands(stmt, lambda operand: self._with_loads_fetched(operand, guard)), guard)
            if ir.effects(stmt).writes:
                self._fetched.clear()

    def _scalar(self, body: ir.Block, guard: ir.Expr) -> None:
        self.steps.append(Step(self.nest, guard, body))

    def _other(self, stmt: ir.Stmt, guard: ir.Expr) -> None:
        match stmt:
            case ir.Atomic("add", ir.Address(to)) if to.scope is ir.Scope.GLOBAL and to.dtype in _ADDED_TOGETHER:
                why = "their old values are used" if stmt.result is not None else "no aligned neighbours are known"
                self.context.remark(
                    "scalar-atomics", f"these atomics go one element at a time: {why}", stmt.loc, missed=True
                )
        kept = {var: self.nest.temporary(var.name, var.dtype) for var in ir.bound_by(stmt)}
        self._clear(kept.values(), guard)
        self._values |= {var: place.load for var, place in kept.items()}
        stores = (ir.Store(place, var, loc=stmt.loc) for var, place in kept.items())
        self._scalar((*on_first_copy((stmt,), self.first_copy), *stores), guard)

    def _is_settled(self, expr: ir.Expr) -> bool:
        """Whether its value is the same in every step."""
        loads = (node for node in ir.nodes(expr, skip=lambda n: not n.reads_memory) if isinstance(node, ir.Load))
        return not any(in_memory(load) or load.buffer.root in self.written for load in loads)

    def _held(self, value: ir.Expr, name: str, guard: ir.Expr) -> ir.Expr:
        """The value in a form that later steps can use. Integers stay formulas, which show how accesses run."""
        is_formula = not value.dtype.is_float or isinstance(value, ir.Load) or is_pair_conversion(value)
        if is_formula and self._is_settled(value):
            return value
        return self._computed(self.nest.temporary(name, value.dtype), value, guard)

    def _computed(self, temporary: ir.Address, value: ir.Expr, guard: ir.Expr) -> ir.Load:
        """Arithmetic on registers is harmless where the guard fails, and is faster without branches."""
        loads = (node for node in ir.nodes(value, skip=lambda n: not n.reads_memory) if isinstance(node, ir.Load))
        guard = guard if any(load.buffer.scope is ir.Scope.LOCAL for load in loads) else ir.TRUE
        self._clear([temporary], guard)
        self._assign(temporary, value, guard)
        return temporary.load

    def _clear(self, temporaries: Iterable[ir.Address], guard: ir.Expr) -> None:
        """Give a value to the registers that a guard may leave unset."""
        loc = self.nest.frame.b.loc
        for place in temporaries if guard is not ir.TRUE else ():
            self._scalar((ir.Store(place, ir.Const(0, place.buffer.dtype), loc=loc),), ir.TRUE)

    def _assign(self, target: ir.Address, value: ir.Expr, guard: ir.Expr) -> None:
        """Set a register."""
        store = ir.Store(target, value, loc=self.nest.frame.b.loc)
        var, rounds = self._paired_var(target), is_pair_conversion(value)
        if var is not None and (rounds or unpacks(value, var)):
            run = run_of(None, guard, var, 2, self.context)
            if run and run.provided is ir.TRUE:
                self.steps.append(Step(self.nest, guard, (store,), Wide("pair" if rounds else "halves", run)))
                return
        self._scalar((store,), guard)

    def _paired_var(self, target: ir.Address) -> ir.Var | None:
        """The variable along which pairs of trips write neighbouring registers."""
        if target.buffer.scope is not ir.Scope.FRAGMENT or not (registers := layout_of(target.buffer).registers):
            return None
        extent, axis, stride = registers[0]
        assert axis is not None
        var = target.args[axis]
        paired = stride == 1 and extent % 2 == 0 and self.nest.run_along(var) % 2 == 0
        return var if paired and isinstance(var, ir.Var) and sum(var in i.vars for i in target.args) == 1 else None

    def _address(self, target: ir.Address, guard: ir.Expr) -> ir.Address:
        return target.moved(target.buffer, [self._with_loads_fetched(index, guard) for index in target.args])

    def _bounds(self, access: ir.Access, guard: ir.Expr) -> ir.Expr:
        checks = ir.conjuncts(in_bounds(access))
        facts = self.facts.given(ir.conjuncts(guard)) if checks else self.facts
        return ir.all_of(check for check in checks if not facts.prove(check))

    def _run(self, access: ir.Access, guard: ir.Expr, nest: Nest) -> Run | None:
        for var in reversed(nest.vars):
            if (most := nest.run_along(var)) > 1 and runs_along(access, var, self.context):
                run = widest_run(access, guard, var, most, self.context)
                return run if run and run.width * access.buffer.dtype.bits >= 16 else None
        return None

    def _with_loads_fetched(self, root: ir.Expr, guard: ir.Expr) -> ir.Expr:
        """The expression over registers, to which earlier steps bring what it reads from memory."""
        for node in ir.nodes(root, skip=self._goes_to_memory.__contains__):
            own = isinstance(node, ir.Load) and in_memory(node)
            self._goes_to_memory[node] = own or any(self._goes_to_memory[arg] for arg in node.args)
        done: dict[ir.Expr, ir.Expr] = {}
        pending = [root]
        while pending:
            node = pending[-1]
            operands = node.args[:1] if _is_select(node) else node.args
            if node in done or not self._goes_to_memory[node]:
                done.setdefault(pending.pop(), node)
            elif missing := [operand for operand in operands if operand not in done]:
                pending += reversed(missing)
            elif _is_select(node):
                fetched = {load: done[load] for load in _sure_loads(node.args[0]) if load in done}
                a, b = (ir.substitute(arm, fetched) for arm in node.args[1:])
                done[node] = self._selection(done[node.args[0]], a, b, guard)
            else:
                new = node.with_args(tuple(done[arg] for arg in node.args))
                done[node] = self._fetch(new, guard) if isinstance(new, ir.Load) and in_memory(new) else new
        return done[root]

    def _selection(self, condition: ir.Expr, a: ir.Expr, b: ir.Expr, guard: ir.Expr) -> ir.Expr:
        if isinstance(a, ir.Load) and in_memory(a) and not b.reads_memory:
            return self._fetch(self._address(a.address, guard & condition).load, guard, condition, b)
        both = {load: self._with_loads_fetched(load, guard) for load in _sure_loads(a) if load in _sure_loads(b)}
        a, b = (ir.substitute(arm, both) for arm in (a, b))
        return ir.select(
            condition, self._with_loads_fetched(a, guard & condition), self._with_loads_fetched(b, guard & ~condition)
        )

    def _fetch(self, load: ir.Load, guard: ir.Expr, mask: ir.Expr = ir.TRUE, other: ir.Expr | None = None) -> ir.Expr:
        """Add a step that gives `select(mask, load, other)`, as early as it may come."""
        key = (load, guard, mask, other)
        if key not in self._fetched:
            bounds = self._bounds(load, guard & mask)
            if bounds is not ir.TRUE:
                outside = ir.Const(0, load.dtype) if load.buffer.fill is None else load.buffer.fill
                other = outside if other is None else simplify(ir.select(mask, outside, other))
            parts = [load, self._without_idle_padding(guard & mask & bounds, load), *([] if other is None else [other])]
            self._fetched[key] = self._fetch_distinct(self.nest.mentioning(parts), parts)
        return self._fetched[key]

    def _without_idle_padding(self, guard: ir.Expr, load: ir.Load) -> ir.Expr:
        """Padding along an axis that a load does not follow is no reason to skip it."""
        parts = dict.fromkeys(ir.conjuncts(guard))
        for var, inside in self.inside.items():
            if not any(var in part.vars for part in (load, *parts) if part is not inside):
                parts.pop(inside, None)
        return ir.all_of(parts)

    def _fetch_distinct(self, nest: Nest, parts: list[ir.Expr]) -> ir.Expr:
        """For a load, its guard and perhaps its fill. Neighbouring trips that read one element share a register."""
        for var in nest.vars:
            span = nest.span_along(var)
            found = repeats(parts, var, span)
            if found and found[0] != span and span > nest.run_along(var):
                found = repeats(parts, var, nest.run_along(var))
            if found:
                count, runs, coarse = found
                register = self._fetch_distinct(nest.coarsened(var, count, runs), coarse)
                return ir.substitute(register, {runs: var // count})
        load, wanted, *fill = parts
        assert isinstance(load, ir.Load)
        if wanted is ir.TRUE and (word := _word_of_four_lanes(load, nest)) is not None:
            shift = ir.cast(load.args[-1] % 4 * 8, ir.UINT32)
            return ir.bitcast(ir.cast(self._fetch_distinct(nest, [word, wanted]) >> shift, ir.UINT8), load.dtype)
        wide, nest = self._widened("load", load, wanted, nest)
        place = nest.temporary(f"{load.buffer.name}_part", load.dtype)
        body = (ir.Store(place, load, loc=nest.frame.b.loc),)
        otherwise = fill[0] if fill else None if wanted is ir.TRUE else ir.Const(0, load.dtype)
        step = Step(nest, wanted, body, wide, otherwise, stands_alone=True)
        position = len(self.steps)
        while position and self._may_pass(step, self.steps[position - 1]):
            position -= 1
        while position < len(self.steps) and self.steps[position].stands_alone:
            position += 1
        self.steps.insert(position, step)
        return place.load

    def _widened(
        self, kind: Kind, access: ir.Access, guard: ir.Expr, nest: Nest
    ) -> tuple[Wide | Matrices | None, Nest]:
        """The best way to make an access, and the order in which that needs the registers."""
        if guard is ir.TRUE and (matrices := matrices_for(kind, access, nest)):
            return matrices, replace(nest, digits=matrices.digits)
        run = self._run(access, guard, nest)
        return (Wide(kind, run), nest.led_by(run.var)) if run else (None, nest)

    def _may_pass(self, load: Step, earlier: Step) -> bool:
        if any(
            isinstance(stmt, ir.Atomic | ir.Call | ir.Extern | ir.Asm | ir.Assert) for stmt in ir.walk(earlier.body)
        ):
            return False
        reads, writes = ir.effects(ir.If(load.guard, load.body)).reads, ir.effects(*earlier.body).writes
        read, written = ([buffer for buffer in side if buffer.scope is ir.Scope.GLOBAL] for side in (reads, writes))
        return reads.isdisjoint(writes) and all(self.context.assume_disjoint(a, b) for a in read for b in written)

    def _store(self, stmt: ir.Store, guard: ir.Expr) -> None:
        target = self._address(stmt.target, guard)
        if self.asynchronous and self._copy_async(replace(stmt, target=target), guard):
            return
        value = self._with_loads_fetched(stmt.value, guard)
        wanted = guard & self._bounds(target, guard)
        wide, nest = self._widened("store", target, wanted, self.nest)
        if wide is not None:
            value = self._gathered(value, target.buffer, nest, guard)
        body: ir.Block = (replace(stmt, target=target, value=value),)
        if target.buffer.dtype.bits == 4 and not self._owns_whole_bytes(target, wanted):
            body = without_shared_bytes(body)
        self.steps.append(Step(nest, wanted, body, wide))

    def _owns_whole_bytes(self, target: ir.Address, guard: ir.Expr) -> bool:
        pairs = (var for var in self.nest.vars if self.nest.run_along(var) % 2 == 0)
        return any(run_of(target, guard, var, 2, self.context) for var in pairs)

    def _gathered(self, value: ir.Expr, buffer: ir.Buffer, nest: Nest, guard: ir.Expr) -> ir.Load:
        """The values in registers that lie in the order of a nest's digits."""
        place = nest.temporary(f"{buffer.name}_part", buffer.dtype)
        if isinstance(value, ir.Load) and value.args == place.args and value.buffer.layout == place.buffer.layout:
            return value
        return self._computed(place, value, guard)

    def _copy_async(self, stmt: ir.Store, guard: ir.Expr) -> bool:
        mask, load = ir.as_expr(True), stmt.value
        if _is_select(load) and _is_zero(load.args[2]):
            mask, load = load.args[:2]
        if not self.nest.vars or not isinstance(load, ir.Load) or load.buffer.scope is not ir.Scope.GLOBAL:
            return False
        fills_with_zeros = load.buffer.fill is None or _is_zero(load.buffer.fill)
        if stmt.target.buffer.scope is not ir.Scope.SHARED or not fills_with_zeros:
            return False
        mask = self._with_loads_fetched(mask, guard)
        load = self._address(load.address, guard & mask).load
        valid = mask & self._bounds(load, guard & mask)
        run = Run(self.nest.vars[-1], 1, guard, ir.TRUE)
        if (room := self._run(stmt.target, guard, self.nest)) is not None:
            source = widest_run(load, valid, room.var, room.width, self.context)
            if source and (to := run_of(stmt.target, guard, room.var, source.width, self.context)):
                run, valid = replace(to, provided=to.provided & source.provided), source.guard
        if run.width * load.dtype.bits < _LEAST_ASYNC_BITS:
            return False
        store = replace(stmt, value=ir.select(mask, load, ir.Const(0, load.dtype)))
        self.steps.append(Step(self.nest, guard, (store,), Wide("async", run, load.address, valid)))
        return True

    def _add_vectors(self, stmt: ir.Atomic, guard: ir.Expr) -> bool:
        buffer = stmt.target.buffer
        most = (_ADDED_TOGETHER if self.nest.frame.gpu.vector_atomics else _ADDED_IN_PAIRS).get(buffer.dtype)
        if buffer.scope is not ir.Scope.GLOBAL or stmt.reach == "sys" or not most:
            return False
        guard &= self._held(self._with_loads_fetched(stmt.mask, guard), "holds", guard)
        target = self._address(stmt.target, guard)
        wanted = guard & self._bounds(target, guard)
        run = self._run(target, wanted, self.nest)
        if run is None or not (run := run_of(target, wanted, run.var, min(run.width, most), self.context)):
            return False
        nest = self.nest.led_by(run.var)
        value = self._gathered(self._with_loads_fetched(stmt.operands[0], guard), buffer, nest, guard)
        addition = replace(stmt, target=target, operands=(value,), mask=ir.TRUE)
        self.steps.append(Step(nest, wanted, (addition,), Wide("add", run)))
        return True


def _word_of_four_lanes(load: ir.Load, nest: Nest) -> ir.Load | None:
    """If four lanes each read one byte of a word in a ring: that word. Whole words can then be read four at a time."""
    tile, tiling = load.buffer, load.buffer.tiling
    if not (tile.managed and tiling and tile.dtype.bits == 8 and tile.dtype.is_integer) or tile.origin or not nest.vars:
        return None
    var, column = nest.vars[-1], load.args[-1]
    if (nest.run_along(var), nest.span_along(var)) != (1, 4) or simplify(column - var).range.multiple % 4:
        return None
    shape = *tile.shape[:-1], ir.Const(tile.extents[-1] // 4)
    words = replace(tile, dtype=ir.UINT32, shape=shape, strides=(), origin=tile, tiling=replace(tiling, bits=32))
    return words[(*load.args[:-1], column // 4)]


def _is_select(node: ir.Expr) -> bool:
    return isinstance(node, ir.Apply) and node.op == "select"


def _sure_loads(value: ir.Expr) -> list[ir.Load]:
    """Those from memory that no `select` can skip."""
    nodes = ir.nodes(value, skip=lambda node: _is_select(node) or not node.reads_memory)
    return [node for node in nodes if isinstance(node, ir.Load) and in_memory(node)]


def _is_zero(value: ir.Expr) -> bool:
    """Whether all its bits are."""
    return isinstance(value, ir.Const) and value.value == 0 and copysign(1, value.value) > 0
