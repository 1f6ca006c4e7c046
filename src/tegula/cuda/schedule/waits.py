"""Make every wgmma asynchronous, and wait for each only where something needs it to have finished.

Products finish in the order of their issue, so the state is a queue. A ring slot that a running product reads is
released after the wait that covers that product, and never causes a wait of its own.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tegula import ir
from tegula.cuda.schedule.order import holds
from tegula.cuda.schedule.rings import Acquire, Exchange, Release
from tegula.hardware.operations import Operation, Queue


def is_wgmma(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Matmul) and stmt.unit == "wgmma"


def is_opaque(stmt: ir.Stmt) -> bool:
    """Whether a statement may tell other threads, in ways that its effects do not show, that earlier work is done."""

    def opaque(inner: ir.Stmt) -> bool:
        if isinstance(inner, ir.Call):
            operation = inner.operation
            return not (operation.is_plain or (operation.commits is Queue.COPIES and operation.mbarrier is None))
        if isinstance(inner, ir.Extern):
            return not inner.pure
        return isinstance(inner, ir.Barrier | ir.Threads | ir.Break | ir.Continue | ir.Return)

    return any(map(opaque, ir.walk((stmt,))))


def place_waits(body: ir.Block) -> ir.Block:
    running = [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Matmul) and stmt.asynchronous]
    return wait_as_written(body) if running or holds(body, ir.MatmulWait) else _drained(body)


def _operands(products: list[ir.Matmul]) -> tuple[ir.Buffer, ...]:
    return tuple(dict.fromkeys(side.buffer for product in products for side in (product.c, product.a, product.b)))


def wait_as_written(body: ir.Block) -> ir.Block:
    """The user counts products and waits, so each plain product is waited for at once."""
    landings = _Landings()
    landings.after(body, frozenset())

    def visit(block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            finished = _operands(list(landings.products.get(stmt, ())))
            if isinstance(stmt, ir.Matmul) and is_wgmma(stmt) and not stmt.asynchronous:
                result += replace(stmt, asynchronous=True), ir.MatmulWait(0, finished, loc=stmt.loc)
            elif isinstance(stmt, ir.MatmulWait):
                result.append(replace(stmt, finished=finished))
            else:
                result.append(ir.map_blocks(stmt, place_waits if isinstance(stmt, ir.Threads) else visit))
        return tuple(result)

    return visit(body)


_Running = frozenset[tuple[ir.Matmul, int]]
"""The products that may be running, each with a count of the groups that may have been started since."""
_OLD = 8
"""It stands for every greater count too."""


class _Landings:
    """For each of the program's own waits, the products that may end there. Any other's registers may be free."""

    def __init__(self) -> None:
        self.products: dict[ir.Stmt, dict[ir.Matmul, None]] = {}
        self._order: dict[ir.Matmul, int] = {}
        self._at_jumps: _Running = frozenset()

    def after(self, block: ir.Block, running: _Running) -> _Running:
        for stmt in block:
            running = self._after(stmt, running)
        return running

    def _after(self, stmt: ir.Stmt, running: _Running) -> _Running:
        match stmt:
            case ir.Matmul() if is_wgmma(stmt):
                self._order.setdefault(stmt, len(self._order))
                running = _aged(running) | {(stmt, 0)}
                return running if stmt.asynchronous else self._wait(stmt, 0, running)
            case ir.MatmulWait(pending):
                return self._wait(stmt, pending, running)
            case ir.Call(operation=Operation(commits=Queue.PRODUCTS)):
                return _aged(running)
            case ir.Extern(pure=False):  # it may start products of its own
                return frozenset((product, later) for product, age in running for later in range(age, _OLD + 1))
            case ir.Break() | ir.Continue():
                self._at_jumps |= running
            case ir.If(_, then, otherwise):
                return self.after(then, running) | self.after(otherwise, running)
            case ir.Threads(body=body):
                return running | self.after(body, running)
            case ir.For(body=body) | ir.While(body=body):
                outer, self._at_jumps = self._at_jumps, frozenset()
                while not (further := self.after(body, running) | self._at_jumps) <= running:
                    running |= further
                self._at_jumps = outer
        return running

    def _wait(self, stmt: ir.Stmt, pending: int, running: _Running) -> _Running:
        ended = {product for product, age in running if age >= min(pending, _OLD)}
        self.products.setdefault(stmt, {}).update(dict.fromkeys(sorted(ended, key=self._order.__getitem__)))
        return frozenset((product, age) for product, age in running if age < pending)


def _aged(running: _Running) -> _Running:
    return frozenset((product, min(age + 1, _OLD)) for product, age in running)


@dataclass
class _Flight:
    product: ir.Matmul
    releases: list[Release] = field(default_factory=list)
    elsewhere: frozenset[ir.Buffer] = frozenset()
    """Its operands whose next values do not disturb it."""
    carried: bool = False
    """Whether an earlier trip issued it."""

    def blocks(self, stmt: ir.Stmt) -> bool:
        """Whether a statement has to wait for this product. The next one into the same accumulator does not."""
        if isinstance(stmt, ir.Matmul) and is_wgmma(stmt) and stmt.c.buffer is self.product.c.buffer:
            return stmt.a.buffer.dtype is not self.product.a.buffer.dtype
        mine = ir.effects(self.product)
        return replace(mine, reads=mine.reads - self.elsewhere).conflicts(ir.effects(stmt))


@dataclass
class _Timeline:
    """The statements of one block so far, and the products that are running after them."""

    flights: list[_Flight] = field(default_factory=list)
    stmts: list[ir.Stmt] = field(default_factory=list)

    def land(self, count: int) -> None:
        """Wait for the oldest `count` products."""
        landed, self.flights = self.flights[:count], self.flights[count:]
        if landed:
            # An accumulator that a later product still uses is not the program's to touch yet.
            busy = _operands([flight.product for flight in self.flights])
            finished = tuple(b for b in _operands([flight.product for flight in landed]) if b not in busy)
            self.stmts.append(ir.MatmulWait(len(self.flights), finished, loc=landed[-1].product.loc))
            self.stmts += [release for flight in landed for release in flight.releases]

    def drain(self) -> None:
        self.land(len(self.flights))

    def add(self, stmt: ir.Stmt) -> None:
        if isinstance(stmt, Release):
            own = (flight for flight in self.flights if not flight.carried)
            readers = [flight for flight in own if not ir.effects(flight.product).reads.isdisjoint(stmt.ring.slots)]
            (readers[-1].releases if readers else self.stmts).append(stmt)
        elif any(holds(inner, (ir.Matmul, Acquire, Release)) for inner in ir.blocks(stmt)):
            self.drain()
            if not (isinstance(stmt, ir.For) and self._overlap_trips(stmt)):
                self.stmts.append(ir.map_blocks(stmt, _drained))
        else:
            waits_for_all = is_opaque(stmt) and not isinstance(stmt, Exchange)  # it is about the last trip's products
            blocking = [n for n, flight in enumerate(self.flights, 1) if waits_for_all or flight.blocks(stmt)]
            self.land(max(blocking, default=0))
            if isinstance(stmt, ir.Matmul) and is_wgmma(stmt):
                stmt = replace(stmt, asynchronous=True)
                self.flights.append(_Flight(stmt))
            self.stmts.append(stmt)

    def _overlap_trips(self, loop: ir.For) -> bool:
        """Leave each trip's products running into the next trip, if nothing in the loop minds.

        The next trip waits for each before it overwrites that product's operand in registers. It waits for the rest at
        its `Exchange`, if it has one, and otherwise after it has issued its own.
        """
        products = [stmt for stmt in loop.body if isinstance(stmt, ir.Matmul) and is_wgmma(stmt)]
        others = [stmt for stmt in loop.body if not isinstance(stmt, Acquire | Release | Exchange)]
        alternating = frozenset(b for stmt in loop.body if isinstance(stmt, Exchange) for b in stmt.buffers)
        held = frozenset(product.a.buffer for product in products if product.a.buffer.scope is ir.Scope.FRAGMENT)
        rings = [stmt.ring for stmt in loop.body if isinstance(stmt, Release)]
        if (
            not products
            or any(ring.stages < 2 for ring in rings)
            or any(is_opaque(stmt) or any(holds(inner, ir.TileOp) for inner in ir.blocks(stmt)) for stmt in others)
            or any(_Flight(product, [], alternating | held).blocks(stmt) for product in products for stmt in others)
            or len(held) == 1
        ):
            return False
        first = _Timeline()
        for stmt in loop.body:
            first.add(stmt)
        cells = {
            release: ir.allocate(f"{release.ring.name}_held", ir.INT32, (), ir.Scope.LOCAL, loop.loc)
            for flight in first.flights
            for release in flight.releases
        }
        running = [
            _Flight(flight.product, [replace(r, slot=cells[r][()]) for r in flight.releases], alternating, carried=True)
            for flight in first.flights
        ]
        trip = _Timeline(list(running))
        for stmt in loop.body:
            if isinstance(stmt, Exchange):
                trip.land(sum(flight.carried for flight in trip.flights))
            trip.add(stmt)
        trip.land(sum(flight.carried for flight in trip.flights))
        keep = [ir.Store(cell.at(), release.slot, loc=loop.loc) for release, cell in cells.items()]
        self.stmts += [ir.Store(cell.at(), ir.Const(-1), loc=loop.loc) for cell in cells.values()]
        self.stmts.append(replace(loop, body=(*_released_together(trip.stmts), *keep)))
        self.flights = running
        self.drain()
        return True


def _released_together(stmts: list[ir.Stmt]) -> list[ir.Stmt]:
    """Let the releases before the last one of a ring that the threads read wait for it, and share its proxy fence."""
    fenced = [n for n, stmt in enumerate(stmts) if isinstance(stmt, Release) and not stmt.ring.tensor_cores_only]
    if not fenced:
        return stmts
    head, tail = stmts[: fenced[-1]], stmts[fenced[-1] :]
    return [*sorted(head, key=lambda stmt: isinstance(stmt, Release)), *tail]


def _drained(block: ir.Block) -> ir.Block:
    timeline = _Timeline()
    for stmt in block:
        timeline.add(stmt)
    timeline.drain()
    return tuple(timeline.stmts)
