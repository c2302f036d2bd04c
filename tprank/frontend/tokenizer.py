"""Text to tokens and back, as the model's tokenizer does it in transformers."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, Self

from tokenizers import Tokenizer, models

from tprank.errors import InvalidRequest, StartupError
from tprank.frontend.escapes import EscapedText, Escapes
from tprank.frontend.tokenizer_backends import PythonBackend, RustBackend, raw_bytes
from tprank.protocol import limits
from tprank.protocol.requests import Detokenize, Tokenize
from tprank.protocol.wire import Body

_LEAST_PIECES = 16
_WINDOW_CHARS = 2**15  # a tokenizer takes some hundred bytes of memory a character
_CUT_TOKENS = 64  # a cut in a text may change the tokens near it
_PROBE = 'Yes, it\'s an unbelievably well-made (tiny) thing: "42".'


class ModelTokenizer:
    """A model's tokenizer, safe to use from several threads.

    `visible` tokens have text; that of `open_ids` may change with the next token. If it is `piecewise`, the text of
    any other token is the same wherever it stands after the first. `tidy` is what transformers then does to a text.
    """

    def __init__(
        self,
        hf_tokenizer: Tokenizer | PythonBackend,
        size: int,
        bos_id: int | None = None,
        tidy: Callable[[str], str] | None = None,
        image_id: int | None = None,
    ) -> None:
        """`size` is the model's vocabulary, which may be larger or smaller than the tokenizer's."""
        self.backend = hf_tokenizer if isinstance(hf_tokenizer, PythonBackend) else RustBackend(hf_tokenizer)
        self.size = size
        self.bos_id = bos_id
        self.tidy = tidy
        pieces = self.backend.pieces
        self.special = {piece: token for piece, token in self.backend.special.items() if token < size}
        self.names = {token: piece for piece, token in pieces.items()}
        # Not every tokenizer calls its image token special.
        self.escapes = Escapes([*self.backend.special, *(piece for piece in pieces if pieces[piece] == image_id)])
        self._escaped_encoder = cache(self.backend.escaped_encoder)
        self.longest_token = self.backend.longest_piece
        self.visible = frozenset(pieces.values()).difference(self.backend.special.values())
        if len(self.visible) < _LEAST_PIECES:  # without files, transformers makes an empty tokenizer
            raise StartupError("the model's folder has no tokenizer files; save its tokenizer beside it")
        self.open_ids = frozenset(token for piece, token in pieces.items() if self.backend.is_open(piece))
        # Decoders treat a text's start specially, by dropping its space. After this token, nothing is at the start.
        words = self.visible.intersection(
            token for piece, token in pieces.items() if piece.isascii() and piece.isalnum()
        )
        self._anchor = min(words or self.visible)
        self._anchor_length = len(self.decode([self._anchor]))
        self.piecewise = self._is_piecewise()

    @classmethod
    def of(cls, hf_tokenizer: Any, size: int, image_id: int | None = None) -> Self:
        """The wrapper of any of transformers' tokenizers."""
        rust = getattr(hf_tokenizer, "backend_tokenizer", None)
        tidies = hf_tokenizer.clean_up_tokenization_spaces
        if rust is not None and isinstance(rust.model, models.BPE):
            insists = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
            tidies = tidies and getattr(hf_tokenizer, insists, False)
        tidy = hf_tokenizer.clean_up_tokenization if tidies else None
        backend = PythonBackend(hf_tokenizer, size) if rust is None else rust
        return cls(backend, size, hf_tokenizer.bos_token_id, tidy, image_id)

    def encode(self, text: str, *, special: bool) -> list[int]:
        """A text's ids. `special` adds the tokens that the tokenizer puts round a text, but never a second BOS."""
        return self._encode(text, special, target=False)

    def encode_target(self, text: str, *, special: bool = True) -> list[int]:
        """`encode` for text that an encoder-decoder writes: transformers' `labels`."""
        return self._encode(text, special, target=True)

    def _encode(self, text: str, special: bool, target: bool) -> list[int]:
        try:
            if isinstance(text, EscapedText):
                ids = self._encode_escaped(text, special)
            else:
                ids = self.backend.encode(text, special=special, target=target)
        except BaseException as error:  # it panics where its regular expressions give up, and that is no Exception
            raise ValueError(f"the model's tokenizer can't split this text: {str(error)[:100]}") from None
        if special and ids[:2] == [self.bos_id] * 2:
            return ids[1:]
        return ids

    def _encode_escaped(self, text: EscapedText, special: bool) -> list[int]:
        """Without marks the plain tokenizer will do, unless its normaliser makes a name of what only looks like one."""
        if not text.escapes.occur_in(text):
            ids, framing = (self.backend.encode(part, special=special, target=False) for part in (text, ""))
            names = Counter(map(self.names.get, ids)) - Counter(map(self.names.get, framing))
            if all(names[name] <= text.count(name) for name in text.escapes.names if name in names):
                return ids
        return self._escaped_encoder(text.escapes)(text, special)

    def clip(self, text: str, tokens: int, *, keep_end: bool = False) -> str:
        """Enough of a text's start, or of its end, to give that many of the whole's tokens. All of it, if it has fewer.

        Tokens are counted a window at a time, so the work depends on `tokens`, and not on what is clipped off.
        """
        length = count = 0
        while count <= tokens:
            if length + _WINDOW_CHARS >= len(text):
                return text
            start = len(text) - length - _WINDOW_CHARS if keep_end else length
            count += len(self.encode(text[start : start + _WINDOW_CHARS], special=False)) - _CUT_TOKENS
            length += _WINDOW_CHARS
        return text[-length:] if keep_end else text[:length]

    def encode_after(self, before: str, text: str) -> list[int]:
        """The ids of `text` where it follows `before`. Alone, SentencePiece would put a space in front of it."""
        for context in (before, "\n"):
            head, whole = self.encode(context, special=False), self.encode(context + text, special=False)
            if context and whole[: len(head)] == head:
                return whole[len(head) :]
        return self.encode(text, special=False)

    def decode(self, ids: Sequence[int]) -> str:
        """The text before `tidy`, with the names of any special tokens."""
        return self.backend.decode(ids)

    def decode_long(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """A whole text, tidied. It releases the GIL if the tokenizer can."""
        shown = [token for token in ids if token in self.visible] if skip_special_tokens else ids
        text = self.backend.decode_many([shown])[0]
        return self.tidy(text) if self.tidy else text

    def decode_continuation(self, ids: Sequence[int]) -> str:
        return self.decode([self._anchor, *ids])[self._anchor_length :]

    def pieces(self, ids: Sequence[int]) -> list[bytes | str]:
        """The bytes that each token adds to a text; for a special token, which adds none, its name."""
        distinct = list(set(ids))
        texts = self.backend.decode_many([(self._anchor, token) for token in distinct])
        found: dict[int, bytes | str] = {}
        for token, text in zip(distinct, texts, strict=True):
            name, text = self.names.get(token, ""), text[self._anchor_length :]
            if token not in self.visible:
                found[token] = name
            else:
                found[token] = ("\N{REPLACEMENT CHARACTER}" in text and raw_bytes(name)) or text.encode()
        return [found[token] for token in ids]

    def check(self, ids: Sequence[int], field: str) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.size:
                raise InvalidRequest(f"token id {token} is outside the vocabulary (0 to {self.size - 1})", field)

    def _is_piecewise(self) -> bool:
        """Not so where a word's last piece carries the space, or rules of punctuation join the words."""
        closed = self.visible - self.open_ids
        spread = sorted(closed)[:: len(closed) // 64 + 1]
        ids = [token for token in self.encode_target(_PROBE, special=False) + spread if token in closed]
        texts = {token: self.decode_continuation([token]) for token in ids}
        ids = [token for token in ids if "\N{REPLACEMENT CHARACTER}" not in texts[token]]
        return self.decode_continuation(ids) == "".join(texts[token] for token in ids)


_TOKENIZE_CHARS = 4 * limits.LIST_ITEMS


def answer_tokenizer_request(tokenizer: ModelTokenizer, request: Tokenize | Detokenize) -> Body:
    if isinstance(request, Detokenize):
        tokenizer.check(request.ids, "ids")
        if request.pieces:
            return {"pieces": tokenizer.pieces(request.ids)}
        return {"text": tokenizer.decode_long(request.ids, request.skip_special_tokens)}
    if len(request.text) > _TOKENIZE_CHARS:
        raise InvalidRequest(f"has {len(request.text):,} characters; the limit is {_TOKENIZE_CHARS:,}", "text")
    with blaming("text"):
        return {"ids": tokenizer.encode(request.text, special=True)}


@contextlib.contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidRequest(str(error), field) from None
