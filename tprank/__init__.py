"""Serve a Hugging Face model across MPI ranks. Importing this package loads neither torch nor MPI."""

from tprank.client.asynchronous import AsyncClient
from tprank.client.blocking import Client
from tprank.client.results import Choice, Chunk, Completion, Score
from tprank.errors import (
    InvalidRequest,
    Overloaded,
    RequestTimeout,
    ServerUnavailable,
    StartupError,
    TprankError,
    Unauthorized,
)
from tprank.launcher.server import Server, serve
from tprank.version import __version__

__all__ = [
    "AsyncClient",
    "Choice",
    "Chunk",
    "Client",
    "Completion",
    "InvalidRequest",
    "Overloaded",
    "RequestTimeout",
    "Score",
    "Server",
    "ServerUnavailable",
    "StartupError",
    "TprankError",
    "Unauthorized",
    "__version__",
    "serve",
]
