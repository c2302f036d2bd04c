"""The sampler: from a step's logits to the plain results that its tasks need.

Each row is reduced alone and nothing keeps state, so a token depends on nothing but its own request.
"""

import hashlib
import math
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tprank.batch import Floats
from tprank.engine.logits import NUMPY, LogitKernels, largest, log_softmax, not_finite, softmax_weights
from tprank.errors import InvalidRequest, TprankError
from tprank.kernels.interface import STRETCH

Indices = NDArray[np.intp]
Allowed = NDArray[np.bool_]

_TINY = float(np.finfo(np.float32).tiny)

_HEAP_TOP_K = 1024
"""The largest `top_k` for which the kernel is quicker than a partition."""


@dataclass(frozen=True)
class Rules:
    """What only a model's own generation config can ask for."""

    first: tuple[int, ...] = ()  # forced
    last: tuple[int, ...] = ()  # forced when `max_tokens` cuts an answer off
    never_first: tuple[int, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    renormalise: bool = False  # a beam's scores, after the penalties


@dataclass(frozen=True)
class SamplingParams:
    """A request's parameters, with every default filled in."""

    max_tokens: int
    min_tokens: int = 0
    n: int = 1
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    stop_ids: frozenset[int] = frozenset()
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    rules: Rules = Rules()

    def forced(self, length: int) -> tuple[int, ...]:
        """The only tokens that may follow `length` new ones, if there is such a rule."""
        last = self.rules.last if length == self.max_tokens - 1 else ()
        return last or (() if length else self.rules.first)

    def adjusts_logits(self, length: int) -> bool:
        """Whether a bias, a penalty or a ban may apply to the token that follows `length` new ones."""
        penalises = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        bans = self.no_repeat_ngram_size or self.rules.bad_words or length < self.min_tokens
        has_rule = self.forced(length) or (self.rules.never_first and not length)
        return bool(self.logit_bias or penalises or bans or has_rule)


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


class Sample(NamedTuple):
    """A choice's next token, and one more for each draft token that turns out right."""

    params: SamplingParams
    tokens: list[int]  # so far, from the prompt's first
    prompt_length: int
    choice: int
    draft: tuple[int, ...]
    masks: list[Allowed | None]  # one for each row that may be used


class Candidates(NamedTuple):
    """A beam's likeliest next tokens, with their penalised log-probabilities as the result's values."""

    params: SamplingParams
    tokens: list[int]
    prompt_length: int
    mask: Allowed | None


class Logprobs(NamedTuple):
    """The log-probability of a given token in each row."""

    targets: list[int]
    alternatives: int


class RowNeed(NamedTuple):
    """What a task needs of some of a step's output rows. None asks for the rows themselves."""

    rows: slice
    what: Sample | Candidates | Logprobs | None


class RowResult(NamedTuple):
    tokens: list[Token]
    values: Floats = np.empty(0, np.float32)


Results = list[RowResult | TprankError]


def reduce_rows(
    outputs: Floats, needs: list[RowNeed], kernels: LogitKernels = NUMPY, vocab_size: int | None = None
) -> Results:
    """One result or one error for each need. Columns past `vocab_size` are final states, and no logits."""
    results: Results = []
    for rows, what in needs:
        try:
            results.append(_reduce(outputs[rows, : None if what is None else vocab_size], what, kernels))
        except TprankError as error:
            results.append(error)
    return results


def _reduce(logits: Floats, need: Sample | Candidates | Logprobs | None, kernels: LogitKernels) -> RowResult:
    match need:
        case Sample():
            return RowResult(_sample(logits, need, kernels))
        case Candidates():
            return _candidates(logits[0], need, kernels)
        case Logprobs(targets, alternatives):
            pairs = zip(targets, logits, strict=True)
            return RowResult(
                [describe(target, log_softmax(row, kernels), alternatives, kernels) for target, row in pairs]
            )
    return RowResult([], logits)


def _sample(logits: Floats, need: Sample, kernels: LogitKernels) -> list[Token]:
    def token_at(index: int, history: list[int], mask: Allowed | None) -> Token:
        return next_token(logits[index], history, need.prompt_length, need.choice, need.params, mask, kernels)

    return verified_tokens(need, token_at)


def verified_tokens(need: Sample, token_at: Callable[[int, list[int], Allowed | None], Token]) -> list[Token]:
    """The first row's token, and each next row's for as long as the draft was right."""
    history = need.tokens
    tokens = [token_at(0, history, need.masks[0])]
    with suppress(TprankError):  # a stop string may end the text first; if none does, the next step meets this error
        for guess, mask in zip(need.draft, need.masks[1:], strict=False):
            if tokens[-1].id != guess:
                break
            history = [*history, guess]
            tokens.append(token_at(len(tokens), history, mask))
    return tokens


def _candidates(logits: Floats, need: Candidates, kernels: LogitKernels) -> RowResult:
    params, logprobs = need.params, log_softmax(logits, kernels)
    scores = penalise(logprobs, need.tokens, need.prompt_length, params, need.mask)
    if params.rules.renormalise and scores.max() > -np.inf:
        scores = log_softmax(scores, kernels)
    # Twice as many that go on as there are beams leave room for stop strings among them.
    ids = largest(scores, 2 * params.num_beams + len(params.stop_ids), kernels)
    if params.logprobs is None:
        return RowResult(list(map(Token, ids.tolist())), scores[ids])
    top = describe(0, logprobs, params.logprobs, kernels).alternatives
    return RowResult([Token(token, float(logprobs[token]), top) for token in ids.tolist()], scores[ids])


def describe(token: int, logprobs: Floats, alternatives: int, kernels: LogitKernels) -> Token:
    ids = largest(logprobs, alternatives, kernels).tolist() if alternatives else []
    return Token(token, float(logprobs[token]), tuple((other, float(logprobs[other])) for other in ids))


def penalise(
    scores: Floats, tokens: list[int], prompt_length: int, params: SamplingParams, allowed: Allowed | None = None
) -> Floats:
    """Apply biases, penalties and bans, in transformers' order. `scores` is left as it is."""
    length = len(tokens) - prompt_length
    if allowed is None and not params.adjusts_logits(length):
        return scores
    if forced := params.forced(length):
        scores = np.full_like(scores, -np.inf)
        scores[list(forced)] = 0
        return scores
    banned = [word[-1] for word in params.rules.bad_words if tuple(tokens[len(tokens) + 1 - len(word) :]) == word[:-1]]
    banned += () if length else params.rules.never_first
    banned += params.stop_ids if length < params.min_tokens else ()
    counts_output = params.presence_penalty or params.frequency_penalty
    reads_history = counts_output or params.repetition_penalty != 1 or params.no_repeat_ngram_size
    scores = scores.copy() if allowed is None else np.where(allowed, scores, np.float32(-np.inf))
    history = np.array(tokens if reads_history else [], np.intp)
    if params.logit_bias:
        scores[list(params.logit_bias)] += np.fromiter(params.logit_bias.values(), np.float32)
    if params.repetition_penalty != 1:
        seen, penalty = scores[history], np.float32(params.repetition_penalty)
        scores[history] = np.where(seen < 0, seen * penalty, seen / penalty)
    if counts_output:
        ids, counts = np.unique(history[prompt_length:], return_counts=True)
        scores[ids] -= (params.presence_penalty + params.frequency_penalty * counts).astype(np.float32)
    if params.no_repeat_ngram_size:
        scores[_would_repeat(history, params.no_repeat_ngram_size)] = -np.inf
    scores[banned] = -np.inf
    return scores


def _would_repeat(history: Indices, size: int) -> Indices:
    """The tokens that have followed the last `size - 1` tokens before."""
    ends = np.arange(size - 1, len(history))
    for back in range(1, size):
        if not len(ends):
            break
        ends = ends[history[ends - back] == history[-back]]
    return history[ends]


def all_banned(guided: bool = False) -> InvalidRequest:
    if guided:
        return InvalidRequest("every token that the schema or regex allows next is banned by another parameter")
    return InvalidRequest("together with min_tokens, it bans every token of the vocabulary", "no_repeat_ngram_size")


def distribution(scores: Floats, params: SamplingParams, kernels: LogitKernels = NUMPY) -> tuple[Indices, Floats]:
    """The ids that survive top-k, top-p and min-p, ascending, with their unnormalised probabilities."""
    ids = None
    if 0 < params.top_k < len(scores):
        if params.top_k <= _HEAP_TOP_K:
            least = scores[largest(scores, params.top_k, kernels)[-1]]
        else:
            least = np.partition(scores, -params.top_k)[-params.top_k]
        ids = np.flatnonzero(scores >= least)
        scores = scores[ids]
    weights, _ = softmax_weights(scores, scores.max(), params.temperature, kernels)
    floor = max(params.min_p, _nucleus_floor(weights, params.top_p), _TINY)
    kept = np.flatnonzero(weights >= floor)
    return kept if ids is None else ids[kept], weights[kept]


def _nucleus_floor(weights: Floats, top_p: float) -> float:
    """The smallest weight in the nucleus. The largest weight is 1.

    It walks down bands of magnitude, and sorts only the band in which the nucleus ends.
    """
    if top_p >= 1:
        return 0.0
    needed = top_p * float(weights.sum())
    ceiling = math.inf
    for exponent in (6, 10, 13, 16, 20, 24, 32):
        band = weights[(weights >= 2.0**-exponent) & (weights < ceiling)]
        mass = float(band.sum(dtype=np.float64))
        if mass >= needed:
            band = np.sort(band)[::-1]
            return float(band[min(int(np.searchsorted(band.cumsum(dtype=np.float64), needed)), len(band) - 1)])
        needed -= mass
        ceiling = 2.0**-exponent
    return 0.0


def noise(seed: int, choice: int, position: int) -> float:
    """A uniform number in [0, 1) that depends on its arguments alone."""
    digest = hashlib.blake2b(struct.pack("<3Q", seed % 2**64, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def _invert(weights: Floats, share: float) -> tuple[int, float]:
    """The index at which the cumulative weight reaches a share of the whole, and how far into that weight it does."""
    cumulative = weights.cumsum(dtype=np.float64)
    point = max(share * float(cumulative[-1]), _TINY * _TINY)  # above 0, so no weight of 0 is chosen
    index = int(cumulative.searchsorted(point))
    return index, min(1.0, (point - (float(cumulative[index - 1]) if index else 0)) / float(weights[index]))


def _draw(scores: Floats, top: np.float32, params: SamplingParams, uniform: float, kernels: LogitKernels) -> int:
    if params.top_k or params.top_p < 1 or params.min_p:
        ids, weights = distribution(scores, params, kernels)
        return int(ids[_invert(weights, uniform)[0]])
    weights, sums = softmax_weights(scores, top, params.temperature, kernels)
    stretch, share = _invert(sums, uniform)
    return stretch * STRETCH + _invert(weights[stretch * STRETCH :][:STRETCH], share)[0]


def next_token(
    logits: Floats,
    tokens: list[int],
    prompt_length: int,
    choice: int,
    params: SamplingParams,
    allowed: Allowed | None = None,
    kernels: LogitKernels = NUMPY,
) -> Token:
    scores = penalise(logits, tokens, prompt_length, params, allowed)
    token = int(scores.argmax())  # a NaN counts as the largest
    if not math.isfinite(scores[token] if scores is logits else logits.max()):
        raise not_finite()
    if scores[token] == -np.inf:
        raise all_banned(allowed is not None)
    if params.temperature > 0:
        token = _draw(scores, scores[token], params, noise(params.seed, choice, len(tokens) - prompt_length), kernels)
    if params.logprobs is None:
        return Token(token)
    return describe(token, log_softmax(logits, kernels), params.logprobs, kernels)
