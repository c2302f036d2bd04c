"""The gateway's routes, and the HTTP server that runs them."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from tprank import logs
from tprank.gateway.dispatch import Dispatcher
from tprank.gateway.guard import Guard, json_response
from tprank.gateway.handlers import chat, complete, embed
from tprank.gateway.metrics import exposition
from tprank.gateway.upstream import Connector
from tprank.openai_api.requests import ChatBody, CompletionBody, EmbeddingBody, RequestBody
from tprank.openai_api.responses import ApiError, Json
from tprank.protocol.requests import quote
from tprank.version import __version__

_SCHEMAS = "#/components/schemas/{model}"
_DRAIN_SECONDS, _FLUSH_SECONDS, _FAREWELL_SECONDS = 30, 3, 1
_SWITCH_SECONDS = 0.0002  # while a lane computes, the main loop waits this long for the GIL after each system call
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, or we could close one as they reuse it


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


class _Server(uvicorn.Server):
    """A server that, when it stops, gives open requests `patience` seconds to finish."""

    def __init__(self, app: FastAPI, patience: int) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            backlog=4096,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=patience + _FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._deadlines, self._patience = app.state.deadlines, patience

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._patience, self._give_up)
        await super().shutdown(sockets)

    def _give_up(self) -> None:
        for deadline in self._deadlines:
            deadline.reschedule(asyncio.get_running_loop().time())


def serve(
    listener: socket.socket, target: Path | str, key: str | None, name: str | None, stop: threading.Event | None = None
) -> None:
    """Serve until a signal, which lets open requests finish; or until `stop`, after which no answer can come."""
    logs.configure("gateway")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # a connection is a file, and the usual limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = _Server(create_app(target, key, name), _FLUSH_SECONDS if stop else _DRAIN_SECONDS)

    def leave(*_: object) -> None:
        server.should_exit = True

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # uvicorn raises the first two again as it ends
        signal.signal(number, leave)
    if stop:
        threading.Thread(target=lambda: leave(stop.wait()), daemon=True).start()
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()
    server.run([listener])
