"""/v1/audio/transcriptions and /v1/audio/translations, as the openai package calls them."""

import asyncio
import contextlib
import io
import socket
import time
import tracemalloc
from dataclasses import asdict, replace
from http.client import HTTPConnection
from urllib.parse import urlsplit

import av
import httpx2
import numpy as np
import openai
import pytest
from fastapi.testclient import TestClient

from tests.rotation import every
from tests.speech import STORY, speak, write
from tests.support import WHISPER, is_idle, wait_until
from tprank import Segment
from tprank.gateway import guard
from tprank.gateway.server import create_app
from tprank.gateway.user_store import UserStore
from tprank.openai_api import subtitles

ROUTE = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    write(folder / "short.mp3", *speak("Good morning, and thank you for coming."))
    write(folder / "german.flac", *speak("Guten Morgen, meine Damen und Herren.", "de"))
    write(folder / "story.wav", *speak(STORY))
    write(folder / "silence.wav", np.zeros(16000, np.float32), 16000)
    return folder


@pytest.fixture(scope="module")
def audio(whisper_server):
    with openai.OpenAI(base_url=whisper_server.base_url, api_key=whisper_server.api_key, max_retries=0) as api:
        yield api.audio


@pytest.fixture(scope="module")
def whisper(whisper_server):
    with whisper_server.client() as client:
        yield client


def cues(text):
    """Each cue's start, end and text, as FFmpeg reads them."""
    with av.open(io.BytesIO(text.encode())) as file:
        packets = [packet for packet in file.demux() if packet.size]
        times = [(float(one.pts * one.time_base), float((one.pts + one.duration) * one.time_base)) for one in packets]
        return [(*time, packet.decode()[0].dialogue.decode()) for time, packet in zip(times, packets, strict=True)]


def test_each_format_has_the_clients_transcript(audio, whisper, folder):
    path = folder / "short.mp3"
    expected = whisper.transcribe(path)
    assert "morning" in expected.text.lower()

    def ask(**options):
        return audio.transcriptions.create(model=WHISPER, file=path, **options)

    assert (ask().text, ask(response_format="text")) == (expected.text, f"{expected.text}\n")
    for name in ("srt", "vtt"):
        assert cues(ask(response_format=name)) == [(one.start, one.end, one.text.strip()) for one in expected.segments]


@pytest.mark.parametrize("parallel", every(2, [False, True], turn=1))
def test_verbose_json_has_the_segments_of_every_window(audio, whisper, folder, parallel):
    options = {"language": "en", "prompt": "The miller.", "temperature": 0}
    expected = whisper.transcribe(folder / "story.wav", parallel=parallel, **options)
    options |= {"response_format": "verbose_json", "timestamp_granularities": ["segment"], "stream": False}
    options |= {"chunking_strategy": "auto"} if parallel else {}
    got = audio.transcriptions.create(model=WHISPER, file=folder / "story.wav", **options)
    got.model_validate(got.to_dict())
    assert (got.text, got.language, got.duration) == (expected.text, "en", expected.duration)
    assert [one.model_dump(exclude={"id", "seek", "temperature"}) for one in got.segments] == list(
        map(asdict, expected.segments)
    )
    assert got.segments[0].seek == 0 < got.segments[-1].seek <= 100 * got.segments[-1].start


def test_translation_and_silence(audio, whisper, folder):
    translated = audio.translations.create(model=WHISPER, file=folder / "german.flac", extra_body={"language": "de"})
    assert translated.text == whisper.transcribe(folder / "german.flac", "de", translate=True).text
    assert translated.text != whisper.transcribe(folder / "german.flac", "de").text
    assert audio.transcriptions.create(model=WHISPER, file=folder / "silence.wav").text == ""


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"stream": True}, "stream"),
        ({"timestamp_granularities": ["word", "segment"]}, "timestamp_granularities"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"include": ["logprobs"]}, "include"),
        ({"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy"),
        ({"extra_body": {"vad_filter": True}}, "vad_filter"),
        ({"temperature": "warm"}, "temperature"),
        ({"language": "xx"}, "language"),
        ({"file": b"RIFF and nothing else"}, "file"),
        ({"file": b""}, "file"),
    ],
)
def test_a_refusal_names_its_field(audio, folder, options, field):
    with pytest.raises(openai.BadRequestError) as refused:
        audio.transcriptions.create(**{"model": WHISPER, "file": folder / "short.mp3"} | options)
    assert refused.value.param == field


def test_a_model_that_takes_no_audio_says_so(api, folder):
    with pytest.raises(openai.BadRequestError, match=r"model: .* takes no audio"):
        api("audio.transcriptions.create", file=folder / "short.mp3")


def test_an_upload_makes_the_gateway_open_no_file_or_url(whisper_server, folder):
    url, key = f"{whisper_server.base_url}/audio/transcriptions", {"x-api-key": whisper_server.api_key}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        uploads = [(None, str(folder / "short.mp3"))]  # a text where the file should be
        for target in (folder / "short.mp3", f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp3"):
            uploads.append(("a.m3u8", f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{target}\n#EXT-X-ENDLIST\n"))
            uploads.append(("a.ffconcat", f"ffconcat version 1.0\nfile '{target}'\n"))
        for upload in uploads:
            refusal = httpx2.post(url, headers=key, files={"file": upload})
            assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "file")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_keys_usage_and_limits(whisper_server, folder, tmp_path, monkeypatch):
    store = UserStore(tmp_path / "users")
    key, upload = {"x-api-key": store.add("ann")}, {"file": (folder / "short.mp3").read_bytes()}
    with TestClient(create_app([whisper_server.endpoint_file], None, None, store=tmp_path / "users")) as site:
        assert site.post(ROUTE, files=upload, headers={"x-api-key": ""}).status_code == 401
        assert site.post(ROUTE, json={"file": "a"}, headers=key).status_code == 400
        assert site.post(ROUTE, files=[*upload.items()] * 2, headers=key).status_code == 400
        got = site.post(ROUTE, files=upload, data={"response_format": "verbose_json"}, headers=key).json()
        assert (
            'tprank_user_requests_total{model="openai/whisper-tiny",user="ann"} 1.0'
            in site.get("/metrics", headers=key).text
        )
        monkeypatch.setattr(guard, "UPLOAD_BYTES", 1000)
        assert site.post(ROUTE, files=upload, headers=key).status_code == 413
    counts = store.usage()["ann"][WHISPER]
    assert counts.prompt_tokens > 0
    assert counts.generated_tokens >= sum(len(segment["tokens"]) for segment in got["segments"]) > 0


def test_without_keys_no_other_web_page_may_upload(whisper_server, folder):
    upload = {"file": (folder / "silence.wav").read_bytes()}
    with TestClient(create_app([whisper_server.endpoint_file], None, None, ["https://ours.example"])) as site:
        replies = [
            site.post(ROUTE, files=upload, headers={"origin": f"https://{one}.example"}) for one in ("ours", "other")
        ]
    assert [reply.status_code for reply in replies] == [200, 403]


def test_an_upload_larger_than_any_json_body_takes_no_memory(whisper_server):
    head, tail = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n', b"\r\n--b--\r\n"

    async def pieces():
        for piece in (head, *[b"x" * 2**16] * (guard.BODY_BYTES // 2**16 + 1), tail):
            yield piece

    async def post():
        app = create_app([whisper_server.endpoint_file], None, None)
        async with (
            app.router.lifespan_context(app),
            httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://gateway") as site,
        ):
            tracemalloc.start()
            reply = await site.post(
                ROUTE, content=pieces(), headers={"content-type": "multipart/form-data; boundary=b"}
            )
            return reply.json()["error"]["message"], tracemalloc.get_traced_memory()[1]

    try:
        message, peak = asyncio.run(post())
    finally:
        tracemalloc.stop()
    assert "no audio file" in message
    assert peak < guard.BODY_BYTES / 4


def test_a_dropped_connection_ends_its_transcription(whisper_server, whisper, tmp_path):
    samples, rate = speak(STORY)
    content = write(tmp_path / "long.wav", np.tile(samples, 10), rate).read_bytes()
    key = {"x-api-key": whisper_server.api_key}
    request = httpx2.Request(
        "POST", f"{whisper_server.base_url}/audio/transcriptions", files={"file": content}, headers=key
    )
    before = whisper.stats()
    with contextlib.closing(HTTPConnection(urlsplit(whisper_server.base_url).netloc)) as connection:
        connection.request("POST", ROUTE, request.read(), dict(request.headers))
        wait_until(lambda: whisper.stats()["running"])
    wait_until(lambda: is_idle(whisper))
    time.sleep(0.3)  # for another window to begin, if it would
    after = whisper.stats()
    assert is_idle(whisper)
    assert after["requests_done"] - before["requests_done"] < 5  # of 14 windows or more


def test_subtitles_text_stays_text():
    texts = ["<i>a</i> & b &amp;", "x\n\n2\n00:00:05,000 --> 00:00:06,000\r\ny\0", r"top\Nline"]
    segments = [Segment(3600.0 + number, 3600.5 + number, f" {text}", [], 0, 0, 1) for number, text in enumerate(texts)]
    shown = ["<i>a</i> & b &amp;", "x 2 00:00:05,000 --> 00:00:06,000 y", texts[2]]
    for written in (subtitles.srt(segments), subtitles.vtt(segments)):
        read = [(start, end, text.replace("\N{WORD JOINER}", "")) for start, end, text in cues(written)]
        assert read == [(one.start, one.end, text) for one, text in zip(segments, shown, strict=True)]
    assert "{\\" not in subtitles.srt([replace(segments[0], text=r"{\an8}up")])
