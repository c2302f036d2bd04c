"""Transcribes a row's recording. Its windows are saved as they come, so that a killed job loses none of them."""

import contextlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tprank.batch_job.files import Privacy, writing
from tprank.batch_job.output import Identity, OutputFile, digest
from tprank.batch_job.progress import JobProgress
from tprank.batch_job.rows import Answer, Row
from tprank.client.asynchronous import AsyncClient
from tprank.client.results import Segment, Transcript, TranscriptWindow
from tprank.client.session import Session
from tprank.errors import InvalidRequest, TprankError
from tprank.openai_api.lanes import run_on_lane


class _CantSave(Exception):
    """A window can't be written. That ends the job, where any other error is only its row's."""


@dataclass(frozen=True)
class SavedWindows:
    """The folder beside the output, with a file of JSON Lines for each recording that is begun and not finished.

    A file's name is a digest of all that its windows depend on, so another job's are never taken for its own.
    """

    output: Path
    privacy: Privacy
    identity: Identity

    @property
    def _folder(self) -> Path:
        return Path(f"{self.output}.tprank-windows")

    def read(self, row: Row) -> list[TranscriptWindow]:
        """A row's windows so far. What follows the last whole one is cut off."""
        windows, size = [], 0
        with self._saving(), contextlib.suppress(FileNotFoundError), self._path(row).open("rb+") as file:
            for line in file:
                if (window := _window_in(line)) is None:
                    break
                windows.append(window)
                size += len(line)
            file.truncate(size)
        return windows

    def append(self, row: Row, window: TranscriptWindow) -> None:
        with self._saving():
            self._folder.mkdir(exist_ok=True)
            with self.privacy.create(self._path(row), "ab+") as file:
                file.write(json.dumps(asdict(window)).encode() + b"\n")

    def forget(self, row: Row) -> None:
        with writing(self._folder):
            self._path(row).unlink(missing_ok=True)

    def tidy(self, is_finished: bool) -> None:
        """Remove the folder if nothing in it can be of use. A kill or a changed recording may have left files."""
        with contextlib.suppress(OSError):
            for path in self._folder.glob("*.jsonl") if is_finished else ():
                path.unlink()
            self._folder.rmdir()

    def _path(self, row: Row) -> Path:
        parts = self.identity.parameters, self.identity.weights, digest(row.canonical()), row.files_digest
        return self._folder / f"{row.number}-{digest(parts)}.jsonl"

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            with writing(self._folder):
                yield
        except TprankError as error:
            raise _CantSave(error.message) from None


def _window_in(line: bytes) -> TranscriptWindow | None:
    try:
        fields = json.loads(line)
        fields["segments"] = [Segment(**segment) for segment in fields["segments"]]
        return TranscriptWindow(**fields) if line.endswith(b"\n") else None
    except (ValueError, LookupError, TypeError):
        return None


@dataclass(frozen=True)
class Transcriber:
    """Answers the rows of a job. `on_heard` is told the seconds of audio in each window."""

    session: Session
    saved: SavedWindows
    on_heard: Callable[[float], None]

    def submit(self, row: Row, audio: Path | bytes, params: dict[str, Any]) -> Future[Answer]:
        return run_on_lane("recordings", self._transcribe(row, audio, params))

    async def _transcribe(self, row: Row, audio: Path | bytes, params: dict[str, Any]) -> Answer:
        if isinstance(audio, Path) and row.files_digest is None:
            with contextlib.suppress(OSError):  # the client says why a file can't be read, but would wait for a pipe
                if audio.exists() and not audio.is_file():
                    raise InvalidRequest(f"{audio} is not a regular file", "audio")
        windows = self.saved.read(row)
        start = windows[-1].end if windows else 0.0
        if windows:
            params = params | {"language": windows[-1].language}
        further = AsyncClient(self.session).transcribe_windows(audio, start=start, **params)
        async with contextlib.aclosing(further):
            async for window in further:
                if window.end < window.duration:  # the last goes to the output
                    self.saved.append(row, window)
                self.on_heard(window.end - start)
                windows.append(window)
                start = window.end
        return Answer(vars(Transcript.join(windows)), prompt_tokens=0)


@contextlib.contextmanager
def transcribing(
    session: Session, output: OutputFile, identity: Identity, progress: JobProgress
) -> Iterator[Transcriber]:
    saved = SavedWindows(output.path, output.privacy, identity)
    try:
        yield Transcriber(session, saved, progress.heard)
    except _CantSave as error:
        raise TprankError(str(error)) from None
    finally:
        saved.tidy(is_finished=not progress.left)
