"""The places where fragments are used, each seen as a loop with accesses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from tegula import ir
from tegula.cuda.layouts.ownership import Use
from tegula.ir.simplify import simplify
from tegula.layout import Digit, FragmentLayout
from tegula.layout.fragment import copies
from tegula.passes.groups import Divergence, Group, first_tile_work
from tegula.passes.tiles import copy_as_parallel, frequencies

_MOST_TRIPS = 256
_MOST_OUTER_TRIPS = 32
"""A serial loop whose variable picks a register must be unrolled, and one around tile ops makes much more code."""
_SHORT_BODY = 8

Serial = Mapping[ir.Var, range]


@dataclass(eq=False)
class Site:
    """A parallel loop, a reduction or a scan; or a piece of thread-level code, as a loop with one trip a thread."""

    stmt: ir.Stmt
    group: Group
    shape: tuple[int, ...]
    uses: list[Use]
    layout: FragmentLayout | None = None
    runs: int = 1
    """Roughly how often a block comes to it."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_thread_level(self) -> bool:
        return not isinstance(self.stmt, ir.TileOp)

    @cached_property
    def is_join(self) -> bool:
        """Whether it stacks two tiles along its last axis. It then follows their layout, and not they its own."""
        match self.stmt:
            case ir.Parallel((*_, last), (*_, 2), (ir.Store(_, ir.Apply("select", (condition, *_))),)):
                return condition is ir.equal(last, 0)
        return False


def fragments_of(stmt: ir.Stmt) -> list[ir.Buffer]:
    """The fragments that a statement touches, in a fixed order."""
    if not any(buffer.scope is ir.Scope.FRAGMENT for buffer in ir.effects(stmt).touches):
        return []
    return [buffer for buffer in ir.buffers([stmt]) if buffer.scope is ir.Scope.FRAGMENT]


def fragment_work_as_loops(kernel: ir.Kernel) -> ir.Kernel:
    """Make loops of the copies and the uniform stores that involve fragments, and take reads out of conditions."""
    divergence: Divergence | None = None

    def visit(block: ir.Block) -> Iterator[ir.Stmt]:
        nonlocal divergence
        for stmt in block:
            if isinstance(stmt, ir.Copy) and stmt.mode == "sync" and fragments_of(stmt):
                yield copy_as_parallel(stmt)
                continue
            if isinstance(stmt, ir.TileOp) or not fragments_of(stmt):
                yield stmt
                continue
            divergence = divergence or Divergence(kernel, trusting=True)
            if isinstance(stmt, ir.Store) and stmt.target.buffer.scope is ir.Scope.FRAGMENT:
                uniform = not divergence.varies(stmt.target, stmt.value)
                yield ir.Parallel((), (), (stmt,), loc=stmt.loc) if uniform else stmt
            elif divergence.splits(stmt):
                yield stmt
            else:
                yield from _without_fragment_condition(ir.map_blocks(stmt, visit))

    return replace(kernel, body=tuple(visit(kernel.body)))


def _without_fragment_condition(stmt: ir.Stmt) -> ir.Block:
    if not isinstance(stmt, ir.If | ir.While) or not any(
        a.buffer.scope is ir.Scope.FRAGMENT for a in ir.accesses(stmt)
    ):
        return (stmt,)
    holds = ir.Var("holds", ir.BOOL)
    test = ir.Let(holds, stmt.condition, loc=stmt.loc)
    if isinstance(stmt, ir.If):
        return test, replace(stmt, condition=holds)
    leave = ir.If(~holds, (ir.Break(loc=stmt.loc),), loc=stmt.loc)
    return (replace(stmt, condition=ir.TRUE, body=(test, leave, *stmt.body)),)


def map_sites(kernel: ir.Kernel, rule: Callable[[ir.Stmt, Group, Serial], Iterable[ir.Stmt]]) -> ir.Kernel:
    """Replace each tile op, and each largest piece of thread-level code, that touches a fragment."""

    def visit(block: ir.Block, group: Group, serial: Serial) -> Iterator[ir.Stmt]:
        for stmt in block:
            if not any(buffer.scope is ir.Scope.FRAGMENT for buffer in ir.effects(stmt).touches):
                yield stmt
            elif isinstance(stmt, ir.TileOp) or not (
                first_tile_work(stmt) or any(isinstance(s, ir.Threads | ir.MatmulWait) for s in ir.walk([stmt]))
            ):
                yield from rule(stmt, group, serial)
            else:
                inner, loops = group.inside(stmt), {**serial, **_trips([stmt], _MOST_OUTER_TRIPS)}
                yield ir.map_blocks(stmt, lambda body, inner=inner, loops=loops: visit(body, inner, loops))  # type: ignore[misc]

    return replace(kernel, body=tuple(visit(kernel.body, Group(0, kernel.threads), {})))


def _trips(stmts: Iterable[ir.Stmt], most: int) -> dict[ir.Var, range]:
    found = {}
    for stmt in stmts:
        match stmt:
            case ir.For(var, ir.Const(start), ir.Const(stop), _, ir.Const(step)):
                trips = range(start, stop, step)
                if 0 < len(trips) <= (_MOST_TRIPS if stmt.unroll or _is_short(stmt) else most):
                    found[var] = trips
    return found


def _is_short(loop: ir.For) -> bool:
    """Whether it holds one parallel loop of a few statements, and so is like a serial loop inside that."""
    return [type(stmt) for stmt in loop.body] == [ir.Parallel] and len(list(ir.walk(loop.body))) <= _SHORT_BODY


def find_sites(kernel: ir.Kernel) -> dict[tuple[ir.Stmt, Group], Site]:
    """The sites in program order. Products are none: their fragments are laid out already."""
    found: dict[tuple[ir.Stmt, Group], Site] = {}

    def rule(stmt: ir.Stmt, group: Group, serial: Serial) -> list[ir.Stmt]:
        if isinstance(stmt, ir.Parallel):
            uses = _uses(stmt.body, stmt.vars, stmt.shape, serial)
            found[stmt, group] = Site(stmt, group, stmt.shape, uses, fitted(stmt.layout, group))
        elif isinstance(stmt, ir.Reduce | ir.Scan):
            found[stmt, group] = _collective_site(stmt, group)
        elif not isinstance(stmt, ir.TileOp):
            own, shape = ir.index_var("thread", group.count), (group.count,)
            uses = _uses(ir.substitute_in((stmt,), {kernel.thread: own + group.first}), (own,), shape, serial)
            found[stmt, group] = Site(stmt, group, shape, uses, FragmentLayout(shape, (Digit(group.count, 0, 1),), ()))
        return [stmt]

    map_sites(kernel, rule)
    runs = frequencies(kernel.body)
    for site in found.values():
        site.runs = runs[site.stmt]
    return found


def find_makers(kernel: ir.Kernel, sites: Iterable[Site]) -> dict[ir.Buffer, Site]:
    """For each fragment that one loop computes without other fragments or effects, that loop. It can run again."""
    results = ir.effects(*(stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Matmul))).writes
    writers: dict[ir.Buffer, list[Site]] = defaultdict(list)
    for site in sites:
        for buffer in ir.effects(site.stmt).writes - results:
            writers[buffer].append(site)
    makers = {}
    for buffer, (site, *others) in writers.items():
        alone = not others and len(site.uses) == 1 and ir.effects(site.stmt).writes == {buffer}
        body = ir.walk(site.stmt.body) if isinstance(site.stmt, ir.Parallel) else [site.stmt]
        if alone and not site.is_thread_level and all(isinstance(stmt, ir.Let | ir.Store | ir.If) for stmt in body):
            makers[buffer] = site
    return makers


def fitted(layout: FragmentLayout | None, group: Group) -> FragmentLayout | None:
    """A layout that the user gave, with copies on any threads that it leaves out. None if it cannot suit the group."""
    if layout is None or group.count % layout.thread_count:
        return None
    return replace(layout, threads=(*layout.threads, copies(group.count // layout.thread_count)))


def _collective_site(stmt: ir.Reduce | ir.Scan, group: Group) -> Site:
    """The results count as read, since every thread along the axis ends up with their values."""
    shape = stmt.sources[0].extents
    coords = tuple(ir.index_var("i", extent) for extent in shape)
    kept = coords if isinstance(stmt, ir.Scan) else coords[: stmt.axis] + coords[stmt.axis + 1 :]
    uses = [Use(source, coords, False, coords, shape) for source in stmt.sources]
    return Site(stmt, group, shape, uses + [Use(result, kept, False, coords, shape) for result in stmt.results])


def _uses(body: ir.Block, coords: tuple[ir.Var, ...], shape: tuple[int, ...], outer: Serial) -> list[Use]:
    serial = {**outer, **_trips(ir.walk(body), _MOST_TRIPS)}
    uses = []
    for access in dict.fromkeys(access for stmt in ir.walk(body) for access in ir.accesses(stmt)):
        if access.buffer.scope is ir.Scope.FRAGMENT:
            loops = tuple((var, trips) for var, trips in serial.items() if var in access.vars)
            indices = tuple(map(simplify, access.args))
            uses.append(Use(access.buffer, indices, isinstance(access, ir.Address), coords, shape, loops))
    return sorted(uses, key=lambda use: not use.writes)
