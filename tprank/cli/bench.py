"""`tprank bench`."""

import contextlib
import statistics
from collections.abc import Callable
from typing import Annotated

import typer

from tprank.cli import output
from tprank.cli.options import Connect, Options, PrivateModel, endpoint_of, server_flags
from tprank.client import measure
from tprank.client.blocking import Client
from tprank.launcher.display import table
from tprank.terminal import say


@server_flags(private=True)
def bench(
    options: Options,
    connect: Connect = None,
    model: PrivateModel = None,
    clients: Annotated[int, typer.Option(min=1, max=256, help="Run this many concurrent clients.")] = 16,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Give each client a prompt of this many tokens.")] = 128,
    new_tokens: Annotated[int, typer.Option(min=1, help="Generate this many tokens for each request.")] = 64,
    prefill_tokens: Annotated[int, typer.Option(min=1, help="Measure prefill with this many tokens.")] = 256,
    repeats: Annotated[int, typer.Option(min=1, help="Report the median of this many runs.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure a deployment's decode speed, prefill speed and throughput, as a client sees them."""
    with endpoint_of(connect, model, options) as target, contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(Client(target)) for _ in range(clients)]
        client = crowd[0]
        vocab_size = client.info()["vocab_size"]

        def prompt(length: int) -> list[int]:
            return measure.random_prompt(vocab_size, length)

        works: dict[str, tuple[str, Callable[[], float]]] = {
            "decode": (
                f"decode, one stream, {new_tokens} tokens",
                lambda: measure.decode_speed(client, prompt(1), new_tokens),
            ),
            "prefill": (
                f"prefill, {prefill_tokens} tokens",
                lambda: measure.prefill_speed(client, prompt(prefill_tokens)),
            ),
            "job": (
                f"{clients} clients, {prompt_tokens} tokens in and {new_tokens} out, whole job",
                lambda: measure.job_speed(crowd, [prompt(prompt_tokens) for _ in crowd], new_tokens),
            ),
        }
        measure.decode_speed(client, prompt(8), 4)  # warms up
        speeds = {}
        for name, (label, run) in works.items():
            say(f"tprank: measuring {label}")
            speeds[name] = statistics.median(run() for _ in range(repeats))
    if as_json:
        output.write_json({f"{name}_tokens_per_second": speed for name, speed in speeds.items()})
    else:
        output.write(table([["work", "tokens/s"], *([works[name][0], f"{speeds[name]:.1f}"] for name in works)]))
