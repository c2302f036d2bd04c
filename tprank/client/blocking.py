"""The blocking client."""

import copy
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Self, TypeVar, overload

from tprank.client import background, transcription
from tprank.client.audio import Audio
from tprank.client.discovery import Target
from tprank.client.results import Completion, Score, TranscriptWindow
from tprank.client.session import Session
from tprank.client.streams import Stream
from tprank.errors import TprankError

T = TypeVar("T")
Prompt = str | Sequence[int] | tuple[str, Any]
Prompts = list[str] | Sequence[list[int]] | Sequence[tuple[str, Any]] | list[Prompt]
Messages = Sequence[Mapping[str, Any]]
Text = str | Sequence[int] | tuple[str, str]
Texts = list[str] | Sequence[list[int]] | Sequence[tuple[str, str]] | list[list[str]] | list[Text]


def _wait(future: Future[T]) -> T:
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, the server need not go on


class Client:
    """A client of one deployment. Share it among threads, inherit it through fork, or pickle it: all are safe.

    `target` is a deployment's name, its endpoint file, or the address of a --no-auth server; by default it is
    TPRANK_CONNECT, else the only live deployment. `timeout` is the default for each request, in seconds.
    """

    def __init__(self, target: Target = None, timeout: float | None = None) -> None:
        self._session = Session(target, timeout)

    def for_caller(self, name: str) -> Self:
        """This client, on behalf of one of a program's own users, who gets turns and a cache scope of their own.

        The two clients share a connection, which only this client's `close` closes.
        """
        client = copy.copy(self)
        client._session = self._session.for_caller(name)
        return client

    @overload
    def generate(self, prompt: Prompt, **params: Any) -> Completion: ...
    @overload
    def generate(
        self, prompt: Prompts, *, return_exceptions: Literal[False] = False, **params: Any
    ) -> list[Completion]: ...
    @overload
    def generate(
        self, prompt: Prompts, *, return_exceptions: bool, **params: Any
    ) -> list[Completion | TprankError]: ...
    def generate(self, prompt: Any, *, return_exceptions: bool = False, **params: Any) -> Any:
        """Continue a raw prompt (text or token ids), or each of a list of them."""
        return _wait(self._session.generate("prompt", prompt, return_exceptions, params))

    @overload
    def chat(self, messages: Messages, **params: Any) -> Completion: ...
    @overload
    def chat(self, messages: Sequence[Messages], **params: Any) -> list[Any]: ...
    def chat(self, messages: Any, *, return_exceptions: bool = False, **params: Any) -> Any:
        """Answer a conversation of OpenAI-style messages, or each of a list of them."""
        return _wait(self._session.generate("messages", messages, return_exceptions, params))

    def stream(self, prompt: Prompt, **params: Any) -> Stream:
        """`generate`, a chunk at a time."""
        return Stream(self._session, self._session.stream_request("prompt", prompt, params))

    def stream_chat(self, messages: Messages, **params: Any) -> Stream:
        """`chat`, a chunk at a time."""
        return Stream(self._session, self._session.stream_request("messages", messages, params))

    @overload
    def score(self, prompt: Prompt, continuation: Prompt | None = None, **params: Any) -> Score: ...
    @overload
    def score(self, prompt: Prompt | Prompts, continuation: Any = None, **params: Any) -> list[Any]: ...
    def score(self, prompt: Any, continuation: Any = None, *, return_exceptions: bool = False, **params: Any) -> Any:
        """Log-probabilities of the continuation's tokens, or of every prompt token after the first."""
        return _wait(self._session.score(prompt, continuation, return_exceptions, params))

    def choose(self, prompt: Any, labels: Sequence[str], *, return_exceptions: bool = False, **params: Any) -> Any:
        """`{label: probability}` as the whole answer to a raw prompt or a conversation, or to each of a list.

        An NLI model classifies a text instead, by whether it entails a `hypothesis` such as "This example is {}."
        """
        return _wait(self._session.choose(prompt, labels, return_exceptions, params))

    def embed(
        self, texts: Text | Texts, *, return_exceptions: bool = False, return_usage: bool = False, **params: Any
    ) -> Any:
        """A float32 vector for one text, or an array with a row a text.

        With `return_exceptions` a list gives a list of vectors and errors. With `return_usage` the result comes in a
        pair with the number of tokens that were read.
        """
        return _wait(self._session.pool("embed", texts, return_exceptions, return_usage, params))

    def classify(
        self, texts: Text | Texts, *, return_exceptions: bool = False, return_usage: bool = False, **params: Any
    ) -> Any:
        """`{label: probability}` for a text or a `(text, text)` pair, or for each of a list of them."""
        return _wait(self._session.pool("classify", texts, return_exceptions, return_usage, params))

    def entities(
        self, texts: str | list[str], *, return_exceptions: bool = False, return_usage: bool = False, **params: Any
    ) -> Any:
        """A list of `Entity` for a text, or one for each of a list of texts. It needs a token classifier."""
        return _wait(self._session.pool("entities", texts, return_exceptions, return_usage, params))

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        top_n: int | None = None,
        *,
        return_usage: bool = False,
        **params: Any,
    ) -> Any:
        """`(index, score)` for each document, or for the best `top_n`, best first. It needs a cross-encoder."""
        return _wait(self._session.rerank(query, documents, top_n, return_usage, params))

    def transcribe(
        self,
        audio: Any,
        language: str | None = None,
        translate: bool = False,
        prompt: str | None = None,
        *,
        return_exceptions: bool = False,
        **params: Any,
    ) -> Any:
        """The `Transcript` of a recording, or of each of a list of them. It needs a Whisper model.

        A recording is a path, a file's bytes, an open binary file, or `(array, rate)`. `translate` gives English, and
        `prompt` is text that the speech might follow, such as names in their spelling.
        """
        options = transcription.Options.of(language, translate, prompt, params)
        return background.run(transcription.transcribe(self._session, audio, options, return_exceptions))

    def transcribe_windows(
        self,
        audio: Audio,
        language: str | None = None,
        translate: bool = False,
        prompt: str | None = None,
        *,
        start: float = 0.0,
        **params: Any,
    ) -> Generator[TranscriptWindow, None, None]:
        """`transcribe`, a window at a time. To go on after one, pass its `end` as `start`, and its `language`."""
        options = transcription.Options.of(language, translate, prompt, params)
        return background.iterate(transcription.windows(self._session, audio, options, start))

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` would use for this prompt."""
        return _wait(self._session.tokenize(text))

    def render(self, given: Prompt | Messages, **params: Any) -> list[int]:
        """The ids that the model would read, for a conversation or a raw prompt with the parameters of `chat`."""
        return _wait(self._session.render(given, params))

    def detokenize(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """The text of these ids, by default without special tokens."""
        return _wait(self._session.detokenize(ids, skip_special_tokens))

    def pieces(self, ids: Sequence[int]) -> list[bytes | str]:
        """Each token's bytes; a special token, which adds nothing to a text, gives its name as a string."""
        return _wait(self._session.pieces(ids))

    def info(self) -> dict[str, Any]:
        """The model, its limits and defaults, and the ranks of every ready replica."""
        return _wait(self._session.info())

    def stats(self) -> dict[str, Any]:
        """Load and counters, added up over the ready replicas."""
        return _wait(self._session.stats())

    def wait_ready(self, timeout: float | None = None) -> None:
        """Wait until a replica answers, even if the deployment doesn't exist yet.

        Raises ServerUnavailable after `timeout` seconds, or with the cause once its run or its Slurm job has died.
        """
        _wait(self._session.wait_ready(timeout))

    def shutdown(self) -> None:
        """Let the deployment finish its open requests, and wait until it has stopped."""
        _wait(self._session.shutdown())
        self._session.wait_stopped()

    def close(self) -> None:
        """Cancel this process's open requests and disconnect. The server goes on, and the next call reconnects."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
