"""Log-probabilities in OpenAI's two layouts."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from tprank.client.results import Choice, Score
from tprank.gateway.replies import Json
from tprank.gateway.upstream import Upstream


class Scored(NamedTuple):
    token: int
    logprob: float | None  # a prompt's first token has none
    top: Sequence[tuple[int, float]] = ()


def scored(result: Choice | Score) -> list[Scored]:
    rows = zip(result.token_ids, result.logprobs or (), result.top_logprobs or (), strict=False)
    return [Scored(*row) for row in rows]


async def for_chat(upstream: Upstream, rows: list[Scored]) -> Json:
    pieces = await _pieces(upstream, rows)

    def entry(token: int, logprob: float | None) -> Json:
        piece = pieces[token]
        return {"token": _shown(piece), "logprob": logprob, "bytes": list(piece) if isinstance(piece, bytes) else None}

    content = [entry(row.token, row.logprob) | {"top_logprobs": [entry(*other) for other in row.top]} for row in rows]
    return {"content": content, "refusal": None}


async def for_completion(upstream: Upstream, rows: list[Scored], text: str, start: int) -> tuple[Json, int]:
    """Of tokens that begin at `start` in a choice's text so far; and where they end."""
    pieces = await _pieces(upstream, rows)

    def top(row: Scored) -> dict[str, float] | None:
        if row.logprob is None:
            return None
        found: dict[str, float] = {}
        for token, logprob in (*row.top, (row.token, row.logprob)):
            found.setdefault(_shown(pieces[token]), logprob)
        return found

    offsets = list(accumulate(rows, lambda at, row: at + _characters(pieces[row.token], text, at), initial=start))
    return {
        "tokens": [_shown(pieces[row.token]) for row in rows],
        "token_logprobs": [row.logprob for row in rows],
        "top_logprobs": [top(row) for row in rows],
        "text_offset": offsets[:-1],
    }, offsets[-1]


async def _pieces(upstream: Upstream, rows: list[Scored]) -> dict[int, bytes | str]:
    return await upstream.pieces(token for row in rows for token in (row.token, *(other for other, _ in row.top)))


def _shown(piece: bytes | str) -> str:
    try:
        return piece if isinstance(piece, str) else piece.decode()
    except UnicodeDecodeError:
        assert isinstance(piece, bytes)
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _characters(piece: bytes | str, text: str, at: int) -> int:
    """How many of the text's begin in it. Only a prompt shows special tokens, and tokenizers drop some spaces."""
    if isinstance(piece, str):
        return len(piece) if text.startswith(piece, at) else 0
    is_dropped = piece.startswith(b" ") and text[at : at + 1] not in (" ", "")
    return sum(byte & 0xC0 != 0x80 for byte in piece) - is_dropped
