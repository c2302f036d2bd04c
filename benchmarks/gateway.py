"""What HTTP costs, and how many streams it holds. The load comes from the official openai package.

python -m benchmarks.gateway [ROUNDS]
"""

import asyncio
import sys
import time
from functools import partial

import openai

import tprank
from benchmarks.report import MODEL, Report, alternate
from tests.frontend.chat_formats import FAMILIES
from tests.support import ANY_PORT
from tprank.frontend.chat.formats import HERMES, THINK
from tprank.frontend.chat.layout import AnswerLayout
from tprank.frontend.chat.parser import AnswerParser
from tprank.protocol.tools import ToolPolicy

TOOLS = [{"type": "function", "function": {"name": "save", "parameters": {"properties": {"text": {"type": "string"}}}}}]


def question(number):
    return [{"role": "user", "content": f"Tell me a story about the number {number}."}]


async def over_http(http, number, tokens, **extra):
    options = {"max_tokens": tokens, "stream": True, "extra_body": {"ignore_eos": True}, **extra}
    stream = await http.chat.completions.create(model=MODEL, messages=question(number), **options)
    return "".join([event.choices[0].delta.content or "" async for event in stream])


async def over_zeromq(client, number, tokens):
    return "".join(
        [chunk.text async for chunk in client.stream_chat(question(number), max_tokens=tokens, ignore_eos=True)]
    )


async def speed(ask, client):
    start = time.perf_counter()
    await asyncio.gather(*(ask(client, number, 64) for number in range(16)))
    return 16 * 64 / (time.perf_counter() - start)


def parsing_seconds(tokens):
    """For an answer that is a third each of reasoning, content and a call, in tokens of four characters."""
    words, family = "a <b" * (tokens // 3), FAMILIES["hermes"]
    text = family.thought % words + words + family.calls(("save", {"text": words}))
    layout, functions = AnswerLayout.of(THINK, HERMES), ToolPolicy.of(TOOLS, "auto").functions
    parser = AnswerParser(layout.splitter(""), (layout,), functions, takes_bare=True, is_held=False)
    start = time.perf_counter()
    for at in range(0, len(text), 4):
        parser.push(text[at : at + 4])
        parser.take()
    assert len(parser.close()) == 1
    return time.perf_counter() - start


async def crowd(http, client):
    """The most requests that were open at once, and how many streams differ from the ZeroMQ client's."""
    streams, most = (
        asyncio.gather(*(over_http(http, number % 20, 16) for number in range(500)), return_exceptions=True),
        0,
    )
    while not streams.done():
        stats = await client.stats()
        most = max(most, stats["running"] + stats["waiting"])
        await asyncio.sleep(0.5)
    expected = await asyncio.gather(*(over_zeromq(client, number, 16) for number in range(20)))
    return most, sum(text != expected[number % 20] for number, text in enumerate(streams.result()))


if __name__ == "__main__":
    report, rounds = Report(), int(sys.argv[1]) if sys.argv[1:] else 9
    long, short = alternate({tokens: partial(parsing_seconds, tokens) for tokens in (30_000, 3_000)}).values()
    report.add_ratio("parsing 30,000 tokens, over 3,000", long, short, "<=", 11, "s")
    with tprank.serve(MODEL, ranks=2, threads=1, http=ANY_PORT, quiet=True) as server, asyncio.Runner() as loop:
        http = openai.AsyncOpenAI(base_url=server.base_url, api_key=server.api_key, max_retries=0)
        client = tprank.AsyncClient(server.endpoint_file)
        runs = {
            "HTTP": lambda: loop.run(speed(over_http, http)),
            "HTTP with tools": lambda: loop.run(speed(partial(over_http, tools=TOOLS), http)),
            "ZeroMQ": lambda: loop.run(speed(over_zeromq, client)),
        }
        alternate(runs, 1)
        got = alternate(runs, rounds)
        for name in ("HTTP", "HTTP with tools"):
            report.add_ratio(f"16 streams through {name}, over ZeroMQ", got[name], got["ZeroMQ"], ">=", 0.93)
        most, lost = loop.run(crowd(http, client))
        report.add("streams open at once", most, ">=", 500)
        report.add("streams lost or changed", lost, "<=", 0)
    report.exit()
