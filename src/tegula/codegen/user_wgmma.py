"""TileLang's templates `tl::wgmma_ss` and `tl::wgmma_rs`, for users' C++.

An instruction's text must be a literal, so each width and each type is a case of its own. Only the types that the C++
names get any.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import product

_PTX_TYPES = {
    "kFloat32": "f32",
    "kInt32": "s32",
    "kFloat16": "f16",
    "kBFloat16": "bf16",
    "kTensorFloat32": "tf32",
    "kFloat8_e4m3": "e4m3",
    "kFloat8_e5m2": "e5m2",
    "kInt8": "s8",
    "kUInt8": "u8",
}
_KINDS = [
    (["kFloat32", "kFloat16"], ["kFloat16"], 16),
    (["kFloat32"], ["kBFloat16"], 16),
    (["kFloat32"], ["kTensorFloat32"], 8),
    (["kFloat32", "kFloat16"], ["kFloat8_e4m3", "kFloat8_e5m2"], 32),
    (["kInt32"], ["kInt8", "kUInt8"], 32),
]
"""The accumulators' types, the operands' types, and K."""
_WIDTHS = range(8, 257, 8)
_FUNCTION = """\
namespace tl {{
template <DataType A, DataType B, DataType C, int M, int N, int K, bool transposed_a, bool transposed_b,
          int sign_a = 1, int sign_b = 1>
TG_FN void {name}({a}, u64 b, u32* d, bool accumulate) {{
  static_assert(M == 64 && N % 8 == 0 && 8 <= N && N <= 256, "wgmma has no such shape");
  static_assert(K == 16 || !(transposed_a || transposed_b), "only 16-bit operands can be transposed");
{cases}
  static_assert(M != 64, "wgmma does not take these types, or not with this K");
}}
}}"""


def definitions(mentioned: Collection[str]) -> str:
    """What C++ that has these identifiers needs."""
    functions = [_function(name, mentioned) for name in ("wgmma_ss", "wgmma_rs") if name in mentioned]
    return "\n".join([*_register_lists(), *functions]) if functions else ""


def _register_lists() -> Iterator[str]:
    yield '#define TG_WORDS_2 "%0, %1"\n#define TG_OPERANDS_2(K, T) K(((T*)d)[0]), K(((T*)d)[1])'
    for last in range(2, 128, 2):
        yield f'#define TG_WORDS_{last + 2} TG_WORDS_{last} ", %{last}, %{last + 1}"'
        more = f"K(((T*)d)[{last}]), K(((T*)d)[{last + 1}])"
        yield f"#define TG_OPERANDS_{last + 2}(K, T) TG_OPERANDS_{last}(K, T), {more}"


def _function(name: str, mentioned: Collection[str]) -> str:
    in_registers, cases = name == "wgmma_rs", []
    for totals, operands, depth in _KINDS:
        for types in product(totals, operands, operands):
            if all(each in mentioned for each in types):
                test = " && ".join(f"{side} == DataType::{each}" for side, each in zip("CAB", types, strict=True))
                widths = (_case(width, depth, [_PTX_TYPES[each] for each in types], in_registers) for width in _WIDTHS)
                cases += [f"  if constexpr ({test} && K == {depth}) {{", *widths, "  } else"]
    return _FUNCTION.format(name=name, a="const u32* a" if in_registers else "u64 a", cases="\n".join(cases))


def _case(width: int, depth: int, types: list[str], in_registers: bool) -> str:
    words = width // (4 if types[0] == "f16" else 2)
    left = [f'"r"(a[{word}])' for word in range(4)] if in_registers else ['"l"(a)']
    constants = [] if types[0] == "s32" else ["sign_a", "sign_b"]
    constants += ["transposed_a", "transposed_b"][in_registers:] if depth == 16 else []
    inputs = [*left, '"l"(b)', '"r"((u32)accumulate)', *(f'"n"((int){each})' for each in constants)]
    places = [f"%{words + number}" for number in range(len(inputs))]
    a, (b, keep, *options) = ", ".join(places[: len(left)]), places[len(left) :]
    operands = ", ".join([f'{{" TG_WORDS_{words} "}}', f"{{{a}}}" if in_registers else a, b, "keep", *options])
    opcode = f"wgmma.mma_async.sync.aligned.m64n{width}k{depth}.{'.'.join(types)}"
    text = f"{{.reg .pred keep; setp.ne.u32 keep, {keep}, 0; {opcode} {operands};}}"
    outputs = f"TG_OPERANDS_{words}(" + ('"+f", float)' if types[0] == "f32" else '"+r", u32)')
    return f'    if constexpr (N == {width}) asm volatile("{text}" : {outputs} : {", ".join(inputs)});'
