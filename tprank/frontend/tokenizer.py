"""Text to tokens and back, as the model's tokenizer does it in transformers."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedConfig

from tprank.errors import InvalidRequest, StartupError
from tprank.frontend.escapes import EscapedText, Escapes
from tprank.frontend.tokenizer_backends import PythonBackend, RustBackend, raw_bytes
from tprank.models.config import KIMI, read_fields
from tprank.protocol import limits
from tprank.protocol.requests import Detokenize, Tokenize
from tprank.protocol.wire import Body
from tprank.settings import about_draft
from tprank.terminal import one_line
from tprank.weights.files import is_lfs_pointer, read_json, vocabulary_files
from tprank.weights.hub import holds_adapter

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


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    # transformers reads the model's config to choose a class, and can't read Kimi's without running its code.
    config = PreTrainedConfig() if not holds_adapter(folder) and read_fields(folder)["model_type"] in KIMI else None
    try:
        options = {"fix_mistral_regex": True} if _may_need_mistral_regex(folder) else {}
        return AutoTokenizer.from_pretrained(
            folder, config=config, local_files_only=True, trust_remote_code=trust_remote_code, **options
        )
    except Exception as error:  # transformers has no one error for this
        raise StartupError(f"can't load the tokenizer in {folder}: {_load_failure(folder, error)}") from None


def _may_need_mistral_regex(folder: Path) -> bool:
    """Whether the tokenizer is Mistral's Tekken, which was published with a pattern that splits text unlike Mistral's.

    transformers would fix every large tokenizer beside an older Mistral's config, and so spoil any other. Tekken is
    known by its unused control tokens. A tokenizer whose config says whether to fix it is left as that says.
    """
    vocabulary, config = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if not vocabulary.is_file() or b'"<SPECIAL_' not in vocabulary.read_bytes():
        return False
    return not config.is_file() or "fix_mistral_regex" not in read_json(config)


def _load_failure(folder: Path, error: Exception) -> str:
    """transformers blames a missing or unreadable vocabulary on sentencepiece, which is installed."""
    if "trust_remote_code" in str(error):
        return "it brings code of its own; read that, then pass --trust-remote-code"
    if not (paths := vocabulary_files(folder)):
        return "the folder has no tokenizer files, such as tokenizer.json; save the model's tokenizer beside it"
    if pointer := next(filter(is_lfs_pointer, paths), None):
        return f"{pointer.name} is only a Git LFS pointer; run `git lfs pull` in its folder"
    if "Couldn't instantiate the backend tokenizer" in str(error):
        names = ", ".join(path.name for path in paths)
        return f"transformers can't build this model's tokenizer from {names}; save its tokenizer.json beside it"
    return one_line(str(error))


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


def require_same_tokens(folder: Path, draft: Path, trust_remote_code: bool) -> None:
    """Refuse a draft model whose ids mean other tokens, and which would only slow the server down."""
    ours = load_tokenizer(folder, trust_remote_code).get_vocab()
    with about_draft():
        theirs = load_tokenizer(draft, False).get_vocab()
    if (same := len(ours.items() & theirs.items())) < 0.95 * len(ours):
        cause = f"shares only {same:,} of the model's {len(ours):,} tokens; choose a smaller model of the same family"
        raise StartupError(cause, "draft")
