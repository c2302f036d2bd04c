"""The routes."""

import contextlib
import time
from collections.abc import AsyncIterator
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tprank.errors import TprankError
from tprank.gateway.bodies import ChatBody, CompletionBody, EmbeddingBody
from tprank.gateway.chat import chat
from tprank.gateway.completions import complete
from tprank.gateway.embeddings import embed
from tprank.gateway.errors import Refusal, json_response, refusal
from tprank.gateway.guard import Guard
from tprank.gateway.metrics import exposition
from tprank.gateway.replies import Json, Reply
from tprank.gateway.upstream import Upstream
from tprank.version import __version__


def create_app(target: Path | str, key: str | None, name: str | None) -> FastAPI:
    upstream, started = Upstream(target, name), int(time.time())

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await upstream.close()

    async def refuse(_: Request, error: Exception) -> Response:
        return refusal(error).response()

    app = FastAPI(
        title="tprank",
        version=__version__,
        lifespan=lifespan,
        docs_url=None,  # those pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"description": "An error, in OpenAI's shape."}},
        exception_handlers=dict.fromkeys(
            (Refusal, TprankError, RequestValidationError, HTTPException, Exception), refuse
        ),
    )
    app.add_middleware(Guard, key=key)

    async def card(model: str | None = None) -> Json:
        info = await upstream.info(model)
        return {
            "id": info["model"],
            "object": "model",
            "created": started,
            "owned_by": "tprank",
            "max_model_len": info["max_context"],
        }

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        return Reply(lambda: chat(upstream, body), body.own_names())

    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        return Reply(lambda: complete(upstream, body), body.own_names())

    @app.post("/v1/embeddings")
    async def embeddings(body: EmbeddingBody) -> Response:
        return Reply(lambda: embed(upstream, body), body.own_names())

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [await card()]})

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        return json_response(await card(model))

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        """200 while a replica takes requests, else 503. It needs no key, and tells nothing more."""
        stats, _ = await upstream.reading()
        ready = bool(stats and not all(replica["draining"] for replica in stats["replicas"]))
        return json_response({"status": "ready" if ready else "unavailable"}, 200 if ready else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        text, content_type = exposition(*await upstream.reading())
        return Response(text, media_type=content_type)

    return app
