"""The AMX tile on an emulation of its instructions, and start-up's choice of it."""

import importlib.util
import subprocess
import sysconfig
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tprank.kernels import _native, dispatch
from tprank.kernels.interface import Activation, ExpertRouting

PORTABLE = _native.instruction_sets()["portable"]

ONLY_THE_MATMUL = """
#include "matmul_quantised.h"
const kernel_set portable_set = {"amx", .matmul_quantised = matmul_with_amx};
"""


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    """An extension whose only set is the portable one with AMX's tile."""
    folder, sources = tmp_path_factory.mktemp("amx"), Path(dispatch.__file__).with_name("csrc")
    (folder / "set.c").write_text(f'#include "{Path(__file__).with_name("emulated_amx.h")}"' + ONLY_THE_MATMUL)
    flags = ["-O1", "-ffp-contract=off", "-fwrapv", "-fPIC", "-shared", "-pthread", "-fvisibility=hidden"]
    files = [folder / "set.c", sources / "module.c", sources / "pool.c"]
    includes = [f"-I{sources}", f"-I{sysconfig.get_path('include')}"]
    subprocess.run(["cc", *flags, *includes, *files, "-lm", "-o", folder / "_native.so"], check=True)
    spec = importlib.util.spec_from_file_location("emulated._native", folder / "_native.so")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.set_threads(3)
    yield module.instruction_sets()["amx"]
    module.set_threads(1)


@pytest.mark.parametrize("kind", ["8 rotated", "4 rotated"])
@pytest.mark.parametrize("depth", [1, 128, 300])
def test_amx_gives_the_bits_of_the_other_sets(emulated, rng, random_panels, kind, depth):
    weights = random_panels(kind, 7, depth)
    for rows in (1, 13, 16, 17, 32, 33, 100, 270):
        x, (actual, expected) = rng.standard_normal((rows, depth), np.float32), np.zeros((2, rows, 110), np.float32)
        x[rows // 2, 0] = np.nan
        for kernels, out in ((emulated, actual), (PORTABLE, expected)):
            kernels.matmul_quantised(out, x, weights, None, Activation.GELU, False)
        np.testing.assert_array_equal(actual, expected)
    visits = ExpertRouting(
        rng.choice(3, 2 * rows, p=[0.9, 0.095, 0.005]).astype(np.int32), np.int32([[0, 40], [3, 50], [9, 10]])
    )
    actual, expected = np.zeros((2, 2 * rows, 50), np.float32)
    for kernels, out in ((emulated, actual), (PORTABLE, expected)):
        kernels.matmul_quantised(out, x, weights, None, Activation.IDENTITY, False, visits)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("seconds", "error", "is_chosen"), [(1, 0, True), (3, 0, False), (1, 1, False)])
def test_start_up_takes_amx_only_if_it_is_faster_and_has_the_same_bits(monkeypatch, seconds, error, is_chosen):
    clock = SimpleNamespace(now=0)

    def kernels(seconds, error):
        def matmul_quantised(out, *arguments):
            PORTABLE.matmul_quantised(out, *arguments)
            out.view(np.int32)[-1, -1] += error
            clock.now += seconds

        return SimpleNamespace(matmul_quantised=matmul_quantised)

    sets = {"native-amx": kernels(seconds, error), "native-avx512bf16": kernels(2, 0)}
    monkeypatch.delenv("TPRANK_INSTRUCTION_SET", raising=False)
    monkeypatch.setattr(dispatch, "native_sets", lambda: sets)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    assert dispatch.candidates("native") == list(sets)[not is_chosen :]


def test_rounding_weights_does_not_touch_amx(monkeypatch):
    """Or a rank that has turned it down, or been given another set, would still run it in a self-check."""
    monkeypatch.setattr(dispatch, "native_sets", lambda: {"native-amx": None, "native-portable": PORTABLE})
    assert dispatch.rounder.__wrapped__() is PORTABLE
