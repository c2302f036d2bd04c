"""Errors in OpenAI's shape, with its status codes."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from tprank.errors import InvalidRequest, Overloaded, RequestTimeout, ServerUnavailable, TprankError, Unauthorized
from tprank.protocol.requests import quote

_STATUS = {InvalidRequest: 400, RequestTimeout: 408, Overloaded: 429, ServerUnavailable: 503, Unauthorized: 502}
_TYPES = {401: "authentication_error", 408: "timeout_error", 429: "rate_limit_error"}
_MESSAGES = {"missing": "is required", "extra_forbidden": "is not a parameter that tprank has"}
_TOO_LONG = re.compile("don't fit the (context|KV cache)")


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
        self.headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status, {})

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, which can also carry the lone surrogate that an error quotes."""
    return Response(json.dumps(body, separators=(",", ":")), status, headers, "application/json")


def refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case TprankError():
            item = "" if error.index is None else f"item {error.index}: "
            code = "context_length_exceeded" if _TOO_LONG.search(error.message) else None
            return Refusal(_STATUS.get(type(error), 500), f"{item}{error}", error.field, code)
        case HTTPException():
            found = Refusal(error.status_code, error.detail)
            found.headers = dict(error.headers or {})
            return found
    return Refusal(500, f"the gateway failed on this request ({type(error).__name__}); see its log")


def invalid(error: ValidationError) -> Refusal:
    """A body's first fault, without its input, which may be huge."""
    fault = error.errors(include_url=False, include_input=False)[0]
    path = [str(part) for part in fault["loc"]]
    if fault["type"] == "too_long":
        message = f"has more than the limit of {fault['ctx']['max_length']:,} items"
    else:
        message = _MESSAGES.get(fault["type"], fault["msg"].removeprefix("Value error, ").removeprefix("Input "))
    place = ".".join(quote(part).strip("'") for part in path if not part.startswith("["))  # not a union's form
    return Refusal(400, f"{place}: {message}" if place else message, path[0][:40] if path else None)
