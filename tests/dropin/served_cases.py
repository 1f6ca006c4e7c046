"""What a GPU script may expect of PyTorch. test_served.py runs these under `tegula run`, on a real GPU too."""

import copy
import io
import threading

import numpy as np
import pytest
import torch

GPU = torch.device("cuda", 0)


def on_gpu(tensor):
    assert tensor.is_cuda == (not tensor.is_cpu) == (tensor.device == GPU) == (tensor.get_device() == 0)
    return tensor.is_cuda


@pytest.mark.parametrize("device", ["cuda", "cuda:0", 0, GPU, torch.device("cuda"), torch.device(0)])
def test_every_spelling_of_the_device(device):
    assert on_gpu(torch.zeros(3, device=device))
    assert on_gpu(torch.zeros(3).to(device))
    assert on_gpu(torch.zeros(3).to(device=device, dtype=torch.int8))
    assert on_gpu(torch.zeros(3).cuda(device))
    assert on_gpu(torch.ones_like(torch.zeros(0), device=device))
    assert on_gpu(torch.nn.Linear(2, 2).to(device).weight)


def test_results_follow_their_inputs():
    x, host = torch.arange(6.0, device="cuda"), torch.arange(6.0)
    results = [x + 1, x[1:], x.new_empty(2), torch.empty_like(x), torch.cat([x, x]), x.sort().indices, x.half()]
    results += [torch.tensor(2.0) * x, torch.empty(1, device=x.device), copy.deepcopy(x), host.type_as(x), host.to(x)]
    assert all(map(on_gpu, results))
    stayed = [host, host + 1, x.cpu(), x.to(host), torch.zeros_like(x, device="cpu"), host.copy_(x), host[:2]]
    assert not any(map(on_gpu, stayed))


def test_a_transfer_copies_and_nothing_else_does():
    array = np.zeros(3, np.float32)
    host = torch.from_numpy(array)
    for x in host.cuda(), host.to("cuda"), torch.as_tensor(array, device="cuda"), torch.as_tensor(host, device="cuda"):
        x += 1
        back = x.cpu()
        x += 1
        assert (array.tolist(), back.tolist()) == ([0, 0, 0], [1, 1, 1])
        assert x.cuda() is x and x.to("cuda") is x and x.to(x.device) is x and torch.as_tensor(x, device=0) is x
    assert host.cpu() is host


def test_pinned_memory():
    host = torch.ones(3)
    assert host.pin_memory().is_pinned() and not host.is_pinned()
    assert on_gpu(torch.empty(3, pin_memory=True).cuda(non_blocking=True))


def test_default_device():
    with torch.device("cuda"):
        assert on_gpu(torch.ones(2)) and on_gpu(torch.nn.Linear(2, 2).bias)
        assert not on_gpu(torch.ones(2, device="cpu"))
    torch.set_default_device("cuda")
    try:
        assert on_gpu(torch.randn(2)) and torch.get_default_device() == GPU
    finally:
        torch.set_default_device(None)
    assert not on_gpu(torch.ones(2))


def test_random_numbers_repeat():
    generator = torch.Generator(device="cuda")
    assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    first, second = (torch.randn(4, device="cuda", generator=generator.manual_seed(1)) for _ in range(2))
    assert torch.equal(first, second)
    torch.cuda.manual_seed(5)
    first = torch.rand(4, device="cuda")
    torch.cuda.manual_seed(5)
    with torch.random.fork_rng(devices=[0]):
        torch.rand(4, device="cuda")
    assert torch.equal(first, torch.rand(4, device="cuda"))


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert on_gpu(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        assert on_gpu(gradient)
        return gradient * torch.full((), 2.0, device="cuda")


def test_custom_backward():
    x, seen = torch.ones(3, device="cuda", requires_grad=True), []
    x.register_hook(lambda gradient: seen.append(on_gpu(gradient)))
    Double.apply(x).cpu().sum().backward()
    assert on_gpu(x.grad) and x.grad.tolist() == [2, 2, 2] and seen == [True]
    (gradient,) = torch.autograd.grad(Double.apply(x).sum(), x)
    assert on_gpu(gradient)


def test_gradients_cross_a_transfer():
    x = torch.ones(3, requires_grad=True)
    (x.cuda() * 3).sum().backward()
    assert x.grad.tolist() == [3, 3, 3] and not on_gpu(x.grad)


def test_training_with_mixed_precision_and_checkpoints():
    from torch.utils.checkpoint import checkpoint

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1)).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), lr=0.05), torch.amp.GradScaler(init_scale=8.0)
    x, losses = torch.randn(16, 4, device="cuda"), []
    for _ in range(20):
        with torch.autocast("cuda"):
            assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == torch.float16
            y = checkpoint(model, x, use_reentrant=False)
        loss = (y.float() - 1).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert y.dtype == torch.float16 and on_gpu(y) and losses[-1] < losses[0] / 4
    assert all(map(on_gpu, model.parameters())) and not any(map(on_gpu, model.cpu().parameters()))


def test_custom_functions_cast_under_autocast():
    class InFloat32(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x + 1

    with torch.autocast("cuda", torch.bfloat16):
        assert InFloat32.apply(torch.ones(2, dtype=torch.bfloat16, device="cuda")).dtype == torch.float32


def test_threads():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(on_gpu(torch.ones(2, device="cuda") + 1)))
    thread.start()
    thread.join()
    assert seen == [True]


def test_streams_and_events():
    start, stop, side = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), torch.cuda.Stream()
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.device(0), torch.cuda._DeviceGuard(0), torch.cuda.stream(side), torch.cuda.nvtx.range("work"):
        torch.ones(2, device="cuda").record_stream(side)
        stop.record()
    torch.cuda.synchronize()
    assert stop.query() and start.elapsed_time(stop) >= 0


def test_device_queries():
    assert torch.cuda.is_available() and torch.accelerator.current_accelerator().type == "cuda"
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    assert torch.cuda.get_device_capability() == (properties.major, properties.minor) >= (8, 0)
    assert properties.multi_processor_count > 1 and properties.name == torch.cuda.get_device_name()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.zeros(1, device="cuda:100")


def test_saving_and_loading():
    torch.save([torch.ones(2, device="cuda"), torch.ones(2)], file := io.BytesIO())
    for where, expected in (None, [True, False]), ("cpu", [False, False]), ("cuda", [True, True]):
        assert list(map(on_gpu, torch.load(io.BytesIO(file.getvalue()), map_location=where))) == expected


def test_tensors_without_storage():
    x = torch.eye(3, device="cuda")
    assert on_gpu(x.to_sparse().to_dense())
    assert torch.vmap(torch.sum)(x).tolist() == [1, 1, 1]


def test_the_body_of_a_custom_op_sees_the_gpu():
    @torch.library.custom_op("served::padded", mutates_args=())
    def padded(x: torch.Tensor, count: int = 1) -> torch.Tensor:
        result = torch.cat([x, torch.zeros(count, device=x.device)])
        assert result.is_cuda == x.is_cuda
        return result

    padded.register_autograd(lambda _, gradient: (gradient[:2], None))
    x = torch.ones(2, device="cuda", requires_grad=True)
    padded(x).sum().backward()
    assert on_gpu(x.grad) and on_gpu(torch.ops.served.padded(x, count=2)) and not on_gpu(padded(torch.ones(2)))


def test_the_zeros_for_an_unused_output_are_on_the_gpu():
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2, x * 3

        @staticmethod
        def backward(context, used, unused):
            assert on_gpu(used) and on_gpu(unused)
            return used * 2 + unused * 3

    Pair.apply(x := torch.ones(2, device="cuda", requires_grad=True))[0].sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_layer_norm_rounds_its_gradients_once():
    norm, rows = torch.nn.LayerNorm(2).cuda().bfloat16(), torch.tensor([[1, -1]] * 1024, device="cuda").bfloat16()
    (result := norm(rows)).sum().backward()
    assert on_gpu(result) and result.dtype == torch.bfloat16 and on_gpu(norm.weight.grad)
    assert norm.weight.grad.tolist() == [1024, -1024] and norm.bias.grad.tolist() == [1024, 1024]


def test_cross_entropy_rounds_its_sum_once():
    logits, labels = torch.zeros(3000, 500, device="cuda").bfloat16(), torch.zeros(3000, device="cuda").long()
    loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    assert on_gpu(loss) and loss == (torch.tensor(500.0).log() * 3000).bfloat16().item()


def test_products_with_a_wider_result():
    a, total = torch.full((2, 2), 129, device="cuda").bfloat16(), torch.ones(2, 2, device="cuda")
    torch.addmm(total, a, a, out_dtype=torch.float32, alpha=2, out=total)
    assert total.eq(1 + 4 * 129**2).all() and torch.bmm(a[None], a[None], torch.float32).eq(2 * 129**2).all()
