"""From a function and the kinds of its arguments to a program."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from tegula import ir
from tegula.environment import is_portable
from tegula.errors import CompileError
from tegula.frontend.function import Source
from tegula.frontend.mistakes import is_debugging, reported
from tegula.frontend.probes import BreakpointFound, Probes
from tegula.frontend.watch import Watch
from tegula.hardware.devices import WARP
from tegula.passes.limits import check_stages
from tegula.runtime.memo import objects_in
from tegula.triton import knobs
from tegula.triton.dialect import TRITON_1, Dialect
from tegula.triton.errors import as_triton_error
from tegula.triton.frontend.parameters import Kind, Parameters, key_of
from tegula.triton.frontend.pointers import with_plain_indices
from tegula.triton.frontend.statements import frame_class
from tegula.triton.frontend.trace import Trace


@dataclass(frozen=True)
class LaunchOptions:
    """The keywords of a launch that are no parameters of the kernel."""

    num_warps: int = 4
    num_stages: int = 3
    maxnreg: int | None = None
    enable_fp_fusion: bool = True
    enable_reflect_ftz: bool = True
    launch_cooperative_grid: bool = False
    debug: bool | None = None
    ptx_options: str = ""
    """Flags for ptxas. `--fmad` and `--maxrregcount` count, and no other can change a result."""

    # Hints that cannot change a result, and that the compiler has no use for.
    num_ctas: int = 1
    launch_pdl: bool = False
    sanitize_overflow: bool = True
    clc: bool = False
    sched4reg: bool = False
    min_shared_mem: int | None = None

    def settled(self) -> LaunchOptions:
        """These options, with what the flags for ptxas and the knobs say of them."""
        flags = dict(re.findall(r"-(fmad|maxrregcount)[= ]+(\w+)", self.ptx_options))
        fuses = self.enable_fp_fusion and flags.get("fmad") != "false" and not knobs.language.force_disable_fp_fusion
        return replace(self, enable_fp_fusion=fuses, maxnreg=self.maxnreg or int(flags.get("maxrregcount", 0)) or None)


@dataclass(frozen=True)
class Traced:
    """A kernel in IR. The program's first three parameters are the grid."""

    program: ir.Program
    sources: tuple[str, ...]
    """For each of the others, Python source for its value, where the launch's n-th argument is `a{n}`."""
    is_fresh: Watch


def trace_kernel(
    source: Source,
    kinds: Mapping[str, Kind],
    options: LaunchOptions,
    dialect: Dialect,
    unspecialized: Collection[str],
    label: Callable[[], str],
    is_repeat: bool,
    is_probed: bool = False,
) -> Traced:
    """Build the program for one specialization. A mistake in the kernel is a `CompilationError` at its line.

    The program has the function's name. Its kernel, which profilers show, has the one that `label` gives.
    """
    warps, stages, flushes = options.num_warps, options.num_stages, options.enable_reflect_ftz
    trace = Trace(source.loc, dialect, num_warps=warps, num_stages=stages, debug=bool(options.debug), flushes=flushes)
    trace.probes = Probes(trace) if is_probed else None
    parameters, arguments, opaque = Parameters(), {}, set()
    try:
        if not (isinstance(options.num_warps, int) and 1 <= options.num_warps <= 32):
            raise CompileError(f"num_warps must be from 1 to 32, not {options.num_warps!r}")
        if is_portable() and dialect is TRITON_1:
            raise CompileError("--portable knows the rules of Triton 3.6 and later, and not those of 1.x")
        if is_portable() and options.num_warps & options.num_warps - 1:
            raise CompileError(f"not portable: Triton refuses num_warps={options.num_warps}, which is no power of two")
        check_stages(options.num_stages, source.loc)
        title = re.sub(r"\W", "_", label())
        with trace.active(), trace.recorder.active(objects_in(tuple(map(key_of, kinds.values())))):
            _ = knobs.language.default_fp_fusion, knobs.language.force_disable_fp_fusion  # they chose the options
            for place, (name, kind) in enumerate(kinds.items()):
                known = len(parameters.params)
                arguments[name] = parameters.declare(name, kind, f"a{place}")
                if name in unspecialized:
                    opaque |= {var for param in parameters.params[known:] for var in param.vars}
            frame_class()(source, arguments, is_kernel=True).call()
    except BreakpointFound:
        return trace_kernel(source, kinds, options, dialect, unspecialized, label, is_repeat, is_probed=True)
    except Exception as error:
        mistake = reported(error, source.loc, trace.loc)
        if not isinstance(mistake, CompileError) or is_debugging():
            raise
        raise as_triton_error(mistake) from mistake.__cause__
    body = with_plain_indices(trace.finish(), trace.memory) if trace.views_memory else trace.finish()
    body = body[:-1] if body and isinstance(body[-1], ir.Return) else body
    (x, y, z), (first, second, third) = trace.grid, trace.block_ids
    name, threads = source.function.__name__, WARP * options.num_warps
    thread, cooperative = ir.index_var("thread", threads), options.launch_cooperative_grid
    kernel = ir.Kernel(
        title, (x, y, z), (first, second, third), threads, thread, body, cooperative=cooperative, loc=source.loc
    )
    params = (*trace.grid, *parameters.params)
    program = ir.Program(name, params, (kernel,), unspecialized=frozenset(opaque), skip_empty=True, loc=source.loc)
    return Traced(program, tuple(parameters.sources), trace.recorder.finish(is_repeat))
