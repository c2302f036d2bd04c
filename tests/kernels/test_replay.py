"""Recorded calls, replayed in C."""

import gc
import threading

import numpy as np
import pytest

from tprank.kernels import _native

KERNELS = next(iter(_native.instruction_sets().values()))


def recorded(calls):
    _native.start_recording()
    calls()
    return _native.stop_recording()


def store(qkv, slots):
    cache = np.zeros((1, 2, 4, 16), np.float16), np.zeros((1, 2, 16, 16), np.float16)
    return recorded(lambda: KERNELS.rotate_and_store(qkv, None, slots, *cache)), cache[1]


def test_a_replay_reads_its_arrays_anew_and_keeps_them_alive():
    x = np.ones((1, 3), np.float32)
    program = recorded(lambda: KERNELS.scale_add(x, x, 2.0, np.full((1, 3), 5, np.float32)))
    assert x.tolist() == [[7, 7, 7]]
    gc.collect()
    others = [np.full((1, 3), 99, np.float32) for _ in range(100)]
    x[0, 0] = 0
    assert _native.replay(program, 0) == (None, 0, False)
    assert (x.tolist(), np.unique(others)) == ([[5, 19, 19]], 99)


def test_indices_are_checked_and_overflows_reported_at_every_replay():
    qkv, slots = np.ones((1, 8), np.float32), np.zeros(1, np.int32)
    program, values = store(qkv, slots)
    slots[0], qkv[0, -1] = 17, 1e6
    assert _native.replay(program, 0)[2]
    np.testing.assert_array_equal(values[0, 1, 1, :4], [1, 1, 1, np.nan])
    qkv[0, -1] = 1
    assert not _native.replay(program, 0)[2]
    slots[0] = 32
    with pytest.raises(ValueError, match="a slot is outside the cache"):
        _native.replay(program, 0)


def test_a_call_that_it_can_not_hold_ends_a_recording():
    assert recorded(lambda: KERNELS.log_softmax(*np.zeros((2, 3), np.float32))) is None


@pytest.mark.parametrize("arguments", [("text", 0), (None, 0), (recorded(lambda: None), -1), ()])
def test_only_a_program_is_replayed(arguments):
    with pytest.raises(ValueError, match=r"PyCapsule|must be|number of arguments"):
        _native.replay(*arguments)


def test_a_long_replay_lets_other_threads_run_and_comes_back_on_the_way():
    counters, x = np.zeros((2, 32), np.uint32), np.ones((1, 1), np.float32)
    counters[1, 0] = 1
    program = recorded(lambda: (_native.barrier(counters, 0), KERNELS.scale_add(x, x, 2.0, None)))
    other_rank = threading.Timer(1, _native.barrier, [counters, 1])
    other_rank.start()
    left, waited, _ = _native.replay(program, 0)
    assert waited > 0.05
    assert (left, x.item()) == (1, 2)
    assert (_native.replay(program, left)[0], x.item()) == (None, 4)


def micro_batches(program, rows, bounds):
    return _native.replay_micro_batches(
        program, rows, np.array(bounds, np.int32), np.zeros(len(bounds) - 1, np.int32), 60.0
    )


def test_a_dry_recording_runs_nothing_until_its_micro_batches_do():
    x = np.ones((5, 1), np.float32)
    _native.start_recording(True)
    KERNELS.scale_add(x, x, 2.0, None)
    program = _native.stop_recording()
    assert micro_batches(program, 6, [0, 6]) is None
    assert micro_batches(program, 5, [1, 2, 4]) == 0
    assert x.ravel().tolist() == [1, 2, 2, 2, 1]
    for bounds in ([-1, 2], [0, 6], [0, 3, 2]):
        with pytest.raises(ValueError, match="the bounds must rise"):
            micro_batches(program, 5, bounds)


def test_a_micro_batch_checks_its_indices():
    cache = np.zeros((1, 2, 4, 16), np.float32), np.zeros((1, 2, 16, 16), np.float32)
    _native.start_recording(True)
    KERNELS.rotate_and_store(np.ones((2, 8), np.float32), None, np.array([0, 32], np.int32), *cache)
    with pytest.raises(ValueError, match="a slot is outside the cache"):
        micro_batches(_native.stop_recording(), 2, [0, 1, 2])


@pytest.mark.parametrize("threads", [2, 7])
def test_the_threads_do_every_task_once(threads):
    """Jobs of every size follow each other closely, and the last has more tasks than one round of the pool takes."""
    x, rows = np.zeros((600_000, 1), np.float32), [*range(1, 200)] * 20
    ones = np.ones_like(x)
    _native.set_threads(threads)
    for count in [*rows, len(x)]:
        KERNELS.scale_add(x[:count], x[:count], 1.0, ones[:count])
    _native.set_threads(1)
    np.testing.assert_array_equal(x[:, 0], 1 + 20 * np.maximum(199 - np.arange(len(x)), 0))
