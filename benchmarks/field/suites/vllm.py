"""vLLM's Triton kernels, at the sizes of the models that it serves."""

from importlib import import_module

import torch

from fieldbench import stubs
from fieldbench.inputs import (
    BF16,
    F16,
    F32,
    FP8,
    I8,
    integers,
    normal,
    permutation,
    starts,
    tensor,
    uniform,
    writing,
    zeros,
)
from fieldbench.stubs import Anything, always
from fieldbench.workload import Library

LAYERS = "vllm.model_executor.layers."
CONTEXTS = [2048 + 31 * i for i in range(64)]


def prepare():
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice

    platform = Anything(
        is_rocm=always(False),
        is_cuda=always(False),  # so that the quantizer takes its Triton kernel, and not its C++ one
        is_cuda_alike=always(True),
        has_device_capability=always(True),
        get_device_capability=always((9, 0)),
        fp8_dtype=always(FP8),
        get_device_name=always("NVIDIA H100 80GB HBM3"),
    )
    known = {
        "vllm.triton_utils": {"tl": tl, "triton": triton, "tldevice": libdevice, "HAS_TRITON": True},
        "vllm.platforms": {"current_platform": platform},
        "vllm.envs": {"VLLM_TUNED_CONFIG_FOLDER": None},
        "vllm.utils.math_utils": {"next_power_of_2": triton.next_power_of_2},
    }
    stubs.install({"vllm", "transformers"}, known)


workload = Library("triton", "triton", "vllm", prepare).workload
recent = Library("triton", "triton", "vllm-recent", prepare).workload


def routing(tokens, experts, top, block):
    """Random choices of experts, sorted and padded into blocks as vLLM does it."""
    chosen = torch.rand(tokens, experts, device="cpu").topk(top).indices.flatten()
    order, owners = [], []
    for expert in range(experts):
        rows = (chosen == expert).nonzero().flatten().tolist()
        rows += [tokens * top] * (-len(rows) % block)
        order += rows
        owners += [expert] * (len(rows) // block)
    room = tokens * top + experts * (block - 1)
    padded = tensor(order + [tokens * top] * (room - len(order)))
    return padded, tensor(owners + [0] * (-(-room // block) - len(owners))), tensor([len(order)])


MIXTRAL = {"experts": 8, "top": 2, "n": 7168, "k": 4096}
QWEN = {"experts": 128, "top": 8, "n": 768, "k": 2048}
DEEPSEEK = {"experts": 256, "top": 8, "n": 128, "k": 7168, "kind": "fp8_w8a8", "block": [128, 128]}


@workload("vllm_moe_bf16_prefill", "Mixtral TP2, 4096 tokens", tokens=4096, **MIXTRAL)
@workload("vllm_moe_bf16_decode", "Mixtral TP2, 32 tokens", tokens=32, **MIXTRAL)
@workload("vllm_moe_bf16_qwen", "Qwen3-30B, 2048 tokens", tokens=2048, **QWEN)
@workload("vllm_moe_fp8_prefill", "Mixtral TP2, 4096 tokens", tokens=4096, kind="fp8_w8a8", **MIXTRAL)
@workload("vllm_moe_fp8_block", "DeepSeek-V3 TP16, 1024 tokens", tokens=1024, **DEEPSEEK)
def moe(tokens, experts, top, n, k, kind=None, block=None):
    import triton.language as tl

    module = import_module(LAYERS + "fused_moe.fused_moe")
    if tuned := module.get_moe_configs(experts, n, kind, *(block or (0, 0))):
        config = tuned[min(tuned, key=lambda size: abs(size - tokens))]
    else:
        config = module.get_default_config(tokens, experts, n, k, top, kind, block)
    routes, weights = routing(tokens, experts, top, config["BLOCK_SIZE_M"]), uniform(tokens, top)
    dtype, formats = FP8 if kind else BF16, (bool(kind), False, False, False, False, block)

    def product(rows, columns, depth, weighted):
        a, b = normal(rows, depth, dtype=dtype), normal(experts, columns, depth, dtype=dtype, scale=1 if kind else 0.02)
        c, scales = zeros(tokens, top, columns), (uniform(1), uniform(experts)) if kind else (None, None)
        if block:
            scales = uniform(rows, depth // 128), uniform(experts, columns // 128, depth // 128)
        rest = None, weights, *routes, weighted, 1 if weighted else top, config, tl.bfloat16, *formats
        return writing(c, lambda: module.invoke_fused_moe_kernel(a, b, c, *scales, *rest))

    up, down = product(tokens, 2 * n, k, False), product(tokens * top, k, n, True)
    return lambda: (up(), down())


def page_table(contexts):
    each = -(-max(contexts) // 16)
    return permutation(each * len(contexts)).view(len(contexts), each)


@workload("vllm_unified_prefill", "4 x 2048 tokens, H32/8 D128", queries=[2048] * 4, contexts=[2048] * 4)
@workload("vllm_unified_decode_long", "8 x 1 token of 16384, H32/8 D128", queries=[1] * 8, contexts=[16384] * 8)
@workload("vllm_unified_decode", "64 x 1 token of 2048 to 4001, H32/8 D128", queries=[1] * 64, contexts=CONTEXTS)
def unified_attention(queries, contexts):
    attend = import_module("vllm.attention.ops.triton_unified_attention").unified_attention
    table = page_table(contexts)
    q, out = normal(sum(queries), 32, 128), zeros(sum(queries), 32, 128)
    k, v = normal(table.numel(), 16, 8, 128), normal(table.numel(), 16, 8, 128)
    lengths = starts(queries), max(queries), tensor(contexts), max(contexts)
    return writing(out, lambda: attend(q, k, v, out, *lengths, 128**-0.5, True, (-1, -1), table, 0, None, None, None))


@workload("vllm_prefix_prefill", "4 x 1024 tokens after 2048, H32/8 D128", queries=[1024] * 4, contexts=[3072] * 4)
@workload("vllm_paged_decode", "64 x 1 token of 2048 to 4001, H32/8 D128", queries=[1] * 64, contexts=CONTEXTS)
def paged_attention(queries, contexts):
    attend = import_module("vllm.attention.ops.chunked_prefill_paged_decode").chunked_prefill_paged_decode
    table, n, one = page_table(contexts), sum(queries), tensor(1.0, F32)
    q, k, v, out = normal(n, 32, 128), normal(n, 8, 128), normal(n, 8, 128), zeros(n, 32, 128)
    cache = normal(table.numel(), 8, 16, 16, 8), normal(table.numel(), 8, 128, 16)
    lengths = starts(queries), tensor(contexts), max(contexts), max(queries)
    return writing(out, lambda: attend(q, k, v, out, "auto", *cache, table, *lengths, one, one))


@workload("vllm_block_fp8_prefill", "M4096 N4096 K7168", m=4096)
@workload("vllm_block_fp8_decode", "M32 N4096 K7168", m=32)
def block_fp8(m):
    matmul = import_module(LAYERS + "quantization.utils.fp8_utils").w8a8_block_fp8_matmul
    operands = normal(m, 7168, dtype=FP8), normal(4096, 7168, dtype=FP8), uniform(m, 56), uniform(32, 56)
    return lambda: matmul(*operands, [128, 128], BF16)


@workload("vllm_scaled_mm_int8", "M4096 N4096 K4096")
def scaled_int8():
    matmul = import_module(LAYERS + "quantization.compressed_tensors.triton_scaled_mm").triton_scaled_mm
    a, b = (integers(-99, 99, 4096, 4096, dtype=I8) for _ in range(2))
    scales = uniform(4096, 1), uniform(4096, 1)
    return lambda: matmul(a, b.T, *scales, BF16)


@workload("vllm_lora_prefill", "4096 tokens, 8 adapters of rank 16", tokens=4096)
@workload("vllm_lora_decode", "64 tokens, 8 adapters of rank 16", tokens=64)
def lora(tokens):
    package = "vllm.lora.ops.triton_ops."
    shrink = import_module(package + "lora_shrink_op")._lora_shrink
    expand = import_module(package + "lora_expand_op")._lora_expand
    meta = import_module(package + "lora_kernel_metadata").LoRAKernelMeta.make(8, tokens, "cuda")
    meta.prepare_tensors(integers(0, 8, tokens))
    x, narrow = normal(tokens, 4096), normal(3, tokens, 16, dtype=F32)
    downs, ups = [normal(8, 1, 16, 4096) for _ in range(3)], [normal(8, 1, n, 16) for n in (4096, 1024, 1024)]

    def step():
        shrunk, expanded = zeros(3, tokens, 16, dtype=F32), zeros(tokens, 6144)
        shrink(x, downs, shrunk, *meta.meta_args(tokens), 0.5)
        expand(narrow, ups, expanded, *meta.meta_args(tokens), 0, True)
        return shrunk, expanded

    return step


@workload("vllm_awq_gemm", "M16 N14336 K4096, groups of 128, split 8", multiply=True)
@workload("vllm_awq_dequant", "N14336 K4096, groups of 128", multiply=False)
def awq(multiply):
    module, x = import_module(LAYERS + "quantization.awq_triton"), normal(16, 4096, dtype=F16)
    scales = normal(32, 14336, dtype=F16, scale=0.01)
    weights = integers(0, 2**31 - 1, 4096, 1792), scales, integers(0, 2**31 - 1, 32, 1792)
    return lambda: module.awq_gemm_triton(x, *weights, 8) if multiply else module.awq_dequantize_triton(*weights)


@workload("vllm_group_quant_fp8", "4096 x 7168, groups of 128")
def group_quant():
    module, x = import_module(LAYERS + "quantization.utils.fp8_utils"), normal(4096, 7168)
    return lambda: module.per_token_group_quant_fp8(x, 128, use_ue8m0=False)


@workload("vllm_token_quant_int8", "8192 x 7168")
def token_quant():
    module, x = import_module(LAYERS + "quantization.utils.int8_utils"), normal(8192, 7168)
    return lambda: module.per_token_quant_int8(x)


@workload("vllm_mrope", "8192 tokens, H28/4 D128")
def mrope():
    rotate = import_module(LAYERS + "rotary_embedding.mrope").triton_mrope
    q, k, cos, sin = normal(8192, 28 * 128), normal(8192, 512), normal(3, 8192, 64), normal(3, 8192, 64)
    return lambda: rotate(q.clone(), k.clone(), cos, sin, [16, 24, 24], 128, 128, False)


@workload("vllm_merge_states", "4096 tokens, H32 D128")
def merge_states():
    merge, out = import_module("vllm.attention.ops.triton_merge_attn_states").merge_attn_states, zeros(4096, 32, 128)
    prefix, suffix = ((normal(4096, 32, 128), normal(32, 4096, dtype=F32)) for _ in range(2))
    return writing(out, lambda: merge(out, *prefix, *suffix))


@recent("vllm_rotary", "B4 T4096 H32 D128")
def rotary():
    rotate = import_module("vllm.vllm_flash_attn.ops.triton.rotary").apply_rotary
    x, cos, sin = normal(4, 4096, 32, 128), normal(4096, 64), normal(4096, 64)
    return lambda: rotate(x, cos, sin)


@recent("vllm_topk_topp", "256 x 128256, k 50, p 0.9")
def topk_topp():
    module = import_module("vllm.v1.sample.ops.topk_topp_triton")
    logits, room = normal(256, 128256, dtype=F32, scale=2), zeros(132, 128256, dtype=F32)
    tables = tensor(module._PERCENTILE_TO_STD_TABLE, F32), tensor(module._NORMAL_CDF_TO_SIGMA_TABLE, F32)
    k, p = tensor([50] * 256), tensor([0.9] * 256, F32)
    sizes = {"BATCH_SIZE": 256, "VOCAB_SIZE": 128256, "MASK_VALUE": float("-inf")}
    switches = {"TOPK_ENABLED": True, "TOPP_ENABLED": True, "SPLIT_COVERS_PONLY": False}

    def step():
        masked = logits.clone()
        module._topk_topp_kernel[(132,)](masked, masked.stride(0), room, *tables, k, p, **sizes, **switches)
        return masked

    return step
