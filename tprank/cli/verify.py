"""`tprank verify`."""

from dataclasses import dataclass
from typing import Annotated, Any

import typer

import tprank
from tprank.cli import output
from tprank.cli.options import Options, checked_settings, server_flags
from tprank.settings import Settings
from tprank.terminal import say

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Über den Wolken, 雲の上, 🌤 and then",
    "It had rained for three days, and the river, which nobody in the village had ever seen above the second step of "
    "the mill, was now carrying fences, hen houses and somebody's piano towards the sea. The miller said",
]

TOLERANCES = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.5}
"""The largest difference from transformers in a token's log-probability, by the KV cache's format."""

INTEGER_TOLERANCE = 1.0
"""The same on the integer kernels. The reference has their weights, but doesn't round its activations to 8 bits."""


@dataclass(frozen=True)
class Run:
    info: dict[str, Any]
    prompts: list[list[int]]
    answers: list[tprank.Completion]
    scores: list[tprank.Score]

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.info["kv_dtype"]] if self.info["weights"] in TOLERANCES else INTEGER_TOLERANCE

    @property
    def tokens(self) -> list[list[int]]:
        return [prompt + answer.token_ids for prompt, answer in zip(self.prompts, self.answers, strict=True)]

    @property
    def logprobs(self) -> list[float]:
        pairs = zip(self.scores, self.answers, strict=True)
        return [value for score, answer in pairs for value in score.logprobs + (answer.logprobs or [])]


@server_flags("replicas", "name", "endpoint_file", "bind", "quiet")
def verify(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    options: Options,
    prompt: Annotated[list[str] | None, typer.Option(help="Use this prompt rather than ours. Repeatable.")] = None,
    tokens: Annotated[int, typer.Option(min=1, help="New tokens for each prompt.")] = 16,
    tolerance: Annotated[float | None, typer.Option(min=0, help="Against transformers. Default: by format.")] = None,
    reference: Annotated[bool, typer.Option(help="Compare with transformers, which needs 4 bytes a weight.")] = True,
) -> None:
    """Compare N ranks with one, bit for bit, and with transformers. Exits 1 if they differ."""
    sharded = checked_settings(model, {"quiet": True} | ({} if "hostfile" in options else {"ranks": 2}) | options)
    many = _run(sharded, prompt or PROMPTS, tokens)
    one = _run(sharded.model_copy(update={"ranks": 1}), prompt or PROMPTS, tokens)

    claim = f"{len(many.info['ranks'])} ranks against 1"
    if many.tokens != one.tokens:
        passed = _verdict(False, f"{claim}: the generated tokens differ")
    elif many.info["kernels"] == "torch":  # only the native kernels promise the same bits
        passed = _compare(claim, many.logprobs, one.logprobs, many.tolerance)
    else:
        same = sum(a == b for a, b in zip(many.logprobs, one.logprobs, strict=True))
        total = len(one.logprobs)
        passed = _verdict(same == total, f"{claim}: {same} of {total} log-probabilities have the same bits")
    if reference:
        say("tprank: running transformers in float32")
        from tprank.cli.reference import reference_logprobs

        expected = reference_logprobs(sharded, many.tokens)
        limit = many.tolerance if tolerance is None else tolerance
        passed &= _compare("against transformers", many.logprobs, expected, limit)
    raise typer.Exit(0 if passed else 1)


def _run(settings: Settings, texts: list[str], tokens: int) -> Run:
    say(f"tprank: running {'unsharded' if settings.ranks == 1 else 'sharded'}")
    with tprank.Server(settings) as server, server.client() as client:
        prompts = [client.tokenize(text) for text in texts]
        answers = client.generate(prompts, max_tokens=tokens, temperature=0, ignore_eos=True, logprobs=0)
        return Run(client.info(), prompts, answers, [client.score(prompt) for prompt in prompts])


def _compare(claim: str, got: list[float], expected: list[float], limit: float) -> bool:
    differences = [abs(a - b) for a, b in zip(got, expected, strict=True)]
    text = f"{claim}: {len(got)} log-probabilities differ by at most {max(differences):.2g} (tolerance {limit:g})"
    return _verdict(all(difference <= limit for difference in differences), text)


def _verdict(passed: bool, text: str) -> bool:
    output.write(f"{'ok    ' if passed else 'FAILED'}  {text}")
    return passed
