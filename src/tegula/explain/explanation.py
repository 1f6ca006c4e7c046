"""All that is known of one variant of one kernel."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from tegula import compiler, ir
from tegula.assumptions import VERDICTS, Remark, Witness
from tegula.compiler import Translation
from tegula.cuda.slow_ways import slow_ways
from tegula.errors import ToolchainError
from tegula.explain import listings, misses
from tegula.explain.devices import Device
from tegula.explain.guards import Guards, sort_guards
from tegula.explain.listings import Instruction, Line
from tegula.explain.pipeline import Pipeline, read_pipeline
from tegula.explain.wording import counted, size
from tegula.hardware.devices import WARP
from tegula.runtime.arrays import Array
from tegula.runtime.watching import Launch
from tegula.toolchain import nvrtc


class Figure(NamedTuple):
    """A headline number, such as ("registers", "168", "for each thread, with no spills")."""

    name: str
    value: str
    detail: str


@dataclass(eq=False)
class Explanation:
    """A kernel as it was compiled for one launch, and for all others that give its guards the same answers."""

    translation: Translation
    device: Device
    witness: Witness
    arguments: list[str]
    """Those of the first launch."""
    source: dict[str, list[list[Line]]]
    ptx: list[Line] = field(default_factory=list)
    usage: nvrtc.Usage | None = None
    """None for the CPU, and without NVRTC."""
    launches: int = 1

    @property
    def name(self) -> str:
        """The kernel's own."""
        return self.translation.written.name

    def serves(self, witness: Witness) -> bool:
        """Whether another launch would run the same code."""
        return all(witness.satisfies(guard) == answer for guard, answer in self.translation.context.guards.items())

    @property
    def remarks(self) -> list[Remark]:
        """The choices and the missed fast paths, in the order of the source."""
        remarks = (remark for remark in self.translation.context.remarks if remark.code not in VERDICTS)
        return sorted(remarks, key=lambda remark: (remark.loc.file, remark.loc.line))

    @property
    def candidates(self) -> list[Remark]:
        """The schedules that were weighed, each with why it won or lost."""
        return [remark for remark in self.translation.context.remarks if remark.code in VERDICTS]

    @property
    def missed(self) -> list[Remark]:
        """The fast paths that it could not take."""
        return [remark for remark in self.remarks if remark.missed]

    @property
    def guards(self) -> Guards:
        """What the code relies on, in words."""
        return sort_guards(self.translation.context.guards, self.translation.written.grid)

    @cached_property
    def instructions(self) -> list[Instruction]:
        """The PTX instructions that matter most, for each source line."""
        return listings.notable_instructions(self.ptx)

    @cached_property
    def pipeline(self) -> Pipeline | None:
        """The roles of the threads and the order of their steps, on a GPU."""
        return read_pipeline(self.translation) if self.translation.gpu else None

    @property
    def shared(self) -> list[tuple[ir.Buffer, int]]:
        """Each shared buffer with its offset, from the lowest."""
        return sorted(self.translation.planned.shared_offsets.items(), key=lambda item: item[1])

    @property
    def limits(self) -> dict[str, int]:
        """How many of its blocks each resource of a multiprocessor has room for."""
        kernel, gpu = self.translation.lowered, self.translation.gpu
        if gpu is None or self.device.target.kind == "cpu":
            return {}
        return gpu.block_limits(kernel.threads, self.usage.registers if self.usage else 0, kernel.shared_bytes)

    @property
    def figures(self) -> list[Figure]:
        """The launch, and what it takes of the device."""
        written, kernel, gpu = self.translation.written, self.translation.lowered, self.translation.gpu
        asked, grid = self._grid(written), self._grid(kernel)
        shape = " x ".join(map(str, asked))
        if gpu is None or not (limits := self.limits):
            return [Figure("grid", shape, f"tasks, for {counted(self.device.multiprocessors, 'thread')}")]
        resident, warps = min(limits.values()), -(-kernel.threads // WARP)
        room = max(resident * self.device.multiprocessors, 1)
        detail = (
            f"blocks, in {prod(grid) / room:,.1f} waves" if prod(grid) > room else f"blocks, with room for {room:,}"
        )
        if prod(grid) != prod(asked):
            detail = f"tiles, shared among {counted(prod(grid), 'resident block')}"
        extra = kernel.threads - written.threads
        scarce = " and ".join(name for name, blocks in limits.items() if blocks == resident)
        return [
            Figure("grid", shape, detail + f", in clusters of {kernel.cluster}" * (kernel.cluster > 1)),
            Figure("threads", str(kernel.threads), "in a block" + f", {extra} of them the producer's" * bool(extra)),
            self._registers(),
            Figure("shared memory", size(kernel.shared_bytes), f"of {size(gpu.shared_per_block)}"),
            Figure(
                "occupancy",
                counted(resident, "block"),
                f"on a multiprocessor, {resident * warps} of {gpu.threads_per_multiprocessor // WARP} warps;"
                f" limited by {scarce}",
            ),
        ]

    def _grid(self, kernel: ir.Kernel) -> list[int]:
        sizes = [int(ir.value_of(extent, self.witness.values) or 0) for extent in kernel.grid]
        while sizes[1:] and sizes[-1] == 1:
            sizes.pop()
        return sizes

    def _registers(self) -> Figure:
        if self.usage is None:
            return Figure("registers", "unknown", "without NVRTC: pip install 'tegula[cuda]'")
        roles = [role for role in self.pipeline.roles if role.registers] if self.pipeline else []
        traded = ", ".join(f"{role.name} {role.registers}" for role in roles)
        spills = f"{self.usage.spill_bytes} bytes spilled" if self.usage.spill_bytes else "no spills"
        detail = f"at launch, then {traded}" if traded else "for each thread"
        return Figure("registers", str(self.usage.registers), f"{detail}; {spills}")


def explain(launch: Launch, device: Device) -> list[Explanation]:
    """Compile a launch's kernels afresh, since the cache keeps only the results."""
    arguments = [_argument(param, arg) for param, arg in zip(launch.program.params, launch.args, strict=True)]
    grid = {extent for kernel in launch.program.kernels for extent in kernel.grid}
    shown = [text for text, param in zip(arguments, launch.program.params, strict=True) if param not in grid]
    kernels = []
    assembles, options = device.target.kind == "cuda" and _has_nvrtc(), launch.options.in_environment()
    translations = compiler.translate(launch.program, device.target, options, launch.witness, consult_ptxas=assembles)
    for place, translation in enumerate(translations):
        source = listings.excerpts(listings.places(translation.written))
        kernels.append(kernel := Explanation(translation, device, launch.witness, shown, source))
        found = [*misses.unpipelined_loops(translation), *misses.blocking_loads(translation)]
        found += slow_ways(translation.planned, replace(translation.context, guards={})) if translation.gpu else ()
        if assembles:
            kernel.ptx, kernel.usage = listings.assemble(translation)
            if kernel.guards.failed and any(0 < each.global_bytes < misses.WIDEST for each in kernel.instructions):
                hoped, _ = listings.assemble(compiler.translate(launch.program, device.target, options)[place])
                found += misses.narrowed_accesses(
                    kernel.instructions, listings.notable_instructions(hoped), kernel.guards
                )
        for remark in found:
            translation.context.remark(remark.code, remark.text, remark.loc, remark.missed)
    return kernels


def _argument(param: ir.Buffer | ir.Var, value: object) -> str:
    if isinstance(value, Array):
        strides = "" if value.is_contiguous() else f" strides {value.strides}"
        return f"{param.name}: {value.dtype}[{', '.join(map(str, value.shape))}]{strides}"
    if isinstance(param, ir.Buffer):
        return f"{param.name}: {'None' if value is None else f'*{param.dtype}'}"
    return f"{param.name}={value:.6g}" if isinstance(value, float) else f"{param.name}={value}"


def _has_nvrtc() -> bool:
    try:
        nvrtc.version()
    except ToolchainError:
        return False
    return True
