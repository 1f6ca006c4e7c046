"""What a random program means, in NumPy. Nothing here comes from Tegula."""

from itertools import product

import numpy as np

from .programs import BATCH, MARGIN, VARIABLES, Assign, Branch, Combine, Dot, Leave, Load, Loop, Op, Store

UNTOUCHED = 77
_EXACT = {
    "float8_e4m3fn": 1 << 4, "float16": 1 << 11, "bfloat16": 1 << 8, "float32": 1 << 24,
    "int8": 127, "int32": 1 << 31, "int64": 1 << 62,
}  # fmt: skip
_OPERATORS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.minimum, "max": np.maximum, "abs": np.abs,
    "neg": np.negative, "and": np.bitwise_and, "xor": np.bitwise_xor, "shl": np.left_shift, "shr": np.right_shift,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "both": np.logical_and, "either": np.logical_or,
    "where": np.where, "turn": np.transpose, "narrow": lambda x: x.astype(np.int8).astype(np.int64),
    "float": lambda x: x.astype(np.float64), "int": lambda x: x.astype(np.int64), "unsigned": lambda x: x & 0xFFFF,
    "long": lambda x, y: x * 1000003 + y >> 7, "double": lambda x, y: x + y,
    "half": lambda x, y: _exact(_exact(x, "float16") * _exact(y, "float16"), "float16"),
}  # fmt: skip


class Unsuitable(Exception):
    """A program whose result depends on rounding, or that reads past its inputs' margins."""


def inputs_for(program):
    """Each input, with its margins."""
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, (BATCH, t.rows + 2 * MARGIN, t.cols + 2 * MARGIN), np.int8) for t in program.inputs]


def evaluate(program, inputs):
    outputs = [np.full((BATCH, t.rows, t.cols), float(UNTOUCHED)) for t in program.outputs]
    for px, py in product(*map(range, program.grid)):
        _Instance(program, inputs, outputs, px, py).run(program.body, 0, 0)
    return outputs


def _exact(value, dtype):
    if np.abs(value).max(initial=0) > _EXACT[dtype]:
        raise Unsuitable
    return value


class _Instance:
    def __init__(self, program, inputs, outputs, px, py):
        self.program, self.inputs, self.outputs, self.px, self.py = program, inputs, outputs, px, py
        height, width = program.tile
        self.shapes = {"ij": (height, width), "i": (height, 1), "j": (1, width)}
        self.values = {"px": px, "py": py, "n": program.n, "i": np.arange(height)[:, None], "j": np.arange(width)[None]}
        for name in VARIABLES:
            self.assign(name, 1)

    def assign(self, name, value):
        dtype, axes = VARIABLES[name]
        self.values[name] = self.fitted(np.broadcast_to(value, self.shapes[axes]).astype(dtype.replace("32", "64")))

    @staticmethod
    def fitted(value):
        if value.dtype == np.int64:
            return value.astype(np.int32).astype(np.int64)
        return _exact(value, "float32")

    def expr(self, node):
        if not isinstance(node, Op):
            return np.asarray(self.values.get(node, node))
        args = [self.expr(arg) for arg in node.args]
        if node.name in ("div", "mod"):
            a, b = args
            quotient = a // b if self.program.language == "tilelang" else np.sign(a * b) * (abs(a) // abs(b))
            return self.fitted(np.asarray(quotient if node.name == "div" else a - quotient * b))
        return self.fitted(np.asarray(_OPERATORS[node.name](*args)))

    def window(self, window, trip):
        tensor, indices, mask = self.program.inputs[window.tensor], [], True
        for axis, (start, size) in enumerate(zip(window.starts, (tensor.rows, tensor.cols), strict=True)):
            at = np.expand_dims(
                self.px * start.block + trip * start.step + start.shift + np.arange(window.shape[axis]), 1 - axis
            )
            edge = self.outputs[0].shape[1 + axis]
            at = {"%": np.fmod(at, size), "=": np.fmod(at, edge), "?": at * (at < edge)}.get(start.checks, at)
            inside = ((at >= 0) | ("<" not in start.checks)) & ((at < size) | (">" not in start.checks))
            if (inside & ((at < -MARGIN) | (at >= size + MARGIN))).any():
                raise Unsuitable
            indices.append(np.where(inside, at, 0) + MARGIN)
            mask = mask & inside
        return np.where(mask, self.inputs[window.tensor][self.py][tuple(indices)], window.fill).astype(np.float64)

    def run(self, block, loops, trip):
        """Whether the block leaves its loop."""
        for stmt in block:
            match stmt:
                case Assign(target, value):
                    self.assign(target, self.expr(value))
                case Load(target, window):
                    self.assign(target, self.window(window, trip))
                case Store():
                    self.store(stmt)
                case Combine(target, source, op, axis):
                    tile = self.values[source]
                    self.fitted(np.abs(tile).sum(axis))
                    is_scan = VARIABLES[target][1] == "ij"
                    self.assign(target, tile.cumsum(axis) if is_scan else getattr(tile, op)(axis, keepdims=True))
                case Dot():
                    self.dot(stmt, trip)
                case Loop(trips, step, _, body):
                    for count in range(int(self.expr(trips))):
                        self.values[f"s{loops}"] = count * step
                        if self.run(body, loops + 1, count):
                            break
                case Branch(condition, body, otherwise):
                    if self.run(body if self.expr(condition) else otherwise, loops, trip):
                        return True
                case Leave(condition) if self.expr(condition):
                    return True
        return False

    def dot(self, stmt, trip):
        left = self.values[stmt.left] if isinstance(stmt.left, str) else self.window(stmt.left, trip)
        right = self.window(stmt.right, trip).T if stmt.turned else self.window(stmt.right, trip)
        _exact(left, self.program.inputs[0].dtype.replace("float32", "float16"))  # tf32 has the bits of float16
        scale = {"scaled": self.values["r1"], "overwrite": 0, "cleared": 0}.get(stmt.form, 1)
        largest = np.abs(self.values[stmt.target] * scale) + np.abs(left) @ np.abs(right)
        _exact(4 * largest, "float32")
        if self.program.inputs[0].dtype.startswith("float8"):  # whose sums keep fewer bits in the tensor cores
            _exact(largest, "float16")
        self.assign(stmt.target, self.values[stmt.target] * scale + left @ right)

    def store(self, stmt):
        tensor, output = self.program.outputs[stmt.output], self.outputs[stmt.output][self.py]
        rows, cols = np.indices(self.program.tile) + np.reshape(tensor.corner, (2, 1, 1))
        rows += self.px * self.program.tile[0]
        inside = (rows >= 0) & (rows < tensor.rows) & (cols >= 0) & (cols < tensor.cols)
        value, place = np.broadcast_to(self.expr(stmt.value), self.program.tile)[inside], (rows[inside], cols[inside])
        output[place] = _exact(value + output[place] * (stmt.style == "atomic"), tensor.dtype)
