"""faster-whisper's side of benchmarks.speech, which runs this file in that library's own environment.

Each line of the input is a job, and is answered by a line with its seconds and its texts.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

RATE = 16000
GREEDY = {"language": "en", "beam_size": 1, "temperature": 0, "condition_on_previous_text": False}


@cache
def model_of(folder, weights, workers):
    model = WhisperModel(folder, "cpu", compute_type=weights, cpu_threads=2 // workers, num_workers=workers)
    model.encode(np.zeros((80, 3000), np.float32))
    return model


def in_turn(model, options, paths):
    return ["".join(segment.text for segment in model.transcribe(path, **options)[0]) for path in paths]


def batched(model, options, paths):
    """Its pipeline takes one recording, so short ones are laid end to end, as clips that share its batches."""
    pipeline = BatchedInferencePipeline(model)
    if len(paths) == 1:
        return in_turn(pipeline, options, paths)
    clips = [np.pad(clip, (0, -len(clip) % (RATE // 4))) for clip in map(decode_audio, paths)]
    ends = np.cumsum([len(clip) / RATE for clip in clips])
    bounds = [{"start": start, "end": end} for start, end in zip([0, *ends[:-1]], ends, strict=True)]
    texts = [""] * len(paths)
    for segment in pipeline.transcribe(np.concatenate(clips), clip_timestamps=bounds, **options)[0]:
        texts[ends.searchsorted(segment.seek / 100, side="right")] += segment.text
    return texts


def run(folder, weights, paths, workers, batch, timestamps):
    model, options = model_of(folder, weights, workers), GREEDY | {"without_timestamps": not timestamps}
    work = partial(batched, model, options | {"batch_size": batch}) if batch else partial(in_turn, model, options)
    share, start = len(paths) // workers, time.perf_counter()
    with ThreadPoolExecutor(workers) as pool:
        parts = list(pool.map(work, [paths[first : first + share] for first in range(0, len(paths), share)]))
    return {"seconds": time.perf_counter() - start, "texts": [text for part in parts for text in part]}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(run(**json.loads(line))), flush=True)
