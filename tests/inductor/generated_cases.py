"""The kernels that Inductor writes."""

import inspect
import os

import pytest
import torch
import torch._inductor.config as config
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close

HAS_GPU = os.environ["TEGULA_TARGET"].startswith("cuda")


def random(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


def with_gradients(function, *inputs):
    out = function(*inputs)
    weights = torch.linspace(-1, 1, out.numel(), device=out.device).view(out.shape)
    return out, *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], weights.to(out.dtype))


def test_forward_and_backward_for_any_number_of_rows(launches):
    def block(x, weight, table, index):
        return F.layer_norm(F.gelu(x @ weight) + table[index], (48,)).softmax(-1).cumsum(1)

    compiled = torch.compile(block, fullgraph=True)
    weight, table = random(32, 48, requires_grad=True), random(10, 48, requires_grad=True)
    for rows in (16, 33, 64):
        x, index = random(rows, 32, requires_grad=True), torch.randint(10, (rows,), device="cuda")
        torch._dynamo.mark_dynamic(x, 0)
        torch._dynamo.mark_dynamic(index, 0)
        with torch._dynamo.config.patch(error_on_recompile=True):
            found = with_gradients(compiled, x, weight, table, index)
        assert_close(found, with_gradients(block, x, weight, table, index), atol=1e-4, rtol=1e-4)
    assert any(name.startswith(("triton_per", "triton_red")) for name in launches)


def test_an_input_that_is_changed_in_place_under_reduce_overhead(launches):
    def step(state, x):
        state.mul_(0.5).add_(x)
        return state.sum(1).sqrt()

    compiled, ours, theirs = torch.compile(step, mode="reduce-overhead"), *torch.ones(2, 8, 100, device="cuda")
    torch._dynamo.mark_static_address(ours)
    for _ in range(4):
        x = random(8, 100).abs()
        assert_close(compiled(ours, x), step(theirs, x))
    assert_close(ours, theirs)
    manager = HAS_GPU and torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    assert launches and (not HAS_GPU or any(manager.roots.values()))


def test_the_template_of_a_product_with_an_epilogue(launches):
    dtype = torch.bfloat16 if HAS_GPU else torch.float32
    x, weight = random(200, 64, dtype=dtype), random(256, 64, dtype=dtype)
    settings = {"max_autotune_gemm_backends": "TRITON", "coordinate_descent_tuning": False}
    with config.patch(settings | ({} if HAS_GPU else {"test_configs.max_mm_configs": 2})), torch.no_grad():
        found = torch.compile(lambda: F.linear(x, weight).relu(), options={"max_autotune": True})()
    assert_close(found, F.linear(x, weight).relu(), atol=1e-4, rtol=1e-2 if HAS_GPU else 1e-4)
    assert any(name.startswith("triton_tem") for name in launches)


@pytest.fixture
def flex_template(monkeypatch):
    """PyTorch sends FlexAttention on a CPU to C++. Without that test, it writes the kernels that a GPU gets."""
    from torch._inductor.kernel.flex import flex_attention as lowering

    if not HAS_GPU:
        monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
        for function in (inspect.unwrap(lowering.flex_attention), flex._apply_kernel_options):
            constants = tuple("no device" if value == "cpu" else value for value in function.__code__.co_consts)
            monkeypatch.setattr(function, "__code__", function.__code__.replace(co_consts=constants))


def test_flex_attention_with_a_block_mask(launches, flex_template):
    length, dtype = 300, torch.bfloat16 if HAS_GPU else torch.float32
    documents = torch.arange(length, device="cuda") // 260

    def visible(batch, head, query, key):
        return (query >= key) & (documents[query] == documents[key])

    blocks = flex.create_block_mask(visible, None, None, length, length, device="cuda")
    mask = flex.create_mask(visible, None, None, length, length, device="cuda")
    inputs = [random(1, 2, length, 64, dtype=dtype, requires_grad=True) for _ in range(3)]
    found = with_gradients(torch.compile(lambda *qkv: flex.flex_attention(*qkv, block_mask=blocks)), *inputs)
    expected = with_gradients(lambda *qkv: F.scaled_dot_product_attention(*qkv, attn_mask=mask), *inputs)
    tolerance = 3e-2 if HAS_GPU else 1e-3
    assert_close(found, expected, atol=tolerance, rtol=tolerance)
    assert sum(name.startswith("triton_tem") for name in set(launches)) >= 2


def test_a_compiled_optimizer(launches):
    ours = [random(5, 7, requires_grad=True), random(300, requires_grad=True)]
    theirs = [p.detach().clone().requires_grad_() for p in ours]
    for p, q in zip(ours, theirs, strict=True):
        p.grad = q.grad = torch.randn_like(p)
    torch.compile(torch.optim.Adam(ours, foreach=True).step)()
    torch.optim.Adam(theirs).step()
    assert_close(ours, theirs)
    assert launches


def test_a_graph_break_is_an_error_with_fullgraph():
    def broken(x):
        print(end="")
        return x + 1

    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(broken, fullgraph=True, backend="eager")(random(3))


def test_compiled_code_sees_the_devices_that_eager_code_does():
    def moves(x, host):
        with torch.autocast(x.device.type, torch.bfloat16):
            product = x @ torch.ones(3, 3, device=x.device)
        seen = x.is_cuda, host.is_cuda, (x + 1).device.type, x.cpu().is_cuda, torch.cuda.is_available()
        return seen, (product, x.cpu(), host.cuda(), host + 1, host.to(x), torch.arange(3, device="cuda"))

    compiled, host = torch.compile(moves, fullgraph=True, backend="aot_eager"), torch.randn(3)
    for inputs in ((random(3, 3), host), (random(3, 3), host.cuda())):
        (seen, found), (truth, expected) = compiled(*inputs), moves(*inputs)
        assert seen == truth
        assert [(x.device, x.dtype) for x in found] == [(x.device, x.dtype) for x in expected]
        assert_close(found, expected)
    assert not host.is_cuda
    with torch.autocast("cuda", torch.bfloat16):
        product = torch.compile(lambda x: (x @ x, torch.is_autocast_enabled()), backend="aot_eager")(random(3, 3))
    assert (product[0].dtype, product[1]) == (torch.bfloat16, True)


def test_what_cannot_launch_tegulas_kernels_is_refused(launches):
    with config.patch({"triton.store_cubin": True}), pytest.raises(Exception, match="AOTInductor and cpp_wrapper"):
        torch.compile(lambda x: x.cos() * 3)(random(5))


def test_a_release_with_other_interfaces_gets_one_error(monkeypatch):
    from torch._inductor.runtime import triton_heuristics

    from tegula.inductor import releases

    monkeypatch.setattr(releases, "_differences", {})
    monkeypatch.setattr(
        releases, "_INTERFACES", {name: releases._INTERFACES[name] for name in [triton_heuristics.__name__]}
    )
    monkeypatch.setattr(triton_heuristics.CachingAutotuner, "_create_compile_meta", lambda self, other: None)
    with pytest.raises(Exception, match=r"on PyTorch 2.11 and 2.13, .* lacks \S+_create_compile_meta"):
        torch.compile(lambda x: x - 7)(random(5))


def test_a_late_activation_is_told(monkeypatch):
    monkeypatch.setattr("tegula.inductor.releases.is_too_late", True)
    with pytest.raises(Exception, match="imported before `tegula.dropin.activate"):
        torch.compile(lambda x: x - 8)(random(5))


def test_a_grid_outside_what_inductor_has_declared_is_refused():
    import triton
    import triton.language as tl

    from tegula import ArgumentError, ir
    from tegula.inductor.grids import with_grid
    from tegula.runtime import Launcher

    @triton.jit
    def number(x):
        tl.store(x + tl.program_id(0), tl.num_programs(0))

    x = torch.zeros(5, device="cuda")
    program = with_grid(number.warmup(x, grid=(1,)).program, [ir.Range(3, 3, 3), None, None])
    (launcher := Launcher(program)).has_one_form = True
    for _ in range(2):
        launcher(3, 1, 1, x)
    with pytest.raises(ArgumentError):
        launcher(5, 1, 1, x)
    assert x.tolist() == [3, 3, 3, 0, 0]


@pytest.mark.parametrize(("rows", "dtype", "warps"), [(4096, "*bf16", 8), (64, "*bf16", 16), (4096, "*fp32", 16)])
def test_many_rows_of_narrow_elements_are_reduced_by_fewer_warps(rows, dtype, warps):
    import triton
    from torch._inductor.runtime import triton_heuristics as heuristics

    offered = [triton.Config({"XBLOCK": 1, "R0_BLOCK": 2048}, num_warps=16)]
    meta = {"signature": {"in_ptr0": dtype}}
    decorate = heuristics.cached_autotune(
        {"x": rows, "r0_": 4096}, offered, triton_meta=meta, heuristic_type=heuristics.HeuristicType.REDUCTION
    )
    assert [each.num_warps for each in inspect.getclosurevars(decorate).nonlocals["configs"]] == [warps]
