"""How a child tells its parent what is happening: marked JSON lines on stdout, which every MPI launcher forwards."""

import contextlib
import json
import os
from typing import Any

_MARK = b"@tprank "

Event = dict[str, Any]


def emit(kind: str, **fields: Any) -> None:
    line = _MARK + json.dumps({"event": kind, **fields}).encode() + b"\n"
    with contextlib.suppress(OSError):  # nobody is listening any more
        while line:
            line = line[os.write(1, line) :]


def parse(line: bytes) -> Event | None:
    try:
        event: Event = json.loads(line.partition(_MARK)[2])
    except ValueError:
        return None
    return event
