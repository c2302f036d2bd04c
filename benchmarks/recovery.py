"""How fast failures are noticed and mended, and what a second replica adds.

    python -m benchmarks.recovery [SECTION ...]

Needs two cores to itself. Exits 1 if a target is missed.
"""

import argparse
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import tprank
from tests.launcher.harness import STREAMS, kill, rank_pid
from tests.models import vision
from tests.pictures import make_vision_model, noise
from tests.support import wait_until
from tests.tiny import HYBRIDS, make_checkpoint
from tprank.client import measure
from tprank.launcher.display import table
from tprank.weights.hub import fetch

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
RUNS = 3
KILLS = 200


class Figure(NamedTuple):
    name: str
    value: str
    target: str = ""
    met: bool | None = None


def under(name, seconds, limit):
    return Figure(name, f"{seconds:.2f} s", f"< {limit:.1f} s", seconds < limit)


def ratio(name, speeds, least=None):
    one, two = (median(runs) for runs in zip(*speeds, strict=True))
    value = f"{two / one:.2f} x ({two:.1f} / {one:.1f} tokens/s)"
    return Figure(name, value, f">= {least} x", two / one >= least) if least else Figure(name, value)


def serve(**options):
    return tprank.serve(MODEL, weights="bfloat16", quiet=True, **options)


def states(server):
    return [replica["state"] for replica in json.loads(server.endpoint_file.read_text())["replicas"]]


def prompt(client, length):
    return measure.random_prompt(client.info()["vocab_size"], length)


def disturb(server, client, rank, number):
    """Signal a rank of replica 0 under load: the seconds until that is noticed, and the longest pause of any stream."""
    victim, under_way = rank_pid(client, rank), threading.Semaphore(0)

    def longest_pause(tokens):
        arrivals = []
        for _ in client.stream(tokens, max_tokens=24, ignore_eos=True):
            arrivals.append(time.monotonic())
            if len(arrivals) == 12:
                under_way.release()
        return max(later - earlier for earlier, later in itertools.pairwise(arrivals))

    with ThreadPoolExecutor(STREAMS) as pool:
        pauses = pool.map(longest_pause, [prompt(client, 8) for _ in range(STREAMS)])
        assert all(under_way.acquire(timeout=60) for _ in range(STREAMS))
        os.kill(victim, number)
        signalled = time.monotonic()
        wait_until(lambda: states(server)[0] == "restarting", 60)
        return time.monotonic() - signalled, max(pauses)


def restart():
    started = time.monotonic()
    with serve(ranks=2) as server, server.client() as client:
        start_up = time.monotonic() - started
        noticed, paused = zip(*(disturb(server, client, rank, signal.SIGKILL) for rank in (1, 0, 1)), strict=True)
    yield under("killed rank noticed, worst of 3", max(noticed), 2)
    yield under(f"tokens flow again, worst of 3 (start-up: {start_up:.1f} s)", max(paused), start_up + 3)


def failover():
    pauses = []
    with serve(ranks=1, replicas=2) as server, server.client() as client:
        for _ in range(RUNS):
            wait_until(lambda: len(client.info()["ranks"]) == 2, 120)
            pauses.append(disturb(server, client, 0, signal.SIGKILL)[1])
    yield under("tokens flow again with a second replica, worst of 3", max(pauses), 2)


def stall():
    with serve(ranks=2) as server, server.client() as client:
        for rank in (1, 0):
            yield under(f"stopped rank {rank} noticed", disturb(server, client, rank, signal.SIGSTOP)[0], 30)


def prefill():
    """The whole prompt is one step, which the default step size would never allow."""
    with serve(ranks=2, max_batch_tokens=6000) as server, server.client() as client:
        before = client.info()["ranks"]
        seconds = measure.seconds_to_generate(client, prompt(client, 6000), 1)
        alarms = int(client.info()["ranks"] != before)
    yield Figure(f"false alarms in a prefill step of {seconds:.0f} s", str(alarms), "0", alarms == 0)


def kills():
    """Of either of two stages. Every request is a seed, and is answered again at the end, undisturbed."""

    def answer(seed):
        params = {"seed": seed, "temperature": 1, "max_tokens": 50 + seed * 37 % 400, "logprobs": 0, "ignore_eos": True}
        try:
            pieces = list(client.stream("a", **params)) if seed % 2 else [client.generate("a", **params)]
        except tprank.TprankError as error:
            return error
        return "".join(piece.text for piece in pieces), [value for piece in pieces for value in piece.logprobs]

    def ask_until_done():
        while not done.is_set():
            seed = next(seeds)
            answers[seed] = answer(seed)

    answers, seeds, done, dice = {}, itertools.count(), threading.Event(), random.Random(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        tprank.serve(make_checkpoint(folder, "llama"), ranks=2, stages=2, restarts=KILLS, quiet=True) as server,
        server.client() as client,
        ThreadPoolExecutor(STREAMS) as pool,
    ):
        askers = [pool.submit(ask_until_done) for _ in range(STREAMS)]
        try:
            for number in range(KILLS):
                print(f"  kill {number + 1}, after {len(answers)} requests", file=sys.stderr)
                victim = rank_pid(client, dice.randrange(2))  # waits for the restart
                time.sleep(dice.uniform(0.05, 1))
                kill(victim)
                wait_until(lambda: states(server) == ["restarting"])
        finally:
            done.set()
        for asker in askers:
            asker.result()
        lost = sum(isinstance(given, tprank.TprankError) for given in answers.values())
        differing = sum(
            given != again for given, again in zip(answers.values(), pool.map(answer, answers), strict=True)
        )
    name = f"requests lost, changed, of {len(answers)} in {KILLS} kills"
    yield Figure(name, f"{lost}, {differing - lost}", "0, 0", lost == differing == 0)


def families():
    """Tiny models whose caches hold more than keys and values, or that see images. Each loses a rank in mid-stream."""
    makers = {name: partial(make_checkpoint, family=name) for name in (*HYBRIDS, "gemma4_text")}
    makers |= {name: partial(make_vision_model, **how) for name, how in vision.MODELS.items() if "qwen" in name}
    params = {"temperature": 1, "seed": 3, "logprobs": 0, "max_tokens": 400, "ignore_eos": True}
    for name, make in makers.items():
        question = ("What is this?", noise(0)) if name in vision.MODELS else "What is this?"
        with tempfile.TemporaryDirectory() as folder:
            make(Path(folder))
            with tprank.serve(folder, ranks=2, quiet=True) as server, server.client() as client:
                expected, victim = client.generate(question, **params), rank_pid(client, 1)
                first = next(stream := client.stream(question, **params))
                kill(victim)
                is_same = [value for chunk in (first, *stream) for value in chunk.logprobs] == expected.logprobs
                was_resumed = client.stats()["requests_done"] == 1  # by the new ranks
        yield Figure(f"{name}: resumed; the same bits", f"{was_resumed}; {is_same}", "both", was_resumed and is_same)


def replicas():
    def speed(client, requests):
        return measure.job_speed([client] * requests, [prompt(client, 16) for _ in range(requests)], 16)

    with (
        serve(ranks=1, threads=1) as single,
        serve(ranks=1, threads=1, replicas=2) as double,
        single.client() as one,
        double.client() as two,
    ):
        for client in (one, two):
            speed(client, 2)
        speeds = [[speed(client, 64) for client in (one, two)] for _ in range(RUNS)]
    yield ratio("64 requests at once, 2 one-core replicas / 1", speeds, 1.7)


SECTIONS = {section.__name__: section for section in (restart, failover, stall, prefill, kills, families, replicas)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; by default, all")
    names = parser.parse_args().sections or list(SECTIONS)
    if unknown := [name for name in names if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}")
    fetch(MODEL)  # a download is not start-up time
    figures = [figure for name in names for figure in SECTIONS[name]()]
    verdicts = {True: "met", False: "MISSED", None: ""}
    print(table([["figure", "measured", "target", ""], *([*figure[:3], verdicts[figure.met]] for figure in figures)]))
    return int(any(figure.met is False for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
