"""What a draft model saves one stream of ordinary chat, and what it costs 16 clients.

python -m benchmarks.draft [WEIGHTS ...]
"""

import sys
import time
from functools import partial
from itertools import cycle

import tprank
from benchmarks.report import LARGE_MODEL, Report, alternate
from tprank.client import measure

TARGET, DRAFT = LARGE_MODEL, "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Why do the seasons change?",
    "Write a polite email that asks my landlord to mend the heating.",
    "Write a Python function that merges two sorted lists.",
    "Suggest what to see on a weekend in Lisbon.",
    "Tell a short story about a lighthouse keeper who finds a strange bottle.",
]
TOKENS = 64


def answer_speed(client, questions, temperature):
    """Tokens a second of the next question's answer, from asking it."""
    start, messages = time.perf_counter(), [{"role": "user", "content": next(questions)}]
    answer = client.chat(messages, max_tokens=TOKENS, temperature=temperature, seed=0)
    return answer.completion_tokens / (time.perf_counter() - start)


def load_speed(clients):
    prompts = [measure.random_prompt(clients[0].info()["vocab_size"], 8) for _ in clients]
    return measure.job_speed(clients, prompts, 24)


def compare(report, weights):
    serve = partial(tprank.serve, TARGET, ranks=2, threads=1, weights=weights, kv_cache_tokens=4096, quiet=True)
    with serve(draft=DRAFT) as drafting, serve() as plain:
        crowds = {"with": [drafting.client() for _ in range(16)], "without": [plain.client() for _ in range(16)]}
        for crowd in crowds.values():
            answer_speed(crowd[0], iter(["Who are you?"]), 0)
        for temperature in (0, 0.7):
            runs = {
                name: partial(answer_speed, crowd[0], cycle(QUESTIONS), temperature) for name, crowd in crowds.items()
            }
            got = alternate(runs, len(QUESTIONS))
            least = 1.6 if (weights, temperature) == ("bfloat16", 0) else 1.0
            report.add_ratio(f"{weights}: chat at temperature {temperature}", got["with"], got["without"], ">=", least)
        got = alternate({name: partial(load_speed, crowd) for name, crowd in crowds.items()})
        report.add_ratio(f"{weights}: 16 clients", got["with"], got["without"], ">=", 0.97)


if __name__ == "__main__":
    report = Report()
    for weights in sys.argv[1:] or ("bfloat16", "int4"):
        compare(report, weights)
    report.exit()
