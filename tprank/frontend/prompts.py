"""A request's text or ids to checked ids. Text that can't fit the context is never tokenised whole."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from tprank.errors import InvalidRequest
from tprank.frontend.tokenizer import blaming
from tprank.frontend.vocabulary import Vocabulary

Given = str | list[int]


@dataclass(frozen=True)
class Prompts:
    vocabulary: Vocabulary
    max_context: int

    def prompt(self, given: Given, field: str, truncate: bool, special: bool) -> list[int]:
        """With `truncate`, at least as much of its end as the context holds."""
        return self._ids(given, field, partial(self.vocabulary.encode, special=special), "end" if truncate else None)

    def source(self, given: Given, field: str, truncate: bool) -> list[int]:
        """What an encoder reads. As in transformers, `truncate` keeps its start and its closing special token."""
        ids = self._ids(given, field, partial(self.vocabulary.encode, special=True), "start" if truncate else None)
        if len(ids) <= self.max_context:
            return ids
        if not truncate:
            raise self._too_long(f"{len(ids):,} tokens of input", field)
        closing = [] if ids[-1] in self.vocabulary.visible else ids[-1:]
        return ids[: self.max_context - len(closing)] + closing

    def continuation(self, given: Given, before: str | None) -> list[int]:
        """After the text `before`; without one, an encoder-decoder's whole target."""
        if before is None:
            return self._ids(given, "continuation", self.vocabulary.encode_target)
        end = self.vocabulary.clip(before, 0, keep_end=True)
        return self._ids(given, "continuation", partial(self.vocabulary.encode_after, end))

    def _ids(
        self, given: Given, field: str, encode: Callable[[str], list[int]], keep: Literal["start", "end"] | None = None
    ) -> list[int]:
        """`keep` is the part to take of a text that is far too long. Without it, such a text is refused."""
        ids = given
        if isinstance(ids, str):
            if len(ids) > self.max_context * self.vocabulary.longest_token and keep is None:
                raise self._too_long(f"{len(ids):,} characters", field)
            with blaming(field):
                text = self.vocabulary.clip(ids, self.max_context, keep_end=keep == "end")
                if len(text) < len(ids) and keep is None:
                    raise self._too_long(f"{len(ids):,} characters", field)
                ids = encode(text)
        if not given or not ids:
            raise InvalidRequest("is empty", field)
        self.vocabulary.check(ids, field)
        return ids

    def _too_long(self, size: str, field: str) -> InvalidRequest:
        return InvalidRequest(
            f"{size} don't fit the context of {self.max_context:,} tokens; shorten it, or pass truncate", field
        )
