"""Which GPU a rank takes, and in which type it computes there."""

import contextlib
import os
import warnings
from collections.abc import Iterator

import torch

from tprank.errors import StartupError
from tprank.terminal import first_line


def take_gpu(local_rank: int) -> torch.device:
    """CUDA counts only the GPUs that CUDA_VISIBLE_DEVICES or Slurm's binding leaves; with too few, ranks share them."""
    device = torch.device("cuda", local_rank % count_gpus())
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).sum().item()
    except RuntimeError as error:
        raise StartupError(f"--device cuda can't use GPU {device.index}: {first_line(error)}") from error
    return device


def count_gpus() -> int:
    """The number of GPUs. If there is none, it raises with the reason."""
    if not torch.backends.cuda.is_built():
        raise StartupError(f"--device cuda needs a CUDA build of torch, and {torch.__version__} has no CUDA")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        cause = "the driver shows none" if visible is None else f"CUDA_VISIBLE_DEVICES is {visible!r}"
        raise StartupError(f"--device cuda finds no GPU: {first_line(caught[0].message) if caught else cause}")
    return count


def sharers(replicas: int, ranks: int) -> int:
    """At most how many of a host's replicas have a rank on one GPU."""
    return min(replicas, -(-replicas * ranks // count_gpus()))


def has_idle_gpu() -> bool:
    return torch.backends.cuda.is_built() and torch.cuda.device_count() > 0


def compute_dtype(device: torch.device, weights: str, outgrows_float16: bool) -> torch.dtype:
    """A GPU computes in the type of float weights. Beside integers it prefers bfloat16, which can't overflow."""
    if device.type == "cpu" or weights == "float32":
        return torch.float32
    if torch.cuda.get_device_capability(device)[0] < 8:  # no bfloat16
        return torch.float32 if outgrows_float16 else torch.float16
    return torch.float16 if weights == "float16" and not outgrows_float16 else torch.bfloat16


@contextlib.contextmanager
def loading(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"{device} ran out of memory at load: add GPUs, or lower --weights, --kv-cache-tokens or --max-batch-tokens"
        ) from error
