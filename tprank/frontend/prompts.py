"""A request's text or ids to checked ids. Text that can't fit the context is never tokenised whole."""

from collections.abc import Callable
from dataclasses import dataclass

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
        if truncate:
            return self._ids(
                given, field, True, lambda text: self.vocabulary.encode_end(text, self.max_context, special=special)
            )
        return self._ids(given, field, False, lambda text: self.vocabulary.encode(text, special=special))

    def source(self, given: Given, field: str, truncate: bool) -> list[int]:
        """What an encoder reads. As in transformers, `truncate` keeps its start and its closing special token."""
        tokens = self.max_context if truncate else self._most_characters
        ids = self._ids(given, field, truncate, lambda text: self.vocabulary.encode_start(text, tokens))
        if len(ids) <= self.max_context:
            return ids
        if not truncate:
            fault = f"{len(ids):,} tokens of input don't fit the context of {self.max_context:,} tokens"
            raise InvalidRequest(f"{fault}; shorten it, or pass truncate", field)
        closing = [] if ids[-1] in self.vocabulary.visible else ids[-1:]
        return ids[: self.max_context - len(closing)] + closing

    def continuation(self, given: Given, before: str | None) -> list[int]:
        """After the text `before`; without one, an encoder-decoder's whole target."""
        if before is None:
            return self._ids(given, "continuation", False, self.vocabulary.encode_target)
        end = before[-self._most_characters :]
        return self._ids(given, "continuation", False, lambda text: self.vocabulary.encode_after(end, text))

    @property
    def _most_characters(self) -> int:
        return self.max_context * self.vocabulary.longest_token

    def _ids(self, given: Given, field: str, truncate: bool, encode: Callable[[str], list[int]]) -> list[int]:
        ids = given
        if isinstance(ids, str):
            if len(ids) > self._most_characters and not truncate:
                raise InvalidRequest(
                    f"has {len(ids):,} characters, and the context of {self.max_context:,} tokens "
                    f"can hold at most {self._most_characters:,}; shorten it, or pass truncate",
                    field,
                )
            with blaming(field):
                ids = encode(ids)
        if not given or not ids:
            raise InvalidRequest("is empty", field)
        self.vocabulary.check(ids, field)
        return ids
