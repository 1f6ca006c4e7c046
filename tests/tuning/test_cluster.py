"""Sweeps on a real local Ray of two workers."""

import ctypes
import os

import numpy as np
import pytest

from tegula import ir
from tegula.runtime import Launcher, Options, locate
from tegula.tuning import Trial, TuningWarning, autotune, parcel


def counter():
    """`out[0] = src[0] ** 2 + 1`, so many times over; with a negative count, for ever."""
    src, out = (ir.tensor(name, ir.UINT32, [ir.UNBOUNDED]) for name in ("src", "out"))
    count, builder = ir.Var("count"), ir.Builder()
    left = builder.allocate("left", ir.INT64)
    builder.store(left.at(), count)
    with builder.while_(~ir.equal(left[()], 0)):
        with builder.parallel([]):
            builder.store(out.at(0), src[0] * src[0] + 1)
        builder.store(left.at(), left[()] - 1)
    ids = tuple(ir.index_var(name, 1) for name in "xyz")
    kernel = ir.Kernel("count", (ir.ONE,) * 3, ids, 32, ir.index_var("thread", 32), builder.finish())
    return Launcher(ir.Program("count", (src, out, count), (kernel,)), Options(peel=False), "cpu")


def test_a_parcel_keeps_the_program_and_the_tensors_overlap_and_alignment():
    memory, launcher = np.arange(16, dtype=np.uint32), counter()
    packed, blocks = parcel.Packer(lambda data: data).pack(Trial(launcher, [memory[3:], memory[1:9:2], 1]))
    trial = parcel.unpack(packed, blocks, "cpu", locate(memory))
    assert ir.program_text(trial.launcher.program, lines=True) == ir.program_text(launcher.program, lines=True)
    assert trial.launcher.options == launcher.options
    src, out, _ = trial.args
    assert (src.address - out.address, src.address % 256) == (8, memory[3:].ctypes.data % 256)
    trial.launcher(*trial.args)
    assert list((ctypes.c_uint32 * 3).from_address(out.address)) == [10, 2, 3]


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # one machine, on loopback
        ray = pytest.importorskip("ray")
        from ray.cluster_utils import Cluster

        # Ray's dashboard process asks cloud metadata addresses where it runs, even with usage reporting off.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20}
        cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
        try:
            cluster.add_node(**node)
            ray.init(cluster.address, _node_ip_address="127.0.0.1")
            cluster.wait_for_nodes()
            patch.setenv("TEGULA_RAY", cluster.address)
            yield ray
        finally:
            ray.shutdown()
            cluster.shutdown()


def sweep(counts):
    x, launcher = np.ones(1, np.uint32), counter()
    configs = [{"count": count} for count in counts]

    def build(config):
        return Trial(launcher, [x, x, config["count"]])

    tuned = autotune("count", configs, build, source="", key=0, place=locate(x), warmup=1, rep=1, persist=False)
    assert x[0] == 1
    return tuned


def test_a_worker_that_hangs_costs_one_trial(ray, monkeypatch):
    monkeypatch.setenv("TEGULA_RAY_TIMEOUT", "10")
    with pytest.warns(TuningWarning, match="count=-1: TimeoutError"):
        tuned = sweep([-1, 3_000_000, 1, 6_000_000])
    assert tuned.config == {"count": 1}
    assert [outcome.problem is None for outcome in tuned.outcomes] == [False, True, True, True]


def test_a_trial_that_kills_its_workers_fails_alone(ray):
    class Fatal:
        """A count that ends the process which reads it."""

        def __reduce__(self):
            return os._exit, (1,)

    with pytest.warns(TuningWarning, match="the worker died"):
        tuned = sweep([Fatal(), 3_000_000, 1])
    assert tuned.config == {"count": 1}
    assert [outcome.problem is None for outcome in tuned.outcomes] == [False, True, True]


def test_a_worker_that_is_lost_costs_no_config(ray, tmp_path):
    class Unlucky:
        """A count of 1, whose first reader dies."""

        def __reduce__(self):
            mark = str(tmp_path / "died")
            return eval, (f"(os := __import__('os')).path.exists({mark!r}) and 1 or os.mkdir({mark!r}) or os._exit(1)",)

        def __index__(self):
            return 1

    assert [outcome.problem for outcome in sweep([3_000_000, Unlucky()]).outcomes] == [None, None]
    assert (tmp_path / "died").exists()


def test_a_trial_with_a_bare_address_stays_here():
    x, launcher = np.ones(1, np.uint32), counter()
    assert parcel.can_travel(Trial(launcher, [x, x, 1]))
    assert not parcel.can_travel(Trial(launcher, [x.ctypes.data, x, 1]))
