"""Turns a window of a recording into an engine task, and the tokens of its answer into segments."""

import math
import zlib
from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from tprank.batch import BLOCK_TOKENS, AudioCapacity, Capacity
from tprank.engine import memory
from tprank.engine.kv_cache import blocks_for
from tprank.engine.sampler import Token
from tprank.engine.sequence import Audio, Output, Task
from tprank.engine.tasks.beam_search import BeamSearchTask
from tprank.engine.tasks.generate import GenerateTask
from tprank.engine.tasks.transcribe import TranscribeTask
from tprank.engine.timestamps import TimestampRules
from tprank.errors import InvalidRequest, StartupError
from tprank.frontend.generation_config import GenerationConfig
from tprank.frontend.prompts import LengthLimits
from tprank.frontend.replies import Reply
from tprank.frontend.tokenizer import ModelTokenizer, blaming
from tprank.protocol import audio
from tprank.protocol.faults import quote
from tprank.protocol.fields import Message
from tprank.protocol.requests import Generate, Transcribe
from tprank.protocol.wire import Body
from tprank.settings import Settings
from tprank.weights.files import PROCESSOR_FILES, read_json
from tprank.weights.source import open_source

_MARKS = ("endoftext", "startoftranscript", "translate", "transcribe", "startofprev", "notimestamps")
_MULTILINGUAL_VOCABULARY = 51865
_LARGEST_FEATURE = 64  # float32 samples of any loudness give less


@dataclass(frozen=True)
class SpeechProcessor:
    """Makes the tasks of a Whisper model. It is immutable, so other threads can prepare requests."""

    tokenizer: ModelTokenizer
    defaults: GenerationConfig
    capacity: Capacity
    window: AudioCapacity
    marks: dict[str, int]  # the special tokens, by their names without <| and |>
    languages: dict[str, int]  # by code; none if the model knows only English
    language: str | None  # of a request that names none
    timestamps: TimestampRules
    images = None

    @classmethod
    def load(cls, folder: Path, capacity: Capacity, hf_tokenizer: Any, settings: Settings) -> Self:
        assert capacity.audio
        _check_settings(settings, capacity, capacity.audio)
        _check_feature_extractor(folder)
        tokenizer = ModelTokenizer.of(hf_tokenizer, capacity.vocab_size)
        marks = {name[2:-2]: token for name, token in hf_tokenizer.get_added_vocab().items() if name.startswith("<|")}
        if missing := [name for name in _MARKS if marks.get(name, math.inf) >= capacity.vocab_size - 1]:
            raise StartupError(f"the tokenizer in {folder} doesn't suit a Whisper model: it lacks <|{missing[0]}|>")
        config = open_source(folder).generation_config() or {}
        between = range(marks["startoftranscript"] + 1, marks["translate"])
        languages = {code: token for code, token in marks.items() if token in between}
        if not config.get("is_multilingual", capacity.vocab_size >= _MULTILINGUAL_VOCABULARY):
            languages = {}
        latest_start = config.get("max_initial_timestamp_index")
        return cls(
            tokenizer,
            GenerationConfig.load(folder, capacity, marks["endoftext"]),
            capacity,
            capacity.audio,
            marks,
            languages,
            _own_language(config, languages) if languages else "en",
            TimestampRules(marks["endoftext"], marks["notimestamps"] + 1, latest_start),
        )

    def describe(self) -> Body:
        """The input processor's part of `info`."""
        return {
            "serves": ["transcribe"],
            "chat_template": False,
            "tools": False,
            "images": None,
            "defaults": self.defaults.describe(),
            "audio": {
                "languages": sorted(self.languages) or ["en"],
                "translates": bool(self.languages),
                "mels": self.window.mels,
                "window_frames": self.window.frames,
            },
        }

    def process(self, client: Hashable, request: Message) -> Reply:
        if not isinstance(request, Transcribe):
            raise InvalidRequest("this is a speech model, which reads no text; it can transcribe", "op")
        language, marks = self._language(request), self.marks
        start = [*self._context(request.prompt), marks["startoftranscript"]]
        length = len(start) + 2 * bool(self.languages)
        options = Generate(num_beams=request.num_beams, temperature=request.temperature, seed=request.seed)
        beams, left = self.defaults.beams(options), self.capacity.max_context - length
        limits = LengthLimits(self.capacity, beams, self.window.positions)
        if limits.after(length) < left:
            raise limits.too_long(length, left, "num_beams")
        params = self.defaults.params(options, length, self.defaults.max_tokens(options, 0, left))
        params = replace(params, logprobs=0, rules=replace(params.rules, timestamps=self.timestamps))

        def generation(language_id: int | None) -> Task:
            task_id = marks["translate" if request.translate else "transcribe"]
            prompt = start if language_id is None else [*start, language_id, task_id]
            return (BeamSearchTask if beams > 1 else GenerateTask)(client, prompt, params)

        candidates = {code: token for code, token in self.languages.items() if language in (None, code)}
        no_speech_id = marks["notimestamps"] - 1
        task = TranscribeTask(client, start[-1], no_speech_id, sorted(candidates.values()), generation)
        task.memory_bytes += len(request.features) + memory.of_sequences(2 * beams, length)
        return TranscribeReply(task.given(source=self._audio(request.features)), self)

    def _language(self, request: Transcribe) -> str | None:
        if request.translate and not self.languages:
            raise InvalidRequest("this model knows only English; to translate, serve a multilingual one", "translate")
        language, known = (request.language or "").lower() or self.language, sorted(self.languages) or ["en"]
        if language is not None and language not in known:
            cure = f"give one of the codes {', '.join(known)}" if self.languages else "it knows only English, 'en'"
            raise InvalidRequest(f"this model has no language {quote(language)}; {cure}", "language")
        return language

    def _context(self, prompt: str | None) -> list[int]:
        """The tokens before the start token. As in transformers, they may fill half of the context."""
        if not (prompt := (prompt or "").strip()):
            return []
        with blaming("prompt"):
            ids = self.tokenizer.encode(f" {prompt}", special=False)
        if special := next((token for token in ids if token >= self.timestamps.end_id), None):
            raise InvalidRequest(f"a prompt can't hold the special token {self.tokenizer.names[special]}", "prompt")
        if len(ids) > (most := self.capacity.max_context // 2 - 1):
            raise InvalidRequest(f"the text has {len(ids):,} tokens, and this model takes {most}; shorten it", "prompt")
        return [self.marks["startofprev"], *ids]

    def _audio(self, data: bytes) -> Audio:
        frames, mels = self.window.frames, self.window.mels
        if len(data) != 4 * frames * mels:
            raise InvalidRequest(
                f"this model takes {frames} frames of {mels} float32, not {len(data):,} bytes", "features"
            )
        features = np.frombuffer(data, "<f4").reshape(frames, mels)
        if not np.abs(features).max() <= _LARGEST_FEATURE:
            raise InvalidRequest(f"each value should be from {-_LARGEST_FEATURE} to {_LARGEST_FEATURE}", "features")
        return Audio(features, self.window.positions)

    def text_of(self, ids: list[int]) -> str:
        return self.tokenizer.decode_long([token for token in ids if token < self.timestamps.end_id])


class TranscribeReply(Reply):
    task: TranscribeTask

    def __init__(self, task: TranscribeTask, processor: SpeechProcessor) -> None:
        super().__init__(task)
        self._processor = processor
        self._tokens: list[Token] = []

    def result(self, earlier: list[Body]) -> Body:
        processor, rules, window = self._processor, self._processor.timestamps, self._processor.window
        ids = [token.id for token in self._tokens if token.id != rules.end_id]
        spans, next_position = rules.spans(ids, window.positions)
        text, stride = processor.text_of(ids).strip().encode(), window.frames // window.positions
        language = next((code for code, token in processor.languages.items() if token == self.task.language_id), "en")
        return {
            "type": "result",
            "language": language,
            "segments": [
                {"start": stride * start, "end": stride * end, "text": processor.text_of(tokens), "tokens": tokens}
                for start, end, tokens in spans
            ],
            "next_frame": stride * next_position,
            "avg_logprob": math.fsum(token.logprob or 0 for token in self._tokens) / len(self._tokens),
            "no_speech_prob": self.task.no_speech_prob,
            "compression_ratio": len(text) / len(zlib.compress(text)),
            "prompt_tokens": self.task.prompt_tokens,
            "completion_tokens": len(self._tokens),
        }

    def _add(self, output: Output) -> None:
        self._tokens += output.tokens
        self.generated += len(output.tokens)


def _check_settings(settings: Settings, capacity: Capacity, window: AudioCapacity) -> None:
    for option in ("truncate", "chat_template", "response_template", "max_context"):
        if getattr(settings, option):
            raise StartupError("has no use with a speech model", option)
    needed = blocks_for(window.positions) + blocks_for(capacity.max_context)
    if capacity.kv_blocks < needed:
        raise StartupError(
            f"a window of speech needs a KV cache of {needed * BLOCK_TOKENS:,} tokens, and this one has "
            f"{capacity.kv_blocks * BLOCK_TOKENS:,}: raise --kv-cache-tokens"
        )


def _check_feature_extractor(folder: Path) -> None:
    """Clients compute the features of every published Whisper model, and no others."""
    usual = {"sampling_rate": audio.RATE, "hop_length": audio.HOP, "n_fft": audio.FFT_SIZE, "dither": 0}
    for path in filter(Path.exists, (folder / name for name in PROCESSOR_FILES)):
        config = read_json(path)
        for name, value in usual.items():
            if (own := config.get("feature_extractor", config).get(name, value)) != value:
                raise StartupError(f"{path.name} sets {name} to {own}, but tprank computes features with {value}")


def _own_language(config: dict[str, Any], languages: dict[str, int]) -> str | None:
    """The language that a fine-tuned model's generation config asks for, by a token, a code or an English name."""
    if not (language := config.get("language")):
        forced = dict(config.get("forced_decoder_ids") or ()).get(1)
        return next((code for code, token in languages.items() if token == forced), None)
    code = str(language).lower().strip("<|>")
    if code not in languages:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        code = TO_LANGUAGE_CODE.get(code, code)
    if code not in languages:
        raise StartupError(f"the model's generation config is invalid: language: {language!r} is none of its own")
    return code
