"""What sampling, beams, a schema, a flood of bad requests and a long prompt cost, and what caching and guessing save.

python -m benchmarks.features [SECTION ...]
"""

import itertools
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import tprank
from benchmarks.report import MODEL, Report, alternate, per_second
from tests.support import Wire
from tprank.client import measure

SERVE = partial(tprank.serve, MODEL, ranks=2, threads=1, weights="bfloat16", quiet=True)
INVENT = "Write a short story about a lighthouse keeper who finds a strange bottle."
QUOTE = (
    "Correct the spelling in this text, and change nothing else:\n\nThe comittee met on Tuesday to discuss the new "
    "libary. Most members agreed that the old building was too small for the growing town, and that its roof would not "
    "last another winter. The treasurer warned that the budget was allready stretched, but she promised to look for "
    "grants before the next meeting. Several residents asked for longer opening hours and a seperate room for children."
)
STORY = "Once upon a time, in a village at the edge of the forest,"


def sampling(report, server, client, prompt):
    decode = partial(measure.decode_speed, client, client.tokenize(STORY), 64)
    got = alternate({"top_p": partial(decode, temperature=1, top_p=0.9), "greedy": decode})
    report.add_ratio("decode with top_p=0.9, over greedy", got["top_p"], got["greedy"], ">=", 0.92)


def beams(report, server, client, prompt):
    generate = partial(measure.seconds_to_generate, client, client.tokenize(STORY), 64)
    got = alternate({"beams": partial(generate, num_beams=4), "greedy": generate})
    report.add_ratio("time for 4 beams, over greedy", got["beams"], got["greedy"], "<=", 2, "s")


def schema(report, server, client, prompt):
    person = {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"type": "string"}}}
    people = {"type": "array", "minItems": 30, "items": person | {"type": "object", "required": ["name", "age", "job"]}}
    for streams in (1, 16):
        speed = partial(per_second, streams * 64)
        ask = partial(client.generate, ["A list of people, as JSON:"] * streams, max_tokens=64, ignore_eos=True)
        assert all(answer.completion_tokens == 64 for answer in ask(json_schema=people))
        got = alternate({"schema": partial(speed, partial(ask, json_schema=people)), "free": partial(speed, ask)}, 9)
        report.add_ratio(f"{streams} at once under a schema, over free", got["schema"], got["free"], ">=", 0.9)


def _send_invalid(endpoint_file, flowing, stop, rate):
    bad = [{"temperature": -1}, {"prompt": [-1]}, {"temprature": 1}, {"max_tokens": 10**9}, {"prompt": ""}]
    with Wire(endpoint_file) as wire:
        wire.ask({"op": "hello"})
        start, sent, answered = time.perf_counter(), 0, 0
        while not stop.is_set() and sent < 100_000:
            while sent < 500 * (time.perf_counter() - start):
                wire.send({"op": "generate", "prompt": "Hello"} | bad[sent % len(bad)], b"%d" % sent)
                sent += 1
            while wire.socket.poll(0):
                answered += wire.receive()[1]["error"] == "InvalidRequest"
                flowing.set()
            time.sleep(0.002)
        rate.value = answered / (time.perf_counter() - start)


def flood(report, server, client, prompt):
    decode, rates = partial(measure.decode_speed, client, client.tokenize(STORY), 128), []

    def flooded():
        context = multiprocessing.get_context("fork")
        flowing, stop, rate = context.Event(), context.Event(), context.Value("d")
        sender = context.Process(target=_send_invalid, args=(server.endpoint_file, flowing, stop, rate))
        sender.start()
        flowing.wait(30)
        speed = decode()
        stop.set()
        sender.join()
        rates.append(rate.value)
        return speed

    got = alternate({"flooded": flooded, "alone": decode})
    name = f"a stream beside {statistics.median(rates):.0f} refused requests a second, over alone"
    report.add_ratio(name, got["flooded"], got["alone"], ">=", 0.7)


def prefix(report, server, client, prompt):
    stem = []

    def first_token(fresh):
        if fresh:
            stem[:] = prompt(1000)
        return measure.seconds_to_generate(client, stem + prompt(16), 1)

    got = alternate({"cold": partial(first_token, True), "warm": partial(first_token, False)})
    report.add_ratio("first token, cold over a repeated 1,000-token prefix", got["cold"], got["warm"], ">=", 10, "s")


def gaps(report, server, client, prompt):
    longest, prefills = [], []
    for _ in range(5):
        with ThreadPoolExecutor(1) as pool, client.stream(STORY, max_tokens=2000, ignore_eos=True) as stream:
            next(stream)
            arrivals = [time.perf_counter()]
            prefill = pool.submit(measure.seconds_to_generate, client, prompt(2000), 1)
            while not prefill.done():
                next(stream)
                arrivals.append(time.perf_counter())
        longest.append(max(later - earlier for earlier, later in itertools.pairwise(arrivals)))
        prefills.append(prefill.result())
    report.add_ratio("a stream's longest gap, over a 2,000-token prefill beside it", longest, prefills, "<", 0.1, "s")


def speculation(report, server, client, prompt):
    with SERVE() as guessing:
        clients = {"on": guessing.client(), "off": client}
        cases = {"quotes the prompt": (QUOTE, 80, 5, 1.6), "doesn't": (INVENT, 160, 11, 0.97)}  # 3% needs more pairs
        for name, (question, tokens, rounds, target) in cases.items():
            ids = client.tokenize(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
            runs = {label: partial(measure.decode_speed, one, ids, tokens) for label, one in clients.items()}
            got = alternate(runs, rounds)
            report.add_ratio(f"speculation on over off, where the answer {name}", got["on"], got["off"], ">=", target)


SECTIONS = {section.__name__: section for section in (sampling, beams, schema, flood, prefix, gaps, speculation)}

if __name__ == "__main__":
    report = Report()
    with SERVE(no_speculation=True) as server, server.client() as client:
        prompt = partial(measure.random_prompt, client.info()["vocab_size"])
        measure.decode_speed(client, prompt(256), 8)
        for name in sys.argv[1:] or SECTIONS:
            SECTIONS[name](report, server, client, prompt)
    report.exit()
