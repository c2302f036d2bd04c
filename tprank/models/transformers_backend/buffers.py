"""A backend's buffers as the tensors that transformers' modules take, and back."""

from typing import Any

import torch
from torch import Tensor

from tprank.backends.interface import Backend, Buffer
from tprank.backends.torch.backend import TorchBackend


def device_of(backend: Backend[Any]) -> torch.device:
    return backend.device if isinstance(backend, TorchBackend) else torch.device("cpu")


def from_torch(backend: Backend[Any], tensor: Tensor) -> Buffer:
    """The two share their memory if the tensor is contiguous and of the buffers' type."""
    if isinstance(backend, TorchBackend):
        return tensor.to(backend.dtype) if tensor.is_floating_point() else tensor
    return tensor.contiguous().numpy()


def to_torch(buffer: Buffer) -> Tensor:
    """A tensor that shares the buffer's memory."""
    return buffer if isinstance(buffer, Tensor) else torch.from_numpy(buffer)
