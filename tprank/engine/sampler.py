"""The host's part of sampling: which draws the ranks make, and the results that tasks need of a step's outputs.

A plain row is sampled within the step, and only its token comes back. A row with a penalty, a bias or a grammar's mask
is adjusted here and then drawn by the same kernel. Each row is reduced alone and nothing keeps state, so a token
depends on nothing but its own request.
"""

import hashlib
import math
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tprank.batch import Draw, Floats, Indices, Ints, Outputs
from tprank.engine.timestamps import TimestampRules
from tprank.errors import InvalidRequest, TprankError
from tprank.kernels.interface import Kernels

Allowed = NDArray[np.bool_]

_TEMPERATURES = 1e-30, 1e30
"""The range that float32 can divide by."""


@dataclass(frozen=True)
class Rules:
    """What only a model's own generation config can ask for."""

    first: tuple[int, ...] = ()  # forced
    last: tuple[int, ...] = ()  # forced when `max_tokens` cuts an answer off
    never_first: tuple[int, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    renormalise: bool = False  # a beam's scores, after the penalties
    timestamps: TimestampRules | None = None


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
        has_rule = self.forced(length) or (self.rules.never_first and not length) or self.rules.timestamps
        return bool(self.logit_bias or penalises or bans or has_rule)


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


class Sample(NamedTuple):
    """A choice's next token, and one more for each draft token that turns out right."""

    params: SamplingParams
    tokens: list[int]  # from the prompt's first; more may be added while the step runs
    prompt_length: int
    length: int  # of the answer so far
    choice: int
    draft: tuple[int, ...]
    masks: list[Allowed | None]  # one for each row that may be used

    def history(self, guesses: int = 0) -> list[int]:
        """The tokens before the row that follows so many draft tokens."""
        return [*self.tokens[: self.prompt_length + self.length], *self.draft[:guesses]]

    def is_plain(self, guesses: int) -> bool:
        """Whether that row's logits are sampled as they are."""
        return self.masks[guesses] is None and not self.params.adjusts_logits(self.length + guesses)

    def draw(self, first_row: int, guesses: int) -> Draw:
        params = self.params
        if not params.temperature:
            return Draw(first_row + guesses, 0.0, 0, 1.0, 0.0, 0.0)
        temperature = min(max(params.temperature, _TEMPERATURES[0]), _TEMPERATURES[1])
        uniform = noise(params.seed, self.choice, self.length + guesses)
        return Draw(first_row + guesses, temperature, min(params.top_k, 2**31), params.top_p, params.min_p, uniform)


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


PlannedDraws = dict[tuple[int, int], Draw]
"""The draws of a step's plain rows, by the number of the need and of the draft tokens before the row."""


def draws_of(needs: list[RowNeed]) -> PlannedDraws:
    return {
        (number, guesses): what.draw(rows.start, guesses)
        for number, (rows, what) in enumerate(needs)
        if isinstance(what, Sample)
        for guesses in range(len(what.masks))
        if what.is_plain(guesses)
    }


@dataclass
class HostOutputs:
    """Rows on the host, from which nothing has been drawn yet."""

    rows: Floats
    kernels: Kernels
    tokens: list[int] = field(default_factory=list)

    def __getitem__(self, rows: slice, /) -> Floats:
        return self.rows[rows]

    def draw(self, logits: Floats, draw: Draw) -> int:
        token = np.empty(1, np.float32)
        self.kernels.sample(token, logits[None], np.array([draw._replace(row=0)], np.float64))
        return int(token[0])


@dataclass(frozen=True)
class Reducer:
    """Turns a step's outputs into results. A row's columns past `vocab_size` are final states, and no logits."""

    kernels: Kernels
    vocab_size: int | None = None

    def reduce(self, outputs: Outputs, needs: list[RowNeed], draws: PlannedDraws | None = None) -> Results:
        """One result or one error for each need. The outputs have tokens for the first of these draws."""
        drawn = dict(zip(draws or (), outputs.tokens, strict=False))
        results: Results = []
        for number, (rows, what) in enumerate(needs):
            try:
                if isinstance(what, Sample):
                    tokens = [drawn.get((number, guesses)) for guesses in range(len(what.masks))]
                    results.append(RowResult(self._verified(outputs, rows.start, what, tokens)))
                elif what is None:
                    results.append(RowResult([], outputs[rows].copy()))
                elif isinstance(what, Candidates):
                    results.append(self._candidates(self._logits(outputs, rows.start), what))
                else:
                    results.append(self._scored(outputs[rows][:, : self.vocab_size], what))
            except TprankError as error:
                results.append(error)
        return results

    def _verified(self, outputs: Outputs, first_row: int, need: Sample, drawn: list[int | None]) -> list[Token]:
        """The first row's token, and each next row's for as long as the draft was right."""
        tokens = [self._token(outputs, first_row, need, 0, drawn[0])]
        if need.draft:
            with suppress(TprankError):  # a stop string may end the text first; if not, the next step meets this error
                while len(tokens) < len(drawn) and tokens[-1].id == need.draft[len(tokens) - 1]:
                    tokens.append(self._token(outputs, first_row, need, len(tokens), drawn[len(tokens)]))
        return tokens

    def _token(self, outputs: Outputs, first_row: int, need: Sample, guesses: int, token: int | None) -> Token:
        params, mask = need.params, need.masks[guesses]
        if token is not None and token >= 0 and params.logprobs is None:
            return Token(token)
        logits = self._logits(outputs, first_row + guesses)
        if not math.isfinite(logits.max()):
            raise not_finite()
        if token is None:
            is_plain = need.is_plain(guesses)
            scores = logits if is_plain else penalise(logits, need.history(guesses), need.prompt_length, params, mask)
            token = outputs.draw(scores, need.draw(0, guesses))
            if token < 0:  # a penalty may also overflow a score
                token = int(scores.argmax())
                if not scores[token] > 0:
                    raise all_banned(mask is not None)
            if params.rules.timestamps:  # Whisper's thresholds are for log-probabilities among the allowed tokens
                logits = scores
        if params.logprobs is None:
            return Token(token)
        return self._described(token, self._log_softmax(logits), params.logprobs)

    def _candidates(self, logits: Floats, need: Candidates) -> RowResult:
        params, logprobs = need.params, self._log_softmax(logits)
        scores = penalise(logprobs, need.tokens, need.prompt_length, params, need.mask)
        if params.rules.renormalise and scores.max() > -np.inf:
            scores = self._log_softmax(scores)
        # Twice as many that go on as there are beams leave room for stop strings among them.
        ids = self._largest(scores, 2 * params.num_beams + len(params.stop_ids))
        if params.logprobs is None:
            return RowResult(list(map(Token, ids.tolist())), scores[ids])
        top = self._described(0, logprobs, params.logprobs).alternatives
        return RowResult([Token(token, float(logprobs[token]), top) for token in ids.tolist()], scores[ids])

    def _scored(self, logits: Floats, need: Logprobs) -> RowResult:
        pairs = zip(need.targets, logits, strict=True)
        return RowResult([self._described(target, self._log_softmax(row), need.alternatives) for target, row in pairs])

    def _described(self, token: int, logprobs: Floats, alternatives: int) -> Token:
        ids = self._largest(logprobs, alternatives).tolist() if alternatives else []
        return Token(token, float(logprobs[token]), tuple((other, float(logprobs[other])) for other in ids))

    def _logits(self, outputs: Outputs, row: int) -> Floats:
        logits: Floats = outputs[row : row + 1][0, : self.vocab_size]
        return logits

    def _log_softmax(self, logits: Floats) -> Floats:
        logprobs = np.empty(len(logits), np.float32)
        if not self.kernels.log_softmax(logprobs, logits):
            raise not_finite()
        return logprobs

    def _largest(self, scores: Floats, count: int) -> Ints:
        """The ids of the `count` largest scores, best first; among equals, the lowest id first."""
        ids = np.empty(min(count, len(scores)), np.int32)
        self.kernels.top_k(ids, scores)
        return ids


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
    if params.rules.timestamps:
        params.rules.timestamps.apply(scores, tokens[prompt_length:])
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


def not_finite() -> TprankError:
    return TprankError("the model's output is not finite; if its weights are sound, try --kv-dtype bfloat16")


def noise(seed: int, choice: int, position: int) -> float:
    """A uniform number in [0, 1) that depends on its arguments alone."""
    digest = hashlib.blake2b(struct.pack("<3Q", seed % 2**64, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53
