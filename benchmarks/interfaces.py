"""The same work through HTTP and through `tprank batch`, against the Python client.

python -m benchmarks.interfaces [--works ...] [--rounds N] [--scale N]

The command's time includes its start, and the `openai` package sends the HTTP requests.
"""

import argparse
import asyncio
import compileall
import json
import tempfile
from functools import partial
from itertools import count
from pathlib import Path

import openai

import tprank
from benchmarks.report import MODEL, Report, alternate, per_second
from benchmarks.sentences import sentences
from benchmarks.tables import batch
from tests.support import ANY_PORT

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LABELS = ["syntax", "types", "errors"]
SCHEMA = {
    "type": "object",
    "properties": {"topic": {"type": "string", "maxLength": 40}, "is_rule": {"type": "boolean"}},
    "required": ["topic", "is_rule"],
    "additionalProperties": False,
}
PROSE = sentences(1000, 3, 80)
TOKENS = 48


def chats(texts):
    return [[{"role": "user", "content": text}] for text in texts]


async def ask(http, texts, **options):
    create = partial(http.chat.completions.create, model=MODEL, max_tokens=TOKENS, temperature=0, **options)
    await asyncio.gather(*(create(messages=chat) for chat in chats(texts)))


async def embed(http, texts):
    create = partial(http.embeddings.create, model=MINILM, extra_body={"truncate": True})
    await asyncio.gather(*(create(input=texts[first : first + 500]) for first in range(0, len(texts), 500)))


GREEDY = ["--max-tokens", TOKENS, "--temperature", 0]
WORKS = {  # the rows and what is asked of each; then the work for the client, for HTTP and for the command
    "chats": (
        (48, "Explain this: "),
        lambda client, texts: client.chat(chats(texts), max_tokens=TOKENS, temperature=0),
        ask,
        GREEDY,
    ),
    "schemas": (
        (64, "Give this text's topic as JSON: "),
        lambda client, texts: client.chat(chats(texts), max_tokens=TOKENS, temperature=0, json_schema=SCHEMA),
        partial(ask, response_format={"type": "json_schema", "json_schema": {"name": "topic", "schema": SCHEMA}}),
        [*GREEDY, "--json-schema", json.dumps(SCHEMA)],
    ),
    "labels": (
        (128, "Is this about syntax, types or errors? "),
        lambda client, texts: client.choose(chats(texts), LABELS),
        partial(ask, extra_body={"guided_choice": LABELS}),
        ["--labels", ",".join(LABELS)],
    ),
    "embeddings": ((4000, ""), lambda client, texts: client.embed(texts, truncate=True), embed, ["--truncate"]),
}


def compare(report, name, rounds, scale, folder):
    (rows, question), by_client, by_http, flags = WORKS[name]
    rows *= scale
    texts = [question + PROSE[row % len(PROSE)] for row in range(rows)]
    (source := folder / f"{name}.jsonl").write_text("".join(json.dumps({"body": text}) + "\n" for text in texts))
    outputs = (folder / f"{name}-{number}.jsonl" for number in count())
    options = {"weights": "int8", "no_prefix_cache": True, "http": ANY_PORT, "quiet": True}
    with tprank.serve(MINILM if name == "embeddings" else MODEL, **options) as server, asyncio.Runner() as loop:
        client, http = server.client(), openai.AsyncOpenAI(base_url=server.base_url, api_key=server.api_key)
        loop.run(by_http(http, texts[:4]))
        runs = {
            "client": partial(per_second, rows, by_client, client, texts),
            "HTTP": partial(per_second, rows, lambda: loop.run(by_http(http, texts))),
            "batch": lambda: rows / batch(server, source, next(outputs), "--template", "{body}", *flags)[0],
        }
        got = alternate(runs, rounds)
        loop.run(http.close())
    for interface in ("HTTP", "batch"):
        report.add_ratio(f"{name}: {interface} over the client", got[interface], got["client"], ">=", 0.95, "rows/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1, help="take so many times as many rows")
    given, report = parser.parse_args(), Report()
    compileall.compile_dir(Path(tprank.__file__).parent, quiet=1)  # as an installation is
    with tempfile.TemporaryDirectory() as scratch:
        for work in given.works:
            compare(report, work, given.rounds, given.scale, Path(scratch))
    report.exit()
