"""The stored format of an output line. Every release must read what any earlier one wrote; see docs/batch.md."""

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, Self

from tprank.batch_job import openai_lines
from tprank.batch_job.rows import Kind, Row
from tprank.client.results import Completion
from tprank.errors import TprankError

FORMAT = 1
START = b'{"id": '
"""Every line starts so."""

_DIGITS = 10
_STAMP = re.compile(rf"{FORMAT}" + rf"\.([0-9a-f]{{{_DIGITS}}})" * 4)
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")  # a terminal obeys these, or a reader splits lines there


def digest(value: Any) -> str:
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:_DIGITS]


@dataclass(frozen=True)
class Identity:
    """Digests of all that a job's answers depend on."""

    input: str
    parameters: str
    weights: str

    def stamp(self, row_digest: str) -> str:
        return f"{FORMAT}.{self.input}.{self.parameters}.{self.weights}.{row_digest}"


class NewerFormat(Exception):
    pass


@dataclass(frozen=True)
class Line:
    """An output line, read back."""

    record: dict[str, Any]
    row: int
    identity: Identity
    row_digest: str

    @property
    def failed(self) -> bool:
        return self.record.get("error") is not None

    @classmethod
    def parse(cls, data: bytes) -> Self | None:
        """None for anything that tprank didn't write."""
        try:
            record = json.loads(data)
        except (ValueError, RecursionError):
            return None
        match record:
            case {"row": int(row), "tprank": str(stamp)} if row > 0:
                if found := _STAMP.fullmatch(stamp):
                    return cls(record, row, Identity(found[1], found[2], found[3]), found[4])
                if (version := re.match(r"[0-9]{1,9}(?=\.)", stamp)) and int(version[0]) > FORMAT:
                    raise NewerFormat(version[0])
        return None

    def restamped(self, identity: Identity) -> bytes:
        return _encode(self.record | {"tprank": identity.stamp(self.row_digest)})


def compose(row: Row, outcome: Completion | TprankError, identity: Identity, model: str) -> bytes:
    """Nothing in a line depends on when, or in what company, its row was answered: `cached_tokens` is left out."""
    row_digest = digest(row.canonical())
    if row.kind is Kind.OPENAI:
        key = identity.parameters + identity.weights + row_digest
        record = openai_lines.output_line(row, outcome, model, key) | {"row": row.number}
    elif isinstance(outcome, TprankError):
        error = {"type": type(outcome).__name__, "message": outcome.message, "field": outcome.field, "line": row.line}
        record = {"id": row.id, "row": row.number, "error": error}
    else:
        fields = {name: value for name, value in vars(outcome).items() if name != "cached_tokens"}
        record = {"id": row.id, "row": row.number} | fields
    if row.metadata is not None:
        record["metadata"] = row.metadata
    return _encode(record | {"tprank": identity.stamp(row_digest)})


def _encode(record: dict[str, Any]) -> bytes:
    text = json.dumps(record, ensure_ascii=False, default=dataclasses.asdict)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode() + b"\n"
