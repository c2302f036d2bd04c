"""One request of the input, the same whichever format it came in."""

import hashlib
import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from tprank.errors import InvalidRequest


class Kind(StrEnum):
    PLAIN = "plain"
    """Of a text or CSV file: its prompt goes through the chat template."""
    JSON = "json"
    OPENAI = "openai"


@dataclass(frozen=True)
class Row:
    """`number` counts rows from 1, and so doesn't depend on blank lines or titles; `line` is where the row starts."""

    number: int
    line: int
    kind: Kind
    given_id: str | int | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    metadata: Any = None
    fault: InvalidRequest | None = None

    @property
    def id(self) -> str | int:
        return self.number if self.given_id is None else self.given_id

    def canonical(self) -> bytes:
        """What the row says, apart from how the file spells it. Stored digests depend on these bytes."""
        content = None if self.fault else [self.kind, self.id, self.fields, self.metadata]
        return json.dumps([self.number, content], sort_keys=True).encode()


@dataclass(frozen=True)
class Shard:
    """Every `count`th row, starting with row `index` + 1."""

    index: int = 0
    count: int = 1

    def __contains__(self, number: int) -> bool:
        return (number - 1) % self.count == self.index

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def size(self, rows: int) -> int:
        return len(range(self.index, rows, self.count))


class RowSet:
    """Row numbers up to `rows`, at a bit each."""

    def __init__(self, rows: int) -> None:
        self._bits = bytearray(rows // 8 + 1)
        self._count = 0

    def add(self, number: int) -> None:
        self._count += number not in self
        self._bits[number // 8] |= 1 << number % 8

    def __contains__(self, number: int) -> bool:
        return number // 8 < len(self._bits) and bool(self._bits[number // 8] >> number % 8 & 1)

    def __len__(self) -> int:
        return self._count


def derived_seed(seed: int, row_id: str | int) -> int:
    """53 bits, which any JSON reader keeps exactly. The ids 7 and "7" are one, since a CSV file can't tell them."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{row_id}".encode()).digest()[:8]) >> 11
