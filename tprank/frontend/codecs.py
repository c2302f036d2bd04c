"""transformers' two kinds of tokenizer behind one interface, safe to use from several threads."""

import contextlib
import copy
import re
import threading
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer

BYTE_PIECE = re.compile(r"<0x[0-9A-Fa-f]{2}>")

_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTED} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)).difference(_PRINTED)))
}
"""Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on."""


def raw_bytes(piece: str) -> bytes | None:
    """Of a piece that holds only part of a character."""
    if BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(piece[3:5])
    return bytes(map(_BYTE_OF.__getitem__, piece)) if set(piece) <= _BYTE_OF.keys() else None


class RustCodec:
    """A tokenizer of the `tokenizers` library, as nearly every model has."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self.pieces: dict[str, int] = tokenizer.get_vocab()
        added = tokenizer.get_added_tokens_decoder()
        self.special = {entry.content: token for token, entry in added.items() if entry.special}
        self.longest_piece = max(map(len, self.pieces), default=0)

    def is_open(self, piece: str) -> bool:
        """Whether the piece's text depends on the next. One invalid byte spoils a whole run of byte tokens."""
        return bool(BYTE_PIECE.fullmatch(piece))

    def encode(self, text: str, *, special: bool, target: bool) -> list[int]:
        # The batch forms are the ones that release the GIL.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=True)
        return text

    def decode_many(self, lists: list[Sequence[int]]) -> list[str]:
        texts: list[str] = self._tokenizer.decode_batch(lists, skip_special_tokens=True)
        return texts


class PythonCodec:
    """A tokenizer written in Python, such as Marian's. Its `pieces` are those that the model writes."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self._source = tokenizer
        # It reads a target by switching itself over, which no other thread may see.
        self._target, self._target_lock = copy.deepcopy(tokenizer), threading.Lock()
        self.pieces: dict[str, int] = {}
        for token in range(size):
            with contextlib.suppress(IndexError, KeyError):  # the model's vocabulary may be padded
                if piece := tokenizer.convert_ids_to_tokens(token):
                    self.pieces.setdefault(piece, token)
        self._known = frozenset(self.pieces.values())
        self.special = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=False))
        self.longest_piece = max(map(len, [*self.pieces, *tokenizer.get_vocab()]), default=0)

    def is_open(self, piece: str) -> bool:
        """These also strip their text, so a space shows only once something follows it."""
        return bool(BYTE_PIECE.fullmatch(piece)) or piece[-1] == "\N{LOWER ONE EIGHTH BLOCK}" or piece[-1].isspace()

    def encode(self, text: str, *, special: bool, target: bool) -> list[int]:
        if not target:
            return list(self._source.encode(text, add_special_tokens=special, verbose=False))
        with self._target_lock:
            return list(self._target(text_target=text, add_special_tokens=special, verbose=False)["input_ids"])

    def decode(self, ids: Sequence[int]) -> str:
        known = [token for token in ids if token in self._known]
        return str(self._source.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def decode_many(self, lists: list[Sequence[int]]) -> list[str]:
        return [self.decode(ids) for ids in lists]
