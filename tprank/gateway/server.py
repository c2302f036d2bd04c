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
from datetime import UTC, datetime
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
from tprank.gateway.guard import Guard, expire, json_response, speaks_anthropic
from tprank.gateway.metrics import exposition
from tprank.gateway.user_store import UserStore
from tprank.gateway.users import Users
from tprank.openai_api.bodies import RequestBody
from tprank.openai_api.errors import ApiError
from tprank.openai_api.responses import Json
from tprank.openai_api.routes import POSTS, UPLOADS, Handler
from tprank.openai_api.upstream import ServedModel
from tprank.protocol.faults import quote
from tprank.version import __version__

_SCHEMAS = "#/components/schemas/{model}"
_DRAIN_SECONDS, _FLUSH_SECONDS, _FAREWELL_SECONDS = 30, 3, 1
_HANDSHAKE_SECONDS = 1.0  # for connections that have just been accepted
_SWITCH_SECONDS = 0.0002  # while a lane computes, the main loop waits this long for the GIL after each system call
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, or we could close one as they reuse it


def create_app(
    targets: Sequence[Path | str],
    key: str | None,
    name: str | None,
    origins: Sequence[str] = (),
    store: Path | None = None,
) -> FastAPI:
    """`store` is the folder of the users to admit."""
    users = Users(UserStore(store)) if store else None
    deployments, started = Deployments(targets, name), int(time.time())
    dispatcher = Dispatcher(deployments, users)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with users.running() if users else contextlib.nullcontext():
            yield
        await asyncio.gather(*(connector.close() for connector in deployments.connectors))

    async def refused(_: Request, error: HTTPException) -> Response:
        refusal = ApiError(error.status_code, error.detail)
        refusal.headers = dict(error.headers or {})
        raise refusal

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
        responses={"4XX": {"description": "An error, in OpenAI's shape; under /v1/messages, in Anthropic's."}},
        exception_handlers={404: no_such_route, HTTPException: refused},
    )
    app.state.deadlines, app.state.retired = set(), threading.Event()
    app.add_middleware(Guard, key=key, deadlines=app.state.deadlines, users=users, retired=app.state.retired)

    if origins:  # outside the guard: a browser asks its leave without the key, and must be able to read a refusal
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    def card(request: Request, name: str, model: ServedModel) -> Json:
        if speaks_anthropic(request.scope):
            created = datetime.fromtimestamp(started, UTC).isoformat()
            heading = {"id": name, "type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
            return heading | {"max_input_tokens": model.longest}
        parent = {"parent": model.info["model"]} if name in model.adapters else {}
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "tprank",
            "max_model_len": model.longest,
        } | parent

    def add_route(path: str, kind: type[RequestBody], handler: Handler[Any]) -> None:
        async def route(request: Request) -> Response:
            if path in UPLOADS:
                return await dispatcher.respond_to_upload(request, kind, handler, origins)
            return await dispatcher.respond(request, kind, handler)

        media_type = "multipart/form-data" if path in UPLOADS else "application/json"
        app.post(path, name=handler.__name__, openapi_extra=_takes(kind, media_type))(route)

    for path, (kind, handler) in (POSTS | UPLOADS).items():
        add_route(path, kind, handler)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        served = await deployments.models()
        cards = [card(request, name, model) for name, model in served.items()]
        if speaks_anthropic(request.scope):
            ends = {"first_id": next(iter(served), None), "last_id": next(reversed(served), None)}
            return json_response({"data": cards, "has_more": False} | ends)
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{model:path}")
    async def model(request: Request, model: str) -> Response:
        _, found = await deployments.find(model)
        return json_response(card(request, model, found))

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        """200 while a replica takes requests, else 503. It needs no key, and tells nothing more."""
        ready = await deployments.takes_requests()
        return json_response({"status": "ready" if ready else "unavailable"}, 200 if ready else 503)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        """A user's key is shown that user's own usage, and the gateway's key everyone's."""
        usage = await users.usage() if users else None
        if usage is not None and (holder := request.scope["user"]):
            usage = {holder.name: usage.get(holder.name, {})}
        each = zip(deployments.connectors, await deployments.stats(), strict=True)
        text, content_type = exposition({one.label: (stats, one.restarts) for one, stats in each}, usage)
        return Response(text, media_type=content_type)

    kinds = dict.fromkeys(kind for kind, _ in (POSTS | UPLOADS).values())
    _, schemas = models_json_schema([(kind, "validation") for kind in kinds], ref_template=_SCHEMAS)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])  # it is cached
    return app


def _takes(kind: type[RequestBody], media_type: str) -> Json:
    """A route's body, for OpenAPI alone: FastAPI would parse and validate it on the main loop."""
    schema = {"$ref": _SCHEMAS.format(model=kind.__name__)}
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


class _Server(uvicorn.Server):
    """A server that, when it stops, gives open requests `patience` seconds to finish."""

    def __init__(self, app: FastAPI, patience: int, tls: Sequence[str | Path] | None) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            backlog=4096,
            ssl_certfile=tls[0] if tls else None,
            ssl_keyfile=tls[1] if tls else None,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=patience + _FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._deadlines, self._retired, self._patience = app.state.deadlines, app.state.retired, patience

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._retired.is_set():
            await self._outlast_connections(sockets or [])
        asyncio.get_running_loop().call_later(self._patience, self._give_up)
        await super().shutdown(sockets)

    async def _outlast_connections(self, sockets: list[socket.socket]) -> None:
        """Leave new connections to the successor, and serve the others until their clients have closed them.

        A client may be about to reuse a connection that is idle, so closing that here could fail a request.
        """
        for listener in sockets:
            asyncio.get_running_loop().remove_reader(listener)
        await asyncio.sleep(_HANDSHAKE_SECONDS)
        for server in self.servers:
            server.close()
        self.should_exit, until = False, time.monotonic() + _KEEP_ALIVE_SECONDS  # a signal ends the wait
        while self.server_state.connections and not self.should_exit:
            if self._deadlines:
                until = time.monotonic() + _KEEP_ALIVE_SECONDS
            elif time.monotonic() > until:
                return
            await asyncio.sleep(0.1)

    def _give_up(self) -> None:
        for deadline in self._deadlines:
            expire(deadline)


def serve(
    listener: socket.socket, app: FastAPI, tls: Sequence[str | Path] | None = None, stop: threading.Event | None = None
) -> None:
    """Serve until a signal, which lets open requests finish; or until `stop`, after which no answer can come."""
    logs.configure("gateway")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # a connection is a file, and the usual limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = _Server(app, _FLUSH_SECONDS if stop else _DRAIN_SECONDS, tls)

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
