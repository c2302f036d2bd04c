"""What HTTP costs, and how many streams it holds. The load comes from the official openai package.

python -m tests.benchmarks.gateway
"""

import asyncio
import time

import openai

import tprank
from tests.benchmarks.report import MODEL, Report, alternate
from tests.support import ANY_PORT


def question(number):
    return [{"role": "user", "content": f"Tell me a story about the number {number}."}]


async def over_http(http, number, tokens):
    options = {"max_tokens": tokens, "stream": True, "extra_body": {"ignore_eos": True}}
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
    report = Report()
    with tprank.serve(MODEL, ranks=2, threads=1, http=ANY_PORT, quiet=True) as server, asyncio.Runner() as loop:
        http = openai.AsyncOpenAI(base_url=server.base_url, api_key=server.api_key, max_retries=0)
        client = tprank.AsyncClient(server.endpoint_file)
        runs = {
            "HTTP": lambda: loop.run(speed(over_http, http)),
            "ZeroMQ": lambda: loop.run(speed(over_zeromq, client)),
        }
        alternate(runs, 1)
        report.add_ratio("16 streams through HTTP, over ZeroMQ", *alternate(runs, 9).values(), ">=", 0.93)
        most, lost = loop.run(crowd(http, client))
        report.add("streams open at once", most, ">=", 500)
        report.add("streams lost or changed", lost, "<=", 0)
    report.exit()
