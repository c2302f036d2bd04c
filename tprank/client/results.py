"""What the client's methods return."""

import json
import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from tprank.protocol.wire import Body

TopLogprobs = list[list[tuple[int, float]]]


@dataclass(frozen=True)
class ToolCall:
    id: str = field(compare=False)  # it depends on the seed, even where the answer doesn't
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class _Parsed:
    """A chat's answer in its parts. Of any other, `content` is the text."""

    _: KW_ONLY
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True)
class Choice(_Parsed):
    """One answer. `text` is new text only; `token_ids` include the token that ended it."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    logprobs: list[float] | None = None
    top_logprobs: TopLogprobs | None = None

    @classmethod
    def join(cls, chunks: list[Body]) -> Self:
        logprobs = top_logprobs = None
        if "logprobs" in chunks[0]:
            logprobs = [value for chunk in chunks for value in chunk["logprobs"]]
            top_logprobs = [list(map(tuple, top)) for chunk in chunks for top in chunk["top_logprobs"]]
        return cls(
            index=chunks[0]["index"],
            text="".join(chunk["text"] for chunk in chunks),
            token_ids=[token for chunk in chunks for token in chunk["token_ids"]],
            finish_reason=chunks[-1]["finish_reason"],
            logprobs=logprobs,
            top_logprobs=top_logprobs,
            content="".join(chunk["content" if "content" in chunk else "text"] for chunk in chunks),
            reasoning="".join(chunk.get("reasoning", "") for chunk in chunks),
            tool_calls=[
                ToolCall(call["id"], call["name"], json.loads(call["arguments"]))
                for call in chunks[-1].get("tool_calls", ())
            ],
        )


@dataclass(frozen=True)
class Chunk(Choice):
    """A piece of a stream. A choice's last has its `finish_reason`; the stream's last has the usage."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    seed: int | None = None
    reasoning_tokens: int | None = None


@dataclass(frozen=True)
class Completion(_Parsed):
    """A finished request. The first choice's fields are its own; `completion_tokens` counts all choices."""

    text: str
    token_ids: list[int]
    finish_reason: str
    logprobs: list[float] | None
    top_logprobs: TopLogprobs | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    seed: int
    choices: list[Choice]
    reasoning_tokens: int = 0

    @classmethod
    def from_reply(cls, reply: Body) -> Self:
        by_index: dict[int, list[Body]] = {}
        for chunk in reply["chunks"]:
            by_index.setdefault(chunk["index"], []).append(chunk)
        choices = [Choice.join(by_index[index]) for index in sorted(by_index)]
        first = {name: value for name, value in vars(choices[0]).items() if name != "index"}
        return cls(**first, **usage(reply), choices=choices)


@dataclass(frozen=True)
class Score:
    """The log-probability of each of `token_ids`, given all that precedes it, and the alternatives if asked for."""

    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: TopLogprobs | None = None

    @property
    def total(self) -> float:
        return math.fsum(self.logprobs)

    @classmethod
    def from_reply(cls, reply: Body) -> Self:
        tops = reply.get("top_logprobs")
        return cls(reply["token_ids"], reply["logprobs"], tops and [list(map(tuple, top)) for top in tops])


@dataclass(frozen=True)
class Entity:
    """A named entity. `text` is the input's `[start:end]`, and `score` the mean probability of its words' labels."""

    label: str
    text: str
    start: int
    end: int
    score: float


@dataclass(frozen=True)
class Segment:
    """A stretch of speech, in seconds from the recording's start. The last three fields are those of its window."""

    start: float
    end: float
    text: str  # with the space that parts it from the one before
    tokens: list[int]  # with its timestamps
    avg_logprob: float
    no_speech_prob: float
    compression_ratio: float


@dataclass(frozen=True)
class Transcript:
    """What was said in a recording. `language` is a code such as "de", or None if there was no speech to tell by."""

    text: str
    language: str | None
    segments: list[Segment]
    duration: float  # of the recording, in seconds

    @staticmethod
    def join(parts: "Iterable[Transcript]") -> "Transcript":
        """The transcript of one recording's windows, of which there is at least one."""
        *earlier, last = parts
        segments = [segment for part in (*earlier, last) for segment in part.segments]
        return Transcript(spoken(segments), last.language, segments, last.duration)


@dataclass(frozen=True)
class TranscriptWindow(Transcript):
    """A part of a recording's transcript."""

    end: float  # where the next window starts


def spoken(segments: Iterable[Segment]) -> str:
    return "".join(segment.text for segment in segments).strip()


def usage(reply: Body) -> Body:
    counts = {name: reply[name] for name in ("prompt_tokens", "completion_tokens", "cached_tokens", "seed")}
    return counts | {"reasoning_tokens": reply.get("reasoning_tokens", 0)}
