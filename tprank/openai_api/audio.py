"""The bodies and handlers of /v1/audio/transcriptions and /v1/audio/translations."""

import contextlib
import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, WithJsonSchema

from tprank.client.results import Transcript
from tprank.openai_api import subtitles
from tprank.openai_api.bodies import RequestBody
from tprank.openai_api.responses import Json, PlainText
from tprank.openai_api.upstream import Upstream
from tprank.protocol.audio import FRAMES_A_SECOND
from tprank.protocol.fields import Unsupported, only
from tprank.protocol.requests import CacheSalt


def _upload(value: Any) -> Any:
    """The client would take a text for a path, and open it."""
    if not hasattr(value, "seek"):
        raise ValueError("the value should be an uploaded file; the server opens no path and fetches no URL")
    return value


class AudioBody(RequestBody):
    """A form with a recording. A form's values are all text, so numbers are converted."""

    model_config = ConfigDict(strict=False)
    listed = "file"

    file: Annotated[Any, BeforeValidator(_upload), WithJsonSchema({"type": "string", "format": "binary"})]
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = "json"
    temperature: float | None = Field(None, ge=0)
    chunking_strategy: Literal["auto"] | None = None
    num_beams: int | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    timeout: float | None = None
    cache_salt: CacheSalt = None

    timestamp_granularities: Annotated[list[str], only(["segment"])] = Field(["segment"])
    stream: Annotated[str, only("false", "False")] = "false"
    include: Unsupported = None
    keywords: Unsupported = None
    languages: Unsupported = None
    known_speaker_names: Unsupported = None
    known_speaker_references: Unsupported = None

    @property
    def may_answer_at_length(self) -> bool:
        return True  # and its decoding must not take the threads of the gateway's own loop

    def own_names(self) -> dict[str, str]:
        return {"op": "model", "translate": "model", "audio": "file"}

    def params(self) -> dict[str, Any]:
        names = {"language", "prompt", "temperature", "num_beams", "seed", "timeout", "cache_salt"}
        return self.model_dump(include=names, exclude_none=True) | {"parallel": self.chunking_strategy == "auto"}


async def transcribe(upstream: Upstream, body: AudioBody) -> Json | PlainText:
    return await _answer(upstream, body, translates=False)


async def translate(upstream: Upstream, body: AudioBody) -> Json | PlainText:
    return await _answer(upstream, body, translates=True)


async def _answer(upstream: Upstream, body: AudioBody, translates: bool) -> Json | PlainText:
    coming = upstream.client.transcribe_windows(body.file, translate=translates, **body.params())
    async with contextlib.aclosing(coming):
        windows = [window async for window in coming]
    transcript = Transcript.join(windows)
    usage = {"usage": {"type": "duration", "seconds": math.ceil(transcript.duration)}}
    match body.response_format:
        case "json":
            return {"text": transcript.text} | usage
        case "text":
            return PlainText(f"{transcript.text}\n")
        case "srt":
            return PlainText(subtitles.srt(transcript.segments))
        case "vtt":
            return PlainText(subtitles.vtt(transcript.segments), "text/vtt")
    starts = [0.0, *(window.end for window in windows[:-1])]
    segments = [
        vars(segment) | {"seek": round(start * FRAMES_A_SECOND), "temperature": body.temperature or 0.0}
        for start, window in zip(starts, windows, strict=True)
        for segment in window.segments
    ]
    return {
        "task": "translate" if translates else "transcribe",
        "language": "en" if translates else transcript.language or "",
        "duration": transcript.duration,
        "text": transcript.text,
        "segments": [{"id": number} | segment for number, segment in enumerate(segments)],
    } | usage
