"""Timings of a deployment, as a client sees them. Prompts are random ids, so the prefix cache can't help."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tprank.client.blocking import Client

_PLAIN: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "stop": []}


def random_prompt(vocab_size: int, length: int) -> list[int]:
    return random.choices(range(vocab_size), k=length)


def decode_speed(client: Client, prompt: list[int], tokens: int, **params: Any) -> float:
    """Tokens a second of one stream, from its first token to `tokens` later."""
    arrivals = [time.perf_counter() for _ in client.stream(prompt, max_tokens=tokens + 1, **_PLAIN | params)]
    return tokens / (arrivals[-1] - arrivals[0])


def seconds_to_generate(client: Client, prompt: list[int], tokens: int, **params: Any) -> float:
    start = time.perf_counter()
    client.generate(prompt, max_tokens=tokens, **_PLAIN | params)
    return time.perf_counter() - start


def prefill_speed(client: Client, prompt: list[int]) -> float:
    """Prompt tokens a second, from sending the request to its first token."""
    return len(prompt) / seconds_to_generate(client, prompt, 1)


def job_speed(clients: list[Client], prompts: list[list[int]], tokens: int) -> float:
    """Prompt and new tokens a second, from when the clients all ask at once until the last has its answer."""
    with ThreadPoolExecutor(len(clients)) as pool:
        list(pool.map(Client.wait_ready, clients))
        start = time.perf_counter()
        list(pool.map(lambda client, prompt: seconds_to_generate(client, prompt, tokens), clients, prompts))
        return sum(len(prompt) + tokens for prompt in prompts) / (time.perf_counter() - start)
