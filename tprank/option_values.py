"""Options whose value is JSON or a file's text. Each fault is a UsageError that names the option."""

import io
import json
from pathlib import Path
from typing import Any

from tprank import charset
from tprank.errors import UsageError
from tprank.protocol import limits


def schema_file(value: str | None) -> Path | None:
    """The file that --json-schema names, unless its value is the schema itself."""
    return None if value is None or value.lstrip().startswith(("{", "[")) else Path(value)


def json_schema(value: str | None) -> dict[str, Any] | None:
    path = schema_file(value)
    return json_object(read_text(path, "json_schema") if path else value, "json_schema")


def read_text(path: Path, option: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limits.MESSAGE_BYTES + 1)
        if len(data) > limits.MESSAGE_BYTES:
            raise UsageError(f"{path} has more than {limits.MESSAGE_BYTES:,} bytes, which no request can hold", option)
        encoding = charset.encoding_of(io.BytesIO(data))
        return io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")
    except charset.UnknownEncoding as error:
        raise UsageError(f"{path} {error}; save it as UTF-8", option) from None
    except (OSError, UnicodeError) as error:
        raise UsageError(f"can't read the file {path}: {getattr(error, 'strerror', error)}", option) from None


def json_object(text: str | None, option: str) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the value is not JSON: {error}", option) from None
    if not isinstance(value, dict):
        raise UsageError("the value should be a JSON object", option)
    return value
