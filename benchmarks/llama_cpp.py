"""llama.cpp and ik_llama.cpp as peers, each from a folder with build/bin/llama-{bench,batched-bench}."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path


class LlamaCpp:
    """`models` is the folder of the NAME-TYPE.gguf files."""

    name = "llama.cpp"

    def __init__(self, folder, models, model, threads=2):
        self._tools, self._threads = Path(folder) / "build/bin", threads
        self._stem = Path(models) / model.rpartition("/")[2]

    def _run(self, tool, kind, flash, *arguments):
        command = [self._tools / tool, "-m", f"{self._stem}-{kind}.gguf", "-t", self._threads, "-fa", flash, *arguments]
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)

    def _bench(self, kind, flash, *arguments):
        output = self._run("llama-bench", kind, flash, *arguments, "-r", 1, "-o", "json").stdout
        return json.loads(output[output.index("[") :])[0]["avg_ts"]

    def decode(self, kind, flash, tokens):
        return self._bench(kind, flash, "-p", 0, "-n", tokens)

    def prefill(self, kind, flash, tokens):
        return self._bench(kind, flash, "-p", tokens, "-n", 0)

    def job(self, kind, flash, clients, prompt, new):
        return self._batched(kind, flash, clients, prompt, new)["S t/s"]

    def long(self, kind, flash, prompt, new):
        """The speed of a prompt, and of the decoding after it."""
        row = self._batched(kind, flash, 1, prompt, new)
        return row["S_PP t/s"], row["S_TG t/s"]

    def _batched(self, kind, flash, clients, prompt, new):
        """The one row of the tool's table."""
        sizes = ["-c", clients * (prompt + new), "-npp", prompt, "-ntg", new, "-npl", clients, "-tb", self._threads]
        run = self._run("llama-batched-bench", kind, flash, *sizes)
        rows = [line.strip("|").split("|") for line in (run.stdout or run.stderr).splitlines() if line.startswith("|")]
        return {name.strip(): float(value) for name, value in zip(rows[0], rows[-1], strict=True)}


class IkLlamaCpp(LlamaCpp):
    """Always with run-time repacking."""

    name = "ik_llama.cpp"

    def _run(self, tool, kind, flash, *arguments):
        return super()._run(tool, kind, flash, "-rtr", *([1] if tool == "llama-bench" else []), *arguments)


def at_their_best(peers, work, kinds):
    """For each figure of `work(peer, kind, flash, scale)`, the fastest (peer, kind, flash).

    All are tried at a quarter of the size. If the second comes near the first, both are tried at the full size too.
    """
    trials = {(peer, kind, flash): work(peer, kind, flash, 4) for peer in peers for kind in kinds for flash in (1, 0)}
    in_full, bests = cache(lambda setting: work(*setting, 1)), []
    for setting, figures in trials.items():
        print(f"  {named(setting)}: " + ", ".join(f"{speed:.1f}" for speed in figures), file=sys.stderr)
    for index, speeds in enumerate(zip(*trials.values(), strict=True)):
        speed = dict(zip(trials, speeds, strict=True))
        second, first = sorted(speed, key=speed.get)[-2:]
        if speed[second] > 0.85 * speed[first]:
            first = max(second, first, key=lambda setting: in_full(setting)[index] * speed[setting])
        bests.append(first)
    return bests


def named(setting):
    peer, kind, flash = setting
    return f"{peer.name}, {kind}, flash attention {'on' if flash else 'off'}"
