"""PyTorch's "cuda" tensors, served from the CPU."""

from pathlib import Path

import pytest

CASES = str(Path(__file__).with_name("served_cases.py"))


@pytest.mark.targets("cuda", "emulator")
def test_a_gpu_script_sees_what_it_would_on_a_gpu(run_tegula, target):
    done = run_tegula("run", "--target", target, "-m", "pytest", "-q", "-p", "no:cacheprovider", CASES)
    assert done.returncode == 0, done.stdout
    assert done.stderr.count("served from the CPU") == (target == "emulator")


def test_the_target_decides_the_device_and_graphs_are_refused(run_script):
    script = """
        import sys
        assert "torch" not in sys.modules
        import torch
        print(torch.cuda.get_device_capability())
        torch.cuda.CUDAGraph()
    """
    done = run_script(script, "--target", "emulator:sm_80")
    assert done.stdout == "(8, 0)\n"
    assert "RuntimeError: CUDA graphs need a GPU" in done.stderr
