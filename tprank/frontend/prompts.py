"""A prompt's ids, and the lengths that it and its answer may have."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self

from tprank.batch import BLOCK_TOKENS, Capacity
from tprank.engine.kv_cache import blocks_for
from tprank.engine.sequence import Limit, Placements, Source, Task
from tprank.errors import InvalidRequest
from tprank.frontend.images import MultimodalPrompt
from tprank.frontend.tokenizer import ModelTokenizer, blaming
from tprank.protocol.requests import Generate, Score


@dataclass(frozen=True)
class LengthLimits:
    """The lengths that one request may have. Beams share only the prompt's whole blocks, and a source."""

    capacity: Capacity
    beams: int = 1
    source_length: int = 0

    def after(self, prompt_length: int) -> int:
        """How many new tokens fit."""
        shared = (prompt_length - 1) // BLOCK_TOKENS
        blocks_a_beam = shared + (self.capacity.kv_blocks - blocks_for(self.source_length) - shared) // self.beams
        return min(self.capacity.max_context, blocks_a_beam * BLOCK_TOKENS) - prompt_length

    def as_first(self, request: Generate | Score) -> Self:
        """The limits of the replica that first had the request, so that it ends here as it would have there."""
        if request.first_cache_tokens is None:
            return self
        return replace(self, capacity=replace(self.capacity, kv_blocks=blocks_for(request.first_cache_tokens)))

    def enforce(self, task: Task, prompt_length: int, new_tokens: int) -> None:
        """Make a task that a larger replica accepted fail once it outgrows this one's KV cache."""
        room = self.after(prompt_length)
        if room >= new_tokens:
            return
        error = InvalidRequest(
            f"this request was accepted for up to {prompt_length + new_tokens:,} tokens, and has outgrown the KV cache "
            f"of {self.capacity.kv_blocks * BLOCK_TOKENS:,} tokens of the replica that resumed it"
        )
        task.limit = Limit(prompt_length + room, error)
        if room < 1 or any(len(sequence.tokens) > task.limit.length for sequence in task.sequences):
            raise error

    def truncated(self, prompt: list[int], new_tokens: int, bos_id: int | None) -> list[int]:
        """The prompt's end that leaves room for `new_tokens`, keeping its BOS; all of it if no end does."""
        longest = min(len(prompt), self.capacity.max_context - new_tokens)
        length = next((n for n in range(longest, 0, -1) if self.after(n) >= new_tokens), len(prompt))
        head = prompt[:1] if prompt[0] == bos_id and length > 1 else []
        return head + prompt[len(prompt) - length + len(head) :]

    def too_long(self, prompt_length: int, new_tokens: int, field: str) -> InvalidRequest:
        needs = f"{prompt_length:,} tokens of input" + (f" and {new_tokens:,} new ones" if new_tokens else "")
        if self.source_length:
            needs = f"{prompt_length + new_tokens:,} tokens of the decoder"
        if prompt_length + new_tokens > self.capacity.max_context:
            limit = f"the context of {self.capacity.max_context:,} tokens"
        else:
            needs += f" in each of {self.beams} beams" if self.beams > 1 else ""
            needs += f" and a source of {self.source_length:,}" if self.source_length else ""
            limit = f"the KV cache of {self.capacity.kv_blocks * BLOCK_TOKENS:,} tokens (--kv-cache-tokens)"
        cure = "shorten it, or pass truncate" if field in ("prompt", "messages") else "ask for fewer"
        return InvalidRequest(f"{needs} don't fit {limit}; {cure}", field)


Given = str | list[int]


@dataclass(frozen=True)
class ModelInput:
    """A request's prompt, tokenised but not yet truncated."""

    field: str
    content: Given  # the raw prompt, or the messages as the chat template renders them
    ids: list[int]  # the decoder's
    source: Source | None  # what an encoder-decoder's encoder reads
    images: MultimodalPrompt | None = None

    def limits(self, capacity: Capacity, beams: int = 1) -> LengthLimits:
        return LengthLimits(capacity, beams, len(self.source.tokens) if self.source else 0)

    def with_tiles(self, kept: list[int]) -> tuple[list[int], Placements]:
        """The prompt and its images' tiles, given what truncation has left of `ids`."""
        return self.images.locate_tiles(kept) if self.images else (kept, ())


@dataclass(frozen=True)
class PromptEncoder:
    """Tokenises prompts, and refuses one that is far too long before that takes much time."""

    tokenizer: ModelTokenizer
    max_context: int

    def prompt(self, given: Given, field: str, truncate: bool, special: bool) -> list[int]:
        """A prompt's ids; with `truncate`, at least as much of its end as the context holds."""
        return self._ids(given, field, partial(self.tokenizer.encode, special=special), "end" if truncate else None)

    def source(self, given: Given, field: str, truncate: bool) -> list[int]:
        """What an encoder reads. As in transformers, `truncate` keeps its start and its closing special token."""
        ids = self._ids(given, field, partial(self.tokenizer.encode, special=True), "start" if truncate else None)
        if len(ids) <= self.max_context:
            return ids
        if not truncate:
            raise beyond_context(f"{len(ids):,} tokens of input", self.max_context, field)
        closing = [] if ids[-1] in self.tokenizer.visible else ids[-1:]
        return ids[: self.max_context - len(closing)] + closing

    def continuation(self, given: Given, before: str | None) -> list[int]:
        """The ids that follow the text `before`; without one, an encoder-decoder's whole target."""
        if before is None:
            return self._ids(given, "continuation", self.tokenizer.encode_target)
        end = self.tokenizer.clip(before, 0, keep_end=True)
        return self._ids(given, "continuation", partial(self.tokenizer.encode_after, end))

    def label(self, text: str, before: str | None) -> list[int]:
        """The ids of an answer that follows the text `before`, or that stands alone."""
        if before is None:
            return self._ids(text, "labels", partial(self.tokenizer.encode, special=False))
        end = self.tokenizer.clip(before, 0, keep_end=True)
        return self._ids(text, "labels", partial(self.tokenizer.encode_after, end))

    def _ids(
        self, given: Given, field: str, encode: Callable[[str], list[int]], keep: Literal["start", "end"] | None = None
    ) -> list[int]:
        """A text's checked ids. One that is far too long is refused, unless `keep` names the part to take."""
        ids = given
        if isinstance(ids, str):
            if len(ids) > self.max_context * self.tokenizer.longest_token and keep is None:
                raise beyond_context(f"{len(ids):,} characters", self.max_context, field)
            with blaming(field):
                text = self.tokenizer.clip(ids, self.max_context, keep_end=keep == "end")
                if len(text) < len(ids) and keep is None:
                    raise beyond_context(f"{len(ids):,} characters", self.max_context, field)
                ids = encode(text)
        if not given or not ids:
            raise InvalidRequest("the value is empty", field)
        self.tokenizer.check(ids, field)
        return ids


def beyond_context(size: str, context: int, field: str) -> InvalidRequest:
    return InvalidRequest(f"{size} don't fit the context of {context:,} tokens; shorten it, or pass truncate", field)
