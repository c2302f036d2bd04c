"""The engines that `benchmarks.peers` compares, each in one of its settings. Every figure is in tokens a second."""

import json
import os
import subprocess
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from tprank.client import measure

VOCABULARY = 30_000  # prompts are random ids, which every model here has
NO_REPORTS = {"CI": "true", "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def random_prompts(count, length):
    return [measure.random_prompt(VOCABULARY, length) for _ in range(count)]


class Tprank:
    """Through its client, with a connection for each stream."""

    name = "tprank"

    def __init__(self, server):
        self._server, self._clients = server, [server.client()]

    def decode(self, new):
        return measure.decode_speed(self._clients[0], *random_prompts(1, 1), new)

    def prefill(self, length):
        return measure.prefill_speed(self._clients[0], *random_prompts(1, length))

    def job(self, streams, length, new):
        self._clients += [self._server.client() for _ in range(streams - len(self._clients))]
        return measure.job_speed(self._clients[:streams], random_prompts(streams, length), new)

    def decode_after(self, length, new):
        return measure.decode_speed(self._clients[0], *random_prompts(1, length), new)

    def embed(self, texts):
        start = time.perf_counter()
        self._clients[0].embed(texts, truncate=True)
        return len(texts) / (time.perf_counter() - start)


@dataclass(frozen=True)
class LlamaCpp:
    """llama.cpp, or its fork with run-time repacking, in their own benchmarks."""

    folder: Path  # with build/bin/llama-{bench,batched-bench}
    model: Path
    flash_attention: bool
    is_fork: bool

    @property
    def name(self):
        return f"{'ik_' * self.is_fork}llama.cpp {self.model.stem.rpartition('-')[2]}"

    def decode(self, new):
        return self._bench("-p", 0, "-n", new)

    def prefill(self, length):
        return self._bench("-p", length, "-n", 0)

    def job(self, streams, length, new):
        return self._batched(streams, length, new)["S t/s"]

    def decode_after(self, length, new):
        return self._batched(1, length, new)["S_TG t/s"]

    def _bench(self, *arguments):
        output = self._run("llama-bench", *arguments, "-r", 1, "-o", "json", *["-rtr", 1] * self.is_fork).stdout
        return json.loads(output[output.index("[") :])[0]["avg_ts"]

    def _batched(self, streams, length, new):
        """The one row of the tool's table."""
        sizes = ["-c", streams * (length + new), "-npp", length, "-ntg", new, "-npl", streams, "-tb", 2]
        run = self._run("llama-batched-bench", *sizes, *["-rtr"] * self.is_fork)
        rows = [line.strip("|").split("|") for line in (run.stdout or run.stderr).splitlines() if line.startswith("|")]
        return {name.strip(): float(value) for name, value in zip(rows[0], rows[-1], strict=True)}

    def _run(self, tool, *arguments):
        common = ["-m", self.model, "-t", 2, "-fa", int(self.flash_attention)]
        command = [self.folder / "build/bin" / tool, *common, *arguments]
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)


class Resident(AbstractContextManager):
    """A function of engines.py, run by the Python of the environment `venv`. Its log goes beside that."""

    def __init__(self, name, venv, function, preload="", **options):
        self.name, self._log = name, venv.with_suffix(".log")
        command = [venv / "bin/python", "-P", Path(__file__).with_name("engines.py"), function, json.dumps(options)]
        environment = os.environ | NO_REPORTS | {"LD_PRELOAD": preload, "PYTHONPATH": ""}
        with self._log.open("a") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._process = subprocess.Popen(command, env=environment, text=True, **pipes)

    def __exit__(self, *_):
        self._process.communicate()

    def steps(self, *arguments):
        """When each step of the work ended, in seconds from its start."""
        print(json.dumps(arguments), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{self.name} has ended; see {self._log}")
        return json.loads(line)

    def decode(self, new):
        return self.decode_after(1, new)

    def prefill(self, length):
        return length / self.steps(random_prompts(1, length), 1)[-1]

    def job(self, streams, length, new):
        return streams * (length + new) / self.steps(random_prompts(streams, length), new)[-1]

    def decode_after(self, length, new):
        ends = self.steps(random_prompts(1, length), new + 1)
        return new / (ends[-1] - ends[-1 - new])


@dataclass(frozen=True)
class Encoder:
    """An encoder that is loaded, with one size of batch. Its figure is in texts a second."""

    engine: Resident
    batch_size: int

    @property
    def name(self):
        return self.engine.name

    def embed(self, texts):
        return len(texts) / self.engine.steps(texts, self.batch_size)[-1]
