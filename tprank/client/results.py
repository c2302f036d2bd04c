"""What the client's methods return."""

import json
import math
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


def usage(reply: Body) -> Body:
    counts = {name: reply[name] for name in ("prompt_tokens", "completion_tokens", "cached_tokens", "seed")}
    return counts | {"reasoning_tokens": reply.get("reasoning_tokens", 0)}
