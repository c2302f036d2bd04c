"""llama.cpp and ik_llama.cpp as peers, each from a folder with build/bin/llama-{bench,batched-bench}."""

import json
import subprocess
import sys
from functools import partial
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

    def decode(self, kind, flash, tokens, context=0):
        return self._bench(kind, flash, "-p", 0, "-n", tokens, "-d", context)

    def prefill(self, kind, flash, tokens):
        return self._bench(kind, flash, "-p", tokens, "-n", 0)

    def job(self, kind, flash, clients, prompt, new):
        return self._batched(kind, flash, clients, prompt, new)["S t/s"]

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

    def decode(self, kind, flash, tokens, context=0):
        if context:
            return self._batched(kind, flash, 1, context, tokens)["S_TG t/s"]
        return self._bench(kind, flash, "-p", 0, "-n", tokens)


def at_its_best(peers, work, kinds):
    """`work(peer, kind, flash)` bound to the fastest peer, file and flash-attention setting, and their name."""
    speeds = {(peer, kind, flash): work(peer, kind, flash) for peer in peers for kind in kinds for flash in (1, 0)}
    second, first = sorted(speeds, key=speeds.get)[-2:]
    if speeds[second] > 0.85 * speeds[first]:  # noise could have swapped them
        for setting in (second, first):
            speeds[setting] = (speeds[setting] + work(*setting)) / 2
    print("  " + ", ".join(f"{p.name} {k} fa {f} {v:.1f}" for (p, k, f), v in speeds.items()), file=sys.stderr)
    peer, kind, flash = max(speeds, key=speeds.get)
    return partial(work, peer, kind, flash), f"{peer.name}, {kind}, flash attention {'on' if flash else 'off'}"
