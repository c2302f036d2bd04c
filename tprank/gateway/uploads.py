"""Reads a form that has a file. All but the file's first megabyte goes to a temporary file without a name."""

from collections.abc import Sequence
from typing import Any

from starlette.datastructures import FormData
from starlette.requests import Request

from tprank.openai_api.errors import ApiError
from tprank.protocol.faults import quote

UPLOAD_BYTES = 2**30
_MOST_FIELDS, _FIELD_BYTES = 64, 2**16


async def read_form(request: Request, origins: Sequence[str]) -> FormData:
    """The request's form, which the caller has to close. `origins` are those of the web pages that may send one."""
    headers = request.headers
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "the body should be a form, sent with Content-Type: multipart/form-data")
    # A web page can send a form to any address. The browser asks first only if the page adds a header such as a key.
    is_unasked = "origin" in headers and "authorization" not in headers and "x-api-key" not in headers
    if is_unasked and {"*", headers["origin"]}.isdisjoint(origins):
        raise ApiError(403, f"the web page at {quote(headers['origin'])} may not call this server; see --cors-origin")
    try:
        return await request.form(max_files=1, max_fields=_MOST_FIELDS, max_part_size=_FIELD_BYTES)
    except OSError as error:
        raise ApiError(507, f"the gateway can't store the upload: {error.strerror}") from None


def fields_of(form: FormData) -> dict[str, Any]:
    """A form's values by name. OpenAI's clients send a list's items as `name[]`, and a map's as `name[key]`."""
    fields: dict[str, Any] = {}
    for key, given in form.multi_items():
        name, is_item, _ = key.partition("[")
        value = (given or None) if isinstance(given, str) else given.file
        if is_item and isinstance(items := fields.setdefault(name, []), list):
            items.append(value)
        elif name in fields:
            raise ApiError(400, f"the form gives {quote(name)} twice", name[:40])
        else:
            fields[name] = value
    return fields
