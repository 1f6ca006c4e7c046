"""The hardware intrinsics of `hardware/operations.py`, each with its PTX.

A call becomes a function whose name spells its compile-time parameters. What is one instruction is generated here;
the rest is in `support/intrinsics.h`. The emulator defines the same functions as `tg_model_<name>`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tegula import ir
from tegula.codegen import memory, ptx
from tegula.codegen.syntax import tag
from tegula.errors import CompileError

_BITS = {"f32": 32, "s32": 32, "tf32": 32, "f16": 16, "bf16": 16, "s8": 8, "u8": 8, "e4m3": 8, "e5m2": 8}
_SWIZZLE_MODES = {0: 0, 128: 1, 64: 2, 32: 3}


@dataclass(frozen=True)
class Variant:
    """An intrinsic with its compile-time parameters fixed."""

    function: str
    definition: str | None
    """For NVRTC; None where `support/intrinsics.h` has it."""
    constants: tuple[int | str, ...]
    """What the emulator's model takes before the call's own arguments."""


@dataclass(frozen=True)
class _Form:
    """What a rule says of a variant. Without an instruction, the header defines it."""

    suffix: str = ""
    instruction: str | None = None
    signature: str = ""
    touches_memory: bool = True
    constants: tuple[int | str, ...] | None = None
    """The call's parameters, unless given."""
    expands_to: str | None = None
    """For a variant that only passes constants on to a function in the header."""
    instead: tuple[str, str] | None = None
    """A condition for the preprocessor, and the instruction that takes the place of the usual one where it holds."""


_Rule = Callable[..., _Form]
"""Takes the call, and then its parameters."""
INTRINSICS: dict[str, _Rule] = {}


def variant(call: ir.Call) -> Variant:
    """The function that a call becomes."""
    form = INTRINSICS[call.operation.name](call, *call.params)
    function = "_".join(filter(None, ["tg", call.name, form.suffix]))
    definition = form.expands_to and f"#define {function}(...) {form.expands_to}"
    if form.instruction is not None:
        definition = ptx.wrapper(function, form.instruction, form.signature, form.touches_memory)
    if form.instead:
        condition, other = form.instead
        definition = f"#if {condition}\n{ptx.wrapper(function, other, form.signature)}\n#else\n{definition}\n#endif"
    return Variant(function, definition, call.params if form.constants is None else form.constants)


def _rule(rule: _Rule) -> _Rule:
    INTRINSICS[rule.__name__.lstrip("_")] = rule
    return rule


def _plain(name: str, instruction: str | None = None, signature: str = "") -> None:
    """An intrinsic whose parameters, if it has any, stand for `@` in the instruction."""

    def rule(call: ir.Call, *params: int | str) -> _Form:
        suffix = "_".join(map(str, params))
        return _Form(suffix, instruction and instruction.replace("@", suffix), signature)

    INTRINSICS[name] = rule


def _pointer(call: ir.Call, position: int = 0) -> ir.Address:
    if not isinstance(address := call.args[position], ir.Address):
        raise CompileError(f"argument {position + 1} of `{call.name}` must point into a buffer", call.loc)
    return address


def _require(call: ir.Call, what: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if value not in allowed:
        choices = ", ".join(map(str, allowed))
        raise CompileError(f"`{call.name}` cannot take {value} as {what}", call.loc, f"use one of {choices}")


# Barriers, clocks and warps.

for _name in ("sync_threads", "sync_threads_and", "sync_threads_or", "sync_threads_count", "sync_warp", "grid_sync"):
    _plain(_name)
for _name in ("shuffle", "vote", "ballot", "match_any", "active_mask", "elect"):
    _plain(_name)
_plain("grid_dependency_wait")
_plain("grid_dependency_launch")
_plain("cluster_sync", "barrier.cluster.arrive; barrier.cluster.wait;")
_plain("cluster_arrive", "barrier.cluster.arrive;")
_plain("cluster_wait", "barrier.cluster.wait;")
_plain("cluster_rank", "mov.u32 $rank, %cluster_ctarank;", "=int rank")
_plain("clock", "mov.u64 $cycles, %clock64;", "=i64 cycles")
_plain("global_timer", "mov.u64 $nanoseconds, %globaltimer;", "=u64 nanoseconds")
_plain("nanosleep", "nanosleep.u32 $nanoseconds;", "u32 nanoseconds")
_plain("dp4a")
_plain("byte_permute")
_plain("and_xor")
_plain("widen_e4m3")


@_rule
def _barrier_arrive(call: ir.Call, apart: str = "") -> _Form:
    """With `apart`, a warp's lanes need not arrive together."""
    return _Form(apart, f"{'barrier' if apart else 'bar'}.arrive $id, $count;", "u32 id, u32 count", constants=())


@_rule
def _barrier_sync(call: ir.Call, apart: str = "") -> _Form:
    return _Form(apart, f"{'barrier' if apart else 'bar'}.sync $id, $count;", "u32 id, u32 count", constants=())


@_rule
def _reduce_lanes(call: ir.Call, op: str, kind: str) -> _Form:
    _require(call, "its operator", op, ("add", "min", "max", "and", "or", "xor"))
    instruction = f"redux.sync.{op}.{kind if op in ('add', 'min', 'max') else 'b32'} $total, $value, $lanes;"
    word = "int" if kind == "s32" else "u32"
    return _Form(f"{op}_{kind}", instruction, f"={word} total, u32 lanes, {word} value", touches_memory=False)


@_rule
def _memory_fence(call: ir.Call, reach: str, order: str = "sc") -> _Form:
    form = _Form(f"{order}_{reach}", f"fence.{order}.{reach};", constants=(reach,))
    before_one_way = "__CUDA_ARCH__ < 900 || __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1208"
    return replace(form, instead=(before_one_way, f"fence.acq_rel.{reach};")) if order == "acquire" else form


@_rule
def _set_max_registers(call: ir.Call, count: int, increase: int) -> _Form:
    if count % 8 or not 24 <= count <= 256:
        raise CompileError(f"a thread cannot have {count} registers", call.loc, "use a multiple of 8 from 24 to 256")
    direction = "inc" if increase else "dec"
    instruction = f"setmaxnreg.{direction}.sync.aligned.u32 {count};"
    return _Form(f"{direction}_{count}", instruction, instead=("defined(TG_PORTABLE)", ""))


# Wide accesses.

_plain("zero")
_plain("prefetch", "prefetch.global.L2 [$address];", "u64 address")


def _global_access(opcode: str, qualifiers: str, size: int, dtype: ir.DType) -> tuple[str, str]:
    """The instruction and the signature of a load or a store, in words that split no element."""
    bits = min(8 * size, max(dtype.bits, 32))
    count = 8 * size // bits
    instruction = f"{opcode}.{qualifiers}{f'.v{count}' * (count > 1)}.b{bits}"
    if opcode == "ld":
        return f"{instruction} {{$to}}, [$from];", f"=u{bits}[{count}] to, global from"
    return f"{instruction} [$to], {{$from}};", f"global to, u{bits}[{count}] from"


@_rule
def _move(call: ir.Call, size: int) -> _Form:
    to, source = (isinstance(place, ir.Address) and place.buffer.scope is ir.Scope.LOCAL for place in call.args)
    if to != source and size >= 8 and isinstance(far := call.args[int(to)], ir.Address):
        dtype, opcode = far.buffer.dtype, "ld" if to else "st"
        # In C a store is now and then cut into words, whatever is said of its alignment, and a double always is.
        if far.buffer.scope is ir.Scope.GLOBAL and (source or dtype.bits == 64):
            suffix = f"{size}_{'from' if to else 'to'}_global{'_b64' * (dtype.bits == 64)}"
            return _Form(suffix, *_global_access(opcode, "global", size, dtype))
    return _Form(f"{size}" if to and source else f"{size}_in" if to else f"{size}_out")


def _hinted(size: int, access: ir.Access, opcode: str) -> _Form:
    hint, dtype = memory.qualifier(access), access.buffer.dtype
    constants = size, int(hint in ("volatile", "cv"))
    suffix = f"{size}_{hint or 'plain'}"
    if size == 1 or hint is None:
        return _Form(suffix, constants=constants)
    qualifiers = "volatile.global" if hint == "volatile" else f"global.{'L1::' * ('_' in hint)}{hint}"
    suffix += "_b64" * (dtype.bits == 64)
    return _Form(suffix, *_global_access(opcode, qualifiers, size, dtype), True, constants)


@_rule
def _load_global(call: ir.Call, size: int, *hints: str) -> _Form:
    source = _pointer(call, 1)
    return _hinted(size, ir.Load(source.buffer, source.args, hints), "ld")


@_rule
def _store_global(call: ir.Call, size: int, *hints: str) -> _Form:
    target = _pointer(call)
    return _hinted(size, ir.Address(target.buffer, target.args, hints), "st")


@_rule
def _convert_pair(call: ir.Call) -> _Form:
    kind = tag(_pointer(call).buffer.dtype)
    _require(call, "its type", kind, ("f16", "bf16", "e4m3", "e5m2"))
    return _Form(kind, constants=(kind,))


@_rule
def _reduce_add(call: ir.Call, count: int) -> _Form:
    kind = tag(_pointer(call).buffer.dtype)
    _require(call, "its type", kind, ("f32", "f16", "bf16"))
    _require(call, "its count", count, (2, 4) if kind == "f32" else (2, 4, 8))
    return _Form(f"{kind}_x{count}", constants=(kind, count))


# Asynchronous copies by threads.

_plain("cp_async_commit", "cp.async.commit_group;")
_plain("cp_async_wait", "cp.async.wait_group @;")


@_rule
def _cp_async(call: ir.Call, size: int) -> _Form:
    _require(call, "its size", size, (4, 8, 16))
    copy = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B [$to], [$from], {size}, skip;"
    instruction = f"{{.reg .pred skip; setp.eq.u32 skip, $valid, 0; {copy}}}"
    return _Form(str(size), instruction, "shared to, global from, bool valid")


@_rule
def _cp_async_arrive(call: ir.Call, noinc: int) -> _Form:
    instruction = f"cp.async.mbarrier.arrive{'.noinc' * noinc}.shared.b64 [$barrier];"
    return _Form("noinc" * noinc, instruction, "shared barrier")


# Warp-level matrices.

_plain("to_tf32")


@_rule
def _ldmatrix(call: ir.Call, count: int, transposed: int) -> _Form:
    instruction = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 {{$to}}, [$row];"
    return _Form(f"x{count}{'_trans' * transposed}", instruction, f"=u32[{count}] to, shared row")


@_rule
def _stmatrix(call: ir.Call, count: int, transposed: int) -> _Form:
    instruction = f"stmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 [$row], {{$from}};"
    return _Form(f"x{count}{'_trans' * transposed}", instruction, f"shared row, u32[{count}] from")


def _accumulators(name: str, kind: str, count: int) -> str:
    return f"+{'float' if kind == 'f32' else 'u32'}[{count * _BITS[kind] // 32}] {name}"


@_rule
def _mma(call: ir.Call, shape: str, c: str, a: str, b: str, saturates: int = 0) -> _Form:
    depths = {f"m16n8k{bits // _BITS[a]}": bits // 128 for bits in (128, 256)}
    _require(call, f"the shape for {a}", shape, tuple(depths))
    words = depths[shape]
    kinds = ".".join([*["satfinite"] * saturates, c, a, b])
    instruction = f"mma.sync.aligned.{shape}.row.col.{kinds}.{c} {{$c}}, {{$a}}, {{$b}}, {{$c}};"
    signature = f"{_accumulators('c', c, 4)}, u32[{2 * words}] a, u32[{words}] b"
    return _Form(f"{shape}_{kinds.replace('.', '_')}", instruction, signature, False, (words, c, a, b, saturates))


# Barriers in shared memory, and the copy engine.

_plain("mbarrier_init", "mbarrier.init.shared.b64 [$barrier], $count;", "shared barrier, u32 count")
_plain("fence_barrier_init")
_plain("mbarrier_arrive", "mbarrier.arrive.shared.b64 _, [$barrier];", "shared barrier")
_plain(
    "mbarrier_arrive_remote",
    "{.reg .b32 far; mapa.shared::cluster.u32 far, $barrier, $block; mbarrier.arrive.shared::cluster.b64 _, [far];}",
    "shared barrier, u32 block",
)
_plain("mbarrier_expect", "mbarrier.expect_tx.shared.b64 [$barrier], $bytes;", "shared barrier, u32 bytes")
_plain(
    "mbarrier_arrive_expect", "mbarrier.arrive.expect_tx.shared.b64 _, [$barrier], $bytes;", "shared barrier, u32 bytes"
)
_plain("mbarrier_wait")
_plain("fence_proxy_async")
_plain("fence_proxy_async_global")
_plain("tma_store_commit", "cp.async.bulk.commit_group;")
_plain("tma_prefetch", "prefetch.tensormap [$map];", "map map")


def _tensor_copy(call: ir.Call, signature: str, instruction: str, opcode: str = "cp") -> _Form:
    """`instruction` follows the opcode and the rank, and has `@` where the tensor's box goes."""
    rank = len(call.args) - len(signature.split(","))
    _require(call, "its count of coordinates", rank, (1, 2, 3, 4, 5))
    axes = [f"c{axis}" for axis in range(rank)]
    box = f"[$map, {{{', '.join(f'${axis}' for axis in axes)}}}]"
    signature += "".join(f", int {axis}" for axis in axes)
    text = f"{opcode}.async.bulk.tensor.{rank}d.{instruction.replace('@', box)};"
    return _Form(f"{rank}d", text, signature, constants=(rank,))


_TO_SHARED = "shared::cluster.global.mbarrier::complete_tx::bytes"


@_rule
def _tma_load(call: ir.Call) -> _Form:
    form = _tensor_copy(call, "shared to, map map, shared barrier", f"{_TO_SHARED} [$to], @, [$barrier]")
    # On sm_120 a load that may go to another block is a call into the driver. Hopper's first compilers know no other.
    own = str(form.instruction).replace("shared::cluster", "shared::cta")
    return replace(form, instead=("__CUDA_ARCH__ >= 1000", own))


@_rule
def _tma_load_multicast(call: ir.Call) -> _Form:
    instruction = f"{_TO_SHARED}.multicast::cluster [$to], @, [$barrier], $blocks"
    return _tensor_copy(call, "shared to, map map, shared barrier, u16 blocks", instruction)


@_rule
def _tma_store(call: ir.Call) -> _Form:
    return _tensor_copy(call, "map map, shared from", "global.shared::cta.bulk_group @, [$from]")


@_rule
def _tma_add(call: ir.Call) -> _Form:
    """The elements' type is the tensor map's."""
    return _tensor_copy(call, "map map, shared from", "global.shared::cta.add.bulk_group @, [$from]", "cp.reduce")


@_rule
def _tma_store_wait(call: ir.Call, pending: int, read_only: int) -> _Form:
    return _Form(f"{'read_' * read_only}{pending}", f"cp.async.bulk.wait_group{'.read' * read_only} {pending};")


# Warpgroup-level matrices.

_plain("wgmma_fence", "wgmma.fence.sync.aligned;")
_plain("wgmma_commit", "wgmma.commit_group.sync.aligned;")
_plain("wgmma_wait", "wgmma.wait_group.sync.aligned @;")


@_rule
def _wgmma_descriptor(call: ir.Call, leading: int, stride: int, swizzle: int) -> _Form:
    _require(call, "its swizzle", swizzle, tuple(_SWIZZLE_MODES))
    fields = leading >> 4 << 16 | stride >> 4 << 32 | _SWIZZLE_MODES[swizzle] << 62
    return _Form(f"{leading}_{stride}_sw{swizzle}", expands_to=f"tg_describe_matrix(__VA_ARGS__, {fields:#018x}ull)")


def _wgmma(call: ir.Call, columns: int, types: tuple[str, str, str], a: str, transposed: tuple[int, ...]) -> _Form:
    bits = _BITS[types[1]]
    if bits != 16 and any(transposed):
        raise CompileError(f"a warpgroup product cannot transpose operands of type {types[1]}", call.loc)
    shape = f"m64n{columns}k{256 // bits}"
    options = () if types[0] == "s32" else (1, 1, *transposed) if bits == 16 else (1, 1)
    operands = ", ".join(["{$d}", "{$a}" if "[" in a else "$a", "$b", "keep", *map(str, options)])
    product = f"wgmma.mma_async.sync.aligned.{shape}.{'.'.join(types)} {operands};"
    suffix = "_".join([shape, *types, "".join("nt"[flag] for flag in transposed)])
    signature = f"{_accumulators('d', types[0], columns // 2)}, {a} a, u64 b, bool accumulate"
    return _Form(suffix, f"{{.reg .pred keep; setp.ne.u32 keep, $accumulate, 0; {product}}}", signature, False)


@_rule
def _wgmma_ss(call: ir.Call, columns: int, d: str, a: str, b: str, transposed_a: int, transposed_b: int) -> _Form:
    return _wgmma(call, columns, (d, a, b), "u64", (transposed_a, transposed_b))


@_rule
def _wgmma_rs(call: ir.Call, columns: int, d: str, a: str, b: str, transposed_b: int) -> _Form:
    return _wgmma(call, columns, (d, a, b), "u32[4]", (transposed_b,))


@_rule
def _pin(call: ir.Call, count: int) -> _Form:
    # With another constraint than the product's own, the registers would be copied, and the products serialized.
    kind = "float" if _pointer(call).buffer.dtype is ir.FLOAT32 else "u32"
    return _Form(f"{kind}_x{count}", "", f"+{kind}[{count}] r")
