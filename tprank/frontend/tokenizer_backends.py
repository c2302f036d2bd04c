"""transformers' two kinds of tokenizer behind one interface, safe to use from several threads."""

import contextlib
import copy
import re
import secrets
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, models

from tprank.frontend.escapes import Escapes

BYTE_PIECE = re.compile(r"<0x[0-9A-Fa-f]{2}>")

_NO_PIECE = "\U0010fffd"  # a private character, which a tokenizer takes as its unknown token if it has one
_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTED} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)).difference(_PRINTED)))
}
"""Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on."""


EscapedEncoder = Callable[[str, bool], list[int]]
"""The ids of a text in which names are escaped, with or without the special tokens that a tokenizer puts round it."""


class Located(NamedTuple):
    """A text's tokens, and where each came from."""

    ids: list[int]
    offsets: list[tuple[int, int]]  # in characters
    pre_tokens: list[int | None]  # the number of the piece of text that the pre-tokenizer put it in


def raw_bytes(piece: str) -> bytes | None:
    """The bytes of a piece that holds only part of a character."""
    if BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(piece[3:5])
    return bytes(map(_BYTE_OF.__getitem__, piece)) if set(piece) <= _BYTE_OF.keys() else None


class RustBackend:
    """A tokenizer of the `tokenizers` library, as nearly every model has."""

    def __init__(self, hf_tokenizer: Tokenizer) -> None:
        hf_tokenizer.no_truncation()
        hf_tokenizer.no_padding()
        self._hf_tokenizer = hf_tokenizer
        self.pieces: dict[str, int] = hf_tokenizer.get_vocab()
        added = hf_tokenizer.get_added_tokens_decoder()
        self.special = {entry.content: token for token, entry in added.items() if entry.special}
        self.longest_piece = max(map(len, self.pieces), default=0)
        self.is_wordpiece = isinstance(hf_tokenizer.model, models.WordPiece)

    def is_open(self, piece: str) -> bool:
        """Whether the piece's text depends on the next. One invalid byte spoils a whole run of byte tokens."""
        return bool(BYTE_PIECE.fullmatch(piece))

    def encode(self, text: str, *, special: bool, target: bool) -> list[int]:
        # The batch forms are the ones that release the GIL.
        ids: list[int] = self._hf_tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids
        return ids

    def escaped_encoder(self, escapes: Escapes) -> EscapedEncoder:
        return _AliasedTokenizer(self._hf_tokenizer, escapes).encode

    def locator(self, escapes: Escapes) -> Callable[[str], Located]:
        """A function that splits plain text, in which none of these names is a special token."""
        return _AliasedTokenizer(self._hf_tokenizer, escapes).locate

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._hf_tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def decode_many(self, lists: list[Sequence[int]]) -> list[str]:
        texts: list[str] = self._hf_tokenizer.decode_batch(lists, skip_special_tokens=False)
        return texts


class _AliasedTokenizer:
    """A Rust tokenizer's twin, in which the special tokens have names that nobody can guess, and their own are text.

    The text is tokenised in one piece, so the space that a tokenizer adds or strips beside a special token is as ever.
    """

    def __init__(self, source: Tokenizer, escapes: Escapes) -> None:
        self._escapes = escapes
        self._hf_tokenizer = Tokenizer(source.model)  # shared, not copied
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(self._hf_tokenizer, step, getattr(source, step))
        secret = secrets.token_hex(8)
        self._aliases = {name: f"{secret}{index}{secret}" for index, name in enumerate(escapes.names)}
        added = source.get_added_tokens_decoder()
        twins = {token: self._aliased(entry) for token, entry in added.items()}
        self._hf_tokenizer.add_tokens(list(twins.values()))
        self._source_ids = {self._hf_tokenizer.token_to_id(twin.content): [token] for token, twin in twins.items()}
        # Where a name is also a piece of the model's, as in SentencePiece, plain text can merge into it.
        unknown = {piece.id for piece in source.model.tokenize(_NO_PIECE)}
        for token, entry in added.items():
            if entry.content in self._aliases and source.model.id_to_token(token) and token not in unknown:
                self._source_ids[token] = [piece.id for char in entry.content for piece in source.model.tokenize(char)]

    def encode(self, text: str, special: bool) -> list[int]:
        for name, alias in self._aliases.items():
            text = text.replace(name, alias)
        encoding = self._hf_tokenizer.encode_batch_fast([self._escapes.unescape(text)], add_special_tokens=special)[0]
        return [
            source_id
            for token, is_framing in zip(encoding.ids, encoding.special_tokens_mask, strict=True)
            for source_id in ([token] if is_framing else self._source_ids.get(token, [token]))
        ]

    def locate(self, text: str) -> Located:
        encoding = self._hf_tokenizer.encode_batch([text], add_special_tokens=False)[0]
        located = Located([], [], [])
        for token, offsets, pre_token in zip(encoding.ids, encoding.offsets, encoding.word_ids, strict=True):
            for source_id in self._source_ids.get(token, [token]):
                located.ids.append(source_id)
                located.offsets.append(offsets)
                located.pre_tokens.append(pre_token)
        return located

    def _aliased(self, entry: AddedToken) -> AddedToken:
        if entry.content not in self._aliases:
            return entry
        alias = self._aliases[entry.content]
        return AddedToken(alias, lstrip=entry.lstrip, rstrip=entry.rstrip, normalized=entry.normalized)


class PythonBackend:
    """A tokenizer written in Python, such as Marian's. Its `pieces` are those that the model writes."""

    def __init__(self, hf_tokenizer: Any, size: int) -> None:
        self._source = hf_tokenizer
        # It reads a target by switching itself over, which no other thread may see.
        self._target, self._target_lock = copy.deepcopy(hf_tokenizer), threading.Lock()
        self.pieces: dict[str, int] = {}
        for token in range(size):
            with contextlib.suppress(IndexError, KeyError):  # the model's vocabulary may be padded
                if piece := hf_tokenizer.convert_ids_to_tokens(token):
                    self.pieces.setdefault(piece, token)
        self._known = frozenset(self.pieces.values())
        self.special = dict(zip(hf_tokenizer.all_special_tokens, hf_tokenizer.all_special_ids, strict=False))
        self.special |= {
            each.content: token for token, each in hf_tokenizer.added_tokens_decoder.items() if each.special
        }
        self.longest_piece = max(map(len, [*self.pieces, *hf_tokenizer.get_vocab()]), default=0)

    def is_open(self, piece: str) -> bool:
        """Whether the piece's text depends on the next. These tokenizers strip a text, so a space at its end does.

        Some put a space after a special token.
        """
        ends_in_space = piece[-1] == "\N{LOWER ONE EIGHTH BLOCK}" or piece[-1].isspace() or piece in self.special
        return ends_in_space or bool(BYTE_PIECE.fullmatch(piece))

    def encode(self, text: str, *, special: bool, target: bool) -> list[int]:
        if not target:
            return _python_ids(self._source, text, special)
        with self._target_lock:
            return list(self._target(text_target=text, add_special_tokens=special, verbose=False)["input_ids"])

    def escaped_encoder(self, escapes: Escapes) -> EscapedEncoder:
        """An encoder whose `_tokenize`, which gets the text between the special tokens, unescapes it."""
        names = set(escapes.names) - {self._source.unk_token}

        def tokenize(text: str) -> list[str]:
            pieces = self._source._tokenize(escapes.unescape(text))
            return [part for piece in pieces for part in (piece if piece in names else [piece])]

        twin = copy.copy(self._source)
        twin._tokenize = tokenize
        return partial(_python_ids, twin)

    def decode(self, ids: Sequence[int]) -> str:
        known = [token for token in ids if token in self._known]
        return str(self._source.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def decode_many(self, lists: list[Sequence[int]]) -> list[str]:
        return [self.decode(ids) for ids in lists]


def _python_ids(hf_tokenizer: Any, text: str, special: bool) -> list[int]:
    """Kimi's tokenizer takes no subclass of `str`, and its `encode` logs a warning for each call that has options."""
    return list(hf_tokenizer(str(text), add_special_tokens=special, verbose=False)["input_ids"])
