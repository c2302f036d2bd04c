"""Speech from espeak-ng, audio files of it, and what transformers hears in it."""

import io
import subprocess
import wave
from functools import cache
from pathlib import Path

import av
import numpy as np

RATE = 16000

CODECS = {".wav": "pcm_s16le", ".mp3": "libmp3lame", ".m4a": "aac", ".flac": "flac", ".ogg": "libopus"}

STORY = (
    "The miller had lived beside the river for forty years. Every morning he walked down to the water and looked at "
    "the old wheel. One day in the spring it began to rain, and it did not stop for three days. The people of the "
    "village came to help him carry the flour up the hill. They worked all night, and nobody wanted to go home. "
    "When the sun came up, the bridge was gone, but the mill was still standing. His daughter made coffee for "
    "everyone in the kitchen. Then they sat down together and talked about the future. The children still tell this "
    "story at school, and the teacher says that most of it is true."
)
"""Longer than a window."""


def resample(samples, rate, to):
    frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
    frame.sample_rate = rate
    resampler = av.AudioResampler("fltp", "mono", to)
    return np.concatenate([each.to_ndarray()[0] for each in (*resampler.resample(frame), *resampler.resample(None))])


@cache
def speak(text, voice="en"):
    """(float32 samples, 16000). Callers share the array."""
    command = ["espeak-ng", "-v", voice, "-s", "150", "--stdout"]
    with wave.open(
        io.BytesIO(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
    ) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 2**15
        return resample(samples, file.getframerate(), RATE), RATE


def write(path, samples, rate, channels=1, codec=None, **options):
    """A file in the format of its suffix, of samples that have this rate. `options` are for FFmpeg's muxer."""
    layout = "mono" if channels == 1 else "stereo"
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(codec or CODECS[Path(path).suffix], rate=rate, layout=layout)
        for start in range(0, len(samples), rate):
            frame = av.AudioFrame.from_ndarray(np.tile(samples[start : start + rate], (channels, 1)), "fltp", layout)
            frame.sample_rate, frame.pts = rate, start
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return path


def transformers_segments(model, processor, samples, prompt=None, **options):
    """(start, end, tokens) of each segment. transformers gives a window's last the next one's first timestamp too."""
    is_long = len(samples) > processor.feature_extractor.n_samples
    whole = {"truncation": False, "padding": "longest"} if is_long else {}
    features = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
    prompt_ids = prompt and processor.get_prompt_ids(prompt, return_tensors="pt")
    output = model.generate(features, return_timestamps=True, return_segments=True, prompt_ids=prompt_ids, **options)
    zero, segments = model.generation_config.no_timestamps_token_id + 1, []
    for segment in output["segments"][0]:
        tokens = segment["tokens"].tolist()
        times = (round(min(float(segment[name]), len(samples) // 160 / 100), 2) for name in ("start", "end"))
        segments.append((*times, tokens[:-1] if min(tokens[-2:]) >= zero else tokens))
    return segments
