"""Has the installed tprank write its folder of `stored`: `python -m tests.release.record [FOLDER]`.

`keys.json` is a key file, and `endpoint.json` the endpoint file of a server that used it; they guard nothing. For each
batch job, `whole.jsonl` is the output of an undisturbed run. `half.jsonl`, with its manifest, is what a kill leaves of
that: its first lines, and in a job whose name ends in `torn`, half of the next. A job whose name ends in `table` also
has that run's `whole.parquet`. A job's model is the decoder, unless its `model.txt` names another of `conftest.py`.
The jobs under `misread` are those whose rows the release got wrong, and `refusal.json` says how a resume ends.
A job with a `question.json` resumes only with the arguments that are its `answer`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tprank

from .checkpoints import DECODER, as_download, write_decoder, write_encoder, write_vision_model
from .harness import STORED, environment, read_json


def model_of(job):
    """The name of the fixture that serves a job's model."""
    return (job / "model.txt").read_text().strip() if (job / "model.txt").exists() else "decoder"


def record_job(job):
    whole, half = job / "whole.jsonl", job / "half.jsonl"
    command = ["tprank", "batch", *job.glob("input.*"), whole, *read_json(job / "arguments.json")]
    if job.name.endswith("table"):
        command += ["--table", job / "whole.parquet"]
    assert subprocess.run([*command, "--model", f"tprank-tests/{model_of(job)}", "-n", "1"]).returncode in (0, 3)
    lines = whole.read_bytes().splitlines(keepends=True)
    *kept, following = lines[: (len(lines) + 1) // 2 + 1]
    half.write_bytes(b"".join(kept) + (following[: len(following) // 2] if job.name.endswith("torn") else b""))
    Path(f"{whole}.tprank").rename(f"{half}.tprank")


def main(folder=tprank.__version__):
    release = STORED / folder
    if (release / "keys.json").exists():
        raise SystemExit(f"{release} is recorded already, and stays as that release wrote it")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(environment(Path(scratch)))
        hub = Path(scratch, "hub")
        write_decoder(hub)
        as_download(hub, "tprank-tests/encoder", write_encoder)
        as_download(hub, "tprank-tests/vision_model", write_vision_model)
        with tprank.serve(DECODER, name="stored", key_file=release / "keys.json", http="127.0.0.1:0") as server:
            shutil.copyfile(server.endpoint_file, release / "endpoint.json")
        for arguments in sorted(release.glob("*/*/arguments.json")):
            record_job(arguments.parent)


if __name__ == "__main__":
    main(*sys.argv[1:])
