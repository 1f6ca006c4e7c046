"""Thread-level code that exchanges values through shared memory, under guards and in loops of each thread's own.

It means what it would if all threads took each statement together, and the `else` of a branch after its first arm.
"""

from dataclasses import dataclass
from math import gcd

import numpy as np


@dataclass
class _Trip:
    """The threads that have left a loop, and those that have left its present trip."""

    broken: np.ndarray
    skipping: np.ndarray


def guarded_exchanges(case):
    count = case.threads
    inputs, out = case.integers(count), case.tensor("out", np.zeros(count), "int32")
    case.tensor("x", inputs, "int32")
    case.scalar("n", n := case.rng.randint(2, count))
    names = {
        "t": np.arange(count),
        "n": n,
        "x": inputs,
        "a": inputs.copy(),
        "b": inputs * 2,
        "own": np.ones(count, int),
    }
    case.add(*(f"{name}$ = T.alloc_shared(({count},), 'int32')" for name in "ab"), "own$ = T.alloc_var('int32')")
    case.add("a$[t] = x$[t]", "b$[t] = x$[t] * 2", "own$ = 1")
    writer = _Writer(case, names)
    writer.branch(["own$"], [], depth=1)(np.ones(count, bool), None)
    result = names["own"] + names["a"] * 3 + names["b"] * 5
    case.add("out$[t] = own$ + a$[t] * 3 + b$[t] * 5")
    if case.chance(0.3):
        kind = case.pick("sum", "max", "min")
        case.add(f"out$[t] = T.warp_reduce_{kind}(out$[t])")
        result = [getattr(np, kind)(result[t // 32 * 32 :][:32]) for t in range(count)]
    out[:] = result


class _Writer:
    """Each method writes a statement, and gives the function that runs it for the threads of a mask."""

    def __init__(self, case, names):
        self.case, self.names, self.serial = case, names, 0

    def value(self, text):
        return np.broadcast_to(eval(text.replace("$", ""), {}, self.names), self.case.threads)

    def fresh(self, stem):
        self.serial += 1
        return f"{stem}{self.serial}"

    def place(self, counters, distinct):
        case, count = self.case, self.case.threads
        odd = case.pick(*(factor for factor in (3, 5, 7) if gcd(factor, count) == 1))
        shift = case.pick(1, 5, 32, *counters, *counters)
        places = ["t", "t", "t ^ 1", f"{count - 1} - t", f"(t + {shift}) % {count}", f"t * {odd} % {count}"]
        return case.pick(*places, *(() if distinct else ("t // 2", "t // 32 * 32", case.rng.randrange(count))))

    def condition(self, values, counters):
        case, count = self.case, self.case.threads
        bound = case.pick(16, 32, 33, count // 2, count - 1)
        own = f"t < {bound}", f"t >= {bound}", f"t % {case.pick(2, 3, 32)} != 1", "t < n$", "x$[t] > -4"
        return case.pick(*own, f"{case.pick(*values)} % 3 != 0", *(f"t >= {counter} * 7" for counter in counters))

    def block(self, values, counters, depth, in_loop):
        values, steps = list(values), []
        for _ in range(self.case.rng.randint(1, 3) + (depth == 1)):
            nested = [self.branch, self.loop] if depth < 3 else []
            kind = self.case.pick(self.write, self.write, self.read, self.name, *nested, *[self.jump] * in_loop)
            steps.append(kind(values, counters, depth + 1, in_loop))

        def run(mask, trip):
            for step in steps:
                step(mask & ~trip.skipping if trip else mask, trip)

        return run

    def write(self, values, counters, *_):
        (target, other), place = self.case.pick("ab", "ba"), self.place(counters, distinct=True)
        terms = *values, f"{other}$[{self.place(counters, distinct=False)}]", f"{target}$[{place}]"
        value = f"({self.case.pick(*terms)} + t + {self.case.rng.randrange(9)}) % 101"
        self.case.add(f"{target}$[{place}] = {value}")

        def run(mask, trip):
            self.names[target][self.value(place)[mask]] = self.value(value)[mask]

        return run

    def read(self, values, counters, *_):
        value = f"(own$ * 3 + {self.case.pick('a', 'b')}$[{self.place(counters, distinct=False)}]) % 1009"
        self.case.add(f"own$ = {value}")
        return lambda mask, trip: self.names.update(own=np.where(mask, self.value(value), self.names["own"]))

    def name(self, values, counters, *_):
        name, value = self.fresh("v"), f"{self.case.pick('a', 'b')}$[{self.place(counters, distinct=False)}]"
        self.case.add(f"{name}$ = {value}")
        values.append(f"{name}$")
        return lambda mask, trip: self.names.update({name: self.value(value).copy()})

    def jump(self, values, counters, *_):
        condition, kind = self.condition(values, counters), self.case.pick("break", "continue")
        self.case.add(f"if not ({condition}):", f"    {kind}")

        def run(mask, trip):
            trip.skipping |= (leaving := mask & ~self.value(condition))
            trip.broken |= leaving & (kind == "break")

        return run

    def branch(self, values, counters, depth, in_loop=False):
        condition, arms = self.condition(values, counters), []
        for header in (f"if {condition}", "else")[: 1 + self.case.chance(0.4)]:
            with self.case.under(header):
                arms.append(self.block(values, counters, depth, in_loop))

        def run(mask, trip):
            holds = self.value(condition).copy()
            for arm, side in zip(arms, (holds, ~holds), strict=False):
                arm(mask & side, trip)

        return run

    def loop(self, values, counters, depth, _):
        counter, count = self.fresh("k"), self.case.pick("2", "3", "t % 3 + 1", "n$ % 4", "x$[t] % 3")
        with self.case.under(f"for {counter}$ in T.serial({count})"):
            body = self.block(values, [*counters, f"{counter}$"], depth, in_loop=True)

        def run(mask, _):
            counts, broken = self.value(count), np.zeros_like(mask)
            for self.names[counter] in range(counts.max()):
                body(mask & ~broken & (self.names[counter] < counts), _Trip(broken, np.zeros_like(mask)))

        return run
