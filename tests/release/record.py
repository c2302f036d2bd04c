"""Has the installed tprank write its folder of `stored`: `python -m tests.release.record`.

`keys.json` is a key file, and `endpoint.json` the endpoint file of a server that used it; they guard nothing. For each
batch job, `whole.jsonl` is the output of an undisturbed run. `half.jsonl`, with its manifest, is what a kill leaves of
that: its first lines, and in a job whose name ends in `torn`, half of the next.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import tprank

from .checkpoints import DECODER, write_decoder
from .harness import STORED, environment, read_json


def record_job(job):
    whole, half = job / "whole.jsonl", job / "half.jsonl"
    command = ["tprank", "batch", *job.glob("input.*"), whole, *read_json(job / "arguments.json")]
    assert subprocess.run([*command, "--model", DECODER, "-n", "1"]).returncode in (0, 3)
    lines = whole.read_bytes().splitlines(keepends=True)
    *kept, following = lines[: (len(lines) + 1) // 2 + 1]
    half.write_bytes(b"".join(kept) + (following[: len(following) // 2] if job.name.endswith("torn") else b""))
    Path(f"{whole}.tprank").rename(f"{half}.tprank")


def main():
    release = STORED / tprank.__version__
    if (release / "keys.json").exists():
        raise SystemExit(f"{release} is recorded already, and stays as that release wrote it")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(environment(Path(scratch)))
        write_decoder(Path(scratch, "hub"))
        with tprank.serve(DECODER, name="stored", key_file=release / "keys.json", http="127.0.0.1:0") as server:
            shutil.copyfile(server.endpoint_file, release / "endpoint.json")
        for job in sorted(release.glob("batch/*")):
            record_job(job)


if __name__ == "__main__":
    main()
