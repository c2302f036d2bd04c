"""Where a rank computes. This is the host; a GPU is `tprank.backends.torch.gpus.Gpu`."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from tprank.parallel.limits import available_memory

_ENCODER_PRODUCTS, _MOST_ENCODER_TOKENS = 2**34, 1024  # for each thread
_MOST_PACKED_TOKENS = 8192


class Budgets(NamedTuple):
    """How much a step takes, unless the user says otherwise."""

    batch_tokens: int  # enough for the matmuls' full speed; more would only make streams wait longer for a prompt
    prefill_beside_streams: int  # the prompt tokens among them, while a request streams
    sequences: int = 128  # unless half of its tokens are more. Each needs a row of logits
    logits: int = 2**26  # for which it takes such further sequences: 256 MB

    def encoder_tokens(self, weights: float, threads: int) -> int:
        """The tokens of an encoder's step, if so many threads each take texts of their own.

        A small encoder's step takes more, or the Python around it would be much of its time.
        """
        each = max(self.batch_tokens, min(_MOST_ENCODER_TOKENS, int(_ENCODER_PRODUCTS / weights)))
        return min(each * threads, _MOST_PACKED_TOKENS)


class Device:
    type = "cpu"
    name = "cpu"  # as torch names it
    queues_kernels = False  # whether they run after the calls that launch them have returned
    budgets = Budgets(batch_tokens=256, prefill_beside_streams=96)

    def leaves_a_processor_free(self, processors: int, threads: int) -> bool:
        """Whether a rank has a processor for Python while a step runs. If not, overlapping them gains nothing."""
        return processors > threads

    def bind_thread(self) -> None:
        """Make this the device of the calling thread."""

    def is_usable(self) -> bool:
        """False once a kernel's fault has ruined the process's context, so that every later call would fail."""
        return True

    def memory_name(self, host: str) -> str:
        """A name that is the same for all ranks that share this memory."""
        return host

    def free_memory(self) -> int:
        return available_memory()

    def sharers(self, replicas: int, ranks: int) -> int:
        """At most how many of a host's replicas have a rank in this memory."""
        return replicas

    def compute_dtype(self, weights: str, outgrows_float16: bool) -> str:
        """The type of the buffers between operations."""
        return "float32"

    def loading(self) -> contextlib.AbstractContextManager[None]:
        """A context in which running out of memory is a `StartupError`."""
        return contextlib.nullcontext()


CPU = Device()


def take_device(wanted: str, local_rank: int) -> Device:
    if wanted != "cuda":
        return CPU
    from tprank.backends.torch.gpus import take_gpu

    return take_gpu(local_rank)


def has_idle_gpu() -> bool:
    """torch takes seconds to import, so it is asked only on a host that has a GPU's driver."""
    if not any(Path("/dev", driver).exists() for driver in ("nvidiactl", "kfd", "dxg")):
        return False
    import torch

    return torch.backends.cuda.is_built() and torch.cuda.device_count() > 0
