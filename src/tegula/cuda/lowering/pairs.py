"""Make two neighbouring 16-bit floats from packed integers or 8-bit floats at once, in the two halves of a register.

A small integer needs no conversion: it goes into the fraction of a power of two, which is then taken away. One mask
does that for both halves, and ptxas makes one instruction of the two halves' float arithmetic.
"""

from __future__ import annotations

from dataclasses import dataclass

from tegula import ir
from tegula.ir.simplify import simplify

_WHOLE_NUMBERS = {ir.FLOAT16: 1024, ir.BFLOAT16: 128}
"""The power of two from which on a type's last bit is worth one."""
_POWER_BITS = {ir.FLOAT16: 0x6400, ir.BFLOAT16: 0x4300}
_BYTE_FLOATS = (ir.FLOAT8_E4M3FN, ir.FLOAT8_E5M2)
_BOTH = 0x10001
_LARGEST_HALF = 0xFFFF
_Pair = tuple[ir.Expr, ir.Expr]


def unpacks(value: ir.Expr, var: ir.Var | None = None) -> bool:
    """Whether it widens packed numbers from memory to 16-bit floats, which differ along `var` if that is given."""
    return any(_is_unpacking(node) and (var is None or var in node.vars) for node in ir.nodes(value))


def _is_unpacking(node: ir.Expr) -> bool:
    if not isinstance(node, ir.Apply) or node.dtype not in _WHOLE_NUMBERS or node.op not in ("cast", "bitcast"):
        return False
    (operand,) = node.args
    if operand.dtype in _BYTE_FLOATS:
        return isinstance(operand, ir.Load)
    if not operand.dtype.is_integer or not operand.reads_memory or operand.dtype.bits < 8:
        return False
    if node.op == "bitcast":
        return isinstance(operand, ir.Apply)
    return _is_small(operand.range, node.dtype) or operand.dtype.bits == 8


def _is_small(known: ir.Range, dtype: ir.DType) -> bool:
    limit = _WHOLE_NUMBERS[dtype]
    return known.high - known.low < limit and -limit < known.low < limit


def stored_in_pairs(store: ir.Store, var: ir.Var) -> ir.Block:
    """A store's work for an even value of a variable and for the next."""
    pair, b = ir.index_var(var.name, var.range.high // 2 + 1), ir.Builder(store.loc)
    points = [{var: 2 * pair + side} for side in range(2)]
    low, high = (simplify(ir.substitute(store.value, point)) for point in points)
    values = [b.let("half", value) for value in _Halves(b).floats(low, high)]
    for point, value in zip(points, values, strict=True):
        b.store(store.target.moved(store.target.buffer, (ir.substitute(i, point) for i in store.target.args)), value)
    return ir.substitute_in(b.finish(), {pair: var // 2})


@dataclass(frozen=True)
class _Field:
    """Some bits of `source`, from bit `start` on."""

    source: ir.Expr
    start: ir.Expr


def _field(value: ir.Expr, width: int) -> _Field:
    """Where the low bits of a value come from."""
    start: ir.Expr = ir.ZERO
    while True:
        top = start.range.high + width
        match value:
            case ir.Apply("cast", (a,)) if a.dtype.is_integer and top <= a.dtype.bits:
                value = a
            case ir.Apply("and", (a, ir.Const(mask))) if ~mask % (1 << top) >> start.range.low == 0:
                value = a
            case ir.Apply("floormod", (a, ir.Const(base))) if base > 0 and base % (1 << top) == 0:
                value = a
            case ir.Apply("shr", (a, count)) if count.range.within(0, a.dtype.bits - top):
                value, start = a, simplify(start + ir.cast(count, ir.INT32))
            case ir.Apply("floordiv", (a, ir.Const(n))) if _is_power(n) and n.bit_length() - 1 + top <= a.dtype.bits:
                value, start = a, simplify(start + (n.bit_length() - 1))
            case ir.Apply("mul", (a, ir.Const(n))) if _is_power(n) and n.bit_length() - 1 <= start.range.low:
                value, start = a, simplify(start - (n.bit_length() - 1))
            case _:
                return _Field(value, start)


def _is_power(number: int) -> bool:
    return number > 0 and number.bit_count() == 1


def _word(value: ir.Expr | int) -> ir.Expr:
    return ir.cast(value, ir.UINT32)


def _joined(low: ir.Expr, high: ir.Expr) -> ir.Expr:
    """Two bytes side by side. If one load brought them, the C compiler sees that they already are."""
    first, second = (ir.cast(ir.bitcast(byte, ir.UINT8), ir.UINT16) for byte in (low, high))
    return _word(first | second << 8)


class _Halves:
    """Takes the values of two trips, which have much the same form."""

    def __init__(self, b: ir.Builder) -> None:
        self.b = b
        self._floats: dict[_Pair, _Pair] = {}
        self._words: dict[_Pair, ir.Expr] = {}

    def floats(self, low: ir.Expr, high: ir.Expr) -> _Pair:
        """The same two values, with their conversions shared."""
        if (low, high) not in self._floats:
            self._floats[low, high] = self._converted(low, high)
        return self._floats[low, high]

    def _converted(self, low: ir.Expr, high: ir.Expr) -> _Pair:
        if not (isinstance(low, ir.Apply) and isinstance(high, ir.Apply)) or low is high or not low.dtype.is_float:
            return low, high
        if (low.op, low.dtype) != (high.op, high.dtype) or low.op == "select":  # an arm may read only if it is chosen
            return low, high
        if _is_unpacking(low) and _is_unpacking(high):
            if low.args[0].dtype.is_float:
                return self._widened(low.args[0], high.args[0], low.dtype)
            if low.op == "bitcast":
                return self._apart(self.word(low.args[0], high.args[0]), low.dtype)
            return self._numbers(low.args[0], high.args[0], 0, low.dtype) or (low, high)
        match low, high:
            case ir.Apply("add" | "sub" as op, (a, ir.Const(n))), ir.Apply(_, (c, ir.Const(m))) if n == m:
                casts = all(isinstance(x, ir.Apply) and x.op == "cast" and _is_unpacking(x) for x in (a, c))
                if casts and a.args[0].dtype.is_integer and float(n).is_integer():
                    shifted = self._numbers(a.args[0], c.args[0], int(n if op == "add" else -n), low.dtype)
                    if shifted:
                        return shifted
        pairs = [self.floats(a, c) for a, c in zip(low.args, high.args, strict=True)]
        return low.with_args(tuple(a for a, _ in pairs)), high.with_args(tuple(c for _, c in pairs))

    def _numbers(self, low: ir.Expr, high: ir.Expr, addend: int, dtype: ir.DType) -> _Pair | None:
        """Two integers plus a number as floats, if all of that is exact."""
        least, most = min(low.range.low, high.range.low), max(low.range.high, high.range.high)
        whole = _WHOLE_NUMBERS[dtype]
        if not all(_is_small(ir.Range(least + n, most + n), dtype) for n in (0, addend)):
            are_bytes = low.dtype is high.dtype and low.dtype.bits == 8
            return self._bytes(low, high, dtype) if are_bytes and not addend else None
        match low, high:
            case ir.Apply("sub", (a, b)), ir.Apply("sub", (c, d)) if not addend and b.reads_memory:
                exact = all(x.range.within(0, min(whole - 1, x.dtype.limits[1])) for x in (a, b, c, d))
                if exact and low.dtype.is_signed and high.dtype.is_signed:
                    (a, c), (b, d) = (self._biased(self.word(*pair), dtype) for pair in ((a, c), (b, d)))
                    return a - b, c - d
        if low.dtype.bits == high.dtype.bits == 8 and least == -128:
            word = self._bits(low, high, 8) ^ 0x80 * _BOTH
        else:
            least = 0 if least >= 0 and most < whole and addend > -whole else least
            low, high = (simplify(ir.cast(side, ir.INT32) - least) if least else side for side in (low, high))
            if found := self._from_one_byte(low, high, least + addend, dtype):
                return found
            word = self.word(low, high)
        first, second = self._biased(word, dtype)
        return first - (whole - least - addend), second - (whole - least - addend)

    def _widened(self, low: ir.Expr, high: ir.Expr, dtype: ir.DType) -> _Pair:
        """Two 8-bit floats, of which `float8_e5m2` is the upper byte of a float16."""
        both = _joined(low, high)
        if low.dtype is ir.FLOAT8_E5M2:
            halves = self._apart(self._permuted(both, _word(0), 0x1404), ir.FLOAT16)
        else:
            halves = self._apart(self.b.call_for(ir.UINT32, "widen_e4m3", both), ir.FLOAT16)
        if dtype is ir.FLOAT16:
            return halves
        rounded = self.b.allocate("halves", dtype, (2,))
        self.b.call("convert_pair", rounded.at(0), *(ir.cast(half, ir.FLOAT32) for half in halves))
        return rounded[0], rounded[1]

    def _bytes(self, low: ir.Expr, high: ir.Expr, dtype: ir.DType) -> _Pair:
        """Only seven bits fit a bfloat16's fraction. The eighth lands in its exponent, and turns 128 into 256."""
        word = self._bits(low, high, 8)
        (a, c), (b, d) = (self._biased(word & _word(mask * _BOTH), dtype) for mask in (0x7F, 0x80))
        return (a - b, c - d) if low.dtype.is_signed else (a + (b - 256), c + (d - 256))

    def _from_one_byte(self, low: ir.Expr, high: ir.Expr, addend: int, dtype: ir.DType) -> _Pair | None:
        """Two fields of a word's byte stay where they are, in two copies of it. The upper takes a smaller power."""
        width, whole = max(low.range.high, high.range.high, 1).bit_length(), _WHOLE_NUMBERS[dtype]
        first, second = _field(low, width), _field(high, width)
        gap, reach, _ = simplify(second.start - first.start).range
        if first.source is not second.source or first.source.dtype.bits != 32 or first.start.range.multiple % 8:
            return None
        if gap != reach or not 0 < gap <= 8 - width or 1 << gap + width > whole or abs(addend) >= whole >> gap:
            return None
        copies = self._permuted(_word(first.source), _word(0), 0x4040 + first.start // 8 * 0x101)
        mask, powers = ((1 << width) - 1) * (1 + (1 << 16 + gap)), _POWER_BITS[dtype] * _BOTH - (gap * whole << 16)
        a, b = self._apart(self.b.call_for(ir.UINT32, "and_xor", copies, _word(mask), _word(powers)), dtype)
        return a - (whole - addend), b - ((whole >> gap) - addend)

    def _biased(self, word: ir.Expr, dtype: ir.DType) -> _Pair:
        """The numbers in a word's halves, each plus the power of two."""
        power = _word(_POWER_BITS[dtype] * _BOTH)
        if isinstance(word, ir.Apply) and word.op == "and":
            return self._apart(self.b.call_for(ir.UINT32, "and_xor", *word.args, power), dtype)
        return self._apart(word ^ power, dtype)

    def _apart(self, word: ir.Expr, dtype: ir.DType) -> _Pair:
        words, halves = self.b.allocate("both", ir.UINT32, (1,)), self.b.allocate("halves", dtype, (2,))
        self.b.store(words.at(0), word)
        self.b.call("move", halves.at(0), words.at(0), params=(4,))
        return halves[0], halves[1]

    def word(self, low: ir.Expr, high: ir.Expr) -> ir.Expr:
        """The low 16 bits of two integers, side by side."""
        if (low, high) not in self._words:
            self._words[low, high] = self._packed(low, high)
        return self._words[low, high]

    def _packed(self, low: ir.Expr, high: ir.Expr) -> ir.Expr:
        if low is high:
            return (_word(low) & _LARGEST_HALF) * _BOTH
        if not (low.range.within(0, _LARGEST_HALF) and high.range.within(0, _LARGEST_HALF)):
            return self._bits(low, high, 16)
        if (word := self._lanewise(low, high)) is not None:
            return word
        return self._bits(low, high, max(low.range.high, high.range.high, 1).bit_length())

    def _lanewise(self, low: ir.Expr, high: ir.Expr) -> ir.Expr | None:
        """One operation on both halves, if nothing crosses from one to the other."""
        if not (isinstance(low, ir.Apply) and isinstance(high, ir.Apply)) or low.op != high.op:
            return None
        operands = (*low.args, *high.args)
        if not all(x.dtype.is_integer and x.range.within(0, _LARGEST_HALF) for x in operands) or len(operands) != 4:
            return None
        (a, b), (c, d), largest = low.args, high.args, min(_LARGEST_HALF, low.dtype.limits[1], high.dtype.limits[1])
        first, second = max(a.range.high, c.range.high), max(b.range.high, d.range.high)
        number = int(b.value) if isinstance(b, ir.Const) and b is d else None
        match low.op:
            case "and" if number is not None and _is_power(number + 1) and first > number * 16:
                return None  # it cuts a field out of packed data
            case "and" | "or" | "xor":
                return ir.apply(low.op, self.word(a, c), self.word(b, d))
            case "add" if first + second <= largest:
                return self.word(a, c) + self.word(b, d)
            case "mul" if number is not None and first * number <= largest:
                return self.word(a, c) * number
            case "shr" if number is not None and number < 16 and type(a) is type(c):
                return self.word(a, c) >> number & (_LARGEST_HALF >> number) * _BOTH
        return None

    def _bits(self, low: ir.Expr, high: ir.Expr, width: int) -> ir.Expr:
        """The low `width` bits of two integers, in the two halves."""
        first, second, mask = _field(low, width), _field(high, width), ((1 << width) - 1) * _BOTH
        if width == 8 and low is not high and all(isinstance(x, ir.Load) and x.dtype.bits == 8 for x in (low, high)):
            return self._permuted(_joined(low, high), _word(0), 0x4140)
        gap = simplify(second.start - first.start)
        if first.source is second.source and isinstance(gap, ir.Const):
            apart = int(gap.value)
            if apart == 16:
                return _shifted(first) & mask
            if apart >= 0 and 2 * apart + width <= 16:
                return self._low_bits(first, apart + width) * (1 + (1 << 16 - apart)) & mask
        start = first.start.range.low
        if first.start is second.start and isinstance(first.start, ir.Const) and start % 16 + width <= 16:
            a, b = (_shifted(_Field(side.source, ir.Const(start // 32 * 32))) for side in (first, second))
            return self._permuted(a, b, 0x7632 if start % 32 >= 16 else 0x5410) >> start % 16 & mask
        return self._permuted(_shifted(first), _shifted(second), 0x5410) & mask

    def _low_bits(self, field: _Field, width: int) -> ir.Expr:
        if width == 8 and field.source.dtype.bits == 32 and field.start.range.multiple % 8 == 0:
            return self._permuted(_word(field.source), _word(0), 0x4440 + field.start // 8)
        return _shifted(field) & (1 << width) - 1

    def _permuted(self, a: ir.Expr, b: ir.Expr, selector: ir.Expr | int) -> ir.Expr:
        return self.b.call_for(ir.UINT32, "byte_permute", a, b, _word(selector))


def _shifted(field: _Field) -> ir.Expr:
    wide = ir.cast(field.source, ir.UINT64 if field.source.dtype.bits == 64 else ir.UINT32)
    return _word(wide >> ir.cast(field.start, wide.dtype))
