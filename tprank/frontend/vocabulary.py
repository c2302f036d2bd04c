"""The model's tokenizer, safe to use from several threads."""

import re
from collections.abc import Sequence

from tokenizers import Tokenizer

from tprank.errors import InvalidRequest

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int, bos_id: int | None = None) -> None:
        """`size` is the model's vocabulary, which may be larger or smaller than the tokenizer's."""
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self.size = size
        self.bos_id = bos_id
        pieces = tokenizer.get_vocab()
        added = tokenizer.get_added_tokens_decoder()
        self.special = {entry.content: token for token, entry in added.items() if entry.special and token < size}
        special = {token for token, entry in added.items() if entry.special}
        self.longest_token = max(map(len, pieces))
        self.visible = frozenset(pieces.values()) - special
        self.byte_ids = frozenset(token for piece, token in pieces.items() if _BYTE_TOKEN.fullmatch(piece))
        # Decoders treat a text's start specially, by dropping its space. After this token, nothing is at the start.
        self._anchor = min(
            (token for piece, token in pieces.items() if piece.isascii() and piece.isalnum() and token not in special),
            default=min(self.visible),
        )
        self._anchor_length = len(self.decode([self._anchor]))

    def encode(self, text: str, *, special: bool) -> list[int]:
        """With `special`, add what the tokenizer puts round a text, but never a second BOS."""
        try:  # the batch form is the one that releases the GIL
            ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids
        except BaseException as error:  # it panics where its regular expressions give up, and that is no Exception
            raise ValueError(f"the model's tokenizer can't split this text: {str(error)[:100]}") from None
        if special and ids[:2] == [self.bos_id] * 2:
            return ids[1:]
        return ids

    def encode_end(self, text: str, tokens: int, *, special: bool) -> list[int]:
        """`encode` of enough of the text's end that its last `tokens` tokens are those of the whole."""
        length = 8 * tokens + 4096
        while len(ids := self.encode(text[-length:], special=special)) < tokens + 64 and length < len(text):
            length *= 4
        return ids

    def encode_after(self, before: str, text: str) -> list[int]:
        """The ids of `text` where it follows `before`. Alone, SentencePiece would put a space in front of it."""
        for context in (before, "\n"):
            head, whole = self.encode(context, special=False), self.encode(context + text, special=False)
            if context and whole[: len(head)] == head:
                return whole[len(head) :]
        return self.encode(text, special=False)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=True)
        return text

    def decode_long(self, ids: Sequence[int]) -> str:
        """`decode`, without the GIL."""
        text: str = self._tokenizer.decode_batch([ids], skip_special_tokens=True)[0]
        return text

    def decode_continuation(self, ids: Sequence[int]) -> str:
        return self.decode([self._anchor, *ids])[self._anchor_length :]

    def check(self, ids: Sequence[int], field: str) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.size:
                raise InvalidRequest(f"token id {token} is outside the vocabulary (0 to {self.size - 1})", field)
