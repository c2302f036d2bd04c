"""Whatever else is going on, a request gets the bits that it gets alone."""

import asyncio
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import tprank
from tests.service.workload import comparable, mixed_calls, run_call
from tests.support import bits, is_idle

CALLS = mixed_calls(48)


@pytest.fixture(scope="module")
def solo(tiny_model):
    with tprank.serve(tiny_model, ranks=1, threads=1, no_prefix_cache=True, no_speculation=True, quiet=True) as server:
        return [run_call(server.client(), call) for call in CALLS]


async def run_as_tasks(endpoint_file):
    async with tprank.AsyncClient(endpoint_file) as client:
        results = await asyncio.gather(*(getattr(client, name)(*given, **params) for name, given, params in CALLS))
    return [comparable(result) for result in results]


def run_from_everywhere(server):
    """All calls four times over, at once: from threads, forked and spawned processes, and asyncio tasks."""
    with server.client() as client:
        client.wait_ready()
        with (
            multiprocessing.get_context("fork").Pool(2) as forked,
            multiprocessing.get_context("spawn").Pool(2) as spawned,
            ThreadPoolExecutor(9) as threads,
        ):
            for pool in (forked, spawned):
                pool.map(partial(run_call, client), CALLS[:2], 1)  # so that they are running before the rest start
            pending = [pool.map_async(partial(run_call, client), CALLS, 1) for pool in (forked, spawned)]
            tasks = threads.submit(asyncio.run, run_as_tasks(server.endpoint_file))
            threaded = list(threads.map(partial(run_call, client), CALLS))
            return [threaded, tasks.result(), *(results.get(200) for results in pending)]


def test_every_kind_of_request_at_once_on_two_ranks(tiny_server, client, solo):
    assert run_from_everywhere(tiny_server) == [solo] * 4
    assert is_idle(client)


@pytest.mark.parametrize(
    "options",
    [
        {"ranks": 3, "max_batch_tokens": 64},
        {"ranks": 2, "threads": 2, "collectives": "mpi", "no_prefix_cache": True},
        {"ranks": 4, "max_batch_tokens": 13},
    ],
    ids=str,
)
def test_the_same_in_a_cache_that_forces_preemption(tiny_model, solo, options):
    with tprank.serve(tiny_model, kv_cache_tokens=256, quiet=True, **options) as server:
        assert run_from_everywhere(server) == [solo] * 4
        assert server.client().stats()["preemptions"] > 0
        assert is_idle(server.client())


def ask(client, index):
    return bits(client.generate(f"Story {index}:", max_tokens=12, ignore_eos=True, top_p=0.9, seed=index, logprobs=0))


def test_sixteen_threads_share_one_client_and_its_steps(smollm):
    alone = [ask(smollm, index) for index in range(16)]
    before = smollm.stats()["steps"]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(partial(ask, smollm), range(16))) == alone
    assert smollm.stats()["steps"] - before < 16 * 12 / 4


def test_four_forked_children_inherit_a_used_client(smollm):
    alone = [ask(smollm, index) for index in range(4)]
    context = multiprocessing.get_context("fork")
    start, results = context.Barrier(4), context.Queue()

    def child(index):
        smollm.wait_ready()
        start.wait()
        results.put((index, ask(smollm, index)))

    before = smollm.stats()["steps"]
    children = [context.Process(target=child, args=(index,)) for index in range(4)]
    for process in children:
        process.start()
    assert dict(results.get(timeout=100) for _ in children) == dict(enumerate(alone))
    for process in children:
        process.join()
    assert smollm.stats()["steps"] - before < 4 * 12 / 2
    assert ask(smollm, 0) == alone[0]
