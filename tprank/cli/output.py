"""Results on stdout."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from tprank.client.results import Chunk
from tprank.terminal import printable, say


def write(text: str, end: str = "\n") -> None:
    """Write to stdout. A pipe gets the text as it is; a terminal gets nothing that it would obey."""
    text = printable(text.replace("\r", "")) if sys.stdout.isatty() else text
    sys.stdout.buffer.write((text + end).encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.flush()


def write_json(value: Any) -> None:
    write(json.dumps(value))


def write_stream(chunks: Iterable[Chunk]) -> str:
    pieces, reason = [], None
    for chunk in chunks:
        write(chunk.text, end="")
        pieces.append(chunk.text)
        reason = chunk.finish_reason or reason
    write("")
    if reason == "length":
        say("tprank: the answer stopped because it reached --max-tokens or the context length")
    return "".join(pieces)
