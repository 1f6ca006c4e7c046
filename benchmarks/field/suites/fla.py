"""flash-linear-attention's Triton kernels. Most workloads run forward and backward, through a dozen kernels."""

import os
from functools import partial
from importlib import import_module

from fieldbench.configs import Aim
from fieldbench.inputs import BF16, F32, block_picks, log_gate, normal, starts, training, uniform
from fieldbench.workload import Library

SHAPE = 2, 4096, 16, 128
TRAINING = "forward and backward, B2 T4096 H16 D128"


def prepare():
    os.environ.update(FLA_DISABLE_BACKEND_DISPATCH="1", FLA_CACHE_RESULTS="0")


workload = Library("triton", "triton", "fla-core", prepare, slow=True).workload


def qkv(shape):
    return normal(*shape), normal(*shape), normal(*shape)


def delta_inputs(shape):
    return *qkv(shape), log_gate(*shape[:3]), uniform(*shape[:3], dtype=BF16)


@workload("fla_kda", TRAINING)
def kda():
    attend = partial(import_module("fla.ops.kda").chunk_kda, use_qk_l2norm_in_kernel=True)
    return training(attend, *qkv(SHAPE), log_gate(*SHAPE), uniform(*SHAPE[:3], dtype=BF16))


@workload("fla_gated_delta", TRAINING)
def gated_delta():
    attend = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    return training(partial(attend, use_qk_l2norm_in_kernel=True), *delta_inputs(SHAPE))


@workload("fla_gated_delta_varlen", "8 sequences of 8192 tokens in all, H32 D128")
def gated_delta_varlen():
    attend = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    attend = partial(attend, output_final_state=True, use_qk_l2norm_in_kernel=True)
    x, state = delta_inputs((1, 8192, 32, 128)), normal(8, 32, 128, 128, dtype=F32)
    bounds = starts([1000, 517, 2048, 33, 1500, 999, 1095, 1000]).long()
    return lambda: attend(*x, initial_state=state, cu_seqlens=bounds)


@workload("fla_gla", TRAINING, function="chunk_gla", size=SHAPE)
@workload(
    "fla_recurrent_gla",
    "forward and backward, B4 T1024 H16 D128",
    function="fused_recurrent_gla",
    size=(4, 1024, 16, 128),
)
def gla(function, size):
    return training(getattr(import_module("fla.ops.gla"), function), *qkv(size), log_gate(*size, dtype=BF16))


@workload("fla_nsa", "forward and backward, T8192 H64/4 D128, 16 blocks of 64", aims=[Aim(64, 4, 3), Aim(64, 2, 2)])
def nsa():
    attend = import_module("fla.ops.nsa").parallel_nsa
    attend = partial(attend, block_indices=block_picks(8192, 4), block_counts=16, block_size=64)
    return training(attend, normal(1, 8192, 64, 128), normal(1, 8192, 4, 128), normal(1, 8192, 4, 128))


@workload("fla_simple_gla", TRAINING)
def simple_gla():
    return training(import_module("fla.ops.simple_gla").chunk_simple_gla, *qkv(SHAPE))


@workload("fla_attn", TRAINING)
def attention():
    return training(import_module("fla.ops.attn").parallel_attn, *qkv(SHAPE))


@workload("fla_recurrent_gdn_decode", "B128 T1 H32 D128", size=(128, 1, 32, 128))
@workload("fla_recurrent_gdn", "B4 T1024 H16 D128", size=(4, 1024, 16, 128))
def recurrent_gated_delta(size):
    attend = import_module("fla.ops.gated_delta_rule").fused_recurrent_gated_delta_rule
    attend = partial(attend, output_final_state=True, use_qk_l2norm_in_kernel=True)
    (q, k, v, g, beta), state = delta_inputs(size), normal(size[0], size[2], 128, 128, dtype=F32)
    return lambda: attend(q, k, v, g=g, beta=beta, initial_state=state)


@workload("fla_conv1d", "forward and backward, B2 T4096 D4096 W4")
def conv1d():
    convolve = partial(import_module("fla.modules.causal_conv1d").causal_conv1d, activation="silu")
    return training(convolve, normal(2, 4096, 4096), normal(4096, 4))
