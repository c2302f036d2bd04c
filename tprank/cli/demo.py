"""`tprank demo`."""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Annotated

import typer
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

import tprank
from tprank.settings import DEFAULT_MODEL
from tprank.terminal import printable

QUESTIONS = [
    "What is the capital of France?",
    "Why is the sky blue? Answer in one sentence.",
    "Write a Python function that adds two numbers.",
    "Give me one tip for sleeping well.",
]


def demo(model: Annotated[str, typer.Argument(help="A hub id or a folder.")] = DEFAULT_MODEL) -> None:
    """Start 2 ranks, stream the answers to several requests at once, and stop."""
    answers = dict.fromkeys(QUESTIONS, "")

    def view() -> Group:
        return Group(*(Text.assemble((f"> {q}\n", "bold"), printable(a.strip()), "\n") for q, a in answers.items()))

    with tprank.serve(model, ranks=2) as server, server.client() as client:
        templated = client.info()["chat_template"]

        def ask(question: str) -> None:
            messages = [{"role": "user", "content": question}]
            stream = (
                client.stream_chat(messages, max_tokens=80) if templated else client.stream(question, max_tokens=80)
            )
            for chunk in stream:
                answers[question] += chunk.text

        start = time.perf_counter()
        with ThreadPoolExecutor(len(QUESTIONS)) as pool, Live(get_renderable=view, console=Console()):
            for future in wait([pool.submit(ask, question) for question in QUESTIONS]).done:
                future.result()
        seconds, stats = time.perf_counter() - start, client.stats()
        print(
            f"\n{len(QUESTIONS)} answers at once: {stats['tokens_generated']} tokens in {stats['steps']} shared steps "
            f"and {seconds:.1f} s, on {client.info()['kernels']} kernels."
        )
