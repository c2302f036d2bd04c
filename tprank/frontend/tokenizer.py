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
from tprank.weights.files import is_lfs_pointer, vocabulary_files

_TOKENIZE_CHARS = 4 * limits.LIST_ITEMS


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers has no one error for this
        raise StartupError(f"can't load the tokenizer in {folder}: {_load_failure(folder, error)}") from None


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
