"""What a decode step costs beyond its matmuls: sampling, Python, and what asynchronous scheduling hides of that.

python -m benchmarks.step [--rounds N] [sampling] [overhead] [overlap]
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from functools import partial
from typing import NamedTuple

import tprank
from benchmarks.report import MODEL, Report, alternate
from benchmarks.shapes import random_llama

SECONDS = 2
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "temperature 1": {"temperature": 1},
    "top_k 50": {"temperature": 1, "top_k": 50},
    "top_p 0.9": {"temperature": 1, "top_p": 0.9},
}

serve = partial(tprank.serve, threads=1, no_speculation=True, quiet=True)


class Step(NamedTuple):
    milliseconds: float
    outside: float  # the share of rank 0's time in which it is neither in a kernel nor at a barrier


def decode(client, streams, temperature=0, **params):
    """The mean step while so many streams decode, by the server's own counters."""
    params |= {"temperature": temperature, "max_tokens": 2000, "ignore_eos": True, "stop": []}
    with contextlib.ExitStack() as stack:
        for stream in [stack.enter_context(client.stream([5 + each] * 8, **params)) for each in range(streams)]:
            next(stream)
        before = client.stats()
        time.sleep(SECONDS)
        after = client.stats()
    seconds, steps, rows = (after[name] - before[name] for name in ("uptime", "steps", "sequence_steps"))
    assert rows == streams * steps
    replayed = after["ranks"][0]["replay_seconds"] - before["ranks"][0]["replay_seconds"]
    return Step(1000 * seconds / steps, 1 - replayed / seconds)


def milliseconds(*arguments, **params):
    return decode(*arguments, **params).milliseconds


def sampling(report, rounds):
    """The model is little but an LM head. Its random logits are flat, which is the worst case for top-p."""
    shapes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    with tempfile.TemporaryDirectory() as folder:
        model = random_llama(folder, **shapes, num_hidden_layers=1, vocab_size=151_936)
        with serve(model, ranks=2) as server, server.client() as client:
            got = alternate({name: partial(milliseconds, client, 64, **SAMPLINGS[name]) for name in SAMPLINGS}, rounds)
    for name in list(SAMPLINGS)[1:]:
        report.add_ratio(f"a step of 64 streams with {name}, over greedy", got[name], got["greedy"], "<=", 2, "ms")


def overhead(report, rounds):
    with serve(MODEL, ranks=2) as server, server.client() as client:
        got = alternate({streams: partial(decode, client, streams) for streams in (1, 64)}, rounds)
    for streams, most in [(1, 3), (64, 5)]:
        step = Step(*map(statistics.median, zip(*got[streams], strict=True)))
        name = f"per cent of a step outside kernels and barriers, {streams} streams"
        report.add(name, 100 * step.outside, "<", most, f"a step of {step.milliseconds:.1f} ms")


def overlap(report, rounds):
    """On two cores, one rank leaves a core free for Python, and two leave none."""
    for ranks in (1, 2):
        with contextlib.ExitStack() as stack:
            clients = {
                way: stack.enter_context(serve(MODEL, ranks=ranks, weights="int8", async_scheduling=way)).client()
                for way in ("on", "off")
            }
            for streams in (1, 64):
                got = alternate({way: partial(milliseconds, clients[way], streams) for way in clients}, rounds)
                name = f"speed with --async-scheduling on over off, {ranks} ranks, {streams} streams"
                report.add_ratio(name, got["off"], got["on"], ">=", 1 if ranks == 1 else 0.9, "ms")


SECTIONS = {section.__name__: section for section in (sampling, overhead, overlap)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments, report = parser.parse_args(), Report()
    for name in arguments.sections:
        SECTIONS[name](report, arguments.rounds)
    report.exit()
