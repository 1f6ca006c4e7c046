"""Put the operands of matrix products where the hardware wants them.

Afterwards B is a matrix in shared memory, A is one too or is a whole fragment, and C is a whole fragment or its
transpose.
A tile that comes from global memory goes straight to shared memory, where a pipeline can take over its load.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tegula import ir
from tegula.cuda.layouts.vectors import runs_along
from tegula.cuda.matmul.tiling import is_matrix, runs_along_rows
from tegula.passes.context import Context

_DEEPEST_SEARCH = 4
_MOST_STAGED = 16 << 10
"""Bytes of shared memory for an A that could stay in registers."""
WORTH_PREFETCHING = 1024
"""Bytes. A smaller tile is not worth a ring and its barriers."""


def place_operands(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    return replace(kernel, body=ir.transform(_mirror_fragments(kernel.body, context), _adapt))


def is_plain_fragment(region: ir.Region) -> bool:
    return region.buffer.scope is ir.Scope.FRAGMENT and region == region.buffer.region


def _with_loops(block: ir.Block, loops: tuple[ir.Stmt, ...] = ()) -> Iterator[tuple[ir.Stmt, tuple[ir.Stmt, ...]]]:
    """Each statement outside any `Parallel`, with the loops around it."""
    for stmt in block:
        if isinstance(stmt, ir.TileOp) or not ir.blocks(stmt):
            yield stmt, loops
        else:
            for inner in ir.blocks(stmt):
                yield from _with_loops(inner, (*loops, stmt) if isinstance(stmt, ir.For | ir.While) else loops)


def _only_store(stmt: ir.Stmt, fragment: ir.Buffer) -> ir.Store | None:
    """The store, if the statement is a loop that sets each element of the fragment at its own coordinates."""
    if not isinstance(stmt, ir.Parallel) or stmt.shape != fragment.extents or not stmt.body:
        return None
    *lets, store = stmt.body
    plain = isinstance(store, ir.Store) and all(isinstance(let, ir.Let) for let in lets)
    return store if isinstance(store, ir.Store) and plain and store.target is fragment.at(*stmt.vars) else None


def loads_whole(stmt: ir.Stmt, fragment: ir.Buffer) -> bool:
    """Whether the statement fills the fragment from global memory, with no other tile's data but indices."""
    if isinstance(stmt, ir.Copy):
        return stmt.source.buffer.scope is ir.Scope.GLOBAL and stmt.target.is_whole
    store = _only_store(stmt, fragment)
    value = store and store.value
    if isinstance(value, ir.Apply) and value.op == "select":
        value = value.args[1]
    return isinstance(value, ir.Load) and value.buffer.scope is ir.Scope.GLOBAL


def arrives_transposed(load: ir.Stmt, context: Context) -> bool:
    """Whether memory is contiguous along the first dimension of the tile that a statement loads."""
    if isinstance(load, ir.Copy):
        return not runs_along_rows(load.source if runs_along_rows(load.target) else load.source.transposed())
    assert isinstance(load, ir.Parallel)
    reads = [a for stmt in load.body for a in ir.accesses(stmt) if a.buffer.scope is ir.Scope.GLOBAL and a.args]
    first, second = (any(runs_along(read, var, context) for read in reads) for var in load.vars)
    return first and not second


def shared_twin(buffer: ir.Buffer, shape: tuple[int, ...], transposed: bool) -> ir.Region:
    """A new matrix in shared memory, of `shape`, stored by columns if `transposed`."""
    twin = ir.allocate(
        f"{buffer.name}_shared", buffer.dtype, shape[:: -1 if transposed else 1], ir.Scope.SHARED, buffer.loc
    )
    return twin.region.transposed() if transposed else twin.region


def through(region: ir.Region, twin: ir.Region) -> ir.Region:
    """The part of a twin that stands for a region of its fragment."""
    return ir.Region(twin.at(*region.corner.args), region.shape, tuple(twin.axes[axis] for axis in region.axes))


def _mirror_fragments(body: ir.Block, context: Context) -> ir.Block:
    """Keep a shared copy of write-once fragments that products read, made where the fragment is written.

    Whatever else reads the fragment still does, so the fragment itself lives on only if something needs it.
    """
    writers: dict[ir.Buffer, list[tuple[ir.Stmt, tuple[ir.Stmt, ...]]]] = defaultdict(list)
    products = []
    for stmt, loops in _with_loops(body):
        for buffer in ir.effects(stmt).writes:
            writers[buffer].append((stmt, loops))
        if isinstance(stmt, ir.Matmul):
            products.append((stmt, loops))
    pipelines = {loop for _, loops in products for loop in loops if isinstance(loop, ir.For) and loop.stages}

    def comes_transposed(fragment: ir.Buffer, depth: int = _DEEPEST_SEARCH) -> bool:
        """Whether it is computed, element by element, from a tile that lies by columns in global memory."""
        if len(writers.get(fragment, ())) != 1 or not depth:
            return False
        ((writer, _),) = writers[fragment]
        if loads_whole(writer, fragment):
            return arrives_transposed(writer, context)
        store = _only_store(writer, fragment)
        like = (a.buffer for a in (ir.accesses(store) if store else ()) if store and a.args == store.target.args)
        return any(comes_transposed(source, depth - 1) for source in like if source is not fragment)

    def loads_behind(fragment: ir.Buffer, depth: int = _DEEPEST_SEARCH) -> list[ir.Stmt] | None:
        """Those of whole tiles, straight into registers, that it is computed from. None if it takes anything else."""
        if len(writers.get(fragment, ())) != 1 or not depth:
            return None
        ((writer, loops),) = writers[fragment]
        if loads_whole(writer, fragment):
            return None if loops and loops[-1] in pipelines else [writer]
        if (store := _only_store(writer, fragment)) is None:
            return None
        tiles = (tile for tile in ir.effects(store).reads if tile.scope is not ir.Scope.GLOBAL)
        sources = [tile for tile in tiles if tile.size == fragment.size]
        found = [loads_behind(tile, depth - 1) if tile.scope is ir.Scope.FRAGMENT else None for tile in sources]
        return None if None in found else [load for own in found for load in own or ()]

    twins: dict[ir.Buffer, ir.Region] = {}
    rewritten: dict[ir.Stmt, list[ir.Stmt]] = {}
    held: set[ir.Region] = set()
    """First operands that stay in registers, though another product needs their transposes."""
    for fragment, ((writer, loops), *others) in writers.items():
        if others or fragment.scope is not ir.Scope.FRAGMENT or len(fragment.shape) != 2 or fragment.layout:
            continue
        as_b = [product.b for product, _ in products if product.b.buffer is fragment]
        as_a = [(product.a, around) for product, around in products if product.a.buffer is fragment]
        if loads_whole(writer, fragment):
            streams = loops and loops[-1] in pipelines and fragment.nbytes >= WORTH_PREFETCHING
            if as_a or as_b or streams:
                transposed = arrives_transposed(writer, context)
                twin = twins[fragment] = shared_twin(fragment, fragment.extents, transposed)
                rewritten[writer] = [load_into(writer, twin), ir.Copy(twin, fragment.region, loc=writer.loc)]
            continue
        # An A that outlives a loop would hold its registers throughout. Copied from shared memory, it is meant to.
        by_choice = isinstance(writer, ir.Copy) and writer.source.buffer.scope is ir.Scope.SHARED
        unfit = any((len(around) > len(loops) and not by_choice) or not is_plain_fragment(a) for a, around in as_a)
        # A thread holds no neighbours of a 32-bit A, so the loads that took its layout would go element by element.
        scattered = as_a and fragment.dtype.bits == 32 and fragment.nbytes <= _MOST_STAGED and loads_behind(fragment)
        if as_b or unfit or scattered:
            # Only 16-bit operands can be transposed on their way to the tensor cores; the others want K innermost.
            k_first = runs_along_rows(as_b[0]) if as_b else not runs_along_rows(as_a[0][0])
            transposed = k_first if fragment.dtype.bits != 16 else comes_transposed(fragment)
            twin = twins[fragment] = shared_twin(fragment, fragment.extents, transposed)
            rewritten[writer] = [writer, ir.Copy(fragment.region, twin, loc=writer.loc)]
            if not (as_b or scattered) and all(around == loops for _, around in as_a):
                held.add(fragment.region)

    def redirect(stmt: ir.Stmt) -> ir.Stmt | list[ir.Stmt]:
        if not isinstance(stmt, ir.Matmul):
            return rewritten.get(stmt, stmt)
        a, b = (through(side, twins[side.buffer]) if side.buffer in twins else side for side in (stmt.a, stmt.b))
        return [replace(stmt, a=stmt.a if stmt.a in held else a, b=b), *rewritten.get(stmt, [])[1:]]

    return ir.transform(body, redirect)


def load_into(load: ir.Stmt, twin: ir.Region) -> ir.Stmt:
    if isinstance(load, ir.Copy):
        return replace(load, target=through(load.target, twin))
    assert isinstance(load, ir.Parallel)
    *lets, store = load.body
    assert isinstance(store, ir.Store)
    return replace(load, body=(*lets, replace(store, target=twin.at(*load.vars))))


def _adapt(stmt: ir.Stmt) -> ir.Stmt | ir.Block:
    """Copy whatever operand is still in the wrong place, on the spot."""
    if not isinstance(stmt, ir.Matmul):
        return stmt
    b = ir.Builder(stmt.loc)

    def shared(operand: ir.Region, transposed: bool) -> ir.Region:
        if operand.buffer.scope is ir.Scope.SHARED and is_matrix(operand):
            return operand
        twin = shared_twin(operand.buffer, operand.shape, transposed)
        b.emit(ir.Copy(operand, twin))
        return twin

    wide = stmt.a.buffer.dtype.bits == 16
    left = stmt.a if is_plain_fragment(stmt.a) and stmt.a.buffer is not stmt.c.buffer else shared(stmt.a, False)
    product = replace(stmt, a=left, b=shared(stmt.b, not (wide and runs_along_rows(stmt.b))))
    whole = is_plain_fragment(stmt.c) or is_plain_fragment(stmt.c.transposed())
    b.emit(*([product] if whole else through_accumulator(product, stmt.c.buffer.dtype)))
    return b.finish()


def through_accumulator(product: ir.Matmul, dtype: ir.DType) -> list[ir.Stmt]:
    """The product made in a fragment of its own, with C copied in and out."""
    c, loc = product.c, product.loc
    own = ir.allocate(f"{c.buffer.name}_sum", dtype, c.shape, ir.Scope.FRAGMENT, loc).region
    before = [] if product.accumulate is ir.FALSE else [ir.Copy(c, own, loc=loc)]
    return [*before, replace(product, c=own, asynchronous=False), ir.Copy(own, c, loc=loc)]
