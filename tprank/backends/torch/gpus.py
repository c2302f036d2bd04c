"""Which GPU a rank takes, and in which type it computes there."""

import contextlib
import os
import warnings
from collections.abc import Iterator

import torch

from tprank.backends.device import Budgets, Device
from tprank.errors import StartupError
from tprank.terminal import first_line


class Gpu(Device):
    type = "cuda"
    queues_kernels = True
    budgets = Budgets(batch_tokens=2048, prefill_beside_streams=1024)

    def __init__(self, index: int) -> None:
        self.name = f"cuda:{index}"

    def leaves_a_processor_free(self, processors: int, threads: int) -> bool:
        return True

    def bind_thread(self) -> None:
        torch.cuda.set_device(self.name)

    def is_usable(self) -> bool:
        try:
            torch.cuda.synchronize(self.name)
        except RuntimeError:
            return False
        return True

    def memory_name(self, host: str) -> str:
        """Under Slurm's binding every rank's GPU has index 0, so only the UUID tells them apart."""
        return f"GPU {torch.cuda.get_device_properties(self.name).uuid} of {host}"

    def free_memory(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.name)[0]

    def sharers(self, replicas: int, ranks: int) -> int:
        return min(replicas, -(-replicas * ranks // count_gpus()))

    def compute_dtype(self, weights: str, outgrows_float16: bool) -> str:
        """A GPU computes in the type of float weights. Beside integers it prefers bfloat16, which can't overflow."""
        if weights == "float32":
            return weights
        if torch.cuda.get_device_capability(self.name)[0] < 8:  # no bfloat16
            return "float32" if outgrows_float16 else "float16"
        return "float16" if weights == "float16" and not outgrows_float16 else "bfloat16"

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            cure = "add GPUs, or lower --weights, --kv-cache-tokens or --max-batch-tokens"
            raise StartupError(f"{self.name} ran out of memory at load: {cure}") from error


def take_gpu(local_rank: int) -> Gpu:
    """CUDA counts only the GPUs that CUDA_VISIBLE_DEVICES or Slurm's binding leaves; with too few, ranks share them."""
    device = torch.device("cuda", local_rank % count_gpus())
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).sum().item()
    except RuntimeError as error:
        raise StartupError(f"--device cuda can't use GPU {device.index}: {first_line(error)}") from error
    return Gpu(device.index)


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
