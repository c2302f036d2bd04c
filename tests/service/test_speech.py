"""Published Whisper models on espeak-ng's speech, through the clients."""

import asyncio
import contextlib
import os
import re
import signal
from dataclasses import asdict

import numpy as np
import psutil
import pytest
from transformers import AutoProcessor, WhisperForConditionalGeneration

import tprank
from tests.rotation import WHOLE_PRODUCT
from tests.speech import CODECS, RATE, STORY, resample, speak, transformers_segments, write
from tests.support import ROOT, WHISPER, cli, is_idle, wait_until

HELP = "The people of the village came to help him."
GERMAN = "Guten Morgen, meine Damen und Herren. Ich habe heute keine Zeit, aber wir sehen uns morgen in der Schule."


@pytest.fixture(scope="module")
def speech(whisper_server):
    with whisper_server.client() as client:
        yield client


@pytest.fixture(scope="module")
def story(speech):
    return list(speech.transcribe_windows(speak(STORY)))


def assert_as_transformers(transcript, name, samples, **options):
    model, processor = WhisperForConditionalGeneration.from_pretrained(name), AutoProcessor.from_pretrained(name)
    expected = transformers_segments(model, processor, samples, **options)
    assert [(segment.start, segment.end, segment.tokens) for segment in transcript.segments] == expected
    tokens = [token for _, _, own in expected for token in own]
    assert transcript.text == processor.decode(tokens, skip_special_tokens=True).strip()


def test_a_long_recording_has_transformers_tokens_and_times(story):
    assert len(story) > 1
    transcript = tprank.Transcript.join(story)
    assert_as_transformers(transcript, WHISPER, speak(STORY)[0])
    assert (transcript.language, transcript.duration) == ("en", story[-1].end)
    assert story[-1].end == len(speak(STORY)[0]) / RATE


def test_a_short_one_has_them_too_and_a_bad_file_fails_only_its_own_place_in_a_list(speech, tmp_path):
    path = write(tmp_path / "help.mp3", resample(speak(HELP)[0], RATE, 44100), 44100, channels=2)
    array, missing, file = speech.transcribe([speak(HELP), tmp_path / "absent.wav", path], return_exceptions=True)
    assert_as_transformers(array, WHISPER, speak(HELP)[0])
    assert array.text == file.text == HELP
    assert (type(missing), missing.field, missing.index) == (tprank.InvalidRequest, "audio", 1)
    with pytest.raises(tprank.InvalidRequest, match=r"absent\.wav"):
        speech.transcribe([speak(STORY), tmp_path / "absent.wav"])
    wait_until(lambda: is_idle(speech))


def test_a_transcription_goes_on_from_any_windows_end(whisper_server, story):
    async def rest(done):
        async with tprank.AsyncClient(whisper_server.endpoint_file) as client:
            return [each async for each in client.transcribe_windows(speak(STORY), done.language, start=done.end)]

    assert asyncio.run(rest(story[-2])) == story[-1:]
    assert [window.segments for window in asyncio.run(rest(story[-1]))] == [[]]


def test_in_parallel_a_recording_is_cut_at_a_pause(speech):
    first, second = speak(STORY)[0][: 27 * RATE], speak(HELP)[0]
    audio = np.concatenate([first, np.zeros(2 * RATE, np.float32), second]), RATE
    early, late = speech.transcribe_windows(audio, "en", parallel=True)
    assert 27 < early.end < 29
    assert early.text.lower().startswith("the miller had lived beside the river")
    assert late.text == HELP
    assert list(speech.transcribe_windows(audio, "en", parallel=True, start=early.end)) == [late]


@pytest.mark.parametrize("loudness", [0, 0.003])
def test_silence_gives_no_text_alone_or_round_speech(speech, loudness):
    audio = np.random.default_rng(0).normal(0, loudness, 100 * RATE)
    assert asdict(speech.transcribe((audio, RATE))) == {"text": "", "language": None, "segments": [], "duration": 100}
    audio[45 * RATE :][: len(speak(HELP)[0])] += speak(HELP)[0]
    (segment,) = speech.transcribe((audio, RATE), "en").segments
    assert (segment.text.strip(), segment.start) == (HELP, pytest.approx(45, abs=0.6))


def test_the_guides_example_prints_its_segments(whisper_server, tmp_path, monkeypatch, capsys):
    program = re.search(r"## Transcribe speech.*?```python(.*?)```", (ROOT / "docs/guide/python.md").read_text(), re.S)
    monkeypatch.setattr(tprank, "serve", lambda _: contextlib.nullcontext(whisper_server))
    monkeypatch.chdir(tmp_path)
    write("interview.mp3", *speak(HELP))
    exec(program[1], {"tprank": tprank})
    assert re.fullmatch(rf"0\.0 to [23]\.\d: {HELP}\n", capsys.readouterr().out)


def test_calls_of_the_wrong_kind_say_what_the_model_does(speech, client):
    for call in (
        speech.generate,
        speech.embed,
        speech.score,
        lambda text: speech.chat([{"role": "user", "content": text}]),
    ):
        with pytest.raises(tprank.InvalidRequest, match=r"speech model.*it can transcribe"):
            call("Hello")
    with pytest.raises(tprank.InvalidRequest, match="serve a Whisper model"):
        client.transcribe(speak(HELP))
    with pytest.raises(tprank.InvalidRequest, match="did you mean 'num_beams'"):
        speech.transcribe((np.zeros(9), RATE), num_beam=2)


if WHOLE_PRODUCT:

    @pytest.mark.parametrize("name", [WHISPER, "openai/whisper-base"])
    def test_every_way_has_transformers_tokens_and_the_same_bits_on_any_ranks_and_in_any_batch(name):
        cases = [
            (speak(HELP), {}, {}),
            (speak(STORY), {}, {}),
            (speak(STORY), *[{"num_beams": 3, "prompt": "A tale of Mr. Ames."}] * 2),
            (speak(GERMAN, "de"), {}, {}),
            (speak(GERMAN, "de"), {"language": "de", "translate": True}, {"language": "de", "task": "translate"}),
        ]

        async def together(server):
            async with tprank.AsyncClient(server.endpoint_file) as client:
                return await asyncio.gather(*(client.transcribe(audio, **ours) for audio, ours, _ in cases))

        with tprank.serve(name, ranks=1, quiet=True) as server, server.client() as client:
            alone = [client.transcribe(audio, **ours) for audio, ours, _ in cases]
        for transcript, (audio, _, theirs) in zip(alone, cases, strict=True):
            assert_as_transformers(transcript, name, audio[0], **theirs)
        assert alone[3].language == "de"
        for ranks in (2, 3):
            with tprank.serve(name, ranks=ranks, quiet=True) as server:
                assert asyncio.run(together(server)) == alone

    def test_an_english_only_model_has_transformers_tokens():
        with tprank.serve(name := "openai/whisper-tiny.en", quiet=True) as server, server.client() as client:
            transcript = client.transcribe(speak(STORY))
        assert_as_transformers(transcript, name, speak(STORY)[0])

    def test_every_format_of_file_is_understood(speech, tmp_path):
        samples = resample(speak(HELP)[0], RATE, 48000)
        paths = [write(tmp_path / f"help{suffix}", samples, 48000, channels=2) for suffix in CODECS]
        assert [transcript.text for transcript in speech.transcribe(paths)] == [HELP] * len(paths)

    def test_a_recording_outlives_a_rank_and_an_overloaded_server(story):
        with tprank.serve(WHISPER, ranks=2, max_requests=2, quiet=True) as server, server.client() as client:
            windows = client.transcribe_windows(speak(STORY))
            first = next(windows)
            os.kill(client.info()["ranks"][1]["pid"], signal.SIGKILL)
            assert [first, *windows] == story
            assert {each.text for each in client.transcribe([speak(HELP)] * 5)} == {HELP}
            assert client.stats()["errors"]["Overloaded"]

    def test_the_servers_memory_stays_flat(speech):
        ranks, sizes = [psutil.Process(rank["pid"]) for rank in speech.info()["ranks"]], []
        for _ in speech.transcribe_windows((np.tile(speak(STORY)[0], 12), RATE)):
            sizes.append(sum(rank.memory_info().rss for rank in ranks))
        assert sizes[-1] - sizes[3] < 30 * 2**20  # a window's keys and values take 18 MiB

    def test_the_commands_check_a_speech_model_or_say_why_not(whisper_server):
        checked = cli("verify", WHISPER)
        assert (checked.returncode, "6 of 6 log-probabilities are bitwise identical" in checked.stdout) == (0, True)
        connect = ["--connect", whisper_server.endpoint_file]
        assert cli("status", whisper_server.endpoint_file).returncode == 0
        for arguments in (["generate", *connect, "Hi"], ["bench", *connect]):
            assert "it can transcribe" in cli(*arguments).stderr
        assert "for this whisper model" in cli("plan", WHISPER).stderr
