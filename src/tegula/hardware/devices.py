"""What each device can do and how much it has, and the names by which users ask for one."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

WARP = 32
WARPGROUP = 128
SHARED_RESERVED = 1024
"""The shared memory that the driver keeps for each block."""
SCHEDULERS = 4
"""Of a multiprocessor. Each has its own warps, its share of the registers, and a tensor core."""
REGISTER_GRAIN = 8
"""A thread is given registers in multiples of this."""
_SHARED_GRAIN = 128

Feature = Literal[
    "fp8_mma", "mbarriers", "counted_bytes", "tma", "clusters", "stmatrix", "register_trading", "vector_atomics",
    "wgmma",
]  # fmt: skip
FEATURES: dict[Feature, str] = {
    "fp8_mma": "products of 8-bit floats",
    "mbarriers": "barriers in shared memory",
    "counted_bytes": "barriers that count bytes",
    "tma": "copy engine (TMA)",
    "clusters": "clusters",
    "stmatrix": "stmatrix",
    "register_trading": "way to move registers between warps",
    "vector_atomics": "atomics on vectors",
    "wgmma": "warpgroup products",
}
"""The attributes of a `Gpu` that an instruction may need, each as a message names it."""


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """An NVIDIA architecture. Passes ask what it can do, never what it is called."""

    arch: str
    """The name that NVRTC knows it by. `wgmma` and `setmaxnreg` need the suffix `a`."""
    capability: int
    example: str
    """The card that stands for it where none is present."""
    multiprocessors: int
    """Of that card. Generated code takes the count from the launch."""

    shared_per_block: int
    shared_per_multiprocessor: int
    registers_per_multiprocessor: int = 65536
    threads_per_block: int = 1024
    threads_per_multiprocessor: int = 2048
    blocks_per_multiprocessor: int = 32
    blocks_per_cluster: int = 1
    named_barriers: int = 16

    tensor_flops: int
    """Roughly the dense float16 FLOPs of a multiprocessor in a cycle, summed in float32, by `wgmma` or `mma.sync`."""
    fma_flops: int = 256
    """The same for float32 multiply-adds."""

    fp8_mma: bool = False
    mbarriers: bool = True
    counted_bytes: bool = False
    """Whether an mbarrier can await bytes as well as arrivals."""
    tma: bool = False
    multicast: bool = False
    """Whether one TMA load for several blocks of a cluster is as fast as a plain one."""
    stmatrix: bool = False
    register_trading: bool = False
    """`setmaxnreg`."""
    vector_atomics: bool = False
    """One atomic instruction that adds 16 bytes of floats."""
    one_way_fences: bool = False
    """Whether a fence can acquire alone, which unlike a release does not wait for the thread's stores."""
    wgmma: bool = False

    @property
    def clusters(self) -> bool:
        return self.blocks_per_cluster > 1

    @property
    def name(self) -> str:
        """Such as "sm_90", without the suffix that `arch` may have."""
        return f"sm_{self.capability}"

    def has(self, feature: Feature) -> bool:
        return bool(getattr(self, feature))

    def runs_on(self, other: Gpu) -> bool:
        """Whether another architecture is no earlier, and has all of these instructions."""
        return self.capability <= other.capability and all(other.has(each) for each in FEATURES if self.has(each))

    def block_limits(self, threads: int, registers: int, shared_bytes: int) -> dict[str, int]:
        """The blocks that each resource of a multiprocessor has room for. Zero registers stands for not known."""
        warps = -(-threads // WARP)
        limits = {"threads": self.threads_per_multiprocessor // (warps * WARP)}
        if registers:
            per_warp = _rounded(registers, REGISTER_GRAIN) * WARP
            limits["registers"] = self.registers_per_multiprocessor // SCHEDULERS // per_warp * SCHEDULERS // warps
        taken = _rounded(shared_bytes + SHARED_RESERVED, _SHARED_GRAIN)
        limits["shared memory"] = self.shared_per_multiprocessor // taken
        return limits | {"block slots": self.blocks_per_multiprocessor}

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """Occupancy: how many such blocks a multiprocessor holds at once."""
        return min(self.block_limits(threads, registers, shared_bytes).values())

    def registers_for(self, threads: int, blocks: int = 1) -> int:
        """The most that each thread may take if so many blocks are to be resident. It can name only 255."""
        warps = _rounded(-(-threads // WARP) * blocks, SCHEDULERS)
        return self.registers_per_multiprocessor // (warps * WARP) // REGISTER_GRAIN * REGISTER_GRAIN

    def shared_for(self, blocks: int) -> int:
        """The most shared memory that each block may take if so many are to be resident."""
        share = self.shared_per_multiprocessor // blocks // _SHARED_GRAIN * _SHARED_GRAIN
        return min(share - SHARED_RESERVED, self.shared_per_block)


def _rounded(number: int, grain: int) -> int:
    return -(-number // grain) * grain


SM_80 = Gpu(
    arch="sm_80",
    capability=80,
    example="A100",
    multiprocessors=108,
    shared_per_block=163 << 10,
    shared_per_multiprocessor=164 << 10,
    tensor_flops=2048,
    fma_flops=128,
)
SM_86 = Gpu(
    arch="sm_86",
    capability=86,
    example="RTX 3090",
    multiprocessors=82,
    shared_per_block=99 << 10,
    shared_per_multiprocessor=100 << 10,
    threads_per_multiprocessor=1536,
    blocks_per_multiprocessor=16,
    tensor_flops=512,
)
SM_87 = replace(
    SM_86,
    arch="sm_87",
    capability=87,
    example="Jetson AGX Orin",
    multiprocessors=16,
    shared_per_block=163 << 10,
    shared_per_multiprocessor=164 << 10,
    tensor_flops=2048,
)
SM_89 = replace(
    SM_86,
    arch="sm_89",
    capability=89,
    example="RTX 4090",
    multiprocessors=128,
    blocks_per_multiprocessor=24,
    fp8_mma=True,
)
SM_90 = Gpu(
    arch="sm_90a",
    capability=90,
    example="H100 SXM",
    multiprocessors=132,
    shared_per_block=227 << 10,
    shared_per_multiprocessor=228 << 10,
    blocks_per_cluster=16,
    tensor_flops=4096,
    fp8_mma=True,
    counted_bytes=True,
    tma=True,
    multicast=True,
    stmatrix=True,
    register_trading=True,
    vector_atomics=True,
    one_way_fences=True,
    wgmma=True,
)
# Of Blackwell's products only `mma.sync` is used, and its rate on the large chips is a guess.
SM_100 = replace(
    SM_90, arch="sm_100a", capability=100, example="B200", multiprocessors=148, tensor_flops=2048, wgmma=False
)
SM_103 = replace(SM_100, arch="sm_103a", capability=103, example="B300")
SM_110 = replace(
    SM_100,
    arch="sm_110a",
    capability=110,
    example="Jetson AGX Thor",
    multiprocessors=20,
    threads_per_multiprocessor=1536,
    blocks_per_multiprocessor=24,
    blocks_per_cluster=8,
)
SM_120 = replace(
    SM_110,
    arch="sm_120a",
    capability=120,
    example="RTX 5090",
    multiprocessors=170,
    shared_per_block=99 << 10,
    shared_per_multiprocessor=100 << 10,
    tensor_flops=512,
    multicast=False,
)
SM_121 = replace(SM_120, arch="sm_121a", capability=121, example="DGX Spark", multiprocessors=48)
GPUS = {gpu.capability: gpu for gpu in (SM_80, SM_86, SM_87, SM_89, SM_90, SM_100, SM_103, SM_110, SM_120, SM_121)}
DEFAULT_GPU = SM_90
"""What a target that names no architecture means, where no device is there to ask."""
MISENCODED_MAPS = frozenset({100, 101, 103, 110, 120, 121})
"""The capabilities for which drivers set a bit in tensor maps that can make the copy engine fault."""


def gpu_for(capability: int, shared_per_block: int) -> Gpu | None:
    """A device's architecture. One that is not known gets what PTX carries forward from the latest before it."""
    if capability in GPUS or capability < min(GPUS):
        return GPUS.get(capability)
    return replace(
        GPUS[max(known for known in GPUS if known < capability)],
        arch=f"sm_{capability}",
        shared_per_block=shared_per_block,
        shared_per_multiprocessor=shared_per_block + SHARED_RESERVED,
        multicast=False,
        register_trading=False,
        wgmma=False,
    )


@dataclass(frozen=True)
class Cpu:
    """The host processor, as far as generated code depends on it."""

    vector_bytes: int
    vector_registers: int
    features: tuple[str, ...] = ()


Kind = Literal["cuda", "emulator", "cpu"]
_KINDS: dict[str, Kind] = {"cuda": "cuda", "emulator": "emulator", "cpu": "cpu"}


def capability_of(arch: str) -> int | None:
    """The number in a name such as "sm_90a", whether or not Tegula knows the architecture."""
    found = re.fullmatch(r"sm_([0-9]{2,4})[af]?", arch)
    return int(found[1]) if found else None


@dataclass(frozen=True)
class Target:
    """Where a kernel runs."""

    kind: Kind
    gpu: Gpu | None = None
    """The architecture to generate code for. None leaves it open: the device's own, or else `DEFAULT_GPU`."""

    def __str__(self) -> str:
        return f"{self.kind}:{self.gpu.arch}" if self.gpu else self.kind

    @property
    def model(self) -> Gpu:
        """The architecture, where no device is there to ask. Thread-level code on a CPU is emulated as this too."""
        return self.gpu or DEFAULT_GPU

    @staticmethod
    def parse(name: str) -> Target:
        """Read a name such as "cpu", "cuda" or "emulator:sm_80". An architecture's `a` or `f` changes nothing."""
        kind, _, arch = name.partition(":")
        gpu = GPUS.get(capability_of(arch) or 0)
        if kind not in _KINDS or (arch and (kind == "cpu" or gpu is None)):
            choices = ", ".join(gpu.name for gpu in GPUS.values())
            raise ValueError(f"{name!r} is not a target: use cpu, cuda[:ARCH] or emulator[:ARCH], with ARCH {choices}")
        return Target(_KINDS[kind], gpu)
