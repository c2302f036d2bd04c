"""Recordings as the client reads them: formats, damage, features, silence and memory. None of it needs a server."""

import io
import sys
import tracemalloc
import wave

import av
import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from tests.rotation import in_turn
from tests.speech import CODECS, RATE, STORY, resample, speak, write
from tprank import InvalidRequest
from tprank.client import silence
from tprank.client.audio import samples_of
from tprank.client.recording import Recording
from tprank.protocol import limits

RATES = [8000, 16000, 22050, 44100, 48000]


@pytest.fixture(scope="module")
def speech():
    return speak(STORY)[0][: 4 * RATE]


def decoded(audio):
    return np.concatenate(list(samples_of(audio)))


def scanned(audio, mels=80):
    recording = Recording(audio, mels, 3000)
    recording.scan()
    return recording


def assert_sounds_like(heard, said):
    assert 0 <= len(heard) - len(said) + 2 < 0.15 * RATE  # AAC fills its last frame
    heard = np.pad(heard, (0, 2))[: len(said)]
    assert np.linalg.norm(heard - said) < 0.3 * np.linalg.norm(said)


@pytest.mark.parametrize(("suffix", "rate", "channels"), in_turn(CODECS, RATES, [1, 2]))
def test_a_file_gives_its_speech_at_16_khz(tmp_path, speech, suffix, rate, channels):
    codec = "flac" if suffix == ".ogg" and 48000 % rate else None  # Opus has no such rate
    path = write(tmp_path / f"é 1{suffix}", resample(speech, RATE, rate), rate, channels, codec)
    assert_sounds_like(heard := decoded(path), speech)
    with path.open("rb") as file:
        assert all(np.array_equal(decoded(form), heard) for form in (str(path), path.read_bytes(), file, file))


def test_an_array_may_have_any_rate_and_its_channels_on_either_axis(speech):
    loud = resample(speech, RATE, 44100)
    stereo = np.stack([1.25 * loud, 0.75 * loud])
    for array in (loud, loud.astype(np.float64), (loud * 2**15).astype(np.int16), stereo, stereo.T):
        assert_sounds_like(decoded((array, 44100)), speech)


@pytest.mark.parametrize(("right", "share"), [(-1, 1), (-0.6, 0.8), (0, 0.5)])
def test_an_inverted_channel_does_not_cancel_the_other(speech, right, share):
    stereo, file = np.stack([speech, right * speech], axis=1), io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((2, 2, RATE, 0, "NONE", ""))
        writer.writeframes((stereo * 2**15).astype("<i2").tobytes())
    for audio in ((stereo, RATE), file):
        np.testing.assert_allclose(decoded(audio), share * speech, atol=1e-4)


def test_floats_that_are_scaled_as_integers_are_turned_down(speech):
    expected, heard = (scanned((gain * speech, RATE)).window(0) for gain in (1, 2**15))
    assert np.ptp(heard - expected) < 1e-3
    assert abs(heard.max() - expected.max()) < 0.15  # 6 dB


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize("kept", [0.5, 0.9])
def test_a_file_that_is_cut_short_is_refused_by_its_name(tmp_path, speech, suffix, kept):
    path = write(tmp_path / f"talk{suffix}", speech, RATE, **({"movflags": "faststart"} if suffix == ".m4a" else {}))
    data = path.read_bytes()
    path.write_bytes(data[: int(kept * len(data))])
    with pytest.raises(InvalidRequest, match=rf"^audio: .*talk\{suffix} is [^\n]*cut short[^\n]*$"):
        scanned(path)


@pytest.mark.parametrize("suffix", [".mp3", ".m4a", ".flac", ".ogg"])
def test_so_is_one_that_has_lost_some_of_its_middle(tmp_path, speech, suffix):
    data = write(tmp_path / f"talk{suffix}", speech, RATE).read_bytes()
    half, lost = len(data) // 2, len(data) // 8
    with pytest.raises(InvalidRequest, match="is damaged"):
        scanned(data[:half] + np.random.default_rng(0).bytes(lost) + data[half + lost :])


def test_mp3_files_may_be_joined_and_tagged(tmp_path, speech):
    first = write(tmp_path / "a.mp3", speech, RATE).read_bytes()
    second = write(tmp_path / "b.mp3", speech, RATE, channels=2).read_bytes()
    assert scanned(first + second + b"APETAGEX" + bytes(2000)).seconds == pytest.approx(8, abs=0.3)


def test_a_wav_file_from_a_pipe_states_no_length(tmp_path, speech):
    data = bytearray(write(tmp_path / "a.wav", speech, RATE).read_bytes())
    size = data.index(b"data") + 4
    data[4:8] = data[size : size + 4] = b"\xff" * 4
    assert scanned(data).seconds == 4


def test_a_playlist_opens_no_other_file(tmp_path, speech, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "private.wav", speech, RATE)
    playlist = b"ffconcat version 1.0\nfile private.wav\n"
    with av.open(io.BytesIO(playlist)) as unguarded:
        assert next(unguarded.decode(audio=0)).samples
    with pytest.raises(InvalidRequest, match="is no audio file"):
        scanned(playlist)


def test_a_video_without_sound_is_refused(tmp_path):
    with av.open(str(path := tmp_path / "mute.mp4"), "w") as file:
        stream = file.add_stream("mpeg4", width=16, height=16)
        file.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode(None)])
    with pytest.raises(InvalidRequest, match=r"mute\.mp4 has no audio track"):
        scanned(path)


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (b"", "is no audio file"),
        (b"name,age\n" * 100, "is no audio file"),
        ("absent.wav", r"absent\.wav can't be read: No such file"),
        (".", "Is a directory"),
        (io.StringIO("RIFF"), "open as text"),
        (np.zeros(9), r"\(array, rate\), not a value of type ndarray"),
        ((np.zeros(9), 16.0), "the rate should be a whole number"),
        ((np.zeros(0), RATE), "is empty"),
        ((np.zeros((20, 20)), RATE), "up to 8 channels"),
        ((np.zeros(9, np.uint8), RATE), "not uint8"),
        ((np.full(9, np.nan), RATE), "not finite"),
    ],
)
def test_what_is_no_recording_gets_one_line(audio, message):
    with pytest.raises(InvalidRequest, match=message) as caught:
        scanned(audio)
    assert caught.value.field == "audio"
    assert "\n" not in caught.value.message


def test_a_recording_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "AUDIO_SECONDS", 36)
    assert scanned((np.zeros(36 * RATE), RATE)).seconds == 36
    with pytest.raises(InvalidRequest, match=r"longer than the limit of 0\.01 hours"):
        scanned((np.zeros(36 * RATE + 1), RATE))


def test_without_pyav_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InvalidRequest, match=r"tprank\[audio\]"):
        scanned(b"RIFF")


@pytest.mark.parametrize(("samples", "mels"), in_turn([100, 479_999, 480_160, 2_000_077], [80, 128]))
def test_the_features_are_those_of_transformers(samples, mels):
    audio = np.resize(speak(STORY)[0][8000:], samples) * np.linspace(0.1, 1, samples, dtype=np.float32)
    whole = {"truncation": False, "padding": "longest"} if samples > 480_000 else {}
    expected = WhisperFeatureExtractor(mels)(audio, sampling_rate=RATE, **whole).input_features[0].T
    recording = scanned((audio, RATE), mels)
    for frame in (0, 1, 2998, 7001, 12_000):
        padded = np.pad(expected, [(0, 15_000), (0, 0)])[frame : frame + 3000]
        assert np.abs(recording.window(frame) - padded).max() < 2e-4


def test_a_long_recording_takes_no_more_memory_than_one_of_minutes():
    def peak(minutes):
        array = np.broadcast_to(np.float32(0.1), minutes * 60 * RATE)
        tracemalloc.start()
        recording = scanned((array, RATE))
        assert recording.window(recording.frames - 100)[:100].any()
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(12) < 1.1 * peak(3)


def test_steady_noise_and_clicks_are_silence_and_speech_in_them_is_not(speech):
    random = np.random.default_rng(0)
    hiss, seconds = random.normal(0, 1, 20 * RATE), np.arange(20 * RATE) / RATE
    clicks = hiss * np.where(seconds % 3 < 0.03, 0.3, 0.002)
    for background in (0 * hiss, 1e-3 * hiss, 0.05 * hiss * (seconds > 9), 0.05 * np.sin(314 * seconds), clicks):
        assert not len(silence.sounding(scanned((background, RATE)).window(0)[:2000]))
        background[12 * RATE : 16 * RATE] += speech
        sounds = silence.sounding(scanned((background, RATE)).window(0)[:2000])
        assert (sounds[0], sounds[-1]) == pytest.approx((1200, 1600), abs=70)
