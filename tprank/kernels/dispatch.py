"""Which kernels this process can run, their self-check, and starting the chosen ones."""

import hashlib
import os
import sys
import time
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from tprank.batch import Floats
from tprank.errors import StartupError
from tprank.kernels.check_cases import check_cases
from tprank.kernels.dtypes import convert, widen
from tprank.kernels.interface import (
    PANEL,
    WIDE_SPAN,
    Activation,
    Kernels,
    QuantisedPanels,
    ScaledPages,
)

TORCH, AMX = "torch", "native-amx"

FUSED_DIGEST = "8aeb745bc4beecf5256b4f4fc83e9f9cc91f27e02027432df3c76f0f665561c6"
PORTABLE_DIGEST = "a7cf8e890c180f58d56ae021c84acb6743cf5f4208f863bbb2e1eb4a9872d904"
"""The `digest` of sound kernels, with and without a fused multiply-add. The tests compare those with the reference."""

BUILD_HINT = "install a C compiler and Python's headers, then reinstall tprank"


def native_sets() -> dict[str, Kernels]:
    """The native kernels that run here by name, such as "native-avx2", fastest first. Empty if they weren't built."""
    try:
        native = import_module("tprank.kernels._native")
    except ImportError:
        return {}
    return {f"native-{name}": kernels for name, kernels in native.instruction_sets().items()}


def candidates(wanted: str) -> list[str]:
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
    if names[:1] == [AMX] and not _outdoes(*map(native_sets().__getitem__, names[:2])):
        names.remove(AMX)
    return names if wanted == "native" else [*names, TORCH]


def _outdoes(challenger: Kernels, holder: Kernels) -> bool:
    """Whether a set multiplies a prompt with int8 weights faster than another, and to the same bits."""
    rng = np.random.default_rng(0)
    codes = rng.integers(2**32, size=(16, 30, 8, PANEL), dtype=np.uint32)
    panels = QuantisedPanels(codes, convert(rng.random((16, 8, PANEL)), "bfloat16"), WIDE_SPAN, rotated=True)
    x, outs = rng.standard_normal((90, 960), np.float32), np.empty((2, 90, 16 * PANEL), np.float32)
    fastest = [np.inf, np.inf]
    for turn in (0, 1) * 5:
        start = time.perf_counter()
        (challenger, holder)[turn].matmul_quantised(outs[turn], x, panels, None, Activation.IDENTITY, False)
        fastest[turn] = min(fastest[turn], time.perf_counter() - start)
    return fastest[0] < fastest[1] and np.array_equal(*outs)


def self_check(name: str) -> str | None:
    """Which of the kernels called `name` differs from its reference here, if any does.

    Kernels that give a pinned digest are known to be sound. Only others need the reference, and so torch.
    """
    if name == TORCH or digest(native_sets()[name]) in (FUSED_DIGEST, PORTABLE_DIGEST):
        return None
    import torch

    torch.set_num_threads(1)
    # oneDNN may multiply float32 in bfloat16, and the references would then be the ones at fault.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return faulty_kernel(native_sets()[name])


@cache
def rounder() -> Kernels:
    """The quickest to quantise weights. All give the same codes. AMX is no help there, and runs only if chosen."""
    for name, kernels in native_sets().items():
        if name != AMX and not self_check(name):
            return kernels
    from tprank.kernels import reference

    return reference


def is_native(kernels: Kernels) -> bool:
    return kernels in native_sets().values()


def start(name: str, threads: int) -> Kernels:
    """The native kernels called `name`, on `threads` threads."""
    from tprank.kernels import _native

    # Should the model need torch, torch's idle threads must not spin on the pool's cores.
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    else:
        os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    try:
        _native.set_threads(threads)
    except OSError as error:
        raise StartupError(f"can't start {threads} threads ({error.strerror}): lower --threads") from error
    return native_sets()[name]


TOLERANCE = 1e-4


def faulty_kernel(kernels: Kernels) -> str | None:
    """The name of a kernel that leaves other values in its arguments than its reference does, if there is one.

    A set may first meet its processor, or its compiler, on a user's machine.
    """
    from tprank.kernels import reference

    for name, arguments in check_cases():
        actual, expected = _result(kernels, name, arguments), _result(reference, name, arguments)
        if not (np.abs(actual - expected) <= TOLERANCE * (1 + np.abs(expected))).all():
            return name
    return None


def digest(kernels: Kernels) -> str:
    """A digest of the self-check's results. Sets that round alike have the same."""
    return hashlib.sha256(np.concatenate([_result(kernels, *call) for call in check_cases()]).tobytes()).hexdigest()


def _result(kernels: Kernels, name: str, arguments: list[Any]) -> Floats:
    """All that a call leaves in copies of its arrays."""
    copies = [value.copy() if isinstance(value, np.ndarray | ScaledPages) else value for value in arguments]
    getattr(kernels, name)(*copies)
    parts = [part for value in copies for part in (value if isinstance(value, ScaledPages) else [value])]
    arrays = [part.ravel() for part in parts if isinstance(part, np.ndarray)]
    return np.concatenate([widen(array.view(np.uint8) if array.dtype == np.uint32 else array) for array in arrays])
