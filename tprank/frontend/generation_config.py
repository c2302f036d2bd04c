"""The model's own generation settings, and how a request's parameters override them."""

import math
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError

from tprank.batch import Capacity
from tprank.engine.sampler import Rules, SamplingParams
from tprank.errors import InvalidRequest, StartupError
from tprank.protocol.faults import explain
from tprank.protocol.requests import Generate, Parameters
from tprank.weights.source import open_source

T = TypeVar("T")

RAW_PROMPT_TOKENS = 256

_PARAMETERS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    **{name: name for name in ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
    **{name: name for name in ("no_repeat_ngram_size", "num_beams", "length_penalty", "early_stopping")},
}

# Settings that would change the output and that tprank doesn't compute, each with its neutral value.
_UNSUPPORTED = {
    "constraints": [],
    "diversity_penalty": 0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_decoder_ids": [],
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


Ids = int | list[int] | None


class _Tokens(BaseModel, strict=True):
    """The settings that no request has."""

    eos_token_id: Ids = None
    suppress_tokens: Ids = None
    begin_suppress_tokens: Ids = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Ids = None
    bad_words_ids: list[list[int]] | None = None
    renormalize_logits: bool | None = None
    max_length: int | None = None
    min_length: int | None = None


@dataclass(frozen=True)
class GenerationConfig:
    parameters: Parameters = field(default_factory=Parameters)
    eos_ids: frozenset[int] = frozenset()
    suppressed: tuple[int, ...] = ()
    max_length: int | None = None  # these two count the prompt too
    min_length: int = 0
    rules: Rules = field(default_factory=Rules)
    start_id: int | None = None  # an encoder-decoder's prompt

    @classmethod
    def load(cls, folder: Path, capacity: Capacity, tokenizer_eos: int | None) -> Self:
        """Read generation_config.json, or config.json where older checkpoints keep the same settings."""
        source = open_source(folder)
        model, config = source.fields, source.generation_config()
        model = {
            **(model.get("text_config") or {}),
            **{name: value for name, value in model.items() if value is not None},
        }
        config = model if config is None else config
        if capacity.audio:  # they are Whisper's language and task, which a request gives
            config = config | {"forced_decoder_ids": None}
        for name, neutral in _UNSUPPORTED.items():
            if config.get(name) not in (None, neutral):
                raise StartupError(
                    f"the model's generation config sets {name}, which tprank can't honour; "
                    "serve a copy of the model without that setting"
                )
        given = {ours: config[theirs] for theirs, ours in _PARAMETERS.items() if config.get(theirs) is not None}
        try:
            parameters, own = Parameters.model_validate(given), _Tokens.model_validate(config)
        except ValidationError as error:
            message, name = explain(error)
            raise StartupError(f"the model's generation config is invalid: {name}: {message}") from None

        if parameters.do_sample and (parameters.num_beams or 1) > 1:
            raise StartupError(
                "the model's generation config sets both do_sample and num_beams, and tprank's beams don't sample; "
                "serve a copy of the model without one of them"
            )

        def known(ids: Ids) -> tuple[int, ...]:
            tokens = [ids] if isinstance(ids, int) else ids or ()
            return tuple(token for token in tokens if 0 <= token < capacity.vocab_size)

        def required(name: str, ids: Ids) -> tuple[int, ...]:
            if ids is not None and len(known(ids)) < (1 if isinstance(ids, int) else len(ids)):
                raise StartupError(f"the model's generation config is invalid: {name}: {ids} is outside the vocabulary")
            return known(ids)

        eos = known(own.eos_token_id) or known(model.get("eos_token_id")) or known(tokenizer_eos)
        words = [required("bad_words_ids", word) for word in own.bad_words_ids or ()]
        rules = Rules(
            first=required("forced_bos_token_id", own.forced_bos_token_id),
            last=required("forced_eos_token_id", own.forced_eos_token_id),
            never_first=known(own.begin_suppress_tokens),
            bad_words=tuple(word for word in words if len(word) > 1 or (word and word[0] not in eos)),
            renormalise=bool(own.renormalize_logits),
        )
        start_id = None
        if capacity.max_source_tokens:
            starts = (each.get(name) for name in ("decoder_start_token_id", "bos_token_id") for each in (config, model))
            start_id = next((token for token in starts if token is not None), None)
            if not isinstance(start_id, int) or not known(start_id):
                raise StartupError(f"an encoder-decoder needs one token as its decoder_start_token_id, not {start_id}")
        return cls(
            parameters, frozenset(eos), known(own.suppress_tokens), own.max_length, own.min_length or 0, rules, start_id
        )

    def ending_at(self, ids: Iterable[int]) -> Self:
        """With these end-of-sequence tokens too. As in transformers, none of them counts as a bad word."""
        eos_ids = self.eos_ids.union(ids)
        bad_words = tuple(word for word in self.rules.bad_words if len(word) > 1 or word[0] not in eos_ids)
        return replace(self, eos_ids=eos_ids, rules=replace(self.rules, bad_words=bad_words))

    def describe(self) -> dict[str, Any]:
        return self.parameters.model_dump(exclude_unset=True) | {"eos_token_ids": sorted(self.eos_ids)}

    def beams(self, request: Generate) -> int:
        """The beam width. The model's own gives way to a request that samples or streams."""
        samples = _asks_to_sample(request)
        if request.num_beams is None:
            return 1 if samples or request.stream else self.parameters.num_beams or 1
        if request.num_beams > 1 and request.stream:
            raise InvalidRequest("a beam search can't be streamed: its best beam is known only at the end", "num_beams")
        if request.num_beams > 1 and samples:
            raise InvalidRequest("a beam search doesn't sample; leave out the sampling parameters", "num_beams")
        return request.num_beams

    def max_tokens(self, request: Generate, prompt_length: int, left: int) -> int:
        """The limit of a request that states none, given that `room` new tokens fit."""
        limit = self.parameters.max_tokens
        if limit is None and self.max_length and self.max_length > prompt_length:
            limit = self.max_length - prompt_length
        if limit is None:
            limit = left if request.messages else RAW_PROMPT_TOKENS
        return min(max(limit, request.min_tokens or 0), left)

    def stops(self, request: Generate) -> tuple[str, ...]:
        return tuple(request.stop if "stop" in request.model_fields_set else self.parameters.stop)

    def params(self, request: Generate, prompt_length: int, max_tokens: int) -> SamplingParams:
        model, beams = self.parameters, self.beams(request)
        # transformers forces the second token of a sequence, so after a longer prompt it forces none.
        rules = replace(
            self.rules,
            first=self.rules.first if prompt_length == 1 else (),
            last=() if request.ignore_eos else self.rules.last,
        )
        if request.n > beams > 1:
            raise InvalidRequest(f"{request.n} choices need at least as many beams, not {beams}", "n")
        if (request.min_tokens or 0) > max_tokens:
            raise InvalidRequest(f"{request.min_tokens} is more than max_tokens, {max_tokens}", "min_tokens")
        if request.do_sample is False and request.temperature:
            raise InvalidRequest("is false, but a temperature above 0 samples; give one of them", "do_sample")
        samples = beams == 1 and _first(_asks_to_sample(request), model.do_sample, False)
        return SamplingParams(
            max_tokens=max_tokens,
            min_tokens=_first(request.min_tokens, model.min_tokens, self.min_length - prompt_length),
            n=request.n,
            seed=secrets.randbits(53) if request.seed is None else request.seed,
            temperature=_first(request.temperature, model.temperature or None, 1.0) if samples else 0.0,
            top_k=_first(request.top_k, model.top_k, 0),
            top_p=_first(request.top_p, model.top_p, 1.0),
            min_p=_first(request.min_p, model.min_p, 0.0),
            stop_ids=frozenset(request.stop_token_ids).union(() if request.ignore_eos else self.eos_ids),
            repetition_penalty=_first(request.repetition_penalty, model.repetition_penalty, 1.0),
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            no_repeat_ngram_size=_first(request.no_repeat_ngram_size, model.no_repeat_ngram_size, 0),
            logit_bias=request.logit_bias | dict.fromkeys(self.suppressed, -math.inf),
            logprobs=request.logprobs,
            num_beams=beams,
            length_penalty=_first(request.length_penalty, model.length_penalty, 1.0),
            early_stopping=_first(request.early_stopping, model.early_stopping, False),
            rules=rules,
        )


def _asks_to_sample(request: Generate) -> bool | None:
    """What the request itself says about sampling; None if nothing."""
    if request.temperature is not None:
        return request.temperature > 0
    if request.do_sample is not None:
        return request.do_sample
    return True if (request.top_k or 0) > 0 or request.top_p is not None or request.min_p is not None else None


def _first(requested: T | None, model: T | None, neutral: T) -> T:
    return requested if requested is not None else model if model is not None else neutral
