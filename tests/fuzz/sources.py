"""A random program as the source of a module whose `launch(inputs, outputs)` runs it. The inputs have margins."""

from contextlib import contextmanager, nullcontext
from itertools import count

from .programs import BATCH, MARGIN, VARIABLES, Assign, Branch, Combine, Dot, Index, Leave, Load, Loop, Op, Store

_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "div": "//", "mod": "%", "and": "&", "xor": "^", "shl": "<<", "shr": ">>",
    "lt": "<", "le": "<=", "eq": "==", "both": "&", "either": "|",
}  # fmt: skip
_COMMON = {name: f"({{}} {sign} {{}})" for name, sign in _SIGNS.items()} | {"neg": "(-{})"}


def source_of(program, strides):
    """`strides` are those of the inputs and then of the outputs."""
    return (_Triton if program.language == "triton" else _TileLang)(program, strides).module()


def _axes(node):
    if isinstance(node, Op):
        return set().union(*map(_axes, node.args))
    return set(VARIABLES[node][1] if node in VARIABLES else node if node in ("i", "j") else "")


def _sum(*terms):
    return " + ".join(f"{name} * {factor}" if name else str(factor) for name, factor in terms if factor) or "0"


class _Writer:
    def __init__(self, program, strides):
        self.program, self.lines, self.depth, self.serials = program, [], 0, count()
        names = [*(f"x{n}" for n in range(len(program.inputs))), *(f"y{n}" for n in range(len(program.outputs)))]
        self.tensors = dict(zip(names, program.inputs + program.outputs, strict=True))
        self.strides = dict(zip(names, strides, strict=True))
        self.loops = []
        """For each loop around: its step, and where its first line is with that line's depth."""

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def under(self, text):
        self.line(text)
        self.depth += 1
        length = len(self.lines)
        yield
        if len(self.lines) == length:
            self.line("pass")
        self.depth -= 1

    @contextmanager
    def before_the_loop(self):
        _, place, depth = self.loops[-1]
        later, inner, self.lines, self.depth = self.lines[place:], self.depth, self.lines[:place], depth
        yield
        self.lines, self.depth = self.lines + later, inner

    def shape(self, axes):
        return tuple(self.program.tile["ij".index(axis)] for axis in axes)

    def expr(self, node, axes=""):
        if not isinstance(node, Op):
            return self.leaf(node, axes) if isinstance(node, str) else f"({node})"
        if node.name == "turn":
            return self.operators["turn"].format(node.args[0])
        return self.operators[node.name].format(*(self.expr(arg, axes) for arg in node.args))

    def start(self, index, moving=True):
        step = self.loops[-1][0] if self.loops else 1
        trip, factor = (f"s{len(self.loops) - 1}", index.step // step)
        if index.step % step:
            trip, factor = f"({trip} // {step})", index.step
        return _sum(("px", index.block), (trip, factor * moving), ("", index.shift))

    def corner(self, store):
        row, col = self.program.outputs[store.output].corner
        return self.start(Index(self.program.tile[0], shift=row)), self.start(Index(shift=col))

    def operand(self, window):
        """The name of a product's operand."""
        with self.before_the_loop() if window.early and self.loops else nullcontext():
            return self.fetch(window)

    def block(self, block):
        for stmt in block:
            match stmt:
                case Loop(trips, step, stages, body):
                    self.loops.append((step, len(self.lines), self.depth))
                    with self.loop(f"s{len(self.loops) - 1}", self.expr(trips), step, stages):
                        self.block(body)
                    self.loops.pop()
                case Branch(condition, body, otherwise):
                    for head, side in ((f"if {self.expr(condition)}:", body), ("else:", otherwise)):
                        with self.under(head):
                            self.block(side)
                case Leave(condition):
                    with self.under(f"if {self.expr(condition)}:"):
                        self.line("break")
                case Assign() | Load() | Store() | Combine() | Dot():
                    getattr(self, type(stmt).__name__.lower())(stmt)


class _Triton(_Writer):
    operators = _COMMON | {
        "min": "tl.minimum({}, {})", "max": "tl.maximum({}, {})", "abs": "tl.abs({})", "where": "tl.where({}, {}, {})",
        "turn": "tl.trans({})", "narrow": "tl.cast({}, tl.int8).to(tl.int32)", "float": "tl.cast({}, tl.float32)",
        "int": "tl.cast({}, tl.int32)", "unsigned": "tl.cast({}, tl.uint16).to(tl.int32)",
        "long": "((tl.cast({}, tl.int64) * 1000003 + {}) >> 7).to(tl.int32)",
        "half": "(tl.cast({}, tl.float16) * tl.cast({}, tl.float16)).to(tl.float32)",
        "double": "(tl.cast({}, tl.float64) + {}).to(tl.float32)",
    }  # fmt: skip

    def module(self):
        self.lines += ["import tegula.triton as triton", "import tegula.triton.language as tl", "@triton.jit"]
        parameters = ", ".join(f"{x}, {x}_rows, {x}_cols, {x}_batch, {x}_row, {x}_col" for x in self.tensors)
        with self.under(f"def kernel({parameters}, n):"):
            for x in list(self.tensors)[: len(self.program.inputs)]:
                self.line(f"{x} += {MARGIN} * ({x}_row + {x}_col)")
            self.line("px, py = tl.program_id(0), tl.program_id(1)")
            self.line("i, j = tl.arange(0, {}), tl.arange(0, {})".format(*self.program.tile))
            for name, (dtype, axes) in VARIABLES.items():
                self.line(f"{name} = tl.full({self.shape(axes)}, 1, tl.{dtype})")
            self.block(self.program.body)
        with self.under("def launch(inputs, outputs):"):
            self.line(f"pairs = zip(inputs + outputs, {[(t.rows, t.cols) for t in self.tensors.values()]})")
            self.line("arguments = [item for x, shape in pairs for item in (x, *shape, *x.stride())]")
            self.line(
                f"kernel[{self.program.grid}](*arguments, {self.program.n}, num_warps={self.program.threads // 32})"
            )
        return "\n".join([*self.lines, ""])

    def expr(self, node, axes=""):
        if isinstance(node, Op) and node.name in ("div", "mod"):  # two constants would divide as in Python
            node = Op(node.name, (Op("int", node.args[:1]), node.args[1]))
        return super().expr(node, axes)

    def leaf(self, name, axes):
        return name + {"i": "[:, None]", "j": "[None, :]"}.get("".join(_axes(name)), "") if axes == "ij" else name

    def full(self, node, dtype, axes):
        text = self.expr(node, axes)
        return text if _axes(node) == set(axes) else f"({text} + tl.zeros({self.shape(axes)}, tl.{dtype}))"

    def loop(self, name, trips, step, stages):
        return self.under(f"for {name} in tl.range(0, {trips} * {step}, {step}, num_stages={stages}):")

    @staticmethod
    def whole_block(verb, style, x, shape, starts, value=""):
        tensor, corner = f"{x} + py * {x}_batch, ({x}_rows, {x}_cols), ({x}_row, {x}_col)", f"({', '.join(starts)}), "
        if style == "descriptor":
            return f"tl.make_tensor_descriptor({tensor}, {shape}).{verb}({corner}{value})"
        return f"tl.{verb}(tl.make_block_ptr({tensor}, {corner}{shape}, (1, 0)), {value}boundary_check=(0, 1))"

    def fetch(self, window):
        self.line(f"{(name := f'operand{next(self.serials)}')} = {self.window(window)}")
        return name

    def window(self, window):
        x, starts = f"x{window.tensor}", [self.start(index) for index in window.starts]
        if window.style in ("descriptor", "block pointer"):
            return self.whole_block("load", window.style, x, window.shape, starts)
        advanced = window.style == "advanced" and self.loops and self.depth == self.loops[-1][2] + 1
        advanced = advanced and all(index.checks != "%" or not index.step for index in window.starts)
        offsets, bounds = [], []
        for index, start, size, axis, lift in zip(
            window.starts, starts, window.shape, ("row", "col"), ("[:, None]", "[None, :]"), strict=True
        ):
            coords, extent = f"tl.arange(0, {size}){lift}", f"{x}_{axis}s"
            at = f"({self.start(index, not advanced)} + {coords})"
            clamps = {"%": f"{at} % {extent}", "=": f"{at} % y0_{axis}s", "?": f"tl.where({at} < y0_{axis}s, {at}, 0)"}
            offsets.append(f"{clamps.get(index.checks, at)} * {x}_{axis}")
            below = (
                f"{coords} < {extent} - ({start})"
                if window.style == "moved bound"
                else f"{start} + {coords} < {extent}"
            )
            bounds += [f"({start} + {coords} >= 0)"] * ("<" in index.checks) + [f"({below})"] * (">" in index.checks)
        pointers = f"{x} + py * {x}_batch + " + (
            " + ".join(offsets) if window.style == "plain" else f"({' + '.join(offsets)})"
        )
        mask = f", {' & '.join(bounds)}, {window.fill}" if bounds else ""
        if not advanced:
            return f"tl.load({pointers}{mask})"
        with self.before_the_loop():
            self.line(f"{(name := f'p{next(self.serials)}')} = {pointers}")
        self.line(f"{name}_tile = tl.load({name}{mask})")
        self.line(f"{name} += {_sum((f'{x}_row', window.starts[0].step), (f'{x}_col', window.starts[1].step))}")
        return f"{name}_tile"

    def assign(self, stmt):
        self.line(f"{stmt.target} = {self.full(stmt.value, *VARIABLES[stmt.target])}")

    def load(self, stmt):
        self.line(f"{stmt.target} = {self.window(stmt.window)}.to(tl.{VARIABLES[stmt.target][0]})")

    def store(self, stmt):
        y, tensor, starts = f"y{stmt.output}", self.program.outputs[stmt.output], self.corner(stmt)
        if stmt.style in ("descriptor", "block pointer"):
            value = f"{self.full(stmt.value, 'int32', 'ij')}.to(tl.{tensor.dtype}), "
            return self.line(self.whole_block("store", stmt.style, y, self.program.tile, starts, value))
        rows, cols = f"({starts[0]} + i[:, None])", f"({starts[1]} + j[None, :])"
        bounds = [f"({rows} < y0_rows)", f"({cols} < y0_cols)"]
        bounds += [f"({at} >= 0)" for at, shift in zip((rows, cols), tensor.corner, strict=True) if shift < 0]
        verb, place = "atomic_add" if stmt.style == "atomic" else "store", f"{y} + py * {y}_batch + {rows} * {y}_row"
        self.line(f"tl.{verb}({place} + {cols}, {self.expr(stmt.value, 'ij')}, {' & '.join(bounds)})")

    def combine(self, stmt):
        function = "cumsum" if VARIABLES[stmt.target][1] == "ij" else stmt.op
        self.line(f"{stmt.target} = tl.{function}({stmt.source}, {stmt.axis})")

    def dot(self, stmt):
        total, dtype = stmt.target, self.program.inputs[0].dtype.replace("_e4m3fn", "e4nv")
        left = f"{stmt.left}.to(tl.{dtype})" if isinstance(stmt.left, str) else self.operand(stmt.left)
        operands = f"{left}, {self.operand(stmt.right)}{'.T' * stmt.turned}"
        lines = {
            "accumulate": [f"{total} = tl.dot({operands}, {total})"],
            "add": [f"{total} += tl.dot({operands})"],
            "scaled": [f"update = tl.dot({operands})", f"{total} = {total} * r1[:, None] + update"],
            "overwrite": [f"{total} = tl.dot({operands})"],
            "cleared": [f"{total} = tl.dot({operands}, tl.zeros_like({total}))"],
        }
        for line in lines[stmt.form]:
            self.line(line)


class _TileLang(_Writer):
    operators = _COMMON | {
        "min": "T.min({}, {})", "max": "T.max({}, {})", "abs": "T.abs({})", "where": "T.if_then_else({}, {}, {})",
        "turn": "{}[j, i]", "narrow": "T.Cast('int32', T.Cast('int8', {}))", "float": "T.Cast('float32', {})",
        "int": "T.Cast('int32', {})", "unsigned": "T.Cast('int32', T.Cast('uint16', {}))",
        "long": "T.Cast('int32', (T.Cast('int64', {}) * 1000003 + {}) >> 7)",
        "half": "T.Cast('float32', T.Cast('float16', {}) * T.Cast('float16', {}))",
        "double": "T.Cast('float32', T.Cast('float64', {}) + {})",
    }  # fmt: skip

    def module(self):
        self.lines += ["import tegula.tilelang as tilelang", "import tegula.tilelang.language as T", "@T.prim_func"]
        parameters = ", ".join(
            f"{x}: T.StridedTensor({(BATCH, t.rows, t.cols)}, {self.strides[x]}, {t.dtype!r})"
            for x, t in self.tensors.items()
        )
        launch = f"with T.Kernel(*{self.program.grid}, threads={self.program.threads}) as (px, py):"
        with self.under(f"def kernel({parameters}, n: T.int32, zero: T.int32):"), self.under(launch):
            for name, (dtype, axes) in VARIABLES.items():
                self.line(f"{name} = T.alloc_fragment({self.shape(axes)}, {dtype!r})")
                self.line(f"T.fill({name}, 1)")
            self.block(self.program.body)
        with self.under("def launch(inputs, outputs):"):
            self.line(f"inputs = [x[:, {MARGIN}:-{MARGIN}, {MARGIN}:-{MARGIN}] for x in inputs]")
            self.line(f"tilelang.compile(kernel)(*inputs, *outputs, {self.program.n}, 0)")
        return "\n".join([*self.lines, ""])

    def start(self, index):
        # An index that is known to be negative counts from the end, so its sign must be left to run time.
        return super().start(index) + " + zero" * (index.shift < 0 or index.step < 0)

    def leaf(self, name, axes):
        return f"{name}[{', '.join(VARIABLES[name][1])}]" if name in VARIABLES else name

    def each(self, axes, text, shape=None):
        with self.under(f"for {', '.join(axes)} in T.Parallel(*{shape or self.shape(axes)}):"):
            self.line(text)

    @contextmanager
    def loop(self, name, trips, step, stages):
        with self.under(
            f"for {name}_trip in {f'T.Pipelined({trips}, num_stages={stages})' if stages else f'T.serial({trips})'}:"
        ):
            self.line(f"{name} = {name}_trip * {step}")
            yield

    def allocate(self, scope, shape, dtype):
        self.line(f"{(name := f'{scope}{next(self.serials)}')} = T.alloc_{scope}({shape}, {dtype!r})")
        return name

    def fetch(self, window):
        return self.window(window, self.allocate("shared", window.shape, self.program.inputs[window.tensor].dtype))

    def window(self, window, target):
        x, (row, col) = f"x{window.tensor}", map(self.start, window.starts)
        element, tensor = f"{x}[py, {row} + i, {col} + j]", self.tensors[x]
        if window.fill:
            inside = f"({row} + i >= 0) & ({row} + i < {tensor.rows}) & ({col} + j >= 0) & ({col} + j < {tensor.cols})"
            self.each("ij", f"{target}[i, j] = T.if_then_else({inside}, {element}, {window.fill})", window.shape)
        elif window.style == "elements":
            self.each("ij", f"{target}[i, j] = {element}", window.shape)
        else:
            self.line(f"T.copy({x}[py, {row}, {col}], {target})")
        return target

    def assign(self, stmt):
        axes = VARIABLES[stmt.target][1]
        if stmt.value != stmt.target and VARIABLES.get(stmt.value) == VARIABLES[stmt.target]:
            self.line(f"T.copy({stmt.value}, {stmt.target})")
        else:
            self.each(axes, f"{self.leaf(stmt.target, axes)} = {self.expr(stmt.value)}")

    def load(self, stmt):
        if stmt.window.style == "descriptor":
            self.line(f"T.copy({self.fetch(stmt.window)}, {stmt.target})")
        else:
            self.window(stmt.window, stmt.target)

    def store(self, stmt):
        y, (row, col) = f"y{stmt.output}", self.corner(stmt)
        if stmt.style == "atomic":
            self.each("ij", f"T.atomic_add({y}[py, {row} + i, {col} + j], {self.expr(stmt.value)})")
        elif stmt.value in VARIABLES and _axes(stmt.value) == {"i", "j"}:
            source = stmt.value
            if stmt.style == "descriptor":
                source = self.allocate("shared", self.program.tile, self.tensors[y].dtype)
                self.line(f"T.copy({stmt.value}, {source})")
            self.line(f"T.copy({source}, {y}[py, {row}, {col}])")
        else:
            self.each("ij", f"{y}[py, {row} + i, {col} + j] = {self.expr(stmt.value)}")

    def combine(self, stmt):
        function = "cumsum" if VARIABLES[stmt.target][1] == "ij" else f"reduce_{stmt.op}"
        self.line(f"T.{function}({stmt.source}, {stmt.target}, dim={stmt.axis})")

    def dot(self, stmt):
        total, dtype = stmt.target, self.program.inputs[0].dtype
        if isinstance(stmt.left, str):
            self.line(f"T.copy({stmt.left}, {(left := self.allocate('fragment', self.program.tile, dtype))})")
        else:
            left = self.operand(stmt.left)
        right = self.operand(stmt.right)
        if stmt.form == "scaled":
            self.each("ij", f"{total}[i, j] *= r1[i]")
        if stmt.form == "cleared":
            self.line(f"T.clear({total})")
        self.line(
            f"T.gemm({left}, {right}, {total}, transpose_B={stmt.turned}, clear_accum={stmt.form == 'overwrite'})"
        )
