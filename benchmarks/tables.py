"""Batch jobs on tables: a million rows and their resume, and labels beside one token.

python -m benchmarks.tables [--only scale|labels] [--rows N] [--prompts N] [--rounds N]
"""

import argparse
import os
import re
import select
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import tprank
from benchmarks.report import MODEL, Report, alternate, per_second
from benchmarks.sentences import sentences
from tests.models.encoders import make_encoder
from tests.support import TPRANK
from tests.tiny import make_checkpoint

LEFT = 0.001  # the share of rows that the resumed job has to answer


def batch(server, *arguments):
    """Run the command. Returns its seconds, and the most MB that it had resident."""
    command = [*TPRANK, "batch", *map(str, arguments), "--connect", str(server.endpoint_file)]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command) as process:
        ending = os.pidfd_open(process.pid)
        while process.poll() is None:  # not getrusage, whose peak would begin at this process's own
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = int(found[1]) * 1024 / 1e6
            select.select([ending], [], [], 0.05)
        os.close(ending)
    assert process.returncode == 0
    return time.perf_counter() - start, peak


def write_reviews(path, rows):
    """One row group, as pandas writes a million rows. The prompt is short; `body` only travels to the table."""
    bodies = sentences(1000, 3, 80)
    columns = {
        "review_id": range(rows),
        "title": [f"no {number}" for number in range(rows)],
        "body": [f"{bodies[number % 1000]} {number}" for number in range(rows)],
    }
    pq.write_table(pa.table(columns), path)


def cut(output, kept_lines):
    with output.open("rb") as file:
        size = sum(len(line) for _, line in zip(range(kept_lines), file, strict=False))
    os.truncate(output, size)


def scale(report, folder, arguments):
    job = ["--id-column", "review_id", "--template", "{title}?", "--table", folder / "table.parquet"]
    if arguments.classifier:
        model = make_encoder(folder / "tiny")
    else:
        model, job = make_checkpoint(folder / "tiny", "llama"), [*job, "--raw", "--labels", "a,b"]
    with tprank.serve(model, ranks=1, threads=1, quiet=True) as server:
        measured = []
        for rows in (arguments.rows // 50, arguments.rows):
            write_reviews(folder / "in.parquet", rows)
            run = partial(batch, server, folder / "in.parquet", output := folder / f"{rows}.jsonl", *job)
            measured.append(run())
        undisturbed = (folder / "table.parquet").read_bytes()
        cut(output, round(rows * (1 - LEFT)))
        resume_seconds, resume_peak = run()
    assert (folder / "table.parquet").read_bytes() == undisturbed
    (_, small_peak), (seconds, peak) = measured
    detail = f"{small_peak:.0f} MB for {rows // 50:,} rows; {resume_peak:.0f} MB when resuming"
    report.add(f"MB resident, labelling {rows:,} rows with --table", max(peak, resume_peak), "<", 400, detail)
    detail = f"{resume_seconds:.0f} and {seconds:.0f} s"
    report.add(
        f"resuming with {LEFT:.1%} left and writing the table, over the run", resume_seconds / seconds, "<", 0.1, detail
    )


def labels(report, folder, arguments):
    prose, numbers, answers = sentences(arguments.prompts, 20, 80), count(), list("ABCD")
    with tprank.serve(arguments.model, ranks=2, threads=1, quiet=True) as server, server.client() as client:

        def seconds(ask):  # each prompt begins with a new number, so that only the chat's preamble is cached
            question = "Is this about A) syntax, B) types, C) errors or D) none of them?"
            chats = [[{"role": "user", "content": f"{next(numbers)}. {text}\n{question}"}] for text in prose]
            return 1 / per_second(1, ask, chats)

        runs = {
            "labels": partial(seconds, partial(client.choose, labels=answers)),
            "one token": partial(seconds, partial(client.chat, max_tokens=1)),
        }
        got = alternate(runs, arguments.rounds)
        stats = client.stats()
    length = stats["tokens_prompt"] / stats["requests_done"]
    name = f"four one-token labels over generating one token, for {len(prose)} prompts of {length:.0f} tokens"
    report.add_ratio(name, got["labels"], got["one token"], "<=", 1.1, "s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (scale, labels)}
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of scale")
    parser.add_argument("--classifier", action="store_true", help="of scale: a quicker model than a decoder")
    parser.add_argument("--prompts", type=int, default=32, help="of labels")
    parser.add_argument("--model", default=MODEL, help="of labels")
    parser.add_argument("--rounds", type=int, default=5)
    given, report = parser.parse_args(), Report()
    with tempfile.TemporaryDirectory() as scratch:
        for name in [given.only] if given.only else parts:
            print(f"  {name}", file=sys.stderr)
            parts[name](report, Path(scratch), given)
    report.exit()
