"""The device that made-up tensors go on."""

from typing import Any


def get_current_device() -> Any:
    """PyTorch's current GPU if it has one, and otherwise the CPU."""
    import torch

    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
