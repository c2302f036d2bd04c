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
    answers: list[list[int]]  # an encoder's are empty
    values: list[float]  # log-probabilities; or an encoder's embeddings, and its head's logits

    @property
    def tolerance(self) -> float:
        if self.info["weights"] not in TOLERANCES:
            return INTEGER_TOLERANCE
        on_gpu = TOLERANCES[self.info["weights"]] if self.info["device"] == "cuda" else 0
        return max(on_gpu, TOLERANCES[self.info["kv_dtype"] if self.info["kv_cache_tokens"] else "float32"])

    @property
    def noun(self) -> str:
        return "values" if self.info["kind"] == "encoder" else "log-probabilities"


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
    if many.answers != one.answers:
        passed = _verdict(False, f"{claim}: the generated tokens differ")
    elif many.info["kernels"] == "torch" or many.info["path"] != "native":  # nothing else promises the same bits
        passed = _compare(claim, many, one.values, many.tolerance)
    else:
        same = sum(a == b for a, b in zip(many.values, one.values, strict=True))
        passed = _verdict(
            same == len(one.values), f"{claim}: {same} of {len(one.values)} {many.noun} have the same bits"
        )
    if reference:
        say("tprank: running transformers in float32")
        from tprank.models.reference import reference_values

        expected = reference_values(sharded, many.prompts, many.answers)
        passed &= _compare("against transformers", many, expected, many.tolerance if tolerance is None else tolerance)
    raise typer.Exit(0 if passed else 1)


def _run(settings: Settings, texts: list[str], tokens: int) -> Run:
    say(f"tprank: running {'unsharded' if settings.ranks == 1 else 'sharded'}")
    with tprank.Server(settings) as server, server.client() as client:
        info, prompts = client.info(), [client.tokenize(text) for text in texts]
        values: list[float] = []
        if info["kind"] == "encoder":
            for prompt in prompts:
                values += client.embed(prompt).tolist()
                values += client.classify(prompt, logits=True).values() if "classify" in info["serves"] else ()
            return Run(info, prompts, [[] for _ in prompts], values)
        answers = client.generate(prompts, max_tokens=tokens, temperature=0, num_beams=1, ignore_eos=True, logprobs=0)
        for prompt, answer in zip(prompts, answers, strict=True):
            values += (client.score(prompt).logprobs if info["kind"] == "decoder" else []) + (answer.logprobs or [])
        return Run(info, prompts, [answer.token_ids for answer in answers], values)


def _compare(claim: str, run: Run, expected: list[float], limit: float) -> bool:
    differences = [abs(a - b) for a, b in zip(run.values, expected, strict=True)]
    text = f"{claim}: {len(expected)} {run.noun} differ by at most {max(differences):.2g} (tolerance {limit:g})"
    return _verdict(all(difference <= limit for difference in differences), text)


def _verdict(passed: bool, text: str) -> bool:
    output.write(f"{'ok    ' if passed else 'FAILED'}  {text}")
    return passed
