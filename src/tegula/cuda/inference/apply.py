"""Writing the chosen layouts into the kernel, with a way around each access that they do not serve."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tegula import ir
from tegula.cuda.copies import copy_as_parallel
from tegula.cuda.frame import fragment
from tegula.cuda.groups import Group
from tegula.cuda.hazards import touches
from tegula.cuda.inference.sites import Serial, Site, map_sites
from tegula.cuda.ownership import Use, holder, image, overwrites, preimage, serves, serves_by_shuffle
from tegula.errors import CompileError, Loc
from tegula.ir.simplify import simplify
from tegula.layout import FragmentLayout, SharedLayout
from tegula.passes.context import Context
from tegula.targets import WARP

_SWIZZLE = 128


def apply_layouts(
    kernel: ir.Kernel,
    sites: dict[tuple[ir.Stmt, Group], Site],
    layouts: dict[ir.Buffer, FragmentLayout],
    context: Context,
) -> ir.Kernel:
    """Afterwards every access to a fragment is served by the layouts of the fragment and of the loop around."""
    plan = _Plan(layouts, kernel.thread, context)
    products = (stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Matmul))
    plan.find_makers(list(sites.values()), ir.effects(*products).writes)
    results = {key: plan.serve(site) for key, site in sites.items()}

    def rule(stmt: ir.Stmt, group: Group, _: Serial) -> list[ir.Stmt]:
        site = sites.get((stmt, group))
        return [stmt] if site is None else [*results[stmt, group], *plan.repeats[site]]

    body = ir.transform(map_sites(kernel, rule).body, plan.finish_loop)
    laid = {buffer: replace(buffer, layout=layout) for buffer, layout in layouts.items() if buffer.layout != layout}
    return replace(kernel, body=ir.replace_buffers(body, laid))


def _copy(source: ir.Buffer, target: ir.Buffer, layout: FragmentLayout, loc: Loc) -> ir.Parallel:
    return replace(copy_as_parallel(ir.Copy(source.region, target.region, loc=loc)), layout=layout)


def _shared_twin(buffer: ir.Buffer, loc: Loc) -> ir.Buffer:
    """Swizzled where it can be, since one side usually goes along its columns."""
    twin = ir.allocate(f"{buffer.name}_exchange", buffer.dtype, buffer.extents, ir.Scope.SHARED, loc)
    tiling, shape = SharedLayout(_SWIZZLE, buffer.dtype.bits), buffer.extents
    fits = len(shape) >= 2 and shape[-2] % 8 == 0 and shape[-1] % tiling.panel_width == 0
    return replace(twin, tiling=tiling) if fits else twin


def _runs_once_only(loop: ir.Parallel, group: Group) -> bool:
    """Whether two threads that ran the same trip could come to different values."""
    found = list(touches(loop, group))
    written = {touch.buffer.root for touch in found if touch.kind != "read"}
    seen = {t.buffer.root for t in found if t.kind == "read" or ir.bound_by(t.stmt) or t.indices is None}
    may_alias = all(any(buffer.scope is ir.Scope.GLOBAL for buffer in side) for side in (written, seen))
    polls = any(isinstance(touch.stmt, ir.Atomic) and touch.stmt.op == "load" for touch in found)
    return bool(may_alias or polls or written & seen)


class _Plan:
    def __init__(self, layouts: dict[ir.Buffer, FragmentLayout], thread: ir.Var, context: Context) -> None:
        self.layouts, self.thread, self.context = layouts, thread, context
        self.makers: dict[ir.Buffer, Site] = {}
        """For a fragment that one loop computes without other fragments or effects, that loop."""
        self.repeats: dict[Site, list[ir.Stmt]] = defaultdict(list)
        self.unrolled: set[ir.Var] = set()
        self.snapshots: set[ir.Stmt] = set()
        """The copies to shared memory that are only read."""

    def find_makers(self, sites: list[Site], written_elsewhere: frozenset[ir.Buffer]) -> None:
        writers: dict[ir.Buffer, list[Site]] = defaultdict(list)
        for site in sites:
            for buffer in ir.effects(site.stmt).writes - written_elsewhere:
                writers[buffer].append(site)
        for buffer, (site, *others) in writers.items():
            alone = not others and len(site.uses) == 1 and ir.effects(site.stmt).writes == {buffer}
            body = ir.walk(site.stmt.body) if isinstance(site.stmt, ir.Parallel) else [site.stmt]
            if alone and not site.is_thread_level and all(isinstance(stmt, ir.Let | ir.Store | ir.If) for stmt in body):
                self.makers[buffer] = site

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
        after: list[ir.Stmt] = []
        stand_ins: dict[ir.Buffer, ir.Buffer] = {}
        for buffer, uses in unserved.items():
            if again := self._recomputed(buffer, site):
                stand_ins[buffer] = again
                continue
            if isinstance(stmt, ir.Parallel) and self._can_shuffle(buffer, uses, site):
                *fetches, stmt = self._shuffled(uses, stmt, site)
                before += fetches
                continue
            stand_ins[buffer] = twin = _shared_twin(buffer, stmt.loc)
            if not (isinstance(stmt, ir.Parallel) and overwrites(stmt, buffer)):
                before.append(_copy(buffer, twin, self.layouts[buffer], stmt.loc))
            if buffer in ir.effects(stmt).writes:
                after.append(_copy(twin, buffer, self.layouts[buffer], stmt.loc))
            else:
                self.snapshots.add(before[-1])
            if not (once and all(use.writes for use in uses)):
                self._remark(buffer, stmt.loc)
        stmt = replace(stmt, layout=layout) if isinstance(stmt, ir.Parallel) else stmt
        return [*before, *(ir.replace_buffers((stmt,), stand_ins) if stand_ins else (stmt,)), *after]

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
        self.context.remark(text, loc, missed=True)

    def _recomputed(self, buffer: ir.Buffer, site: Site) -> ir.Buffer | None:
        """A second fragment of the same values, laid out for the site, if making it again is cheap."""
        maker = self.makers.get(buffer)
        if maker is None or maker is site or site.layout is None or maker.group != site.group:
            return None
        uses = [use for use in site.uses if use.fragment is buffer]
        if (ir.effects(maker.stmt).reads and not uses[0].free_axes) or not (held := image(site.layout, uses[0])):
            return None
        loop = preimage(held, maker.uses[0])
        if not loop or not serves(loop, held, maker.uses[0]) or not all(serves(site.layout, held, u) for u in uses):
            return None
        if held.register_count > 2 * site.layout.register_count:
            return None
        assert isinstance(maker.stmt, ir.Parallel)
        again = fragment(buffer.name, buffer.dtype, held)
        self.repeats[maker] += ir.replace_buffers((replace(maker.stmt, layout=loop),), {buffer: again})
        self.unrolled.update(var for use in (*uses, *maker.uses) for var, _ in use.serial)
        return again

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
            direct = _copy(source, target, wanted, loc)
            if serves(wanted, held, Use(source, direct.vars, False, direct.vars, direct.shape)):
                yield direct
            else:
                twin = _shared_twin(source, loc)
                self._remark(source, loc)
                yield from (_copy(source, twin, held, loc), _copy(twin, target, wanted, loc))
