"""Views between torch's tensors and the arrays that kernels take. NumPy has no bfloat16, so it is held as uint16."""

import numpy as np
import torch

from tprank.kernels.interface import Stored


def as_tensor(array: Stored) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor


def as_array(tensor: torch.Tensor) -> Stored:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def widen(array: Stored) -> Stored:
    """The values as float32."""
    if array.dtype == np.uint16:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32, copy=False)
