"""The comparisons of `tprank verify`, and the tolerance that each format calls for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tprank.client.blocking import Client
from tprank.client.recording import Recording
from tprank.client.session import Session
from tprank.errors import TprankError
from tprank.launcher.server import Server
from tprank.protocol.audio import RATE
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
"""The largest difference in a token's log-probability, by the narrowest float type that activations pass through."""


@dataclass(frozen=True)
class Formats:
    """What a server rounds, and so what can be asked of its results."""

    info: dict[str, Any]

    @property
    def native_kernels(self) -> bool:
        return self.info["kernels"] not in ("torch", "triton")

    @property
    def same_bits(self) -> bool:
        """Whether results are bitwise independent of the ranks and the batches."""
        return bool(self.info["kernels"] != "torch" and self.info["path"] == "native")

    @property
    def rounds_activations(self) -> bool:
        """Whether they are rounded so coarsely that no tolerance holds. An int8 cache's keys and values count."""
        return self.native_kernels and (self.info["activations"] != "float32" or self.kv_dtype == "int8")

    @property
    def kv_dtype(self) -> str:
        """Without a KV cache, that of an encoder's passing keys and values."""
        dtype = str(self.info["kv_dtype"])
        return dtype if self.info["kv_cache_tokens"] or (self.native_kernels and dtype == "bfloat16") else "float32"

    @property
    def tolerance(self) -> float:
        """The tolerance that the float types alone call for."""
        on_gpu = TOLERANCES[self.info["activations"]] if self.info["device"] == "cuda" else 0
        return max(on_gpu, TOLERANCES[self.kv_dtype])

    @property
    def own_tolerance(self) -> float:
        """Between two runs of tprank. Those that round activations are given the same batches, and round alike."""
        return TOLERANCES["float32"] if self.same_bits or self.rounds_activations else self.tolerance

    @property
    def pools(self) -> bool:
        return not {"embed", "classify"}.isdisjoint(self.info["serves"])

    @property
    def noun(self) -> str:
        return "values" if self.pools else "log-probabilities"


@dataclass(frozen=True)
class Run:
    """One server's results."""

    formats: Formats
    prompts: list[list[int]]
    answers: list[list[int]]  # empty, of a model that embeds
    values: list[float]  # log-probabilities; or embeddings, and a classifier's logits


class Verdict(NamedTuple):
    passed: bool | None  # None if the text only reports a figure
    text: str


def verdicts(
    sharded: Settings, texts: list[str], tokens: int, with_transformers: bool, tolerance: float | None
) -> Iterator[Verdict]:
    """Run the prompts on a sharded server and on one rank, and yield each comparison as it is made."""
    if not (sharded.ranks or sharded.hostfile or sharded.shares):
        sharded = sharded.model_copy(update={"ranks": max(2, sharded.stages)})
    unsharded = sharded.model_copy(update={"ranks": 1, "stages": 1, "balance": "even"})
    many = _run(sharded, texts, tokens)
    yield _against_one_rank(many, _run(unsharded, texts, tokens, many.answers))
    if with_transformers and "transcribe" in many.formats.info["serves"]:
        yield Verdict(None, "against transformers: not compared, as verify has no reference for a speech model")
    elif with_transformers:
        yield from _against_transformers(sharded, many, tolerance)


def _run(settings: Settings, texts: list[str], tokens: int, answers: list[list[int]] | None = None) -> Run:
    """Where bits may differ, a near-tie may go either way. The server then scores the `answers` of an earlier run."""
    say(f"tprank: running {'unsharded' if settings.ranks == 1 else 'sharded'}")
    with Server(settings) as server, server.client() as client:
        formats, prompts = Formats(client.info()), [client.tokenize(text) for text in texts]
        if "transcribe" in formats.info["serves"]:
            return Run(formats, [], *_transcribed(server, formats))
        if formats.pools:
            return Run(formats, prompts, [[] for _ in prompts], _encoded(client, prompts))
        if answers is None or formats.same_bits:
            answers, values = _generated(client, prompts, tokens)
            # Rounded activations amplify a last bit, so only runs of the very same batches can be compared.
            if formats.same_bits or not formats.rounds_activations:
                return Run(formats, prompts, answers, values)
        return Run(formats, prompts, answers, _scored(client, prompts, answers))


def _encoded(client: Client, prompts: list[list[int]]) -> list[float]:
    values: list[float] = []
    serves = client.info()["serves"]
    for prompt in prompts:
        values += client.embed(prompt).tolist() if "embed" in serves else ()
        values += client.classify(prompt, logits=True).values() if "classify" in serves else ()
    return values


def _transcribed(server: Server, formats: Formats) -> tuple[list[list[int]], list[float]]:
    """What a speech model makes of a few sirens. They are sent as bare windows, since none of them is speech."""
    model, session = formats.info["audio"], Session(server.endpoint_file, None)
    seconds, futures = np.arange(3 * RATE) / RATE, []
    for hertz in (150, 400, 1100):
        siren = np.sin(2 * np.pi * hertz * seconds + hertz / 8 * np.sin(9 * seconds)) * np.sin(7 * seconds) ** 2
        recording = Recording((siren, RATE), model["mels"], model["window_frames"])
        recording.scan()
        futures.append(session.transcribe_window(recording.window(0).tobytes(), {"num_beams": 1}))
    replies = [future.result() for future in futures]
    session.close()
    answers = [[token for segment in reply["segments"] for token in segment["tokens"]] for reply in replies]
    values = [math.log(reply["no_speech_prob"] or 1e-300) for reply in replies]
    return answers, values + [reply["avg_logprob"] for reply in replies if formats.same_bits]


def _generated(client: Client, prompts: list[list[int]], tokens: int) -> tuple[list[list[int]], list[float]]:
    answers = client.generate(prompts, max_tokens=tokens, temperature=0, num_beams=1, ignore_eos=True, logprobs=0)
    values: list[float] = []
    for prompt, answer in zip(prompts, answers, strict=True):
        values += client.score(prompt).logprobs if client.info()["kind"] == "decoder" else []
        values += answer.logprobs or []
    return [answer.token_ids for answer in answers], values


def _scored(client: Client, prompts: list[list[int]], answers: list[list[int]]) -> list[float]:
    is_decoder = client.info()["kind"] == "decoder"
    pairs = zip(prompts, answers, strict=True)
    scores = [client.score(prompt + answer) if is_decoder else client.score(prompt, answer) for prompt, answer in pairs]
    return [value for score in scores for value in score.logprobs]


def _against_one_rank(many: Run, one: Run) -> Verdict:
    claim, noun = f"{len(many.formats.info['ranks'])} ranks against 1", many.formats.noun
    if not many.formats.same_bits:
        return _compare(claim, noun, many.values, one.values, many.formats.own_tolerance)
    if many.answers != one.answers:
        return Verdict(False, f"{claim}: the generated tokens differ")
    same = sum(a == b for a, b in zip(many.values, one.values, strict=True))
    return Verdict(same == len(one.values), f"{claim}: {same} of {len(one.values)} {noun} are bitwise identical")


def _against_transformers(settings: Settings, run: Run, tolerance: float | None) -> Iterator[Verdict]:
    from tprank.kernels.dispatch import native_sets
    from tprank.verify.reference import reference_values

    formats, name = run.formats, run.formats.info["kernels"]
    if tolerance is None and formats.rounds_activations and name not in native_sets():
        raise TprankError(
            f"this host lacks the ranks' {name} kernels, so it can't check their layers: run verify on one of the "
            "ranks' hosts, or give --tolerance"
        )
    say("tprank: running transformers in float32")
    expected = reference_values(settings, run.prompts, run.answers)
    if name in native_sets() and (formats.rounds_activations or formats.kv_dtype != "float32"):
        yield from _layer_by_layer(settings, run, expected, max(TOLERANCES["float32"], tolerance or 0))
    if tolerance is None and formats.rounds_activations:
        largest = max(_differences(run.values, expected))
        yield Verdict(None, f"rounding the activations moves the {formats.noun} by at most {largest:.2g}")
    else:
        limit = formats.tolerance if tolerance is None else tolerance
        yield _compare("against transformers", formats.noun, run.values, expected, limit)


def _layer_by_layer(settings: Settings, run: Run, expected: list[float], limit: float) -> Iterator[Verdict]:
    """Three tight checks that lead from the server's values to transformers'. tprank.verify.audit says why."""
    say("tprank: running each layer beside its torch reference")
    from tprank.kernels import dispatch
    from tprank.verify import audit
    from tprank.verify.replay import replayed_values

    formats, info = run.formats, run.formats.info
    kernels = dispatch.start(info["kernels"], 1)
    requests = info["max_batch_tokens"], run.prompts, run.answers
    settings = settings.model_copy(update={"activations": info["activations"]})
    record = audit.Audit(kernels)
    audited = replayed_values(settings, record.kernels, formats.kv_dtype, *requests)
    unrounded = replayed_values(settings, audit.unrounded(kernels), "float32", *requests)
    worst, error = max(record.errors.items(), key=lambda pair: pair[1])
    yield _compare("the server against its replay", formats.noun, run.values, audited, formats.own_tolerance)
    yield Verdict(
        error <= audit.TOLERANCE,
        f"layer by layer against torch: {record.calls} results differ by at most {error:.2g} of their size, "
        f"in {worst} (tolerance {audit.TOLERANCE:g})",
    )
    yield _compare("against transformers without rounding", formats.noun, unrounded, expected, limit)


def _compare(claim: str, noun: str, values: list[float], expected: list[float], limit: float) -> Verdict:
    differences = _differences(values, expected)
    text = f"{claim}: {len(expected)} {noun} differ by at most {max(differences):.2g} (tolerance {limit:g})"
    return Verdict(all(difference <= limit for difference in differences), text)


def _differences(values: list[float], expected: list[float]) -> list[float]:
    return [abs(a - b) for a, b in zip(values, expected, strict=True)]
