"""whisper-base transcribes 32 short recordings, and a long one: the default layout against faster-whisper.

Both decode greedily, are told the language, and read the same WAV files of espeak-ng's speech. Needs espeak-ng,
`pip install ctranslate2` for its converter, and the Python of an environment that has faster-whisper.

python -m benchmarks.speech PEER_PYTHON [--weights int8] [--cases short long] [--rounds 3] [--peer SETTING...]
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

import tprank
from benchmarks.report import Report, alternate, fastest
from benchmarks.sentences import sentences
from tests.speech import RATE, speak, write
from tprank.weights.hub import fetch

MODEL = "openai/whisper-base"
RECORDINGS, LONG_RECORDINGS = 32, 12


def make_recordings(folder):
    """By case, the text of each file. A short one has up to 29 s of sentences, and the long one is several of those."""
    plain = (text for text in sentences(600, 6, 30) if re.fullmatch(r"[A-Z][a-z]*(,? [a-z]+)+\.", text))
    spoken = [([], [])]
    while len(spoken) <= RECORDINGS:
        samples, _ = speak(text := next(plain), "en-us")
        if sum(map(len, spoken[-1][1])) + len(samples) > 29 * RATE:
            spoken.append(([], []))
        spoken[-1][0].append(text)
        spoken[-1][1].append(samples)

    def saved(name, parts):
        path = write(folder / f"{name}.wav", np.concatenate([each for _, own in parts for each in own]), RATE)
        return str(path), " ".join(text for texts, _ in parts for text in texts)

    short = dict(saved(number, spoken[number : number + 1]) for number in range(RECORDINGS))
    return {"short": short, "long": dict([saved("long", spoken[:LONG_RECORDINGS])])}


def word_errors(said, heard):
    """The words that were changed, dropped or added, whatever their case and punctuation."""
    said, heard = (re.findall(r"[\w']+", text.lower()) for text in (said, heard))
    row = list(range(len(heard) + 1))
    for number, word in enumerate(said, 1):
        above, row = row, [number]
        for place, other in enumerate(heard):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1]


class Contender:
    """Calling it gives the seconds of audio that it transcribes in a second. `run` gives its seconds and its texts."""

    def __init__(self, files, run):
        self._files, self._run, self.errors = files, run, None
        self._seconds = sum(Path(path).stat().st_size / (2 * RATE) for path in files)

    def __call__(self):
        seconds, texts = self._run(list(self._files))
        self.errors = sum(word_errors(*pair) for pair in zip(self._files.values(), texts, strict=True))
        return self._seconds / seconds


def with_tprank(client, parallel, paths):
    start = time.perf_counter()
    texts = [transcript.text for transcript in client.transcribe(paths, "en", parallel=parallel)]
    return time.perf_counter() - start, texts


def with_peer(peer, job, paths):
    print(json.dumps(job | {"paths": paths}), file=peer.stdin, flush=True)
    answer = json.loads(peer.stdout.readline())
    return answer["seconds"], answer["texts"]


def peer_settings(case):
    """By a name such as short-w2-b8-t1: its workers, its batch size (0 is unbatched), and whether it gives times."""
    workers, batches = ((1, 2), (0, 4, 8, 16)) if case == "short" else ((1,), (0, 4, 16))
    return {
        f"{case}-w{count}-b{batch}-t{times}": {"workers": count, "batch": batch, "timestamps": times}
        for count, batch, times in product(workers, batches, (0, 1))
        if batch or times
    }


def compare(report, name, ours, settings, rounds, target):
    """Each of our ways against the fastest of the peer's settings."""
    best = fastest(settings) if len(settings) > 1 else next(iter(settings))
    got = alternate(ours | {best: settings[best]}, rounds)
    for way, contender in ours.items():
        report.add_ratio(f"{name}, {way} over {best}", got[way], got[best], ">=", target, "s of audio/s")
        report.add(f"{name}, {way}: word errors", contender.errors, "<=", settings[best].errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--weights", nargs="+", default=["float32", "int8"])
    parser.add_argument("--cases", nargs="+", default=["short", "long"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", nargs="+", help="try only these of faster-whisper's settings")
    parser.add_argument("--converted", help="a folder in which to keep CTranslate2's copy of the model")
    options, report = parser.parse_args(), Report()
    command = [options.python, "-P", Path(__file__).with_name("speech_peer.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as scratch, subprocess.Popen(command, **pipes) as peer:
        cases, converted = make_recordings(Path(scratch)), options.converted or f"{scratch}/model"
        if not Path(converted).exists():
            from ctranslate2.converters import TransformersConverter

            TransformersConverter(str(fetch(MODEL)), copy_files=["tokenizer.json"]).convert(converted)
        for weights in options.weights:
            with tprank.serve(MODEL, weights=weights, quiet=True) as server:
                client = server.client()
                client.transcribe(next(iter(cases["short"])))
                for case in options.cases:
                    files, job = cases[case], {"folder": converted, "weights": weights}
                    print(f"  {case}: {sum(len(text.split()) for text in files.values())} words", file=sys.stderr)
                    ways = {"tprank": False} | ({"tprank in parallel": True} if case == "long" else {})
                    ours = {way: Contender(files, partial(with_tprank, client, on)) for way, on in ways.items()}
                    settings = {
                        name: Contender(files, partial(with_peer, peer, job | setting))
                        for name, setting in peer_settings(case).items()
                        if name in (options.peer or [name])
                    }
                    compare(
                        report, f"{case}, {weights}", ours, settings, options.rounds, 1.5 if case == "short" else 1.2
                    )
    report.exit()


if __name__ == "__main__":
    main()
