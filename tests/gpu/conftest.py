"""These tests run on the GPU if there is one. Otherwise they run on the CPU, with Triton's interpreter."""

import pytest
import torch

from tprank.backends.torch import gpus


@pytest.fixture(scope="session")
def device():
    return torch.device(gpus.take_gpu(0).name if torch.cuda.is_available() else "cpu")
