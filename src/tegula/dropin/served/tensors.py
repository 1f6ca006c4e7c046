"""Where each tensor is believed to be, and how operations and transfers carry that along."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils import _device as default_device

from tegula.dropin.advice import Function, around
from tegula.dropin.served.operators import SUMMED_NARROWLY, in_float32
from tegula.dropin.served.patching import called_by_torch, imitate

GPU = torch.device("cuda", 0)
_GPU_WITHIN_TORCH = torch.device("cpu")
"""What PyTorch's own code sees as a served tensor's device. This very object, handed back, still means the GPU."""
_CPU = torch.device("cpu")
_Base = torch._C.TensorBase
_ONLY_NAME_A_DEVICE = (torch.device, torch._C._nn._parse_to)
_OWN_OPS = ("aten::", "prim::", "prims::", "profiler::", "quantized::")
_SHARE_THEIR_SOURCE = (torch.as_tensor, torch.asarray)


def _storage(tensor: Any) -> Any:
    try:
        with torch._C.DisableTorchFunction():
            return _Base.untyped_storage(tensor)
    except RuntimeError:  # sparse tensors and those of torch.func have none, and hold their own mark
        return tensor


def on_gpu(tensor: Any) -> bool:
    """Whether the program believes a tensor to be on the GPU."""
    return hasattr(_storage(tensor), "_tegula_on_gpu")


def mark(values: Iterable[Any]) -> None:
    """Record that the tensors among some values are on the GPU."""
    for tensor in tensors_in(values):
        _storage(tensor)._tegula_on_gpu = True


def place(results: Iterable[Any], are_on_gpu: Iterable[bool], inputs: Iterable[Any]) -> None:
    """Record where the results of a graph are. Those that share an input's memory stay where it is."""
    given = {id(_storage(tensor)) for tensor in tensors_in(inputs)}
    for result, is_on_gpu in zip(results, are_on_gpu, strict=True):
        if isinstance(result, torch.Tensor) and id(storage := _storage(result)) not in given:
            if is_on_gpu:
                storage._tegula_on_gpu = True
            elif on_gpu(result):
                del storage._tegula_on_gpu


def tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    """The tensors among some values, and in lists of tensors among them."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor | None):
            yield from tensors_in(value)


def is_gpu(device: Any) -> bool:
    """Whether a `device` argument means the GPU."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "cuda":
            return device is _GPU_WITHIN_TORCH
        device = device.index or 0
    if type(device) is not int:
        return False
    if device != 0:
        raise RuntimeError(f"invalid device ordinal {device}: Tegula serves one GPU from the CPU, cuda:0")
    return True


def _transfer(tensor: Any, result: Any, to_gpu: bool) -> Any:
    """Give the result of moving a tensor memory of its own, if it changed sides."""
    if on_gpu(tensor) != to_gpu and _storage(result) is _storage(tensor):
        result = result.clone()
    if to_gpu:
        mark([result])
    return result


def _to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    where = args[0] if args else kwargs.get("device")
    if isinstance(where, torch.Tensor):
        to_gpu = on_gpu(where)
    elif where is None or isinstance(where, torch.dtype):
        to_gpu = on_gpu(tensor)
    elif to_gpu := is_gpu(where):
        args, kwargs = ((_CPU, *args[1:]), kwargs) if args else (args, {**kwargs, "device": _CPU})
    return _transfer(tensor, tensor.to(*args, **kwargs), to_gpu)


def _cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **layout: Any) -> Any:
    return _to(tensor, GPU if device is None else device, **layout)


def _pin(tensor: Any, device: Any = None) -> Any:
    pinned = tensor if hasattr(_storage(tensor), "_tegula_pinned") else tensor.clone()
    _storage(pinned)._tegula_pinned = True
    return pinned


_METHODS: dict[Function, Function] = {
    _Base.to: _to,
    _Base.cuda: _cuda,
    _Base.cpu: lambda tensor, **layout: _to(tensor, _CPU, **layout),
    _Base.type_as: lambda tensor, other: _to(tensor, other),
    _Base.pin_memory: _pin,
    _Base.is_pinned: lambda tensor, device=None: hasattr(_storage(tensor), "_tegula_pinned"),
}


def serve(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call one of PyTorch's functions on the CPU, and mark what it would have left on the GPU."""
    if method := _METHODS.get(function):
        return method(*args, **kwargs)
    if function in _ONLY_NAME_A_DEVICE:
        return function(f"cuda:{args[0]}", *args[1:], **kwargs) if _is_index(args) else function(*args, **kwargs)
    if kwargs.pop("pin_memory", False):
        return _pin(serve(function, args, kwargs))
    inputs = list(tensors_in((*args, *kwargs.values())))
    named = kwargs.get("device")
    to_gpu = any(map(on_gpu, inputs)) if named is None else is_gpu(named)
    if to_gpu and named is not None:
        kwargs["device"] = _CPU
    # Taken before the call, which may give an input other memory (`parameter.data = ...`).
    given = [_storage(tensor) for tensor in inputs] if to_gpu else []
    result = (in_float32 if to_gpu and function in SUMMED_NARROWLY else _call)(function, args, kwargs)
    if named is not None and function in _SHARE_THEIR_SOURCE:
        if args and isinstance(args[0], torch.Tensor):
            return _transfer(args[0], result, to_gpu)
        result = result.clone() if to_gpu else result  # it may be a NumPy array's memory
    if to_gpu:  # views, and results written in place, stay where they were
        mark(new for new in tensors_in([result]) if not any(_storage(new) is storage for storage in given))
    return result


def _call(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """PyTorch turns the mode off for the call, but the body of a custom op is the program's own code again."""
    is_packet = isinstance(function, torch._ops.OpOverloadPacket)
    if not (is_packet or isinstance(function, torch._ops.OpOverload)):
        return function(*args, **kwargs)
    op: Any = function
    if (op._qualified_op_name if is_packet else op.name()).startswith(_OWN_OPS):
        return function(*args, **kwargs)
    if is_packet:
        op = getattr(op, torch._C._jit_resolve_packet(op._qualified_op_name, *args, **kwargs))
    with Serving():
        return torch._C._dispatch_call_boxed(op._handle, *args, **kwargs)


def _is_index(args: tuple[Any, ...]) -> bool:
    return bool(args) and type(args[0]) is int


class Serving(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Sees every call into PyTorch that the thread makes while the mode is on."""

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return serve(function, args, dict(kwargs or {}))


def _with_default_device(context: Any, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """`set_default_device` and `with torch.device(...)` act below every other mode, so they must serve as well."""
    kwargs = dict(kwargs or {})
    if function in default_device._device_constructors() and kwargs.get("device") is None:
        return serve(function, args, {**kwargs, "device": context.device})
    return function(*args, **kwargs)


def _imitate_property(name: str, for_program: Any, for_torch: Any) -> None:
    true = getattr(_Base, name).__get__

    def get(tensor: Any) -> Any:
        if on_gpu(tensor):
            return for_torch if called_by_torch() else for_program
        return true(tensor)

    setattr(torch.Tensor, name, property(get))


def _restore(storage: Any, location: str) -> Any:
    """What `torch.load` does with memory that was on the GPU, or is mapped there."""
    if not location.startswith("cuda"):
        return None
    storage._tegula_on_gpu = True
    return storage


def install() -> None:
    _imitate_property("device", GPU, _GPU_WITHIN_TORCH)
    _imitate_property("is_cuda", True, False)
    _imitate_property("is_cpu", False, True)
    imitate(torch.Tensor, "get_device", lambda tensor: 0 if on_gpu(tensor) else -1)
    imitate(torch.Tensor, "record_stream", lambda tensor, stream: None)
    imitate(torch, "get_default_device", lambda: torch.empty(0).device)
    default_device.DeviceContext.__torch_function__ = _with_default_device
    torch.serialization.register_package(
        0, lambda storage: str(GPU) if hasattr(storage, "_tegula_on_gpu") else None, _restore
    )

    @around(threading.Thread, "_bootstrap_inner")
    def serve_thread(run: Function, thread: threading.Thread) -> None:
        with Serving():
            run(thread)

    Serving().__enter__()
