"""The asyncio client: Client's methods as coroutines. Cancelling a task cancels its requests."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self, overload

from tprank.client import transcription
from tprank.client.audio import Audio
from tprank.client.blocking import Messages, Prompt, Prompts, Text, Texts
from tprank.client.discovery import Target
from tprank.client.results import Completion, Score, TranscriptWindow
from tprank.client.session import Session
from tprank.client.streams import AsyncStream


class AsyncClient:
    """A client for asyncio. It is tied to no event loop, and is as safe across threads, fork and pickle as Client."""

    def __init__(self, target: Target | Session = None, timeout: float | None = None) -> None:
        self._session = target if isinstance(target, Session) else Session(target, timeout)

    def for_caller(self, name: str) -> Self:
        client = copy.copy(self)
        client._session = self._session.for_caller(name)
        return client

    @overload
    async def generate(self, prompt: Prompt, **params: Any) -> Completion: ...
    @overload
    async def generate(self, prompt: Prompts, **params: Any) -> list[Any]: ...
    async def generate(self, prompt: Any, *, return_exceptions: bool = False, **params: Any) -> Any:
        return await asyncio.wrap_future(self._session.generate("prompt", prompt, return_exceptions, params))

    @overload
    async def chat(self, messages: Messages, **params: Any) -> Completion: ...
    @overload
    async def chat(self, messages: Sequence[Messages], **params: Any) -> list[Any]: ...
    async def chat(self, messages: Any, *, return_exceptions: bool = False, **params: Any) -> Any:
        return await asyncio.wrap_future(self._session.generate("messages", messages, return_exceptions, params))

    def stream(self, prompt: Prompt, **params: Any) -> AsyncStream:
        return AsyncStream(self._session, self._session.stream_request("prompt", prompt, params))

    def stream_chat(self, messages: Messages, **params: Any) -> AsyncStream:
        return AsyncStream(self._session, self._session.stream_request("messages", messages, params))

    @overload
    async def score(self, prompt: Prompt, continuation: Prompt | None = None, **params: Any) -> Score: ...
    @overload
    async def score(self, prompt: Prompt | Prompts, continuation: Any = None, **params: Any) -> list[Any]: ...
    async def score(
        self, prompt: Any, continuation: Any = None, *, return_exceptions: bool = False, **params: Any
    ) -> Any:
        return await asyncio.wrap_future(self._session.score(prompt, continuation, return_exceptions, params))

    async def choose(
        self, prompt: Any, labels: Sequence[str], *, return_exceptions: bool = False, **params: Any
    ) -> Any:
        return await asyncio.wrap_future(self._session.choose(prompt, labels, return_exceptions, params))

    async def embed(
        self, texts: Text | Texts, *, return_exceptions: bool = False, return_usage: bool = False, **params: Any
    ) -> Any:
        return await asyncio.wrap_future(self._session.pool("embed", texts, return_exceptions, return_usage, params))

    async def classify(
        self, texts: Text | Texts, *, return_exceptions: bool = False, return_usage: bool = False, **params: Any
    ) -> Any:
        return await asyncio.wrap_future(self._session.pool("classify", texts, return_exceptions, return_usage, params))

    async def entities(
        self, texts: str | list[str], *, return_exceptions: bool = False, return_usage: bool = False, **params: Any
    ) -> Any:
        return await asyncio.wrap_future(self._session.pool("entities", texts, return_exceptions, return_usage, params))

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        top_n: int | None = None,
        *,
        return_usage: bool = False,
        **params: Any,
    ) -> Any:
        return await asyncio.wrap_future(self._session.rerank(query, documents, top_n, return_usage, params))

    async def transcribe(
        self,
        audio: Any,
        language: str | None = None,
        translate: bool = False,
        prompt: str | None = None,
        *,
        return_exceptions: bool = False,
        **params: Any,
    ) -> Any:
        options = transcription.Options.of(language, translate, prompt, params)
        return await transcription.transcribe(self._session, audio, options, return_exceptions)

    def transcribe_windows(
        self,
        audio: Audio,
        language: str | None = None,
        translate: bool = False,
        prompt: str | None = None,
        *,
        start: float = 0.0,
        **params: Any,
    ) -> AsyncGenerator[TranscriptWindow, None]:
        options = transcription.Options.of(language, translate, prompt, params)
        return transcription.windows(self._session, audio, options, start)

    async def tokenize(self, text: str) -> list[int]:
        return await asyncio.wrap_future(self._session.tokenize(text))

    async def render(self, given: Prompt | Messages, **params: Any) -> list[int]:
        return await asyncio.wrap_future(self._session.render(given, params))

    async def detokenize(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return await asyncio.wrap_future(self._session.detokenize(ids, skip_special_tokens))

    async def pieces(self, ids: Sequence[int]) -> list[bytes | str]:
        return await asyncio.wrap_future(self._session.pieces(ids))

    async def info(self) -> dict[str, Any]:
        return await asyncio.wrap_future(self._session.info())

    async def stats(self) -> dict[str, Any]:
        return await asyncio.wrap_future(self._session.stats())

    async def wait_ready(self, timeout: float | None = None) -> None:
        await asyncio.wrap_future(self._session.wait_ready(timeout))

    async def shutdown(self) -> None:
        await asyncio.wrap_future(self._session.shutdown())
        await asyncio.to_thread(self._session.wait_stopped)

    async def close(self) -> None:
        await asyncio.to_thread(self._session.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
