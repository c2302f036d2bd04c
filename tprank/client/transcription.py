"""Transcribes a recording a window at a time. Each window is a request, so a server holds nothing between two.

By default this is Whisper's own way, which transformers has too: a window starts where the last one's last whole
segment ended. With `parallel`, the recording is cut at pauses beforehand, and its windows can share a batch.
"""

import asyncio
import contextlib
import numbers
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tprank.batch import Floats
from tprank.client import silence
from tprank.client.audio import Audio
from tprank.client.recording import Recording
from tprank.client.results import Segment, Transcript, TranscriptWindow, spoken
from tprank.client.session import Session
from tprank.errors import InvalidRequest, Overloaded, TprankError
from tprank.protocol import requests
from tprank.protocol.audio import FRAMES_A_SECOND
from tprank.protocol.wire import Body

OPEN_WINDOWS = 32
"""Of a list, or of a recording in parallel, for each replica. More would take memory and gain no speed."""

_NO_SPEECH_PROB, _LEAST_LOGPROB = 0.6, -1.0  # a window beyond both has no speech, by Whisper's own rule
_LONG_PAUSE = 5 * FRAMES_A_SECOND
_MARGIN = FRAMES_A_SECOND // 2  # is kept before a sound
_RETRY_SECONDS = 0.25

Windows = AsyncGenerator[TranscriptWindow, None]


@dataclass(frozen=True)
class Options:
    params: Mapping[str, Any]  # of every request
    language: str | None
    seed: int
    parallel: bool
    waits: bool = False  # for room on a server that is overloaded

    @classmethod
    def of(cls, language: Any, translate: Any, prompt: Any, params: Mapping[str, Any]) -> Self:
        """Checks all that needs no model, since a silent recording makes no request."""
        given = {**params, "translate": translate, "prompt": prompt}
        if not isinstance(parallel := given.pop("parallel", False), bool):
            raise InvalidRequest("the value should be True or False", "parallel")
        for name in given.keys() & {"op", "features"}:
            raise InvalidRequest("this is not a parameter of transcribe", name)
        request = requests.parse(given | {"op": "transcribe", "features": b"", "language": language})
        assert isinstance(request, requests.Transcribe)
        return cls(given, request.language.lower() if request.language else None, request.seed, parallel)


async def transcribe(session: Session, audio: Any, options: Options, keep_errors: bool) -> Any:
    """A recording's transcript, or a list of those of a list."""
    model = await _model_of(session)
    if not isinstance(audio, list):
        return await _whole(session, model, audio, options)
    session, options = session.as_one_answer(), replace(options, waits=True)
    room = asyncio.Semaphore(open_recordings(options.parallel) * _replicas(session))

    async def one(index: int, recording: Audio) -> Transcript | TprankError:
        async with room:
            try:
                return await _whole(session, model, recording, options)
            except TprankError as error:
                error.index = index
                if keep_errors:
                    return error
                raise

    tasks = [asyncio.create_task(one(index, recording)) for index, recording in enumerate(audio)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def _whole(session: Session, model: Body, audio: Audio, options: Options) -> Transcript:
    return Transcript.join([window async for window in windows(session, audio, options, 0, model)])


async def windows(session: Session, audio: Audio, options: Options, start: float, model: Body | None = None) -> Windows:
    """`model` is the `audio` of the server's `info`, if the caller has asked for that."""
    if isinstance(start, bool) or not isinstance(start, numbers.Real) or not 0 <= start < np.inf:
        raise InvalidRequest("the value should be a number of seconds, from 0", "start")
    model = model or await _model_of(session)
    session = session.as_one_answer()
    with contextlib.closing(Recording(audio, model["mels"], model["window_frames"])) as recording:
        await asyncio.to_thread(recording.scan)
        job, frame = _Transcription(session, recording, options), round(start * FRAMES_A_SECOND)
        if frame >= recording.frames:
            yield job.result([], recording.frames)
            return
        async with contextlib.aclosing(job.in_parallel(frame) if options.parallel else job.in_turn(frame)) as results:
            async for result in results:
                yield result


class _Transcription:
    def __init__(self, session: Session, recording: Recording, options: Options) -> None:
        self._session, self._recording, self._options = session, recording, options
        self._language, self._waits = options.language, options.waits

    def result(self, segments: list[Segment], end: int) -> TranscriptWindow:
        seconds = self._recording.seconds
        until = seconds if end >= self._recording.frames else end / FRAMES_A_SECOND
        return TranscriptWindow(spoken(segments), self._language, segments, seconds, until)

    async def in_turn(self, frame: int) -> Windows:
        recording = self._recording
        while frame < recording.frames:
            features = await asyncio.to_thread(recording.window, frame)
            segments, frame = await self._hear(features, frame, recording.frames)
            yield self.result(segments, frame)

    async def in_parallel(self, frame: int) -> Windows:
        recording, size = self._recording, self._recording.window_frames
        parts: deque[tuple[asyncio.Task[list[Segment]], int]] = deque()
        try:
            while parts or frame < recording.frames:
                # The first speech tells the language.
                room = OPEN_WINDOWS * _replicas(self._session) if self._language else 1
                if frame < recording.frames and len(parts) < room and not (parts and parts[0][0].done()):
                    features = await asyncio.to_thread(recording.window, frame)
                    if (length := recording.frames - frame) > size:
                        length = 2 * size // 3 + silence.quietest(features[2 * size // 3 :])
                    parts.append((asyncio.create_task(self._hear_all(features[:length], frame)), frame + length))
                    frame += length
                else:
                    segments = await parts[0][0]
                    yield self.result(segments, parts.popleft()[1])
        finally:
            await _cancel(task for task, _ in parts)

    async def _hear_all(self, part: Floats, first: int) -> list[Segment]:
        """The segments of a part that fits a window. The model may stop early, and then gets the rest again."""
        recording, segments, frame = self._recording, [], first
        while len(rest := part[frame - first :]):
            padding = [(0, recording.window_frames - len(rest)), (0, 0)]
            features = np.pad(rest, padding, constant_values=recording.silence)
            more, frame = await self._hear(features, frame, first + len(part))
            segments += more
        return segments

    async def _hear(self, features: Floats, frame: int, end: int) -> tuple[list[Segment], int]:
        """The segments of the window at this frame, and the frame of the next. From `end` on, it is padding."""
        sounds, left = silence.sounding(features[: end - frame]), end - frame
        if not len(sounds):
            return [], end if left <= len(features) else frame + len(features) - min(_MARGIN, len(features) // 2)
        if sounds[0] >= _LONG_PAUSE:
            return [], frame + int(sounds[0]) - _MARGIN
        reply = await self._ask(features, frame)
        if reply["no_speech_prob"] > _NO_SPEECH_PROB and reply["avg_logprob"] < _LEAST_LOGPROB:
            return [], frame + len(features)
        scores = reply["avg_logprob"], reply["no_speech_prob"], reply["compression_ratio"]

        def seconds(offset: int) -> float:
            return min(frame + offset, end) / FRAMES_A_SECOND

        segments = [
            Segment(seconds(each["start"]), seconds(each["end"]), each["text"], each["tokens"], *scores)
            for each in reply["segments"]
            if each["start"] < sounds[-1] and any(map(str.isalnum, each["text"]))
        ]
        if segments:
            self._language = reply["language"]
        return segments, frame + reply["next_frame"]

    async def _ask(self, features: Floats, frame: int) -> Body:
        seed = (self._options.seed + frame) % 2**63
        params, data = (
            {**self._options.params, "language": self._language, "seed": seed},
            features.astype("<f4").tobytes(),
        )
        waits, self._waits = self._waits, True  # a recording that has begun is not given up
        while True:
            try:
                return await asyncio.wrap_future(self._session.transcribe_window(data, params))
            except Overloaded:
                if not waits:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)


async def _model_of(session: Session) -> Body:
    info = await asyncio.wrap_future(session.ask("info"))
    if "transcribe" not in info["serves"]:
        raise InvalidRequest(f"{info['model']} takes no audio; to transcribe, serve a Whisper model", "op")
    model: Body = info["audio"]
    return model


def open_recordings(parallel: bool) -> int:
    """How many recordings to have open for each replica. In parallel, each has many windows open."""
    return 4 if parallel else OPEN_WINDOWS


def _replicas(session: Session) -> int:
    return max(1, len(session.connection().routes.replicas))


async def _cancel(tasks: Iterable[asyncio.Task[Any]]) -> None:
    for task in (tasks := list(tasks)):
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
