"""llama.cpp as a peer, from a folder with build/bin/llama-{bench,batched-bench} and NAME-TYPE.gguf files."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path


class LlamaCpp:
    def __init__(self, folder, model, threads=2):
        self._folder = Path(folder)
        self._name = model.rpartition("/")[2]
        self._threads = threads

    def _run(self, tool, kind, flash, *arguments):
        model = self._folder / f"{self._name}-{kind}.gguf"
        command = [self._folder / "build/bin" / tool, "-m", model, "-t", self._threads, "-fa", flash, *arguments]
        run = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
        return json.loads(next(line for line in run.stdout.splitlines() if line.startswith("{")))

    def decode(self, kind, flash, tokens, context=0):
        arguments = ["-p", 0, "-n", tokens, "-d", context, "-r", 1, "-o", "jsonl"]
        return self._run("llama-bench", kind, flash, *arguments)["avg_ts"]

    def prefill(self, kind, flash, tokens):
        return self._run("llama-bench", kind, flash, "-p", tokens, "-n", 0, "-r", 1, "-o", "jsonl")["avg_ts"]

    def job(self, kind, flash, clients, prompt, new):
        sizes = ["-c", clients * (prompt + new), "-npp", prompt, "-ntg", new, "-npl", clients, "-tb", self._threads]
        return self._run("llama-batched-bench", kind, flash, *sizes, "--output-format", "jsonl")["speed"]


def at_its_best(work, kinds):
    """`work(kind, flash)` bound to the file and the flash-attention setting that are fastest, and their name."""
    settings = [(kind, flash) for kind in kinds for flash in ("on", "off")]
    speeds = {setting: work(*setting) for setting in settings}
    second, first = sorted(speeds, key=speeds.get)[-2:]
    if speeds[second] > 0.85 * speeds[first]:  # noise could have swapped them
        for setting in (second, first):
            speeds[setting] = (speeds[setting] + work(*setting)) / 2
    print("  llama.cpp: " + ", ".join(f"{k} fa {f} {v:.1f}" for (k, f), v in speeds.items()), file=sys.stderr)
    kind, flash = max(speeds, key=speeds.get)
    return partial(work, kind, flash), f"{kind}, flash attention {flash}"
