"""Random tile programs, in a form that belongs to neither language.

Each program of a two-dimensional grid (`px`, `py`) works on a few variables: tiles, and vectors along either axis.
All values are small integers, also in float types, so every order of evaluation gives exactly the same result.
"""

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
    early: bool = False
    """Whether an operand that is the same in every trip is loaded before its loop."""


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
    """Write, or in the style "atomic" add, to the program's own rows of an output."""

    output: int
    value: object
    style: str = "plain"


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
    corner: tuple = (0, 0)
    """In an output, where the first program's tile starts."""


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
