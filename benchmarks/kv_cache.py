"""What --kv-dtype int8 costs in perplexity, and what it gains in decoding after a long prompt, on 2 ranks.

python -m benchmarks.kv_cache {perplexity,speed} [--model MODEL] [--weights FORMAT]
"""

import argparse
import math
from contextlib import ExitStack
from functools import partial
from pydoc_data.topics import topics

import numpy as np

import tprank
from benchmarks.report import MODEL, Report, alternate
from tprank.client import measure

WINDOW, WINDOWS, CONTEXT = 2048, 4, 4096
TEXT = "\n\n".join(" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))


def perplexity(report, name, clients):
    """Of every token but a window's first. The standard error is that of the tokens' own differences."""
    tokens = clients["int8"].tokenize(TEXT[: 8 * WINDOWS * WINDOW])
    windows = np.reshape(tokens[: WINDOWS * WINDOW], (WINDOWS, WINDOW)).tolist()
    rounded, plain = (np.concatenate([client.score(each).logprobs for each in windows]) for client in clients.values())
    error = 100 * np.std(plain - rounded) / math.sqrt(len(plain))
    detail = f"{math.exp(-rounded.mean()):.4f} and {math.exp(-plain.mean()):.4f}; standard error {error:.2f}%"
    report.add(f"{name}: perplexity over float16's, %", 100 * math.expm1((plain - rounded).mean()), "<=", 0.3, detail)


def speed(report, name, clients):
    prompt = measure.random_prompt(clients["int8"].info()["vocab_size"], CONTEXT)
    got = alternate({dtype: partial(measure.decode_speed, client, prompt, 64) for dtype, client in clients.items()})
    report.add_ratio(f"{name}: decode after {CONTEXT} tokens over float16's", got["int8"], got["float16"], ">=", 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("figure", choices=["perplexity", "speed"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--weights", default="auto")
    arguments, report = parser.parse_args(), Report()
    options = {"ranks": 2, "threads": 1, "weights": arguments.weights, "no_speculation": True, "quiet": True}
    with ExitStack() as servers:
        clients = {
            dtype: servers.enter_context(tprank.serve(arguments.model, kv_dtype=dtype, name=dtype, **options)).client()
            for dtype in ("int8", "float16")
        }
        name = f"{arguments.model.rpartition('/')[2]}, {clients['int8'].info()['weights']}"
        (perplexity if arguments.figure == "perplexity" else speed)(report, name, clients)
    report.exit()
