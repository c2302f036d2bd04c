"""Which kernels this process can run, and starting the chosen ones."""

import os
from functools import cache
from importlib import import_module

import torch

from tprank import settings
from tprank.errors import StartupError
from tprank.kernels import reference
from tprank.kernels.check import faulty_kernel
from tprank.kernels.interface import Kernels

TORCH = "torch"
BUILD_HINT = "install a C compiler and Python's headers, then reinstall tprank"


def native_sets() -> dict[str, Kernels]:
    """The native kernels that run here by name, such as "native-avx2", fastest first. Empty if they weren't built."""
    try:
        native = import_module("tprank.kernels._native")
    except ImportError:
        return {}
    return {f"native-{name}": kernels for name, kernels in native.instruction_sets().items()}


def candidates(wanted: settings.Kernels) -> list[str]:
    """The names of the kernels that this process could use for `--kernels wanted`, best first."""
    if wanted == "torch":
        return [TORCH]
    names = list(native_sets())
    if wanted == "native" and not names:
        raise StartupError(f"the native kernels were not built: {BUILD_HINT}, or use --kernels torch")
    if forced := os.environ.get("TPRANK_INSTRUCTION_SET"):
        if f"native-{forced}" not in names:
            offered = ", ".join(name.removeprefix("native-") for name in names) or "none"
            raise StartupError(f"TPRANK_INSTRUCTION_SET is {forced!r}, but the sets that run here are: {offered}")
        return [f"native-{forced}"]
    return names if wanted == "native" else [*names, TORCH]


def self_check(name: str) -> str | None:
    """Which of the kernels called `name` differs from its reference here, if any does."""
    if name == TORCH:
        return None
    torch.set_num_threads(1)
    # oneDNN may multiply float32 in bfloat16, and the references would then be the ones at fault.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return faulty_kernel(native_sets()[name])


@cache
def rounder() -> Kernels:
    """The quickest to quantise weights. All give the same codes."""
    return next((kernels for name, kernels in native_sets().items() if not self_check(name)), reference)


def start(name: str, threads: int) -> Kernels:
    """The native kernels called `name`, on `threads` threads."""
    torch.set_num_threads(1)  # its idle threads would spin on the pool's cores
    from tprank.kernels import _native

    try:
        _native.set_threads(threads)
    except OSError as error:
        raise StartupError(f"can't start {threads} threads ({error.strerror}): lower --threads") from error
    return native_sets()[name]
