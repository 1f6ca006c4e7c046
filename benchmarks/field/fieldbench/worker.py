"""One workload under one compiler, in a process of its own."""

import faulthandler
import json
import os
import random
import sys
import traceback

import torch

from fieldbench import candidates, generated, inputs, outputs, stubs, timing
from fieldbench.compiling import Stopwatch
from fieldbench.configs import Chooser
from fieldbench.workload import Checked


class Job:
    """`side` is "tegula" or "peer"."""

    def __init__(self, workload, side, options):
        self.workload, self.side, self.options = workload, side, options
        self.record_path = options.scratch / f"{workload.name}.{side}.json"
        self._cache = options.scratch / "cache" / workload.name / side
        self._lock = options.scratch / "gpu.lock"
        if options.compile_only:
            self._folder = options.out / workload.name
        else:
            self._folder = options.scratch / "code" / workload.name / side
        self._recorder, self._chooser, self._stopwatch = generated.Recorder(self._folder), Chooser(), Stopwatch()

    def run(self):
        """Do the work, and write the record."""
        os.setpgid(0, 0)
        self._folder.mkdir(parents=True, exist_ok=True)
        with open(self._folder / "log.txt", "w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        faulthandler.enable()
        record = {"rounds": []}
        try:
            self._enter()
            if self.options.compile_only:
                self._compile()
            else:
                self._measure(record)
        except BaseException as error:
            traceback.print_exc()
            record["failure"] = f"{type(error).__name__}: {error}"[:2000]
        if self.side == "peer":
            generated.keep_peers(self._cache, self._folder)
        else:
            record["kernels"] = self._recorder.kernels
        record["compile_seconds"] = self._stopwatch.seconds
        self.record_path.write_text(json.dumps(record))
        sys.stdout.flush()
        os._exit(0)

    def _enter(self):
        """Make `triton` and `tilelang` mean this side's compiler, with an empty cache, and set the library up."""
        library, scratch = self.workload.library, self.options.scratch
        sys.argv, sys.dont_write_bytecode = sys.argv[:1], False
        for compiler in ("TEGULA", "TRITON", "TILELANG"):
            os.environ[f"{compiler}_CACHE_DIR"] = str(self._cache)
        if self.side == "tegula":
            from tegula import dropin

            os.environ["TEGULA_TARGET"] = f"emulator:{self._shown_arch()}" if self.options.compile_only else "cuda"
            dropin.activate()
            if self.options.compile_only:
                generated.imitate(self.options.card)
        elif library.language == "tilelang":
            sys.path.insert(0, str(scratch / "peer"))
        stubs.use(scratch / "libraries" / library.folder)
        library.prepare()
        if library.language == "triton":
            self._chooser.install()
        self._stopwatch.install(library.language)

    def _shown_arch(self):
        """What the library takes the GPU for. An sm_89 gets its kernels that need no `wgmma`."""
        from tegula.hardware.devices import capability_of

        newest = self.workload.library.newest
        return "sm_89" if newest and capability_of(self.options.arch) > newest else self.options.arch

    def _build(self):
        random.seed(0)
        torch.manual_seed(0)
        self._chooser.aim = self.workload.aims[0]
        built = self.workload.build()
        return built if isinstance(built, Checked) else Checked(built, None)

    def _rounds(self):
        """One round for each aim, or just one if no kernel has configs to choose from."""
        for number, aim in enumerate(self.workload.aims[: 1 if self.options.candidates else None]):
            if number == 0 or self._chooser.had_choice:
                self._chooser.aim, self._recorder.round = aim, number
                yield number

    def _compile(self):
        inputs.leave_blank()
        with self._recorder.explaining(self.options.arch), self._stopwatch.running():
            step, _ = self._build()
            for _ in self._rounds():
                step()

    def _measure(self, record):
        record["machine"] = _machine()
        if self.side == "tegula":
            self._recorder.install()
        with self._stopwatch.running():
            step, expected = self._build()
        for number in self._rounds():
            with self._stopwatch.running():
                result = step()
            with timing.watchdog():
                torch.cuda.synchronize()
            checks = self._check(number, expected() if expected and self.side == "peer" else result)
            del result
            record["rounds"].append({**checks, "times": timing.measure(step, self._lock)})
        if self.options.candidates and self.side == "tegula":
            record["candidates"], record["repeated"] = [], self._fingerprints(step())
            for kernels in candidates.each_candidate(self._folder):
                self._recorder.round += 1
                fingerprints, times = self._fingerprints(step()), timing.measure(step, self._lock)
                record["candidates"].append({"kernels": kernels, "fingerprints": fingerprints, "times": times})

    def _fingerprints(self, result):
        with timing.alone(self._lock):
            return [outputs.fingerprint(tensor) for tensor in outputs.flatten(result)]

    def _check(self, number, result):
        if not (tensors := outputs.flatten(result)):
            raise RuntimeError("the step gave no tensor")
        path = self.options.scratch / f"{self.workload.name}.{number}.pt"
        theirs = outputs.exchange(path, tensors) if self.options.peer else None
        with timing.alone(self._lock):
            checks = {"fingerprints": [outputs.fingerprint(tensor) for tensor in tensors]}
            if theirs is not None:
                checks["error"] = outputs.exact_error(
                    *((tensors, theirs) if self.side == "peer" else (theirs, tensors))
                )
        return checks


def _machine():
    """The card, and a digest of its seeded random numbers, on which the fingerprints depend."""
    torch.manual_seed(0)
    numbers = torch.randn(1 << 22, device="cuda")
    outputs.exact_error([numbers], [numbers])  # these two load PyTorch's kernels now, and not under the lock
    digest = " ".join(f"{total:.3f}" for total in outputs.fingerprint(numbers)[2:4])
    return {"card": torch.cuda.get_device_name(), "random": digest}
