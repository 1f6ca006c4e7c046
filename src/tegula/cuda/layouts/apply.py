"""Writing the chosen layouts into the kernel, with a way around each access that they do not serve."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tegula import ir
from tegula.cuda.frame import fragment
from tegula.cuda.layouts.conversion import converted, laid_copy, shared_twin, snapshot
from tegula.cuda.layouts.ownership import Use, holder, image, overwrites, preimage, serves, serves_by_shuffle
from tegula.cuda.layouts.sites import Serial, Site, map_sites
from tegula.cuda.layouts.solve import Solution
from tegula.cuda.sync.hazards import touches
from tegula.errors import CompileError, Loc
from tegula.hardware.devices import WARP
from tegula.ir.simplify import simplify
from tegula.layout import FragmentLayout
from tegula.passes.context import Context
from tegula.passes.groups import Group


def apply_layouts(
    kernel: ir.Kernel,
    sites: dict[tuple[ir.Stmt, Group], Site],
    solution: Solution,
    room: int,
    context: Context,
) -> ir.Kernel:
    """Afterwards every access to a fragment is served by the layouts of the fragment and of the loop around."""
    for site, layout in solution.sites.items():
        site.layout = layout
    layouts = dict(solution.fragments)
    plan = _Plan(layouts, solution.makers, room, kernel.thread, context)
    results = {key: plan.serve(site) for key, site in sites.items()}

    def rule(stmt: ir.Stmt, group: Group, _: Serial) -> list[ir.Stmt]:
        site = sites.get((stmt, group))
        return [stmt] if site is None else [*results[stmt, group], *plan.repeats[site]]

    body = ir.transform(plan.with_shared_snapshots(map_sites(kernel, rule).body), plan.finish_loop)
    laid = {buffer: replace(buffer, layout=layout) for buffer, layout in layouts.items() if buffer.layout != layout}
    return replace(kernel, body=ir.replace_buffers(body, laid))


def _reading(others: dict[Use, ir.Buffer], stmt: ir.Stmt) -> ir.Stmt:
    """The statement with some of its readings of a fragment made from other fragments."""
    moves = {(use.fragment, use.indices): other for use, other in others.items()}

    def rule(node: ir.Expr) -> ir.Expr:
        other = isinstance(node, ir.Load) and moves.get((node.buffer, tuple(map(simplify, node.args))))
        return node.moved(other, node.args) if other and isinstance(node, ir.Load) else node

    return ir.map_exprs((stmt,), lambda expr: ir.rewrite(expr, rule))[0]


def _reading_through(twin: ir.Region, buffer: ir.Buffer, stmt: ir.Stmt) -> ir.Stmt:
    def rule(node: ir.Expr) -> ir.Expr:
        return twin.at(*node.args).load if isinstance(node, ir.Load) and node.buffer is buffer else node

    return ir.map_exprs((stmt,), lambda expr: ir.rewrite(expr, rule))[0]


def _runs_once_only(loop: ir.Parallel, group: Group) -> bool:
    """Whether two threads that ran the same trip could come to different values."""
    found = list(touches(loop, group))
    written = {touch.buffer.root for touch in found if touch.kind != "read"}
    seen = {t.buffer.root for t in found if t.kind == "read" or ir.bound_by(t.stmt) or t.indices is None}
    may_alias = all(any(buffer.scope is ir.Scope.GLOBAL for buffer in side) for side in (written, seen))
    polls = any(isinstance(touch.stmt, ir.Atomic) and touch.stmt.op == "load" for touch in found)
    return bool(may_alias or polls or written & seen)


@dataclass
class _Plan:
    layouts: dict[ir.Buffer, FragmentLayout]
    makers: dict[ir.Buffer, Site]
    room: int
    thread: ir.Var
    context: Context

    def __post_init__(self) -> None:
        self.repeats: dict[Site, list[ir.Stmt]] = defaultdict(list)
        self.remade: dict[tuple[ir.Buffer, FragmentLayout], ir.Buffer] = {}
        self.unrolled: set[ir.Var] = set()
        self.snapshots: dict[ir.Stmt, tuple[ir.Buffer, ir.Region]] = {}
        """The copies to shared memory that are only read, each with its fragment and its twin."""

    def serve(self, site: Site) -> list[ir.Stmt]:
        stmt, layout = site.stmt, site.layout
        assert layout is not None
        if isinstance(stmt, ir.Reduce | ir.Scan):
            return self._with_operands_in(layout, stmt)
        once = isinstance(stmt, ir.Parallel) and layout.copy_count > 1 and _runs_once_only(stmt, site.group)
        unserved: dict[ir.Buffer, list[Use]] = defaultdict(list)
        for use in site.uses:
            if (once and use.writes) or not serves(layout, self.layouts[use.fragment], use):
                unserved[use.fragment].append(use)
        if unserved and isinstance(stmt, ir.Parallel) and stmt.personal:
            raise CompileError(
                f"this loop relies on each thread's own elements, but other threads hold {next(iter(unserved)).name}",
                stmt.loc,
                "test any condition inside the loop, and give its fragments one layout",
            )
        self.unrolled.update(var for use in site.uses if use.fragment not in unserved for var, _ in use.serial)

        before: list[ir.Stmt] = []
        reads: list[ir.Stmt] = []  # after all of `before`, so that they share one barrier
        after: list[ir.Stmt] = []
        stand_ins: dict[ir.Buffer, ir.Buffer] = {}
        for buffer, uses in unserved.items():
            own = self._own_layouts(uses, site)
            if own and (again := self._recomputed(own, site)):
                stmt = _reading(again, stmt)
                continue
            if isinstance(stmt, ir.Parallel) and self._can_shuffle(buffer, uses, site):
                *fetches, stmt = self._shuffled(uses, stmt, site)
                before += fetches
                continue
            if buffer.nbytes > self.room and not once and (wanted := self._layout_for(uses, site)):
                held, other = self.layouts[buffer], fragment(buffer.name, buffer.dtype, wanted)
                if not (isinstance(stmt, ir.Parallel) and overwrites(stmt, buffer)):
                    before += converted(buffer, held, other, wanted, self.room, stmt.loc)
                if buffer in ir.effects(stmt).writes:
                    after += converted(other, wanted, buffer, held, self.room, stmt.loc)
                    stand_ins[buffer] = other
                else:
                    stmt = _reading(dict.fromkeys(uses, other), stmt)
                self._remark(buffer, stmt.loc)
                continue
            if buffer in ir.effects(stmt).writes:
                twin = stand_ins[buffer] = shared_twin(buffer, stmt.loc)
                if not (isinstance(stmt, ir.Parallel) and overwrites(stmt, buffer)):
                    before.append(laid_copy(buffer, twin, self.layouts[buffer], stmt.loc))
                after.append(laid_copy(twin, buffer, self.layouts[buffer], stmt.loc))
            else:
                copy = snapshot(buffer, uses, layout, stmt.loc)
                before.append(laid_copy(buffer, copy, self.layouts[buffer], stmt.loc))
                self.snapshots[before[-1]] = buffer, copy
                if own and all(use.free_axes and use.axes is not None for use in uses):
                    # Read in place, a row's value would be loaded again under each element's mask.
                    parts = {use: fragment(buffer.name, buffer.dtype, held) for use, held in own.items()}
                    reads += [laid_copy(copy, part, own[use], stmt.loc) for use, part in parts.items()]
                    stmt = _reading(parts, stmt)
                elif copy == copy.buffer.region:
                    stand_ins[buffer] = copy.buffer
                else:
                    stmt = _reading_through(copy, buffer, stmt)
            if not (once and all(use.writes for use in uses)):
                self._remark(buffer, stmt.loc)
        stmt = replace(stmt, layout=layout) if isinstance(stmt, ir.Parallel) else stmt
        return [*before, *reads, *(ir.replace_buffers((stmt,), stand_ins) if stand_ins else (stmt,)), *after]

    def with_shared_snapshots(self, body: ir.Block) -> ir.Block:
        """Leave out a snapshot that would be the same as the last one, with only parallel loops between them."""
        same: dict[ir.Buffer, ir.Buffer] = {}

        def visit(block: ir.Block) -> Iterator[ir.Stmt]:
            last: tuple[ir.Buffer, ir.Region] | None = None
            for stmt in block:
                if taken := self.snapshots.get(stmt):
                    if last and last[0] is taken[0] and last[1].axes == taken[1].axes:
                        same[taken[1].buffer] = last[1].buffer
                        continue
                    last = taken
                elif not isinstance(stmt, ir.Parallel) or (last and last[0] in ir.effects(stmt).writes):
                    last = None
                yield stmt if isinstance(stmt, ir.TileOp) else ir.map_blocks(stmt, visit)

        kept = tuple(visit(body))
        return ir.replace_buffers(kept, same) if same else body

    def finish_loop(self, loop: ir.Stmt) -> ir.Block:
        """Unroll a serial loop that picks registers, and take the snapshots of what it does not change before it."""
        if not isinstance(loop, ir.For | ir.While):
            return (loop,)
        if isinstance(loop, ir.For) and loop.var in self.unrolled:
            loop = replace(loop, unroll=True)
        snapshots = (stmt for stmt in loop.body if stmt in self.snapshots)
        early = [stmt for stmt in snapshots if ir.effects(stmt).reads.isdisjoint(ir.effects(loop).writes)]
        return *early, ir.map_blocks(loop, lambda body: (stmt for stmt in body if stmt not in early))

    def _can_shuffle(self, buffer: ir.Buffer, uses: list[Use], site: Site) -> bool:
        layout, held = site.layout, self.layouts[buffer]
        if layout is None or not site.group.is_whole_warps or buffer in ir.effects(site.stmt).writes:
            return False
        few = len(uses) * layout.register_count <= 4 * held.register_count
        return few and all(serves_by_shuffle(layout, held, use) for use in uses)

    def _shuffled(self, uses: list[Use], loop: ir.Parallel, site: Site) -> ir.Block:
        """A loop that takes the elements from other lanes, and then the site's own, which reads what that took."""
        assert site.layout is not None
        b, taken = ir.Builder(loop.loc), {}
        for use in uses:
            source, own = use.fragment[use.indices], fragment(use.fragment.name, use.fragment.dtype, site.layout)
            indices = [ir.cast(index, ir.INT32) for index in use.indices]
            lane = holder(self.layouts[use.fragment], indices, self.thread - site.group.first) % WARP
            value = b.call_for(source.dtype, "shuffle", ir.Const(-1, ir.UINT32), source, lane, WARP, params=("idx",))
            b.store(own.at(*loop.vars), value)
            taken[source] = own[loop.vars]
        body = ir.map_exprs(loop.body, lambda expr: ir.substitute(simplify(expr), taken))
        return ir.Parallel(loop.vars, loop.shape, b.finish(), site.layout, loc=loop.loc), replace(loop, body=body)

    def _remark(self, buffer: ir.Buffer, loc: Loc) -> None:
        text = f"{buffer.name} passes through shared memory: other threads hold the elements that this line needs"
        self.context.remark("converted-in-shared", text, loc, missed=True)

    def _layout_for(self, unserved: list[Use], site: Site) -> FragmentLayout | None:
        """One for a second fragment that serves these uses and, if the site writes it, all others."""
        buffer = unserved[0].fragment
        if site.layout is None or site.is_thread_level:
            return None
        uses = [use for use in site.uses if use.fragment is buffer]
        uses = uses if any(use.writes for use in uses) else unserved
        wanted = image(site.layout, uses[0])
        if not wanted or not all(serves(site.layout, wanted, use) for use in uses):
            return None
        self.unrolled.update(var for use in uses for var, _ in use.serial)
        return wanted

    def _own_layouts(self, uses: list[Use], site: Site) -> dict[Use, FragmentLayout] | None:
        """For each reading of a fragment, the layout of a second one that would serve it in few registers."""
        if site.layout is None or site.is_thread_level or uses[0].fragment in ir.effects(site.stmt).writes:
            return None
        if any(index.reads_memory for use in uses for index in use.indices):
            return None
        found: dict[Use, FragmentLayout] = {}
        for use in uses:
            held = next((held for held in found.values() if serves(site.layout, held, use)), image(site.layout, use))
            if not held or not serves(site.layout, held, use) or held.register_count > 2 * site.layout.register_count:
                return None
            found[use] = held
        return found

    def _recomputed(self, layouts: dict[Use, FragmentLayout], site: Site) -> dict[Use, ir.Buffer] | None:
        """More fragments of the same values, in these layouts, if making them again is cheap."""
        buffer = next(iter(layouts)).fragment
        maker = self.makers.get(buffer)
        if maker is None or maker is site or maker.group != site.group:
            return None
        if ir.effects(maker.stmt).reads and not all(use.free_axes for use in layouts):
            return None
        loops = {held: preimage(held, maker.uses[0]) for held in layouts.values()}
        if not all(loop and serves(loop, held, maker.uses[0]) for held, loop in loops.items()):
            return None
        assert isinstance(maker.stmt, ir.Parallel)
        for held, loop in loops.items():
            if (buffer, held) not in self.remade:
                again = self.remade[buffer, held] = fragment(buffer.name, buffer.dtype, held)
                self.repeats[maker] += ir.replace_buffers((replace(maker.stmt, layout=loop),), {buffer: again})
        self.unrolled.update(var for use in (*layouts, *maker.uses) for var, _ in use.serial)
        return {use: self.remade[buffer, held] for use, held in layouts.items()}

    def _with_operands_in(self, layout: FragmentLayout, stmt: ir.Reduce | ir.Scan) -> list[ir.Stmt]:
        def stand_in(buffer: ir.Buffer, wanted: FragmentLayout) -> ir.Buffer:
            held = self.layouts[buffer]
            if held.threads == wanted.threads and held.padded_shape == wanted.padded_shape:
                return buffer
            own = fragment(buffer.name, buffer.dtype, wanted)
            self.layouts[own] = wanted
            return own

        result_layout = layout.reduced(stmt.axis) if isinstance(stmt, ir.Reduce) else layout
        sources = tuple(stand_in(source, layout) for source in stmt.sources)
        results = tuple(stand_in(result, result_layout) for result in stmt.results)
        return [
            *self._conversions(stmt.sources, sources, stmt.loc),
            replace(stmt, sources=sources, results=results),
            *self._conversions(results, stmt.results, stmt.loc),
        ]

    def _conversions(
        self, sources: tuple[ir.Buffer, ...], targets: tuple[ir.Buffer, ...], loc: Loc
    ) -> Iterator[ir.Stmt]:
        for source, target in zip(sources, targets, strict=True):
            if source is target:
                continue
            held, wanted = self.layouts[source], self.layouts[target]
            direct = laid_copy(source, target, wanted, loc)
            if serves(wanted, held, Use(source, direct.vars, False, direct.vars, direct.shape)):
                yield direct
            else:
                self._remark(source, loc)
                yield from converted(source, held, target, wanted, self.room, loc)
