"""Kernels as PyTorch custom ops."""

import functools
from dataclasses import replace

import pytest
import torch

from tegula import ArgumentError
from tegula.runtime import Launcher, torch_op


@pytest.fixture(scope="module")
def scale(programs):
    op = torch_op(
        "tegula_tests::scale", Launcher(programs.scale(allocate=True)), backward=lambda dy, x, k: (op(dy, k), None)
    )
    return op


@pytest.fixture(scope="module")
def scale_into(programs):
    return torch_op("tegula_tests::scale_into", Launcher(programs.scale()))


@pytest.mark.targets("cpu", "cuda")
def test_pytorchs_own_checks_pass(scale, scale_into, device):
    x = torch.arange(10.0, device=device)
    torch.library.opcheck(scale, (x.clone().requires_grad_(), 2.0))
    torch.library.opcheck(scale_into, (x, torch.empty_like(x), 2.0))


@pytest.mark.targets("cpu", "cuda")
def test_one_compiled_graph_serves_every_size_forward_and_backward(scale, device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    function = torch.compile(lambda x: scale(x.sin(), 3.0).sum(), fullgraph=True, dynamic=True, backend=backend)
    for count in (10, 300):
        x = torch.linspace(0, 1, count, device=device, requires_grad=True)
        (total := function(x)).backward()
        torch.testing.assert_close(total, x.sin().sum() * 3)
        torch.testing.assert_close(x.grad, x.cos() * 3)
    assert len(graphs) == 1


def test_a_function_that_builds_a_kernel_for_each_size(programs):
    @functools.cache
    def kernel_for(size):
        return Launcher(programs.scale(offset=float(size)))

    @torch_op("tegula_tests::add_length")
    def add_length(x: torch.Tensor) -> torch.Tensor:
        kernel_for(x.shape[0])(x, y := torch.empty_like(x), 1.0)
        return y

    function = torch.compile(lambda x: add_length(x) * 2, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (3, 5):
        assert function(torch.ones(count)).tolist() == [2.0 * (1 + count)] * count


def test_tracing_checks_the_arguments(scale):
    with torch._subclasses.FakeTensorMode(), pytest.raises(ArgumentError, match="must have dtype float32"):
        scale(torch.empty(4, dtype=torch.int32), 1.0)


def test_a_result_may_not_be_an_argument(programs):
    program = programs.scale()
    with pytest.raises(ValueError, match="returns its own argument `y`"):
        torch_op("tegula_tests::aliased", Launcher(replace(program, results=program.params[1:2])))


def test_backward_sees_a_change_in_place_to_a_tensor_in_a_list():
    @torch_op("tegula_tests::product", backward=lambda grad, xs, scale: ([xs[1] * grad, xs[0] * grad], None))
    def product(xs: list[torch.Tensor], scale: list[int]) -> torch.Tensor:
        return xs[0] * xs[1]

    x, y = (torch.full((1,), value, requires_grad=True) for value in (2.0, 3.0))
    product([x, y], [1]).backward()
    assert (x.grad.item(), y.grad.item()) == (3, 2)
    result = product([x, changed := y * 1], [1])
    changed.add_(100)
    with pytest.raises(RuntimeError, match="inplace"):
        result.backward()
