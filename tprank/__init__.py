"""Serve a Hugging Face model across MPI ranks. Importing this package loads neither torch nor MPI."""

from importlib import import_module
from typing import TYPE_CHECKING

from tprank.errors import (
    InvalidRequest,
    Overloaded,
    RequestTimeout,
    ServerUnavailable,
    StartupError,
    TprankError,
    Unauthorized,
)
from tprank.version import __version__

if TYPE_CHECKING:
    from tprank.client.asynchronous import AsyncClient
    from tprank.client.blocking import Client
    from tprank.client.results import (
        Choice,
        Chunk,
        Completion,
        Entity,
        Score,
        Segment,
        ToolCall,
        Transcript,
        TranscriptWindow,
    )
    from tprank.launcher.server import Server, serve
else:

    def __getattr__(name: str) -> object:
        """Imports the clients on first use: they need ZeroMQ, which the models alone don't."""
        if name not in _HOMES:
            raise AttributeError(f"module 'tprank' has no attribute {name!r}")
        return getattr(import_module(f"tprank.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


_HOMES = {
    "AsyncClient": "client.asynchronous",
    "Client": "client.blocking",
    **dict.fromkeys(["Choice", "Chunk", "Completion", "Entity", "Score", "ToolCall"], "client.results"),
    **dict.fromkeys(["Segment", "Transcript", "TranscriptWindow"], "client.results"),
    **dict.fromkeys(["Server", "serve"], "launcher.server"),
}

__all__ = [
    "AsyncClient",
    "Choice",
    "Chunk",
    "Client",
    "Completion",
    "Entity",
    "InvalidRequest",
    "Overloaded",
    "RequestTimeout",
    "Score",
    "Segment",
    "Server",
    "ServerUnavailable",
    "StartupError",
    "ToolCall",
    "TprankError",
    "Transcript",
    "TranscriptWindow",
    "Unauthorized",
    "__version__",
    "serve",
]
