"""Reductions and scans as parallel loops: over a thread's registers, by shuffles in a warp, then through shared memory.

The loops here run over the digits of the source's layout instead of its axes. So each has one trip for each register
of each thread, with no padding, and a shuffle in it is reached by all the lanes together.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import gcd, prod

from tegula import ir
from tegula.cuda.frame import fragment, layout_of
from tegula.hardware.devices import WARP
from tegula.ir.simplify import simplify
from tegula.layout import Digit, FragmentLayout
from tegula.layout.fragment import copies, weighted
from tegula.passes.groups import Group, transform_groups

_CHAINS = 4
"""Independent chains of operations that keep a thread's pipeline full."""
_MOST_UNROLLED_PARTS = 32
_MANY_PARTS, _PARTS_OF_A_LANE = 16, 4
_COMMUTATIVE = frozenset({"add", "mul", "min", "max", "and", "or", "xor"})

Values = Sequence[ir.Expr]


@dataclass(frozen=True, eq=False)
class _Place:
    """A digit of the source's layout."""

    extent: int
    axis: int | None
    stride: int
    weight: int = 0
    """What a step adds to the thread's number; zero for a digit of the register's."""
    in_warp: bool = False


Point = dict[_Place, ir.Expr]
Reader = Callable[[Point], Values]


@dataclass(frozen=True)
class _Tile:
    """A tuple of buffers with one axis for each of some digits."""

    buffers: tuple[ir.Buffer, ...]
    places: tuple[_Place, ...]

    def at(self, point: Point) -> list[ir.Address]:
        return [buffer.at(*(point[place] for place in self.places)) for buffer in self.buffers]

    def __getitem__(self, point: Point) -> Values:
        return [address.load for address in self.at(point)]


def expand_collectives(kernel: ir.Kernel) -> ir.Kernel:
    """Replace each reduction and scan, whose fragments are laid out, with laid-out loops."""

    def rule(stmt: ir.Stmt, group: Group) -> ir.Stmt | ir.Block:
        if not isinstance(stmt, ir.Reduce | ir.Scan):
            return stmt
        work = _Work(stmt, group, kernel.thread)
        if isinstance(stmt, ir.Reduce):
            _reduce(work, stmt)
        else:
            _scan(work, stmt)
        return work.b.finish()

    return replace(kernel, body=transform_groups(kernel.body, Group(0, kernel.threads), rule))


def _with_identity(combiner: ir.Combiner) -> ir.Combiner:
    """A combiner that has none gets one more value, which says whether the others mean anything."""
    if combiner.identity is not None:
        return combiner
    left, right = ir.Var("left_valid", ir.BOOL), ir.Var("right_valid", ir.BOOL)
    sides = zip(combiner.left, combiner.right, combiner.results, strict=True)
    results = (ir.select(left, ir.select(right, both, a), b) for a, b, both in sides)
    identity = (*(ir.Const(0, var.dtype) for var in combiner.left), ir.FALSE)
    return ir.Combiner((*combiner.left, left), (*combiner.right, right), (*results, left | right), identity)


def _is_commutative(combiner: ir.Combiner) -> bool:
    return all(
        isinstance(result, ir.Apply) and result.op in _COMMUTATIVE and set(result.args) == {left, right}
        for left, right, result in zip(combiner.left, combiner.right, combiner.results, strict=True)
    )


def _of_words(combiner: ir.Combiner) -> str | None:
    """The operator, if one instruction can apply it across a warp."""
    match combiner.results:
        case (ir.Apply(op) as result,) if op != "mul" and result.dtype in (ir.INT32, ir.UINT32):
            return op if _is_commutative(combiner) else None
    return None


def _digits_of(number: ir.Expr, places: Sequence[_Place]) -> Point:
    point, weight = {}, 1
    for place in places:
        point[place] = simplify(number // weight % place.extent)
        weight *= place.extent
    return point


class _Work:
    """What a reduction and a scan share: the digits, the combiner, and ways to make loops and temporaries."""

    def __init__(self, stmt: ir.Reduce | ir.Scan, group: Group, thread: ir.Var) -> None:
        self.stmt, self.b = stmt, ir.Builder(stmt.loc)
        self.layout = layout = layout_of(stmt.sources[0])
        self.threads: list[_Place] = []
        for (extent, axis, stride), weight in weighted(layout.threads):
            near = gcd(extent, WARP // weight) if group.first % WARP == 0 and WARP % weight == 0 else 1
            parts = _Place(near, axis, stride, weight, True), _Place(extent // near, axis, stride * near, weight * near)
            self.threads += [part for part in parts if part.extent > 1]
        self.places = [place for place in self.threads if place.axis is not None]
        self.places += [_Place(*digit) for digit in layout.registers]
        self.along = sorted((place for place in self.places if place.axis == stmt.axis), key=lambda p: p.stride)

        self.is_padded = layout.padded_shape[stmt.axis] > layout.shape[stmt.axis]
        needs_identity = self.is_padded or isinstance(stmt, ir.Scan)
        self.combiner = _with_identity(stmt.combiner) if needs_identity else stmt.combiner
        self.identity = self.combiner.identity or ()
        self.carried = len((self.combiner if self.is_padded else stmt.combiner).left)
        """How many of a total's values pass between threads. With no padding, every total is valid."""
        self.name = stmt.results[0].name
        last_warp = ir.Const((1 << group.count % WARP) - 1, ir.UINT32)
        self.lanes = (
            ir.Const(-1, ir.UINT32)
            if group.is_whole_warps
            else ir.select(thread < group.stop // WARP * WARP, ir.Const(-1, ir.UINT32), last_warp)
        )

    def layout_over(self, places: Sequence[_Place]) -> FragmentLayout:
        threads = (Digit(p.extent, places.index(p), 1) if p in places else copies(p.extent) for p in self.threads)
        registers = (Digit(place.extent, axis, 1) for axis, place in enumerate(places) if not place.weight)
        return FragmentLayout(tuple(place.extent for place in places), tuple(threads), tuple(registers))

    @contextmanager
    def loop(self, places: Sequence[_Place]) -> Iterator[Point]:
        layout = self.layout_over(places)
        coords = tuple(ir.index_var("i", extent) for extent in layout.shape)
        with self.b.block() as body:
            yield dict(zip(places, coords, strict=True))
        self.b.emit(ir.Parallel(coords, layout.shape, tuple(body), layout))

    def tile(self, suffix: str, places: Sequence[_Place]) -> _Tile:
        layout = self.layout_over(places)
        return _Tile(
            tuple(fragment(f"{self.name}_{suffix}", v.dtype, layout) for v in self.combiner.left), tuple(places)
        )

    def published(self, tile: _Tile, across: Sequence[_Place]) -> _Tile:
        """A copy in shared memory, in which the values that one thread will gather lie side by side."""
        places = (*(place for place in reversed(tile.places) if place not in across), *reversed(across))
        shape = [place.extent for place in places]
        dtypes = (buffer.dtype for buffer in tile.buffers[: self.carried])
        buffers = (self.b.allocate(f"{self.name}_parts", dtype, shape, ir.Scope.SHARED) for dtype in dtypes)
        shared = _Tile(tuple(buffers), places)
        with self.loop(tile.places) as point:
            self.put(shared.at(point), tile[point])
        return shared

    def scratch(self, count: int = 1) -> tuple[ir.Buffer, ...]:
        return tuple(self.b.allocate("partial", var.dtype, (count,)) for var in self.combiner.left)

    def scalars(self, values: Values) -> list[ir.Address]:
        places = [buffer.at(0) for buffer in self.scratch()]
        self.put(places, values)
        return places

    def put(self, targets: Sequence[ir.Address], values: Values) -> None:
        """Store all at once. Values past the last target, such as a flag of validity, are dropped."""
        fixed = [self.b.snapshot("value", value) for value in values[: len(targets)]] if len(targets) > 1 else values
        for target, value in zip(targets, fixed, strict=False):
            self.b.store(target, value)

    def combine(self, left: Values, right: Values) -> Values:
        operands = [*left, *right]
        if any(isinstance(node, ir.Apply) and node.op == "select" for node in ir.nodes(*self.combiner.results)):
            operands = [self.b.snapshot("operand", value) for value in operands]  # or each choice would be a branch
        known = dict[ir.Expr, ir.Expr](zip((*self.combiner.left, *self.combiner.right), operands, strict=True))
        return [ir.substitute(result, known) for result in self.combiner.results]

    def shuffled(self, total: Values, partner: ir.Expr, mode: str = "xor") -> Values:
        moved = total[: self.carried]
        return self.valid(
            [self.b.call_for(v.dtype, "shuffle", self.lanes, v, partner, WARP, params=(mode,)) for v in moved]
        )

    def valid(self, values: Values) -> Values:
        """With the flag that the combiner may need."""
        return [*values, ir.TRUE][: len(self.combiner.left)]

    def coords(self, point: Point) -> list[ir.Expr]:
        axes = range(len(self.layout.shape))
        return [
            ir.sum_of(value * place.stride for place, value in point.items() if place.axis == axis) for axis in axes
        ]

    def source(self, point: Point) -> Values:
        coords = self.coords(point)
        values = self.valid([source[tuple(coords)] for source in self.stmt.sources])
        if not self.is_padded:
            return values
        return _chosen(coords[self.stmt.axis] < self.layout.shape[self.stmt.axis], values, self.identity)


def _loads(places: Sequence[ir.Address]) -> Values:
    return [place.load for place in places]


def _chosen(condition: ir.Expr, if_true: Values, if_false: Values) -> Values:
    return [ir.select(condition, a, b) for a, b in zip(if_true, if_false, strict=True)]


def _without(places: Sequence[_Place], some: Sequence[_Place]) -> list[_Place]:
    return [place for place in places if place not in some]


def _reduce(work: _Work, stmt: ir.Reduce) -> None:
    kept = _without(work.places, work.along)
    held = [place for place in work.along if not place.weight]
    near = [place for place in work.along if place.in_warp]
    far = _without(work.along, held + near)

    def results(point: Point) -> list[ir.Address]:
        coords = work.coords(point)
        return [result.at(*coords[: stmt.axis], *coords[stmt.axis + 1 :]) for result in stmt.results]

    partial = work.tile("of_warp", kept + far)
    with work.loop(_without(work.places, held)) as point:
        total = _fold(work, work.source, point, held, unroll=True)
        if prod(place.extent for place in near) == WARP and (op := _of_words(work.combiner)):
            value = total[0].load
            kind = "s32" if value.dtype.is_signed else "u32"
            work.put(total, [work.b.call_for(value.dtype, "reduce_lanes", work.lanes, value, params=(op, kind))])
        else:
            for place in near:
                _butterfly(work, total, place.weight, place.extent)
        if near and not _is_commutative(stmt.combiner):  # the lanes' results could differ in ties, or in rounding
            work.put(total, work.shuffled(_loads(total), ir.sum_of(point[place] * place.weight for place in near)))
        work.put(partial.at(point) if far else results(point), _loads(total))
    if not far:
        return
    parts, count = work.published(partial, far), prod(place.extent for place in far)
    many = count >= _MANY_PARTS and count % _PARTS_OF_A_LANE == 0
    sharing = [place for place in near if many and place.extent % (count // _PARTS_OF_A_LANE) == 0][:1]
    with work.loop(kept + sharing) as point:
        if sharing:
            total = _fold_by_lanes(work, parts, point, far, sharing[0])
        else:
            total = _fold(work, parts.__getitem__, point, far, count <= _MOST_UNROLLED_PARTS)
        work.put(results(point), _loads(total))


def _butterfly(work: _Work, total: Sequence[ir.Address], weight: int, lanes: int) -> None:
    """Leave each of so many lanes, `weight` apart, with the total of them all."""
    with work.b.unrolled("step", lanes.bit_length() - 1) as step:
        work.put(total, work.combine(_loads(total), work.shuffled(_loads(total), ir.Const(weight) << step)))


def _fold_by_lanes(work: _Work, parts: _Tile, point: Point, far: Sequence[_Place], lane: _Place) -> list[ir.Address]:
    """Each lane reads only a few of the warps' parts. All of them would take a register each."""
    own, lanes = _Place(_PARTS_OF_A_LANE, None, 0), prod(place.extent for place in far) // _PARTS_OF_A_LANE
    first = point[lane] % lanes * own.extent
    total = _fold(work, lambda at: parts[at | _digits_of(first + at[own], far)], point, [own], unroll=True)
    _butterfly(work, total, lane.weight, lanes)
    if not _is_commutative(work.combiner):
        work.put(total, work.shuffled(_loads(total), point[lane] % lanes * lane.weight))
    return total


def _fold(work: _Work, read: Reader, point: Point, places: Sequence[_Place], unroll: bool) -> list[ir.Address]:
    """Combine the values at all settings of some digits, and say where the total is."""
    b, count = work.b, prod(place.extent for place in places)
    lone = all(place.weight for place in point)  # several totals are chains already, and more made ptxas do worse
    chains = gcd(count, _CHAINS) if lone and count >= 2 * _CHAINS else 1
    scratch = work.scratch(chains)

    def chain(number: ir.Expr | int) -> list[ir.Address]:
        return [buffer.at(number) for buffer in scratch]

    with b.unrolled("c", chains) as c:
        work.put(chain(c), read(point | _digits_of(c, places)))
    if count > chains:
        with b.for_("k", count // chains, start=1, unroll=unroll) as k, b.unrolled("c", chains) as c:
            work.put(chain(c), work.combine(_loads(chain(c)), read(point | _digits_of(k * chains + c, places))))
    while chains := chains // 2:
        with b.unrolled("c", chains) as c:
            work.put(chain(c), work.combine(_loads(chain(c)), _loads(chain(c + chains))))
    return chain(0)


def _scan(work: _Work, stmt: ir.Scan) -> None:
    """Each digit along the axis is a level: it finds what comes before within the digit, and hands its totals up."""
    read: Reader = work.source
    places, levels = work.places, []
    for place in work.along:
        before, totals = work.tile("before", places), work.tile("total", _without(places, [place]))
        if not place.weight:
            _scan_registers(work, read, place, before, totals)
        elif place.in_warp and _is_commutative(work.combiner):
            _scan_lanes(work, read, place, before, totals)
        elif place.in_warp:
            _scan_lanes_in_order(work, read, place, before, totals)
        else:
            _scan_warps(work, read, place, before, totals)
        read, places = totals.__getitem__, list(totals.places)
        levels.append(before)
    with work.loop(work.places) as point:
        value = work.source(point)
        if levels:
            value = work.combine(levels[0][point], value)
        if levels[1:]:
            carried = levels[-1][point]
            for before in reversed(levels[1:-1]):
                carried = work.combine(carried, before[point])
            value = work.combine(carried, value)
        work.put([result.at(*work.coords(point)) for result in stmt.results], value)


def _in_order(work: _Work, place: _Place, value: ir.Expr) -> ir.Expr:
    """Between a digit's value and its turn in the scan."""
    return place.extent - 1 - value if isinstance(work.stmt, ir.Scan) and work.stmt.reverse else value


def _scan_registers(work: _Work, read: Reader, place: _Place, before: _Tile, totals: _Tile) -> None:
    with work.loop(totals.places) as point:
        total = work.scalars(work.identity)
        with work.b.unrolled("k", place.extent) as k:
            at = point | {place: _in_order(work, place, k)}
            work.put(before.at(at), _loads(total))
            work.put(total, work.combine(_loads(total), read(at)))
        work.put(totals.at(point), _loads(total))


def _scan_lanes(work: _Work, read: Reader, place: _Place, before: _Tile, totals: _Tile) -> None:
    """A butterfly, which leaves every lane with the total as well."""
    with work.loop(before.places) as point:
        total, earlier = work.scalars(read(point)), work.scalars(work.identity)
        with work.b.unrolled("step", place.extent.bit_length() - 1) as step:
            other, own = work.shuffled(_loads(total), ir.Const(place.weight) << step), _loads(total)
            later = ir.equal(_in_order(work, place, point[place]) >> step & 1, 1)
            work.put(earlier, _chosen(later, work.combine(other, _loads(earlier)), _loads(earlier)))
            work.put(total, work.combine(other, own))
        work.put(before.at(point), _loads(earlier))
        work.put(totals.at(point), _loads(total))


def _scan_lanes_in_order(work: _Work, read: Reader, place: _Place, before: _Tile, totals: _Tile) -> None:
    """Two more shuffles than the butterfly, and half as many uses of a combiner that may be long."""
    mode = "down" if isinstance(work.stmt, ir.Scan) and work.stmt.reverse else "up"
    with work.loop(before.places) as point:
        running, turn = work.scalars(read(point)), _in_order(work, place, point[place])
        with work.b.unrolled("step", place.extent.bit_length() - 1) as step:
            own = _loads(running)
            both = work.combine(work.shuffled(own, ir.Const(place.weight) << step, mode), own)
            work.put(running, _chosen(turn >> step > 0, [work.b.snapshot("both", value) for value in both], own))
        earlier = work.shuffled(_loads(running), ir.Const(place.weight), mode)
        work.put(before.at(point), _chosen(turn > 0, earlier, work.identity))
        work.put(totals.at(point), work.shuffled(_loads(running), (place.extent - 1 - turn) * place.weight))


def _scan_warps(work: _Work, read: Reader, place: _Place, before: _Tile, totals: _Tile) -> None:
    with work.loop(before.places) as point:
        work.put(before.at(point), read(point))
    parts = work.published(before, [place])
    with work.loop(before.places) as point:
        total, earlier = work.scalars(work.identity), work.scalars(work.identity)
        with work.b.for_("k", place.extent, unroll=place.extent <= _MOST_UNROLLED_PARTS) as k:
            part = _in_order(work, place, k)
            work.put(earlier, _chosen(ir.equal(part, point[place]), _loads(total), _loads(earlier)))
            work.put(total, work.combine(_loads(total), work.valid(parts[point | {place: part}])))
        work.put(before.at(point), _loads(earlier))
        work.put(totals.at(point), _loads(total))
