"""Several streams at once from a running deployment, in one event loop. Each piece is printed as it arrives.

python docs/examples/async_streams.py
"""

import asyncio

import tprank

QUESTIONS = ["Why is the sky blue?", "What is a prime number?", "How do bees make honey?"]


async def ask(client, number, question):
    # Leaving this block early, as a cancelled task does, frees the request's place in the batch.
    async with client.stream_chat([{"role": "user", "content": question}], max_tokens=24) as stream:
        async for chunk in stream:
            print(number, repr(chunk.text), flush=True)


async def main():
    # The client's target is TPRANK_CONNECT, else the only live deployment.
    async with tprank.AsyncClient() as client, asyncio.TaskGroup() as group:
        for number, question in enumerate(QUESTIONS):
            group.create_task(ask(client, number, question))


if __name__ == "__main__":
    asyncio.run(main())
