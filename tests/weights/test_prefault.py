"""The KV cache's next pages are committed while the rank is idle."""

import ctypes
import mmap
import resource
import threading
import time

import numpy as np
import pytest

from tests.support import wait_until
from tprank.backends.native import prefault
from tprank.backends.native.prefault import Prefaulter
from tprank.weights.memory import reserve

MB = 2**20


def resident(memory):
    pages = np.zeros(len(memory) // mmap.PAGESIZE, np.uint8)
    arguments = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory)), ctypes.c_void_p(pages.ctypes.data)
    assert ctypes.CDLL(None).mincore(*arguments) == 0
    return np.count_nonzero(pages & 1) * mmap.PAGESIZE


def settle():
    wait_until(lambda: all(thread.name != "tprank-prefault" for thread in threading.enumerate()))


@pytest.mark.parametrize(("size", "used", "committed"), [(64, 4, 8), (64, 20, 32), (11, 8, 11), (64, 1, 1)])
def test_as_much_again_is_committed_up_to_a_limit(monkeypatch, size, used, committed):
    monkeypatch.setattr(prefault, "MOST_AHEAD", 12 * MB)
    memory = reserve(size * MB, huge_pages=False)
    with Prefaulter(memory).step(used * MB):
        memory[: used * MB] = 1
    settle()
    assert resident(memory) == committed * MB


def test_the_next_step_takes_no_faults_and_no_byte_changes():
    memory = reserve(32 * MB, huge_pages=False)
    with Prefaulter(memory).step(8 * MB):
        memory[: 9 * MB] = 7  # as a block that was copied for a sequence which the step doesn't have
    settle()
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    memory[9 * MB : 16 * MB] += 1
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 20  # of 1,792 pages
    assert (memory[: 9 * MB] == 7).all()
    assert (memory[9 * MB : 16 * MB] == 1).all()


def test_nothing_is_committed_during_a_step_on_any_cache(monkeypatch):
    monkeypatch.setattr(prefault, "IDLE_SECONDS", 0.3)
    memory = reserve(32 * MB, huge_pages=False)
    with Prefaulter(memory).step(8 * MB):
        pass
    with Prefaulter(reserve(MB, huge_pages=False)).step(0):
        time.sleep(1)
        assert resident(memory) == 0
    settle()
    assert resident(memory) == 8 * MB


def test_a_step_succeeds_where_no_thread_can_start():
    memory, usual = reserve(32 * MB, huge_pages=False), threading.stack_size(2**50)
    try:
        with Prefaulter(memory).step(8 * MB):
            pass
    finally:
        threading.stack_size(usual)
    settle()
    assert resident(memory) == 0
