"""The simplifier and the ranges, against evaluation with Python's integers."""

import os
import random

import pytest

from tegula import ir
from tegula.ir.evaluate import evaluate
from tegula.ir.simplify import proves, simplify

BATCHES = int(os.environ.get("TEGULA_SIMPLIFY_BATCHES", "4"))
BINARY = ["add", "sub", "mul", "min", "max", "and", "or", "xor", "floordiv", "floormod", "truncdiv", "truncmod"]
BY_CONSTANT = ["mul", "mul", "floordiv", "floordiv", "floormod", "floormod", "truncdiv", "truncmod", "and", "add"]
TYPES = [ir.INT32, ir.INT32, ir.INT32, ir.INT8, ir.UINT8, ir.UINT32, ir.INT64, ir.UINT64]


class Formulas:
    """Random integer expressions over a few variables, some of which reach the ends of their types."""

    def __init__(self, seed):
        self.random, self.vars, self.made = random.Random(seed), {}, {}

    def var(self, dtype):
        own = self.vars.setdefault(dtype, [])
        if len(own) < 3:
            least, most = dtype.limits
            low, high = self.random.choice([(0, 3), (0, 31), (0, 127), (-5, 9), (1, 8), (least, most), (0, most)])
            multiple = self.random.choice([1, 1, 1, 2, 3, 4])
            low, high = -(-max(low, least) // multiple) * multiple, high // multiple * multiple
            own.append(ir.Var(f"v{len(own)}", dtype, ir.Range(low, high, multiple)))
        return self.random.choice(own)

    def constant(self, dtype):
        return ir.Const(self.random.choice([0, 1, 2, 2, 3, 4, 4, 6, 7, 8, 15, 16, 32, 100, -1, -4, 1 << 30]), dtype)

    def condition(self, depth):
        dtype = self.random.choice(TYPES)
        test = ir.apply(
            self.random.choice(["lt", "le", "eq", "ne"]), self.value(dtype, depth), self.value(dtype, depth)
        )
        match self.random.randrange(6):
            case 0:
                return ~test
            case 1 if depth:
                return ir.apply(self.random.choice(["and", "or"]), test, self.condition(depth - 1))
        return test

    def value(self, dtype, depth):
        made = self.made.setdefault(dtype, [])
        if made and self.random.random() < 0.2:
            return self.random.choice(made)
        made.append(value := self.fresh(dtype, depth))
        return value

    def fresh(self, dtype, depth):
        if depth <= 0:
            return self.var(dtype) if self.random.random() < 0.8 else self.constant(dtype)
        first = self.value(dtype, depth - 1)
        match self.random.randrange(12):
            case 0:
                return ir.cast(self.value(self.random.choice(TYPES), depth - 1), dtype)
            case 1:
                return ir.select(self.condition(depth - 2), first, self.value(dtype, depth - 1))
            case 2:
                return ir.apply(self.random.choice(["neg", "abs", "not"]), first)
            case 3:
                return ir.apply(
                    self.random.choice(["shl", "shr"]), first, self.value(dtype, self.random.randint(-1, 1))
                )
            case 4:
                return ir.apply(self.random.choice(["shl", "shr"]), first, self.random.choice([1, 2, 3, 7, 31]))
            case 5 | 6:
                return ir.apply(self.random.choice(BINARY), first, self.value(dtype, depth - 1))
            case 7 | 8:
                return first + self.value(dtype, depth - 1)
        return ir.apply(self.random.choice(BY_CONSTANT), first, self.constant(dtype))

    def point(self):
        def pick(low, high, multiple):
            near = self.random.choice([low, high, max(low, 0), self.random.randint(low, high)])
            return min(max((near // multiple + self.random.randint(-2, 2)) * multiple, low), high)

        return {var: pick(*var.range) for own in self.vars.values() for var in own}


def values_at(root, point):
    """The value of every node, or None if there is a division by zero."""
    values = dict(point)
    for node in ir.nodes(root):
        if isinstance(node, ir.Const):
            values[node] = node.value
        elif isinstance(node, ir.Apply):
            values[node] = evaluate(node.op, node.dtype, [values[arg] for arg in node.args])
            if values[node] is None:
                return None
    return values


@pytest.mark.parametrize("batch", range(BATCHES))
def test_simplifying_keeps_the_value_and_ranges_hold(batch):
    for seed in range(batch * 250, (batch + 1) * 250):
        formulas = Formulas(seed)
        depth = formulas.random.randint(2, 4)
        root = formulas.condition(depth - 1) if seed % 4 == 0 else formulas.value(formulas.random.choice(TYPES), depth)
        simple = simplify(root)
        assert simple.dtype is root.dtype
        for point in (formulas.point() for _ in range(12)):
            if (before := values_at(root, point)) is None:
                continue
            after = values_at(simple, point)
            assert after[simple] == before[root], f"seed {seed}: {root} became {simple}, at {point}"
            for node, value in (before | after).items():
                low, high, multiple = node.range
                assert low <= value <= high, f"seed {seed}: {node} is {value}, at {point}"
                assert value % multiple == 0 if multiple else value == 0, f"seed {seed}: {node} is {value}, at {point}"


def test_digits_come_apart_and_go_back_together():
    thread, register = ir.index_var("thread", 384), ir.index_var("register", 8)
    place = thread * 8 + register
    assert simplify(place // 8) is thread
    assert simplify(place % 8) is register
    assert simplify(place // 32) is thread // 4
    assert simplify(thread // 96 * 96 + thread % 96) is thread
    assert proves(place < 3072)
    assert not proves(place < 3071)


def test_a_sum_that_may_wrap_is_not_taken_apart():
    anything, lane = ir.Var("anything"), ir.index_var("lane", 4)
    assert not proves(anything < anything + 1)
    assert simplify((anything * 4 + lane) // 4) is not anything
    assert simplify((anything * 4 + lane) % 4) is lane
