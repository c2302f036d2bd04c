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
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from tprank import logs
from tprank.gateway.deployments import Deployments
from tprank.gateway.dispatch import Dispatcher
from tprank.gateway.guard import Guard, json_response
from tprank.gateway.metrics import exposition
from tprank.openai_api.bodies import RequestBody
from tprank.openai_api.errors import ApiError
from tprank.openai_api.responses import Json
from tprank.openai_api.routes import POSTS, Handler
from tprank.openai_api.upstream import ServedModel
from tprank.protocol.requests import quote
from tprank.version import __version__

_SCHEMAS = "#/components/schemas/{model}"
_DRAIN_SECONDS, _FLUSH_SECONDS, _FAREWELL_SECONDS = 30, 3, 1
_SWITCH_SECONDS = 0.0002  # while a lane computes, the main loop waits this long for the GIL after each system call
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, or we could close one as they reuse it


def create_app(
    targets: Sequence[Path | str], key: str | None, name: str | None, origins: Sequence[str] = ()
) -> FastAPI:
    deployments, started = Deployments(targets, name), int(time.time())
    dispatcher = Dispatcher(deployments)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.gather(*(connector.close() for connector in deployments.connectors))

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

    if origins:  # outside the guard: a browser asks its leave without the key, and must be able to read a refusal
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    def card(model: ServedModel) -> Json:
        heading = {"id": model.info["model"], "object": "model", "created": started, "owned_by": "tprank"}
        return heading | {"max_model_len": model.longest}

    def add_route(path: str, kind: type[RequestBody], handler: Handler[Any]) -> None:
        async def route(request: Request) -> Response:
            return await dispatcher.respond(request, kind, handler)

        app.post(path, name=handler.__name__, openapi_extra=_takes(kind))(route)

    for path, (kind, handler) in POSTS.items():
        add_route(path, kind, handler)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(card, await deployments.models()))})

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        _, found = await deployments.find(model)
        return json_response(card(found))

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        """200 while a replica takes requests, else 503. It needs no key, and tells nothing more."""
        ready = await deployments.takes_requests()
        return json_response({"status": "ready" if ready else "unavailable"}, 200 if ready else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        each = zip(deployments.connectors, await deployments.stats(), strict=True)
        text, content_type = exposition({one.label: (stats, one.restarts) for one, stats in each})
        return Response(text, media_type=content_type)

    kinds = dict.fromkeys(kind for kind, _ in POSTS.values())
    _, schemas = models_json_schema([(kind, "validation") for kind in kinds], ref_template=_SCHEMAS)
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


def serve(listener: socket.socket, app: FastAPI, stop: threading.Event | None = None) -> None:
    """Serve until a signal, which lets open requests finish; or until `stop`, after which no answer can come."""
    logs.configure("gateway")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # a connection is a file, and the usual limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = _Server(app, _FLUSH_SECONDS if stop else _DRAIN_SECONDS)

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
