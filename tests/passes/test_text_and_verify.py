from dataclasses import replace

import pytest

from tegula import ir
from tegula.errors import InternalError, Loc
from tegula.ir.verify import verify


def test_a_kernel_reads_as_it_was_built(sketch):
    total = sketch.loaded("total")
    with sketch.for_("step", sketch.n, stages=2) as step:
        sketch.assign(total, lambda i, j: ir.select(i + step < j, total[i, j] * 2.0, 0.5))
    assert ir.block_text(sketch.finish()).splitlines() == [
        "Copy {source=source[0, 0]<16x16>, target=total[0, 0]<16x16>}",
        "for step in range(0, n) {stages=2}:",
        "  parallel (i, j) in (16, 16):",
        "    total[i, j] = select(i + step < j, total[i, j] * 2.0, 0.5)",
    ]


def program(*, high=9, value=0.0, line=1, same=False, swap=False, hints=(), stride=1, band=0, fill=None):
    first, second = (ir.Var("x", ir.INT32, ir.Range(0, high)) for _ in range(2))
    a, b = (second, first) if swap else (first, first if same else second)
    out = replace(ir.tensor("out", ir.FLOAT32, (a,), (stride,)), fill=fill)
    store = ir.Store(ir.Address(out, (a - b,), hints), ir.as_expr(value), loc=Loc("f.py", 5, Loc("g.py", line)))
    ids = tuple(ir.index_var("block", 1) for _ in range(3))
    kernel = ir.Kernel("k", (ir.ONE,) * 3, ids, 32, ir.index_var("thread", 32), (store,), band=band)
    return ir.Program("p", (out, b), (kernel,))


def test_programs_print_alike_only_if_they_are():
    changes = {
        "high": 8,
        "value": -0.0,
        "line": 2,
        "same": True,
        "swap": True,
        "hints": ("cg",),
        "stride": 2,
        "band": 4,
    }
    changes["fill"] = ir.as_expr(1.0)
    programs = [program(), program(), *(program(**{name: value}) for name, value in changes.items())]
    texts = [ir.program_text(each, lines=True) for each in programs]
    assert texts[0] == texts[1]
    assert len(set(texts)) == len(changes) + 1


def test_text_grows_with_the_number_of_distinct_nodes():
    value = ir.Var("x", ir.FLOAT32)
    for _ in range(2000):
        value = value * value + 1.0
    assert len(ir.expr_text(value)) < 200_000


def use_after_loop(sketch):
    with sketch.for_("step", 4) as step:
        pass
    sketch.store(sketch.result.at(step, 0), 0.0)


def tile_op_in_parallel(sketch):
    with sketch.parallel((4,)):
        sketch.loaded("tile")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (use_after_loop, "outside its scope"),
        (tile_op_in_parallel, "inside a parallel loop"),
        (lambda s: s.emit(ir.Store(s.result.at(0, 0), ir.ONE)), "is stored to a float32"),
        (lambda s: s.emit(ir.Let(s.let("x", s.n), s.n)), "bound again"),
        (lambda s: s.emit(ir.Break()), "no loop"),
        (lambda s: s.let("x", ir.apply("sqrt", s.n)), "sqrt does not take int32"),
        (lambda s: s.emit(ir.Threads(64, 128, ())), "not among"),
        (lambda s: s.emit(ir.Copy(s.tile("a").region, s.tile("b", (16, 8)).region)), "differ in shape"),
        (lambda s: s.emit(ir.Matmul(*(s.tile("a", (16, 8)).region,) * 3)), "do not agree"),
    ],
)
def test_the_verifier_names_the_broken_rule(sketch, build, message):
    empty = sketch.kernel()
    build(sketch)
    with pytest.raises(InternalError, match=message):
        verify(replace(empty, body=sketch.finish()))
