"""Random tile programs, in a form that belongs to neither language.

Each program of a two-dimensional grid (`px`, `py`) works on a few variables: tiles, and vectors along either axis.
All values are small integers, also in float types, so every order of evaluation gives exactly the same result.
"""

import random
from dataclasses import dataclass, fields, is_dataclass, replace

VARIABLES = {
    "t0": ("float32", "ij"), "t1": ("float32", "ij"), "t2": ("float32", "ij"), "k0": ("int32", "ij"),
    "r0": ("float32", "i"), "r1": ("float32", "i"), "r2": ("int32", "i"), "c0": ("float32", "j"),
}  # fmt: skip
"""The type of each variable, and its axes."""
BATCH = 2
MARGIN = 320
"""Elements around each input along both axes, which unmasked Triton loads may read."""


@dataclass(frozen=True)
class Op:
    """An operator on expressions. The other expressions are numbers, and the names of variables and scalars."""

    name: str
    args: tuple


@dataclass(frozen=True)
class Index:
    """Where a window starts along an axis: `px * block + trip * step + shift`, for the innermost loop's trip."""

    block: int = 0
    step: int = 0
    shift: int = 0
    checks: str = "<>"
    """Which of the tensor's bounds a Triton mask tests: the lower (`<`), the upper (`>`). Or a clamp: `%` wraps around
    the tensor, `=` around the outputs, and `?` gives zero past the outputs."""


@dataclass(frozen=True)
class Window:
    tensor: int
    shape: tuple
    starts: tuple
    fill: int = 0
    style: str = "plain"


@dataclass(frozen=True)
class Assign:
    target: str
    value: object


@dataclass(frozen=True)
class Load:
    target: str
    window: Window


@dataclass(frozen=True)
class Store:
    """Write, or add atomically, to the program's own rows of an output."""

    output: int
    value: object
    atomic: bool = False


@dataclass(frozen=True)
class Combine:
    """A reduction, or for a tile as the target a running sum."""

    target: str
    source: str
    op: str
    axis: int


@dataclass(frozen=True)
class Dot:
    target: str
    left: object
    """A window, or a tile variable."""
    right: Window
    turned: bool
    """Whether `right` is loaded transposed."""
    form: str


@dataclass(frozen=True)
class Loop:
    trips: object
    step: int
    stages: int
    body: tuple


@dataclass(frozen=True)
class Branch:
    condition: object
    body: tuple
    otherwise: tuple


@dataclass(frozen=True)
class Leave:
    """Leave the innermost loop, if a condition holds."""

    condition: object


@dataclass(frozen=True)
class Tensor:
    dtype: str
    rows: int
    cols: int
    padding: int = 0
    column_major: bool = False


@dataclass(frozen=True)
class Program:
    language: str
    tile: tuple
    threads: int
    n: int
    """A scalar argument."""
    inputs: tuple
    outputs: tuple
    body: tuple

    @property
    def grid(self):
        return -(-self.outputs[0].rows // self.tile[0]), BATCH


def generate(language, seed):
    return _Generator(language, random.Random(seed)).program()


class _Generator:
    def __init__(self, language, rng):
        self.language, self.rng, self.pick = language, rng, lambda *choices: rng.choice(choices)
        self.has_dots = rng.random() < 0.55
        sizes = (16, 16, 32, 32, 48, 64, 64) if self.has_dots else (2, 3, 4, 7, 8, 12, 16, 24, 32, 40, 64)
        self.tile = (rng.choice(sizes),) * 2 if rng.random() < 0.3 else (rng.choice(sizes), rng.choice(sizes))

    def program(self):
        rng, pick, (height, width) = self.rng, self.pick, self.tile

        def tensor(dtype):
            rows, cols = (pick(rng.randint(1, 3 * size), size * pick(1, 2, 3), 64) for size in self.tile)
            return Tensor(dtype, rows, cols, pick(0, 0, 8, 3), self.language == "triton" and rng.random() < 0.25)

        operand = pick("float16", "float16", "bfloat16", "float32")
        inputs = tuple(map(tensor, (operand, operand, pick("float32", "int8", "int32", "float16"))))
        rows, cols = pick(2 * height, rng.randint(1, 3 * height)), pick(width, rng.randint(1, width))
        outputs = tuple(Tensor(t, rows, cols, pick(0, 0, 8, 1)) for t in ("float32", pick("float16", "int64"), "int32"))
        start = [Load(name, self.window(rng.randrange(3), self.tile, 0)) for name in ("t0", "t1") if rng.random() < 0.6]
        total = Op("add", (Op("add", ("t0", "r0")), Op("add", ("t1", self.expr("float32", "ij", 0, 1)))))
        end = [Store(0, pick(total, total, "t0")), Store(1, pick("t1", "t2")), Store(2, Op("add", ("k0", "r2")))]
        body = (*start, *self.block(0, 0, rng.randint(2, 6)), *end[: rng.randint(1, 3)])
        return Program(
            self.language, self.tile, pick(32, 64, 128, 128, 128, 256), rng.randint(0, 5), inputs, outputs, body
        )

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
                return Store(0, self.expr("float32", "ij", loops, 1), rng.random() < 0.3)
            case "dot":
                return self.dot(tile, other, loops)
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

    def dot(self, tile, other, loops):
        (height, width), pick, turned = self.tile, self.pick, self.rng.random() < 0.4
        left, inner = (other, width) if self.rng.random() < 0.3 else (None, pick(16, 32, 64))
        left = left or self.window(0, (height, inner), loops)
        right = self.window(1, (width, inner) if turned else (inner, width), loops)
        return Dot(tile, left, right, turned, pick("accumulate", "accumulate", "add", "scaled", "overwrite", "cleared"))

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
            name = pick("add", "add", "sub", "mul", "min", "max", "abs", "neg", "float")
            return Op(name, (operand("int32"),) if name == "float" else (operand(), operand())[: _arity(name)])
        name = pick("add", "sub", "mul", "min", "max", "div", "mod", "and", "xor", "shl", "shr", "narrow", "neg")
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


def _arity(name):
    return 1 if name in ("abs", "neg", "narrow") else 2


def smaller(node):
    """Programs that are one step simpler than this one, the boldest steps first."""
    if isinstance(node, tuple):
        if node and all(
            isinstance(item, Assign | Load | Store | Combine | Dot | Loop | Branch | Leave) for item in node
        ):
            yield from (node[:at] + node[at + 1 :] for at in range(len(node)))
            yield from (
                node[:at] + item.body + node[at + 1 :] for at, item in enumerate(node) if isinstance(item, Branch)
            )
        for at, item in enumerate(node):
            yield from ((*node[:at], simpler, *node[at + 1 :]) for simpler in smaller(item))
    elif is_dataclass(node):
        if isinstance(node, Op) and node.name not in ("lt", "le", "eq", "float", "int", "turn"):
            yield from node.args[node.name == "where" :]
        for field in fields(node):
            value = getattr(node, field.name)
            if isinstance(node, Index | Window) and field.name in ("step", "shift", "fill") and value:
                yield replace(node, **{field.name: 0})
            yield from (replace(node, **{field.name: simpler}) for simpler in smaller(value))
