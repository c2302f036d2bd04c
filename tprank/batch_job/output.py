"""The output file, which is also the record of what is done. Whenever the process dies, it can be resumed.

Its lines and its manifest are stored formats: every release must read what any earlier one wrote.
See docs/reference/batch-output.md.
"""

import dataclasses
import errno
import fcntl
import hashlib
import json
import os
import re
import time
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json

from tprank.batch_job import openai_lines
from tprank.batch_job.files import Privacy, replacement, writing
from tprank.batch_job.rows import Answer, Json, Kind, Row, RowOutcome
from tprank.errors import TprankError
from tprank.terminal import say

_FORMAT = 1
_LINE_START = b'{"id": '
_DIGITS = 10
_STAMP = re.compile(rf"({_FORMAT}(?:\.[0-9a-f]{{{_DIGITS}}}){{3}})\.([0-9a-f]{{{_DIGITS}}})")
_ENCODER = json.JSONEncoder(
    ensure_ascii=False, default=lambda value: value.tolist() if hasattr(value, "tolist") else dataclasses.asdict(value)
)
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")  # a terminal obeys these, or a reader splits lines there
_SYNC_SECONDS = 5.0
_MANIFEST_BYTES = 2**26


def digest(value: Any) -> str:
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:_DIGITS]


class Identity(NamedTuple):
    """Digests of all that a job's answers depend on."""

    input: str
    parameters: str
    weights: str


class Line(NamedTuple):
    """An output line, read back."""

    record: Json
    row: int
    stamp: str  # but for its last part, so it is the same throughout a job
    row_digest: str

    @property
    def identity(self) -> Identity:
        return Identity(*self.stamp.split(".")[1:])

    @property
    def files_digest(self) -> str | None:
        found = self.record.get("images_digest", self.record.get("audio_digest"))
        return found if isinstance(found, str) and re.fullmatch("[0-9a-f]{1,16}", found) else None

    @property
    def failed(self) -> bool:
        return self.record.get("error") is not None


def choices_of(record: Json) -> list[Json]:
    """The choices that an output line has, each with `text` and `finish_reason`; none unless it has generated text."""
    response = record.get("response")
    return openai_lines.response_choices(response) if response else record.get("choices", [])


def format_line(row: Row, outcome: RowOutcome, identity: Identity) -> bytes:
    """A row's output line. Nothing in it depends on when the row was answered."""
    row_digest = digest(row.canonical())
    if row.kind is Kind.OPENAI:
        reply = outcome.fields if isinstance(outcome, Answer) else outcome
        key = identity.parameters + identity.weights + row_digest
        record = openai_lines.output_record(row, reply, key) | {"row": row.number}
    elif isinstance(outcome, Answer):
        record = {"id": row.id, "row": row.number} | outcome.fields
    else:
        error = {"type": type(outcome).__name__, "message": outcome.message, "field": outcome.field, "line": row.line}
        record = {"id": row.id, "row": row.number, "error": error}
    if row.files_digest is not None and isinstance(outcome, Answer):
        record["audio_digest" if "segments" in record else "images_digest"] = row.files_digest
    if row.metadata is not None:
        record["metadata"] = row.metadata
    return stamped(record, identity, row_digest)


def stamped(record: Json, identity: Identity, row_digest: str) -> bytes:
    vector = record.get("embedding")
    stamp = ".".join((str(_FORMAT), *identity, row_digest))
    text = _ENCODER.encode(record | ({"tprank": stamp} if vector is None else {"embedding": 0, "tprank": stamp}))
    data = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode() + b"\n"
    if vector is None:
        return data
    # pydantic spells floats ten times as fast as json. Only the id and the row's number come before this key.
    return data.replace(b'"embedding": 0', b'"embedding": ' + to_json(vector), 1)


class Manifest(BaseModel):
    """The file beside the output, which spells out what the lines' digests stand for. A job resumes without it."""

    tprank_batch: Literal[1]
    input: str
    parameters: Json
    weights: Json  # what the server's answers depend on; it must not change
    server: Json  # what else is worth knowing of the server; it may change
    launch: Json | None = None  # a private server's options that chose the formats of its weights and cache
    losses: dict[int, int] = {}  # for each unanswered row that was open when a server was lost, how often


def read_manifest(output: Path) -> Manifest | None:
    path = Path(f"{output}.tprank")
    try:
        with path.open("rb") as file:
            return Manifest.model_validate_json(file.read(_MANIFEST_BYTES))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise TprankError(f"can't read {path}: {error.strerror}") from None
    except ValidationError:
        raise TprankError(
            f"{path} is not a manifest that this tprank can read; move it away, or choose another output"
        ) from None


class OutputFile:
    """The output file. Opening it changes nothing in it, and keeps other runs out until it is closed.

    It notes where the lines of the first `indexed_rows` rows begin, for `records`.
    """

    def __init__(self, path: Path, privacy: Privacy, indexed_rows: int = 0) -> None:
        self.path, self.privacy = path, privacy
        self._offsets = array("q", [0]) * (indexed_rows + 1)
        self._manifest_path = Path(f"{path}.tprank")
        self._whole = 0  # bytes, up to the end of the last whole line
        self._synced = time.monotonic()
        with writing(path):
            self._is_new = not path.exists()
            self._file = self._open()

    def _open(self) -> BinaryIO:
        if self.path.exists() and not self.path.is_file():
            raise TprankError(f"{self.path} is not a regular file; a job that can resume has to read its output back")
        while True:
            file = self.privacy.create(self.path, "ab+")
            try:
                locked = _lock(file)
            except BlockingIOError:
                file.close()
                raise TprankError(
                    f"another run is writing {self.path}; wait for it to end, or give this one an output of its own"
                ) from None
            if self.path.exists() and os.path.samestat(os.fstat(file.fileno()), self.path.stat()):
                if not locked:
                    say(f"tprank: warning: {self.path} can't be locked here; don't start a second run on it")
                return file
            file.close()  # the run that held the lock has replaced or removed the file

    def read(self, begun: bool) -> Iterator[tuple[int, Line]]:
        """The whole lines, with their numbers. `begun` says that a run has been here, and may have torn its first."""
        self._file.seek(0)
        self._whole, is_ours = 0, False
        for number, data in enumerate(self._file, 1):
            line = self._parse(data)
            if not data.endswith(b"\n") and (line or ((begun or is_ours) and _is_torn(data))):
                return
            if line:
                is_ours = True
                self._index(line.row, self._whole)
                yield number, line
            elif not is_ours:
                raise TprankError(f"{self.path} exists and is not the output of tprank batch; choose another name")
            elif data.strip():
                raise TprankError(
                    f"{self.path}, line {number}: tprank batch didn't write this, or it is damaged; "
                    "delete the line to resume, or choose another name"
                )
            self._whole += len(data)

    def records(self) -> Iterator[Json]:
        """The lines of the indexed rows, in the rows' order. Each of those rows must have one."""
        with open(self._file.fileno(), "rb", closefd=False) as file:  # the old buffer knows nothing of `append`
            for offset in islice(self._offsets, 1, None):
                file.seek(offset)
                yield _loads(file.readline())

    def _index(self, row: int, offset: int) -> None:
        if row < len(self._offsets):
            self._offsets[row] = offset

    def _parse(self, data: bytes) -> Line | None:
        """A line read back; None for anything that tprank didn't write."""
        try:
            record = _loads(data)
            row, stamp = record["row"], record["tprank"]
        except (ValueError, RecursionError, LookupError, TypeError):
            return None
        if isinstance(row, int) and row > 0 and isinstance(stamp, str):
            if found := _STAMP.fullmatch(stamp):
                return Line(record, row, *found.groups())
            if (version := re.match(r"[0-9]{1,9}(?=\.)", stamp)) and int(version[0]) > _FORMAT:
                raise TprankError(f"{self.path} has format {version[0]}, not {_FORMAT}; upgrade tprank to resume it")
        return None

    def write_manifest(self, manifest: Manifest) -> None:
        with writing(self._manifest_path):
            with replacement(self._manifest_path, self.privacy) as file:
                file.write(manifest.model_dump_json(indent=2).encode() + b"\n")
            file.close()

    def restrict(self) -> None:
        """Make an output that was there already as private as the input."""
        with writing(self.path):
            self.privacy.restrict(self.path, self._file)

    def drop_torn_line(self) -> None:
        """Cut off what follows the whole lines that a complete `read` found."""
        with writing(self.path):
            if self._whole < os.fstat(self._file.fileno()).st_size:
                self._file.truncate(self._whole)

    def rewrite(self, lines: Iterable[tuple[int, bytes]]) -> None:
        """Replace the file with these lines, each of which comes with its row's number."""
        offsets = array("q", [0]) * len(self._offsets)  # `lines` may come from `read`, which notes the old ones
        with writing(self.path):
            with replacement(self.path.resolve(), self.privacy) as file:
                _lock(file)
                for row, data in lines:
                    if row < len(offsets):
                        offsets[row] = file.tell()
                    file.write(data)
            self._file.close()
            self._file, self._whole, self._offsets = file, file.tell(), offsets

    def append(self, lines: list[tuple[int, bytes]]) -> None:
        """Add these lines, each of which comes with its row's number."""
        for row, line in lines:
            self._index(row, self._whole)
            self._whole += len(line)
        data = b"".join(line for _, line in lines)
        with writing(self.path):
            while data:  # unbuffered, so that a killed process loses no line that it has counted
                data = data[os.write(self._file.fileno(), data) :]
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with writing(self.path):
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def abandon(self) -> None:
        """Remove the file, if this run made it and wrote nothing."""
        if self._is_new and not self._whole:
            self.path.resolve().unlink(missing_ok=True)

    def close(self) -> None:
        self._file.close()


def _loads(data: bytes) -> Any:
    """A line's JSON. A resume reads every line twice, and pydantic's parser is six times as fast as json's."""
    try:
        return from_json(data)
    except ValueError:  # it refuses the escape of a lone surrogate, which `stamped` can write
        return json.loads(data)


def _lock(file: BinaryIO) -> bool:
    """Lock a file. False on a file system without locks, such as Lustre mounted with noflock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        return False
    return True


def _is_torn(data: bytes) -> bool:
    """Whether this is the start of a line of ours. After a power cut, zeros may stand for its rest."""
    data = data.rstrip(b"\0")
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return _LINE_START.startswith(data[: len(_LINE_START)])
    return False
