"""The gateway's routes."""

import contextlib
import time
from collections.abc import AsyncIterator
from pathlib import Path

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from tprank.gateway.dispatch import Dispatcher
from tprank.gateway.embeddings import embed
from tprank.gateway.generation import chat, complete
from tprank.gateway.guard import Guard, json_response
from tprank.gateway.metrics import exposition
from tprank.gateway.upstream import Connector
from tprank.openai_api.requests import ChatBody, CompletionBody, EmbeddingBody, RequestBody
from tprank.openai_api.responses import ApiError, Json
from tprank.protocol.requests import quote
from tprank.version import __version__

_SCHEMAS = "#/components/schemas/{model}"


def create_app(target: Path | str, key: str | None, name: str | None) -> FastAPI:
    connector, started = Connector(target, name), int(time.time())
    dispatcher = Dispatcher(connector)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await connector.close()

    async def wrong_method(_: Request, error: HTTPException) -> Response:
        return json_response(ApiError(error.status_code, error.detail).body, error.status_code, error.headers)

    async def no_such_route(request: Request, _: Exception) -> Response:
        paths = app.openapi()["paths"]
        known = ", ".join(f"{method.upper()} {path}" for path, methods in paths.items() for method in methods)
        raise ApiError(404, f"there is no route {quote(request.scope['path'])}; this server has {known}")

    app = FastAPI(
        title="tprank",
        version=__version__,
        lifespan=lifespan,
        docs_url=None,  # those pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"description": "An error, in OpenAI's shape."}},
        exception_handlers={404: no_such_route, HTTPException: wrong_method},
    )
    app.state.deadlines = set()
    app.add_middleware(Guard, key=key, deadlines=app.state.deadlines)

    async def card(model: str | None = None) -> Json:
        info = (await connector.model(model)).info
        most = min(info["max_context"], info["kv_cache_tokens"] or info["max_context"])  # an encoder has no cache
        return {"id": info["model"], "object": "model", "created": started, "owned_by": "tprank", "max_model_len": most}

    @app.post("/v1/chat/completions", openapi_extra=_takes(ChatBody))
    async def chat_completions(request: Request) -> Response:
        return await dispatcher.respond(request, ChatBody, chat)

    @app.post("/v1/completions", openapi_extra=_takes(CompletionBody))
    async def completions(request: Request) -> Response:
        return await dispatcher.respond(request, CompletionBody, complete)

    @app.post("/v1/embeddings", openapi_extra=_takes(EmbeddingBody))
    async def embeddings(request: Request) -> Response:
        return await dispatcher.respond(request, EmbeddingBody, embed)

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
        ready = await connector.takes_requests()
        return json_response({"status": "ready" if ready else "unavailable"}, 200 if ready else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        text, content_type = exposition(await connector.stats(), connector.restarts)
        return Response(text, media_type=content_type)

    _, schemas = models_json_schema(
        [(kind, "validation") for kind in (ChatBody, CompletionBody, EmbeddingBody)], ref_template=_SCHEMAS
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])  # it is cached
    return app


def _takes(kind: type[RequestBody]) -> Json:
    """A route's body, for OpenAPI alone: FastAPI would parse and validate it on the main loop."""
    schema = {"$ref": _SCHEMAS.format(model=kind.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
