"""20,000 mixed requests from 64 clients on a tiny model, with random cancels, killed clients and bad input.

python -m benchmarks.soak [REQUESTS]
"""

import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import psutil

import tprank
from benchmarks.report import Report
from tests.service.workload import mixed_calls, run_call
from tests.support import ENDLESS, is_idle, wait_until
from tests.tiny import make_checkpoint

CLIENTS = 64
BAD = [
    {"prompt": [-1]},
    {"prompt": ""},
    {"prompt": "a", "top_p": 7},
    {"prompt": "a", "n": 10**9},
    {"prompt": "a" * 10**5},
]


def one_request(client, rng, calls, solo):
    dice = rng.random()
    if dice < 0.1:
        try:
            client.generate(**rng.choice(BAD))
        except tprank.InvalidRequest:
            return "refused"
        return "wrong"
    index = rng.randrange(len(calls))
    method, arguments, params = calls[index]
    if dice < 0.4 and method == "generate" and params.get("max_tokens") == 120:
        with client.stream(*arguments, **params) as stream:
            head = [token for _ in range(rng.randint(1, 15)) for token in next(stream).token_ids]
        return "cancelled" if head == solo[index][0].token_ids[: len(head)] else "wrong"
    return "right" if run_call(client, calls[index]) == solo[index] else "wrong"


def client_loop(server, seed, count, calls, solo, outcomes):
    rng = random.Random(seed)
    with server.client(timeout=300) as client:
        for _ in range(count):
            try:
                outcomes.append(one_request(client, rng, calls, solo))
            except tprank.TprankError as error:
                print(repr(error), file=sys.stderr)
                outcomes.append("lost")


def doomed_client(endpoint_file, started):
    client = tprank.Client(endpoint_file)
    streams = [client.stream("doomed", n=2, **ENDLESS | {"max_tokens": 500}) for _ in range(4)]
    next(streams[0])
    started.set()
    time.sleep(60)


def kill_a_client(server):
    context = multiprocessing.get_context("fork")
    started = context.Event()
    process = context.Process(target=doomed_client, args=(server.endpoint_file, started))
    process.start()
    assert started.wait(60), "a forked client got no token"
    time.sleep(random.random() / 4)
    process.kill()
    process.join()


def soak(report, server, total):
    monitor = server.client()
    calls = mixed_calls(240)
    solo = [run_call(monitor, call) for call in calls]
    ranks = [psutil.Process(rank["pid"]) for rank in monitor.info()["ranks"]]
    outcomes, memory, kills = [], [], 0
    with ThreadPoolExecutor(CLIENTS) as pool:
        count = -(-total // CLIENTS)
        loops = [pool.submit(client_loop, server, seed, count, calls, solo, outcomes) for seed in range(CLIENTS)]
        while wait(loops, timeout=1).not_done:
            memory.append((len(outcomes), sum(rank.memory_info().rss for rank in ranks)))
            kill_a_client(server)
            kills += 1
        for loop in loops:
            loop.result()
    wait_until(lambda: is_idle(monitor))
    counts, stats = Counter(outcomes), monitor.stats()
    detail = f"{len(outcomes):,} calls {dict(counts)}, {kills} clients killed, {stats['preemptions']:,} preemptions"
    report.add("requests lost or wrong", counts["lost"] + counts["wrong"], "<=", 0, detail)
    report.add("KV tokens in use at the end", stats["kv_tokens_used"], "<=", 0)
    second_half = [size for done, size in memory if done >= total / 2]
    start, end = statistics.median(second_half[:3]), statistics.median(second_half[-3:])
    report.add(
        "the ranks' memory growth over the second half, %",
        100 * (end / start - 1),
        "<",
        1,
        f"{start / 1e6:.1f} to {end / 1e6:.1f} MB",
    )


if __name__ == "__main__":
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        make_checkpoint(folder, "llama")
        with tprank.serve(folder, ranks=2, kv_cache_tokens=4096, quiet=True) as server:
            soak(report, server, int(sys.argv[1]) if sys.argv[1:] else 20_000)
    report.exit()
