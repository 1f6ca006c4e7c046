"""How many registers a schedule needs, and how a multiprocessor's are shared between the roles."""

from __future__ import annotations

from dataclasses import dataclass

from tegula import ir
from tegula.cuda.matmul.shapes import wgmma_registers
from tegula.cuda.schedule.choices import Schedule
from tegula.cuda.schedule.order import is_pipelined
from tegula.hardware.devices import REGISTER_GRAIN, WARP, WARPGROUP, Gpu

_SCALARS = 32
"""Registers that a thread needs beside its fragments: addresses, counters and values in passing."""
_MOST_TRADED, _MOST_NAMED = 248, 255
_MARGIN, _AMPLE_MARGIN = 8, 32
_PRODUCERS = {False: (40, 24), True: (88, 72, 56, 40)}
"""What a producer may be left with, by whether it gathers."""
_COPY_BYTES = 16


def registers_needed(body: ir.Block, in_loops: bool = False) -> int:
    """An estimate from the fragments that are live between statements, or just those of the pipelined loops."""
    peak, counted = 0, set(ir.walk(filter(is_pipelined, ir.walk(body))) if in_loops else ir.walk(body))

    def size(live: frozenset[ir.Buffer]) -> int:
        return sum(-(-f.layout.register_count * f.dtype.bits // 32) for f in live if f.layout)

    def live_before(block: ir.Block, live: frozenset[ir.Buffer]) -> frozenset[ir.Buffer]:
        nonlocal peak
        for stmt in reversed(block):
            if isinstance(stmt, ir.For | ir.While):
                live |= live_before(stmt.body, live | live_before(stmt.body, frozenset()))
            elif isinstance(stmt, ir.If):
                live = live_before(stmt.then, live) | live_before(stmt.otherwise, live)
            else:
                live = live - ir.effects(stmt).writes | ir.effects(stmt).reads
            peak = max(peak, size(live)) if stmt in counted else peak
        return live

    live_before(body, frozenset())
    return peak + _SCALARS


def registers_at_launch(body: ir.Block) -> int:
    """The fewest with which ptxas compiles the products."""
    products = (stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Matmul) and stmt.unit == "wgmma")
    return max((wgmma_registers(product, product.warps) for product in products), default=0)


@dataclass(frozen=True)
class Allowance:
    """Registers for each thread: at launch, and in each role once the producer has given up its spare ones."""

    launch: int
    producer: int
    consumer: int
    is_stuck: bool = False
    """Whether they are short, and a trade would start the threads with too few. Such schedules mostly spill."""


def allowance(gpu: Gpu, kernel: ir.Kernel, schedule: Schedule, needed: int, at_launch: int) -> Allowance:
    """Registers are traded only where they are short, and a producer keeps as many as the consumers can spare.

    Trading takes a whole warpgroup, so each thread starts with fewer, which must still be enough `at_launch`.
    """
    consumers = kernel.threads
    if not schedule.feeds:
        most = min(gpu.registers_for(consumers, max(kernel.min_blocks, 1)), _MOST_NAMED)
        return Allowance(most, most, most)
    plain = min(gpu.registers_for(consumers + (WARPGROUP if schedule.gathers else WARP), schedule.blocks), _MOST_NAMED)
    if needed + _AMPLE_MARGIN <= plain:
        return Allowance(plain, plain, plain)
    threads = -(-consumers // WARPGROUP) * WARPGROUP + WARPGROUP
    launch = min(gpu.registers_for(threads, schedule.blocks), _MOST_TRADED)

    def share(producer: int) -> Allowance:
        consumer = (launch * threads - producer * WARPGROUP) // consumers // REGISTER_GRAIN * REGISTER_GRAIN
        return Allowance(launch, producer, min(consumer, _MOST_TRADED))

    shares = map(share, _for_producer(schedule) if gpu.register_trading and consumers % WARPGROUP == 0 else ())
    trades = [each for each in shares if each.consumer > plain]
    if not trades or launch < at_launch:
        return Allowance(plain, plain, plain, is_stuck=bool(trades))
    return next((each for each in trades if needed + _MARGIN <= each.consumer), trades[-1])


def _for_producer(schedule: Schedule) -> list[int]:
    """From what is ample, downwards. A thread keeps an address for each of its copies in a trip."""
    gathered = (feed for feed in schedule.feeds if not feed.by_tma)
    copies = sum(feed.buffer.nbytes for feed in gathered) // (_COPY_BYTES * WARPGROUP)
    choices = _PRODUCERS[schedule.gathers]
    ample = min((count for count in choices if count >= _SCALARS + _MARGIN + 2 * copies), default=choices[0])
    return [count for count in choices if count <= ample]


def block_threads(consumers: int, schedule: Schedule, registers: Allowance) -> int:
    """Only a whole warpgroup can give up registers."""
    whole = schedule.gathers or registers.consumer > registers.launch
    return consumers + (WARPGROUP if whole else WARP) * bool(schedule.feeds)
