"""Loading a model's tokenizer, and the requests that need nothing else."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from tprank.errors import InvalidRequest, StartupError
from tprank.frontend.vocabulary import Vocabulary
from tprank.protocol import limits
from tprank.protocol.requests import Detokenize, Tokenize
from tprank.protocol.wire import Body
from tprank.terminal import one_line

_TOKENIZE_CHARS = 4 * limits.LIST_ITEMS


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers has no one error for this
        cause = one_line(str(error))
        if "trust_remote_code" in cause:
            cause = "it brings code of its own; read that, then pass --trust-remote-code"
        raise StartupError(f"can't load the tokenizer in {folder}: {cause}") from None


def answer(vocabulary: Vocabulary, request: Tokenize | Detokenize) -> Body:
    if isinstance(request, Detokenize):
        vocabulary.check(request.ids, "ids")
        if request.pieces:
            return {"pieces": vocabulary.pieces(request.ids)}
        return {"text": vocabulary.decode_long(request.ids, request.skip_special_tokens)}
    if len(request.text) > _TOKENIZE_CHARS:
        raise InvalidRequest(f"has {len(request.text):,} characters; the limit is {_TOKENIZE_CHARS:,}", "text")
    with blaming("text"):
        return {"ids": vocabulary.encode(request.text, special=True)}


@contextlib.contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidRequest(str(error), field) from None
