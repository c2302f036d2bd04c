"""Requests to tasks. Whatever passes here can be run, so a bad request never reaches another rank."""

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from transformers import AutoTokenizer

from tprank.batch import BLOCK_TOKENS, Capacity
from tprank.engine.beams import BeamSearch
from tprank.engine.choices import Sampling
from tprank.engine.scoring import Scoring
from tprank.errors import InvalidRequest, StartupError
from tprank.frontend.chat import ChatTemplate
from tprank.frontend.defaults import Defaults
from tprank.frontend.transcript import Transcript
from tprank.frontend.vocabulary import Vocabulary
from tprank.protocol import limits
from tprank.protocol.requests import Generate, Score

_TOKENIZE_CHARS = 4 * limits.LIST_ITEMS


@dataclass(frozen=True)
class Intake:
    """Immutable, so that a second thread can prepare the large requests."""

    vocabulary: Vocabulary
    template: ChatTemplate
    defaults: Defaults
    capacity: Capacity

    @classmethod
    def load(cls, folder: Path, capacity: Capacity, chat_template: Path | None = None) -> Self:
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        except Exception as error:  # transformers has no one error for this
            raise StartupError(f"can't load the tokenizer in {folder}: {' '.join(str(error).split())}") from None
        if chat_template:
            try:
                tokenizer.chat_template = chat_template.read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise StartupError(f"can't read the chat template {chat_template}: {error}") from None
        return cls(
            Vocabulary.of(tokenizer, capacity.vocab_size),
            ChatTemplate(tokenizer),
            Defaults.load(folder, capacity.vocab_size, tokenizer.eos_token_id),
            capacity,
        )

    def generation(self, client: Hashable, request: Generate) -> Sampling | BeamSearch:
        self.vocabulary.check(request.stop_token_ids, "stop_token_ids")
        self.vocabulary.check(list(request.logit_bias), "logit_bias")
        for ids in request.resume:
            self.vocabulary.check(ids, "resume")
        beams = self.defaults.beams(request)
        if request.resume and (beams > 1 or len(request.resume) > request.n):
            raise InvalidRequest("takes at most one list of ids a choice, and no beams", "resume")

        field, prompt = self._prompt(request)
        least = request.max_tokens or request.min_tokens or 1
        if request.truncate:
            # With no limit stated, leave the answer what it would get by default, up to half of the room.
            half = (1 + self._room(1, beams)) // 2
            wanted = request.max_tokens or max(least, self.defaults.max_tokens(request, 0, half))
            prompt = self._truncated(prompt, wanted, beams)
        room = self._room(len(prompt), beams)
        if least > room:
            culprit = field if room < 1 else "max_tokens" if request.max_tokens else "min_tokens"
            raise self._too_long(len(prompt), least, beams, culprit)

        max_tokens = request.max_tokens or self.defaults.max_tokens(request, len(prompt), room)
        decoding = self.defaults.decoding(request, len(prompt), max_tokens)
        if request.resume and decoding.temperature and request.seed is None:
            raise InvalidRequest("is needed to resume a sample", "seed")
        stops = self.defaults.stops(request)
        # A special token has no text to be found in.
        special = {self.vocabulary.special[stop] for stop in stops if stop in self.vocabulary.special}
        decoding = replace(decoding, stop_ids=decoding.stop_ids | special)
        continues = request.messages is None and not self.vocabulary.visible.isdisjoint(prompt)
        text = Transcript(self.vocabulary, stops, continues)
        if beams > 1:
            return BeamSearch(client, prompt, decoding, text)
        return Sampling(client, prompt, decoding, text, request.resume)

    def scoring(self, client: Hashable, request: Score) -> Scoring:
        context = self._ids(request.prompt, "prompt", request.truncate, special=True)
        if request.continuation is None:
            if request.truncate:
                context = self._truncated(context, 0)
            context, targets, field = context[:1], context[1:], "prompt"
        else:
            before = request.prompt if isinstance(request.prompt, str) else ""
            targets, field = self._ids(request.continuation, "continuation", False, after=before), "continuation"
            if request.truncate:
                context = self._truncated(context, len(targets))
        room = self._room(len(context))
        if len(targets) > room:
            raise self._too_long(len(context) + len(targets), 0, 1, "prompt" if room < 1 else field)
        return Scoring(client, context, targets)

    def tokenize(self, text: str) -> list[int]:
        if len(text) > _TOKENIZE_CHARS:
            raise InvalidRequest(f"has {len(text):,} characters; the limit is {_TOKENIZE_CHARS:,}", "text")
        with _blaming("text"):
            return self.vocabulary.encode(text, special=True)

    def detokenize(self, ids: list[int]) -> str:
        self.vocabulary.check(ids, "ids")
        return self.vocabulary.decode_long(ids)

    def _prompt(self, request: Generate) -> tuple[str, list[int]]:
        if request.prompt is not None and request.messages is None:
            for name in request.model_fields_set & {"tools", "chat_template_kwargs"}:
                raise InvalidRequest("goes with messages, not with a raw prompt", name)
            return "prompt", self._ids(request.prompt, "prompt", request.truncate, special=True)
        if request.prompt is None and request.messages is not None:
            return "messages", self._ids(self.template.render(request), "messages", request.truncate)
        raise InvalidRequest("give either a prompt or messages", "prompt")

    def _ids(
        self, given: str | list[int], field: str, truncate: bool, *, special: bool = False, after: str | None = None
    ) -> list[int]:
        ids = given
        if isinstance(ids, str):
            most = self.capacity.max_context * self.vocabulary.longest_token
            if len(ids) > most and not truncate:
                raise InvalidRequest(
                    f"has {len(ids):,} characters, and the context of {self.capacity.max_context:,} tokens "
                    f"can hold at most {most:,}; shorten it, or pass truncate",
                    field,
                )
            with _blaming(field):
                if after is not None:
                    ids = self.vocabulary.encode_after(after[-most:], ids)
                elif truncate:
                    ids = self.vocabulary.encode_end(ids, self.capacity.max_context, special=special)
                else:
                    ids = self.vocabulary.encode(ids, special=special)
        if not given or not ids:
            raise InvalidRequest("is empty", field)
        self.vocabulary.check(ids, field)
        return ids

    def _room(self, prompt_length: int, beams: int = 1) -> int:
        """How many new tokens fit the context and the cache. Beams share only the prompt's whole blocks."""
        shared = (prompt_length - 1) // BLOCK_TOKENS
        blocks_a_beam = shared + (self.capacity.kv_blocks - shared) // beams
        return min(self.capacity.max_context, blocks_a_beam * BLOCK_TOKENS) - prompt_length

    def _truncated(self, prompt: list[int], new_tokens: int, beams: int = 1) -> list[int]:
        """The prompt's end that leaves room for `new_tokens`, keeping its BOS; all of it if no end does."""
        longest = min(len(prompt), self.capacity.max_context - new_tokens)
        length = next((n for n in range(longest, 0, -1) if self._room(n, beams) >= new_tokens), len(prompt))
        head = prompt[:1] if prompt[0] == self.vocabulary.bos_id and length > 1 else []
        return head + prompt[len(prompt) - length + len(head) :]

    def _too_long(self, prompt_length: int, new_tokens: int, beams: int, field: str) -> InvalidRequest:
        needs = f"{prompt_length:,} tokens of input" + (f" and {new_tokens:,} new ones" if new_tokens else "")
        if prompt_length + new_tokens > self.capacity.max_context:
            limit = f"the context of {self.capacity.max_context:,} tokens"
        else:
            needs += f" in each of {beams} beams" if beams > 1 else ""
            limit = f"the KV cache of {self.capacity.kv_blocks * BLOCK_TOKENS:,} tokens (--kv-cache-tokens)"
        cure = "shorten it, or pass truncate" if field in ("prompt", "messages") else "ask for fewer"
        return InvalidRequest(f"{needs} don't fit {limit}; {cure}", field)


@contextlib.contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidRequest(str(error), field) from None
