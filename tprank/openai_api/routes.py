"""The routes that take a body, each with its handler. The gateway and batch jobs answer through the same."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from tprank.openai_api import anthropic_blocks, audio, generation, texts
from tprank.openai_api.anthropic_body import CountTokensBody, MessagesBody
from tprank.openai_api.bodies import ChatBody, CompletionBody, RequestBody
from tprank.openai_api.input_items import ResponsesBody
from tprank.openai_api.responses import Events, Json, PlainText
from tprank.openai_api.text_bodies import DetokenizeBody, EmbeddingBody, RerankBody, TokenizeBody
from tprank.openai_api.upstream import Upstream

B = TypeVar("B", bound=RequestBody)
Handler = Callable[[Upstream, B], Coroutine[Any, Any, Json | PlainText | Events]]
"""A route's work, on any event loop. Its events are read on the gateway's own, so all slow work comes before them."""

POSTS: dict[str, tuple[type[RequestBody], Handler[Any]]] = {
    "/v1/chat/completions": (ChatBody, generation.chat),
    "/v1/responses": (ResponsesBody, generation.respond),
    "/v1/completions": (CompletionBody, generation.complete),
    "/v1/messages": (MessagesBody, anthropic_blocks.message),
    "/v1/messages/count_tokens": (CountTokensBody, anthropic_blocks.count_tokens),
    "/v1/embeddings": (EmbeddingBody, texts.embed),
    "/v1/rerank": (RerankBody, texts.rerank),
    "/v2/rerank": (RerankBody, texts.rerank),
    "/tokenize": (TokenizeBody, texts.tokenize),
    "/detokenize": (DetokenizeBody, texts.detokenize),
}
UPLOADS: dict[str, tuple[type[RequestBody], Handler[Any]]] = {
    "/v1/audio/transcriptions": (audio.AudioBody, audio.transcribe),
    "/v1/audio/translations": (audio.AudioBody, audio.translate),
}
"""The routes whose body is a form with a file."""
