"""Log-probabilities in OpenAI's two layouts."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

from tprank.client.results import Choice, Score
from tprank.gateway.replies import Json
from tprank.gateway.upstream import Upstream

Kept = Literal["all"] | Sequence[str]
"""The special tokens that a request's text shows."""


class Scored(NamedTuple):
    token: int
    logprob: float | None  # a prompt's first token has none
    top: Sequence[tuple[int, float]] = ()
    in_text: bool | None = None  # of a special token; None if only a look at the text can tell


def scored(result: Choice | Score) -> list[Scored]:
    rows = zip(result.token_ids, result.logprobs or (), result.top_logprobs or (), strict=False)
    return [Scored(*row) for row in rows]


async def of_answer(upstream: Upstream, choice: Choice, kept: Kept) -> list[Scored]:
    """The tokens of an answer or of a chunk. The one that closes an answer is not in its text."""
    rows = scored(choice)
    pieces = await _pieces(upstream, rows)
    for place, row in enumerate(rows):
        if isinstance(name := pieces[row.token], str):
            is_last = choice.finish_reason is not None and place == len(rows) - 1
            closes = is_last and (choice.finish_reason == "stop" or not choice.text.endswith(name))
            rows[place] = row._replace(in_text=not closes and (kept == "all" or name in kept))
    return rows


async def for_chat(upstream: Upstream, rows: list[Scored]) -> Json:
    pieces = await _pieces(upstream, rows)

    def entry(token: int, logprob: float | None, in_text: bool | None = False) -> Json:
        piece = pieces[token]
        data = piece if isinstance(piece, bytes) else piece.encode() if in_text else None
        return {"token": _shown(piece), "logprob": logprob, "bytes": None if data is None else list(data)}

    content = [
        entry(row.token, row.logprob, row.in_text) | {"top_logprobs": [entry(*other) for other in row.top]}
        for row in rows
    ]
    return {"content": content, "refusal": None}


async def for_completion(upstream: Upstream, rows: list[Scored], text: str, start: int) -> tuple[Json, int]:
    """The details of tokens that begin at `start` in a choice's text so far; and where they end."""
    pieces = await _pieces(upstream, rows)

    def top(row: Scored) -> dict[str, float] | None:
        if row.logprob is None:
            return None
        found: dict[str, float] = {}
        for token, logprob in (*row.top, (row.token, row.logprob)):
            found.setdefault(_shown(pieces[token]), logprob)
        return found

    def end(at: int, row: Scored) -> int:
        return at + _characters(pieces[row.token], row.in_text, text, at)

    offsets = list(accumulate(rows, end, initial=start))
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


def _characters(piece: bytes | str, in_text: bool | None, text: str, at: int) -> int:
    """How many of the text's characters begin in the piece. Tokenizers drop some spaces."""
    if isinstance(piece, str):
        return len(piece) * (text.startswith(piece, at) if in_text is None else in_text)
    is_dropped = piece.startswith(b" ") and text[at : at + 1] not in (" ", "")
    return sum(byte & 0xC0 != 0x80 for byte in piece) - is_dropped
