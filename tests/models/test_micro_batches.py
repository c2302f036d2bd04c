"""An encoder's step has the same bits when each thread takes whole texts through it."""

from itertools import accumulate
from unittest.mock import Mock

import numpy as np
import pytest

from tests.models.encoders import FAMILIES, make_encoder
from tprank.backends.native import micro_batches
from tprank.backends.native.backend import NativeBackend
from tprank.backends.native.micro_batches import ROWS, MicroBatcher, cut
from tprank.batch import Batch
from tprank.kernels import _native, dispatch
from tprank.models.registry import declare
from tprank.models.runtime.model_runner import ModelRunner

LENGTHS = [5, 33, 16, 1, 48, 17, 60, 2, 31, 40, 9, 55, 32, 21, 44, 12] * 2


@pytest.fixture(autouse=True)
def _threads():
    yield
    _native.set_threads(1)


def starts_of(lengths):
    return np.array([0, *accumulate(lengths)], np.int32)


@pytest.mark.parametrize(
    ("family", "weights"), [*((family, "auto") for family in FAMILIES), ("bert", "int4"), ("modernbert", "bfloat16")]
)
def test_micro_batches_change_no_bit(tmp_path, rng, monkeypatch, family, weights):
    backend = NativeBackend(dispatch.rounder(), weights, "bfloat16", "float32" if weights == "auto" else "bfloat16")
    runner = ModelRunner.alone(declare(make_encoder(tmp_path, family))[2], backend, weights, 0, rows=1024)
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in LENGTHS])
    batch = Batch(rng.integers(5, 100, len(positions), np.int32), positions, starts_of(LENGTHS))
    expected = runner.run(batch).copy()
    backend.micro_batcher = MicroBatcher(beat := Mock())
    for threads, seconds in ((1, 60), (3, 1e-4)):
        monkeypatch.setattr(micro_batches, "_BEAT_SECONDS", seconds)
        _native.set_threads(threads)
        runner.run(batch)[:] = np.nan
        beat.reset_mock()
        np.testing.assert_array_equal(runner.run(batch), expected)
        beat.assert_called()  # so it did run in micro-batches
    assert np.isfinite(expected).all()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("awkward", ["numpy", "some rows", "other rows"])
def test_a_pass_that_can_not_be_cut_runs_whole_and_once(awkward):
    backend = NativeBackend(dispatch.rounder(), "auto")
    backend.micro_batcher = MicroBatcher(beat := Mock())
    x, reverse = np.arange(400, dtype=np.float32)[:, None].copy(), np.arange(400)[::-1]
    out, expected = x.copy(), {"numpy": x, "some rows": 2 * x, "other rows": 2 * x[::-1]}[awkward].copy()

    def forward():
        backend.multiply(x, x, 2)
        if awkward == "numpy":
            backend.divide(out, x, np.full((1, 1), 2, np.float32))
        elif awkward == "some rows":
            backend.copy(out[1:], x[1:])
        else:
            backend.take_rows(out, x, reverse)

    backend.run_texts(starts_of([10] * 40), forward)
    np.testing.assert_array_equal(out, expected)
    beat.assert_not_called()


def test_a_step_shows_signs_of_life_however_long_its_texts_are(monkeypatch):
    monkeypatch.setattr(micro_batches, "_BEAT_SECONDS", 0)
    beats, x = [], np.ones((40 * ROWS, 1), np.float32)
    _native.set_threads(2)
    MicroBatcher(lambda: beats.append(set(x.flat))).run(
        starts_of([20 * ROWS] * 2), lambda: [dispatch.rounder().scale_add(x, x, 2.0, None) for _ in range(3)]
    )
    assert beats == [{2}, {4}, {8}]


def test_texts_are_cut_only_if_that_keeps_the_threads_equally_busy():
    assert cut(starts_of([ROWS // 2] * 8), 2).tolist() == [0, ROWS, 2 * ROWS, 3 * ROWS, 4 * ROWS]
    assert cut(starts_of([500, 480]), 2).tolist() == [0, 500, 980]
    for lengths in ([500], [500, 20, 30], [10, 10]):
        assert cut(starts_of(lengths), 2) is None
