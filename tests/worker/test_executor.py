"""When the asynchronous executor hands a step's results over."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tprank.batch import Capacity
from tprank.worker import executor
from tprank.worker.warm_up import first_tokens

CAPACITY = Capacity(vocab_size=9, max_context=16, kv_blocks=1, max_batch_tokens=1, max_logit_rows=1)


@pytest.mark.parametrize("queues_kernels", [False, True])
def test_beside_a_gpu_results_wait_for_the_next_steps_launch_but_not_for_its_end(monkeypatch, queues_kernels):
    monkeypatch.setattr(executor, "_LAUNCH_SECONDS", 60)
    worker, turns = Mock(capacity=CAPACITY, device=Mock(queues_kernels=queues_kernels)), threading.Semaphore(2)

    def lead(command, batch):
        assert turns.acquire(timeout=60)
        worker.shard.runner.on_launched()
        assert turns.acquire(timeout=60)
        return SimpleNamespace(tokens=[])

    worker.lead = lead
    steps = executor.AsyncExecutor(worker)
    for _ in range(2):
        steps.submit(first_tokens(CAPACITY, 0), [])
    with ThreadPoolExecutor(1) as caller:
        first = caller.submit(steps.collect)
        if queues_kernels:
            with pytest.raises(TimeoutError):
                first.result(0.2)
            turns.release()
        assert (first.result(30), steps.is_done()) == ([], False)
    turns.release(2)
    assert steps.collect() == []
    steps.stop()
