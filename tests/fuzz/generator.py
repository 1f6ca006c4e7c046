"""Making random programs: of any shape, or around the loop of products that the scheduler works hardest on."""

import random
from dataclasses import replace

from .programs import (
    VARIABLES,
    Assign,
    Branch,
    Combine,
    Dot,
    Index,
    Leave,
    Load,
    Loop,
    Op,
    Program,
    Store,
    Tensor,
    Window,
)


def generate(language, seed):
    rng = random.Random(seed)
    return (_Pipelines if rng.random() < 0.4 else _Generator)(language, rng).program()


class _Generator:
    def __init__(self, language, rng):
        self.language, self.rng, self.pick = language, rng, lambda *choices: rng.choice(choices)
        self.has_dots = rng.random() < 0.5
        self.operand = self.pick(*["float16"] * 4, "bfloat16", "bfloat16", "float32", "int8", "float8_e4m3fn")
        sizes = (16, 16, 32, 32, 48, 64, 64) if self.has_dots else (2, 3, 4, 7, 8, 12, 16, 24, 32, 40, 64)
        self.tile = (rng.choice(sizes),) * 2 if rng.random() < 0.3 else (rng.choice(sizes), rng.choice(sizes))

    def program(self):
        rng, pick, (height, width) = self.rng, self.pick, self.tile

        def tensor(dtype):
            rows, cols = (pick(rng.randint(1, 3 * size), size * pick(1, 2, 3), 64) for size in self.tile)
            return Tensor(dtype, rows, cols, pick(0, 0, 8, 3), self.language == "triton" and rng.random() < 0.25)

        third = pick("float32", "float64", "float16", "int8", "int16", "int32", "int64")
        inputs = tuple(map(tensor, (self.operand, self.operand, third)))
        rows, cols = pick(2 * height, rng.randint(1, 3 * height)), pick(width, rng.randint(1, width))
        outputs = self.outputs(rows, cols, pick(0, 0, 8, 1))
        start = [Load(name, self.window(rng.randrange(3), self.tile, 0)) for name in ("t0", "t1") if rng.random() < 0.6]
        total = Op("add", (Op("add", ("t0", "r0")), Op("add", ("t1", self.expr("float32", "ij", 0, 1)))))
        end = [*map(self.store, range(3), (pick(total, total, "t0"), pick("t1", "t2"), Op("add", ("k0", "r2"))))]
        body = (*start, *self.block(0, 0, rng.randint(2, 6)), *end[: rng.randint(1, 3)])
        return Program(
            self.language, self.tile, pick(32, 64, 128, 128, 128, 256), rng.randint(0, 5), inputs, outputs, body
        )

    def outputs(self, rows, cols, padding):
        pick = self.pick
        return tuple(
            Tensor(dtype, rows, cols, padding, corner=pick(*[(0, 0)] * 4, (pick(0, -16, -3, 5), pick(0, -8, 8, 1))))
            for dtype in ("float32", pick("float16", "float16", "int64"), "int32")
        )

    def store(self, output, value):
        return Store(output, value, self.pick("plain", "plain", "block pointer", "descriptor"))

    def block(self, loops, depth, length):
        return tuple(self.statement(loops, depth) for _ in range(length))

    def statement(self, loops, depth):
        rng, pick = self.rng, self.pick
        weights = {
            "assign": 6,
            "copy": 2,
            "load": 2,
            "combine": 2,
            "store": 0.6,
            "dot": self.has_dots * (2 + 3 * loops),
        }
        weights |= {"loop": 4 / (1 + 5 * loops), "branch": 1} if depth < 2 else {}
        weights["leave"] = 0.5 * bool(loops)
        (kind,) = rng.choices(list(weights), list(weights.values()))
        tile, other = rng.sample(("t0", "t1", "t2"), 2)
        match kind:
            case "assign":
                target = pick(tile, *VARIABLES)
                return Assign(target, self.expr(*VARIABLES[target], loops, rng.randint(1, 3)))
            case "copy":
                turned = Op("turn", (other,)) if self.tile[0] == self.tile[1] else other
                return pick(Assign(tile, other), Assign(tile, turned), Assign(*rng.sample(("r0", "r1"), 2)))
            case "load":
                return Load(pick(tile, tile, "k0"), self.window(rng.randrange(3), self.tile, loops))
            case "combine":
                target, source, axis = pick(("r0", tile, 1), ("r1", tile, 1), ("r2", "k0", 1), ("c0", tile, 0))
                running = Combine(other, tile, "sum", axis)
                return running if rng.random() < 0.2 else Combine(target, source, pick("sum", "max", "min"), axis)
            case "store":
                value = self.expr("float32", "ij", loops, 1)
                return Store(0, value, "atomic") if rng.random() < 0.3 else self.store(0, value)
            case "dot":
                return self.dot(tile, other if rng.random() < 0.3 else None, loops)
            case "leave":
                return Leave(Op("lt", (pick("px", "n", 1), f"s{loops - 1}")))
            case "loop":
                trips = pick(0, 1, 2, 3, 5, "n", "n", "px", Op("add", ("px", 1)), Op("sub", ("n", "px")))
                body = self.block(loops + 1, depth + 1, rng.randint(1, 5))
                return Loop(trips, pick(1, 1, self.tile[1], 3, -1), pick(0, 1, 2, 2, 3), body)
        sides = (self.block(loops, depth + 1, rng.randint(least, 2)) for least in (1, 0))
        return Branch(
            Op(pick("lt", "le", "eq"), (pick(*self.scalars(loops)), self.expr("int32", "", loops, 1))), *sides
        )

    def dot(self, tile, left, loops, forms=("accumulate", "accumulate", "add", "scaled", "overwrite", "cleared")):
        """A product whose left operand is a variable, or else is loaded."""
        (height, width), pick, form = self.tile, self.pick, self.pick(*forms)
        inner = width if left else pick(16, 32, 64, 64)
        turned = self.rng.random() < (0.4 if self.operand in ("float16", "bfloat16") else 0.8)
        if not left:
            early = self.rng.random() < 0.3
            left = replace(self.window(0, (height, inner), 0 if early else loops), early=early)
        right = self.window(1, (width, inner) if turned else (inner, width), loops)
        if self.operand == "int8":
            return Dot("k0", left, right, turned, form.replace("scaled", "add"))
        return Dot(tile, left, right, turned, form)

    def window(self, tensor, shape, loops):
        pick = self.pick
        style = pick("plain", "plain", "moved bound", "advanced", "block pointer", "descriptor", "elements")
        checks = ("<>", "<>", ">", ">", "", "<", "%")[: {"descriptor": 1, "block pointer": 2}.get(style, 7)]
        starts = tuple(
            Index(
                pick(0, size) if axis else pick(size, size, 0),
                pick(0, size // 2, min(size, 32), -1 if axis else -min(size, 32)) if loops else 0,
                pick(0, 0, 0, 0, size, 8, -8, self.rng.randint(-5, 9)),
                pick(*checks) if self.language == "triton" else "<>",
            )
            for axis, size in enumerate(shape)
        )
        if len(checks) > 2 and self.language == "triton" and self.rng.random() < 0.3:
            axis = pick(0, 1)
            clamped = Index(pick(0, self.tile[0]) if axis else self.tile[0], checks=pick("=", "?"))
            starts = (starts[0], clamped) if axis else (clamped, starts[1])
        filled = style in ("plain", "moved bound", "advanced", "elements")
        return Window(tensor, shape, starts, pick(0, 0, 0, -2) if filled else 0, style)

    @staticmethod
    def scalars(loops):
        return ["px", "py", "n", *(f"s{depth}" for depth in range(loops))]

    def expr(self, dtype, axes, loops, depth):
        rng, pick = self.rng, self.pick

        def operand(kind=dtype):
            return self.expr(kind, axes, loops, depth - 1 if rng.random() < 0.7 else 0)

        if depth <= 0:
            names = [name for name, (kind, own) in VARIABLES.items() if kind == dtype and own in axes]
            if dtype == "float32":
                return pick(*names, *names, float(rng.randint(-3, 3)))
            return pick(*names, *axes, *axes, *self.scalars(loops), rng.randint(-9, 9))
        if axes and rng.random() < 0.25:
            return Op(
                "where", (self.mask(axes, loops, operand), operand(), pick(operand(), self.expr(dtype, "", 0, 0)))
            )
        if dtype == "float32":
            name = pick("add", "add", "sub", "mul", "min", "max", "abs", "neg", "float", pick("half", "double"))
            return Op(name, (operand("int32"),) if name == "float" else (operand(), operand())[: _arity(name)])
        other_type = pick("narrow", "unsigned", "long")
        name = pick("add", "sub", "mul", "min", "max", "div", "mod", "and", "xor", "shl", "shr", "neg", other_type)
        if name in ("div", "mod"):
            return Op(name, (operand(), pick(2, 3, 4, -3, 16, Op("add", ("n", 1)))))
        if axes and rng.random() < 0.1:
            return Op("int", (operand("float32"),))
        return Op(name, (operand(), rng.randint(0, 4) if name in ("shl", "shr") else operand())[: _arity(name)])

    def mask(self, axes, loops, operand):
        pick = self.pick
        if self.rng.random() < 0.35:
            return Op(
                pick("lt", "le", "eq"), (pick(*axes) if self.rng.random() < 0.3 else operand("int32"), operand("int32"))
            )
        query = Op("add", (Op("mul", ("px", self.tile[0])), axes[0]))
        key = Op("add", (Op("mul", (self.scalars(loops)[-1], pick(1, 1, self.tile[1]))), axes[-1]))
        bounds = [
            Op("le", (key, query)),
            Op("lt", (query, Op("add", (key, 40)))),
            Op("lt", (key, Op("mul", ("n", 19)))),
        ]
        return pick(*bounds, Op("lt", (query, key)), Op(pick("both", "either"), tuple(self.rng.sample(bounds, 2))))


class _Pipelines(_Generator):
    """Tiles that suit wgmma and tensors that suit TMA, with ragged edges and now and then a part that does not."""

    def __init__(self, language, rng):
        super().__init__(language, rng)
        self.has_dots, self.tile = True, (self.pick(64, 64, 128), self.pick(32, 64, 64, 64, 96, 128))
        self.for_multicast = rng.random() < 0.03
        """Which needs many large tiles, and a loop of one product that is as long in each."""
        self.tile = (128, 128) if self.for_multicast else self.tile

    def program(self):
        rng, pick, (height, width) = self.rng, self.pick, self.tile
        blocks = 128 if self.for_multicast else rng.randint(1, 5)
        rows, cols = blocks * height - pick(0, rng.randrange(height)), width - pick(0, 0, 8, rng.randrange(width))

        def tensor(rows):
            rows, cols = rows - pick(0, rng.randrange(64)), pick(64, 256, rng.randint(1, 300))
            column_major = self.language == "triton" and rng.random() < 0.15
            return Tensor(self.operand, rows, cols, -(rows if column_major else cols) % 16, column_major)

        inputs = (tensor(blocks * height), tensor(pick(128, 320)), tensor(blocks * height))
        loops = [self.pipeline(0) for _ in range(pick(1, 1, 1, 2))]
        if rng.random() < 0.15:
            loops = [Loop(pick(2, "n"), 1, 0, (self.pipeline(1), *self.block(1, 2, pick(0, 1))))]
        total = "k0" if self.operand == "int8" else "t1"
        end = [self.store(2, total) if total == "k0" else self.store(pick(0, 0, 1), total)]
        end += [self.store(0, Op("add", (pick("t1", "t0"), "r0")))] * (rng.random() < 0.4)
        body = (
            *[Assign(total, 0 if total == "k0" else 0.0)] * pick(0, 1, 1),
            *loops,
            *self.block(0, 2, pick(0, 0, 1)),
            *end,
        )
        threads = 256 if self.for_multicast else pick(2 * height, 2 * height, 2 * height, 128, 256)
        outputs = self.outputs(rows, cols, -cols % 8)
        return Program(self.language, self.tile, threads, rng.randint(0, 7), inputs, outputs, body)

    def pipeline(self, outer):
        """A loop of one product, or of two with a mask, reductions and other arithmetic between them."""
        rng, pick, loops = self.rng, self.pick, outer + 1
        adding, scores = ("accumulate", "accumulate", "add", "scaled"), "k0" if self.operand == "int8" else "t0"
        body = [self.dot("t1", None, loops, adding)]
        if self.for_multicast:
            return Loop(pick(1, 2, Op("min", ("n", 3))), 1, 2, tuple(body))
        if rng.random() < 0.65:
            mask = self.mask("ij", loops, lambda dtype: self.expr(dtype, "ij", loops, 0))
            small = Op("float", (Op("mod", (Op("int", (pick("t0", Op("sub", ("t0", "r0"))),)), 3)),))
            middle = [
                Assign("t0", Op("where", (mask, Op("float", (scores,)), -2.0))),
                Combine("r0", "t0", pick("max", "min", "sum"), 1),
                Assign("r1", Op("float", (Op("mod", (Op("int", ("r0",)), 2)),))),
            ]
            middle = [stmt for stmt in middle if rng.random() < 0.7] + [Assign("t2", small)]
            body = [self.dot("t0", None, loops, ("overwrite", "cleared")), *middle, self.dot("t1", "t2", loops, adding)]
        for _ in range(pick(0, 0, 1, 2)):
            body.insert(rng.randint(0, len(body)), self.statement(loops, 1 + outer))
        trips = pick(0, 1, 2, 3, 9, "n", "n", "n", "px", Op("add", ("px", 1)), Op("add", ("px", 1)))
        return Loop(Op("min", (trips, 9)), pick(1, self.tile[1]), pick(2, 2, 3, 4), tuple(body))

    def window(self, tensor, shape, loops):
        pick = self.pick
        if self.rng.random() < 0.08:
            return super().window(tensor, shape, loops)
        style = pick("plain", "plain", "moved bound", "advanced", "block pointer", "descriptor")
        by_hand = self.language == "triton" and style not in ("block pointer", "descriptor")
        checks, moving = ("<>", ">", ">", "") if by_hand else ("<>",), pick(0, 1) if tensor else 1
        starts = tuple(
            Index(
                size * (tensor != 1 and axis == 0),
                pick(size, size, 16) * (bool(loops) and axis == moving),
                pick(0, 0, 0, 16),
                pick(*checks),
            )
            for axis, size in enumerate(shape)
        )
        return Window(tensor, shape, starts, 0, style)


def _arity(name):
    return 1 if name in ("abs", "neg", "narrow", "unsigned") else 2
