"""Which tensors a program writes, and the same program with some of those writes switched off."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace
from functools import cached_property

from tegula import ir
from tegula.runtime.binding import address_var

_Holder = ir.Var | ir.Buffer
"""What holds a value: a variable, or a root buffer."""


@dataclass(frozen=True)
class _Reach:
    """Where an address may point."""

    tensors: frozenset[ir.Var]
    """Those that it is worked out from, by the variables of their addresses."""
    elsewhere: bool = False
    """Whether it may lie in none of them, as a pointer from a table does."""


class Footprint:
    """The global memory that a program may write. Tensors go by the variables of their addresses."""

    def __init__(self, program: ir.Program) -> None:
        self._program = program
        self._body = [stmt for kernel in program.kernels for stmt in kernel.body]
        self._tensors = [address_var(p) for p in (*program.params, *program.allocated) if isinstance(p, ir.Buffer)]
        self._writes = {stmt: found for stmt in ir.walk(self._body) if (found := list(self._written_by(stmt)))}
        writes = [reach for reaches in self._writes.values() for reach in reaches]
        accesses = [access for stmt in ir.walk(self._body) for access in ir.accesses(stmt) if _is_global(access)]
        strays = [reach for reach in (*writes, *map(self._reach, accesses)) if reach.elsewhere]

        self.written = {tensor for reach in writes for tensor in reach.tensors}
        self.anchored = {tensor for reach in strays for tensor in reach.tensors}
        """The tensors from whose addresses other memory may be found, so that a copy cannot stand in for them."""
        self.is_closed = not strays
        """Whether it touches no memory but its tensors'."""

    def muted(self, tensors: Set[ir.Var]) -> ir.Program | None:
        """The program, writing neither to these tensors nor outside its own. None if it could not run so.

        Where that makes a difference it has one more parameter, to be given False. The writes stay in the code, under
        that condition, so that the values are still worked out.
        """
        muted = {
            stmt
            for stmt, reaches in self._writes.items()
            if any(reach.elsewhere or reach.tensors & tensors for reach in reaches)
        }
        if not muted:
            return self._program
        if not all(isinstance(stmt, ir.Store | ir.Copy | ir.Atomic) for stmt in muted) or self._steers(tensors, muted):
            return None
        switch = ir.Var("writes", ir.BOOL)

        def rule(stmt: ir.Stmt) -> ir.Stmt:
            if stmt not in muted:
                return stmt
            if isinstance(stmt, ir.Atomic):
                return replace(stmt, mask=stmt.mask & switch)
            return ir.If(switch, (stmt,), loc=stmt.loc)

        program = self._program
        kernels = tuple(replace(kernel, body=ir.transform(kernel.body, rule)) for kernel in program.kernels)
        params, unspecialized = (*program.params, switch), program.unspecialized | {switch}
        return replace(program, params=params, kernels=kernels, unspecialized=unspecialized)

    def _steers(self, tensors: Set[ir.Var], muted: Iterable[ir.Stmt]) -> bool:
        """Whether a value that these writes would have changed may decide a branch, a loop or an address."""
        lost = {*tensors, *(tensor for stmt in muted for reach in self._writes[stmt] for tensor in reach.tensors)}
        roots = {buffer.root for buffer in ir.buffers(self._body) if buffer.scope is ir.Scope.GLOBAL}
        stale = self._spread(root for root in roots if root.base in lost or root.base not in self._tensors)
        for stmt in ir.walk(self._body):
            deciding = [part for access in ir.accesses(stmt) for part in _parts(access)]
            if isinstance(stmt, ir.If | ir.For | ir.While | ir.Assert):
                deciding += ir.expressions(stmt)
            if not stale.isdisjoint(_holders(*deciding)):
                return True
        return False

    def _written_by(self, stmt: ir.Stmt) -> Iterator[_Reach]:
        for access in ir.accesses(stmt):
            if isinstance(access, ir.Address) and _is_global(access) and not _only_reads(stmt, access):
                yield self._reach(access)
        if isinstance(stmt, ir.Extern) or (isinstance(stmt, ir.Asm) and not stmt.pure):
            yield from (
                self._traced(arg) for arg in stmt.args if _is_wide(arg.dtype) and not isinstance(arg, ir.Address)
            )

    def _reach(self, access: ir.Access) -> _Reach:
        if isinstance(base := access.buffer.root.base, ir.Var) and base in self._tensors:
            return _Reach(frozenset([base]))
        reach = self._traced(*_parts(access))
        return replace(reach, elsewhere=reach.elsewhere or not reach.tensors)

    def _traced(self, *parts: ir.Expr) -> _Reach:
        """Where a number may point, by what it is made of."""
        holders = _holders(*parts)
        tensors = frozenset(tensor for tensor, derived in self._derived.items() if holders & derived)
        return _Reach(tensors, bool(holders & self._foreign))

    @cached_property
    def _derived(self) -> dict[ir.Var, set[_Holder]]:
        return {tensor: self._spread([tensor]) for tensor in self._tensors}

    @cached_property
    def _foreign(self) -> set[_Holder]:
        """What may hold an address that came in as a number, in a scalar or in a tensor."""
        scalars = [param for param in self._program.params if isinstance(param, ir.Var) and _is_wide(param.dtype)]
        tables = [b.root for b in ir.buffers(self._body) if b.scope is ir.Scope.GLOBAL and _is_wide(b.dtype)]
        return self._spread([*scalars, *tables])

    @cached_property
    def _flows(self) -> dict[_Holder, set[_Holder]]:
        flows: dict[_Holder, set[_Holder]] = defaultdict(set)
        for stmt in ir.walk(self._body):
            effects = ir.own_effects(stmt)
            match stmt:
                case ir.Let(value=value) | ir.Store(value=value):
                    sources = _holders(value)
                case ir.Copy(source):
                    sources = {source.buffer.root}
                case _:
                    sources = _holders(*ir.expressions(stmt)) | effects.reads
            for holder in sources:
                flows[holder].update(ir.bound_by(stmt), effects.writes)
        return flows

    def _spread(self, sources: Iterable[_Holder]) -> set[_Holder]:
        """All that the values in some holders may go into, at any time."""
        found = set(pending := list(sources))
        while pending:
            new = self._flows[pending.pop()] - found
            found |= new
            pending += new
        return found


def _is_global(access: ir.Access) -> bool:
    return access.buffer.scope is ir.Scope.GLOBAL


def _is_wide(dtype: ir.DType) -> bool:
    return dtype.is_integer and dtype.bits == 64


def _only_reads(stmt: ir.Stmt, address: ir.Address) -> bool:
    """An address that is only handled as a value is followed to where it is used."""
    match stmt:
        case ir.Store(target):
            return address is not target
        case ir.Atomic(op, target):
            return address is not target or op == "load"
        case ir.Copy(target=region):
            return address is not region.corner
    return not isinstance(stmt, ir.Call | ir.Extern | ir.Asm)


def _parts(access: ir.Access) -> list[ir.Expr]:
    """What an element's address is worked out from."""
    return [*access.args, *access.buffer.vars]


def _holders(*values: ir.Expr) -> set[_Holder]:
    """What some values are made of. A load is made of its buffer's contents, and not of its indices."""
    found: set[_Holder] = set()

    def is_load(node: ir.Expr) -> bool:
        if isinstance(node, ir.Load):
            found.add(node.buffer.root)
        return isinstance(node, ir.Load)

    for node in ir.nodes(*values, skip=is_load):
        if isinstance(node, ir.Var | ir.Address):
            found.update(node.buffer.vars if isinstance(node, ir.Address) else [node])
    return found
