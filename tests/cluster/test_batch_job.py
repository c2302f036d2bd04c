"""launch/batch.sbatch under a real Slurm."""

import json
import re
import shlex

import pyarrow.parquet as pq
import pytest

from tests.batch_job.files import write_parquet
from tests.batch_job.test_sheet import cells_of
from tests.cluster.jobs import Job
from tests.rotation import WHOLE_PRODUCT
from tests.speech import speak, write
from tests.support import ROOT, cli, wait_until

ROWS = 200
PARAMETERS = ["--max-tokens", 100, "--ignore-eos", "--temperature", 0.9, "--logprobs", 0]
A_FEW_AT_A_TIME = ["--max-requests", 6, "--threads", 1]


def lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def answers(path):
    rows = sorted(map(json.loads, path.read_text().splitlines()), key=lambda row: row["row"])
    return [{name: value for name, value in row.items() if name != "cached_tokens"} for row in rows]


def write_requests(path, count):
    path.write_text("".join(json.dumps({"id": f"q{row}", "prompt": f"story {row}"}) + "\n" for row in range(count)))
    return path


def test_a_table_that_is_warned_and_then_requeued_half_way_is_that_of_an_undisturbed_run(
    slurm, tmp_path, tiny_model, tiny_server
):
    reviews, output, table = (tmp_path / name for name in ("re views.parquet", "out put.jsonl", "la belled.parquet"))
    titles, bodies = [f"No. {row}" for row in range(ROWS)], [f"{row:4}" * 200 for row in range(ROWS)]
    write_parquet(reviews, {"review_id": range(1000, 1000 + ROWS), "title": titles, "body": bodies})
    task = ["--id-column", "review_id", "--labels", "positive,negative"]
    task += ["--template", "Is this review positive or negative? {title}: {body}"]
    undisturbed = [tmp_path / "undisturbed", "--table", tmp_path / "undisturbed.parquet"]
    cli("batch", reviews, *undisturbed, "--connect", tiny_server.endpoint_file, *task, check=True)

    def await_requeue(count):
        job.wait(lambda: (slurm.job(job.id)["Restarts"], slurm.job(job.id)["JobState"]) == (str(count), "PENDING"))
        assert (lines(output) < ROWS, table.exists()) == (True, False), job.log

    options = [*task, "--table", table, *A_FEW_AT_A_TIME, "--max-batch-tokens", 64]  # many steps, to be stopped between
    job = Job(slurm, tmp_path, ["--nodes=2"], "batch.sbatch", tiny_model, reviews, output, *options)
    job.wait(lambda: lines(output) >= ROWS // 8)
    slurm("scancel", "--batch", "--signal=USR1", job.id)  # the time limit's warning: it drains, and requeues itself
    await_requeue(1)
    assert "so the job is requeued" in job.log

    half = max(ROWS // 2, lines(output) + 1)
    job.wait(lambda: lines(output) >= half)
    slurm("scontrol", "requeue", job.id)  # preemption: Slurm ends every process, ranks included
    await_requeue(2)
    with output.open("a") as file:
        file.write('{"id": 1199, "row": 200, "la')  # as if a node had lost its power

    assert wait_until(job.ended, 120) == ("COMPLETED", "0:0"), job.log
    assert len(answers(output)) == ROWS
    assert answers(output) == answers(tmp_path / "undisturbed")
    assert pq.read_table(table) == pq.read_table(tmp_path / "undisturbed.parquet")
    assert pq.read_table(table)["label"].to_pylist() == [answer["label"] for answer in answers(output)]


def test_a_cancelled_task_of_an_array_stays_cancelled(slurm, tmp_path, tiny_model):
    requests, output = write_requests(tmp_path / "in.jsonl", 10 * ROWS), tmp_path / "out-1.jsonl"
    arguments = [tiny_model, requests, tmp_path / "out-%a.jsonl", "--shard", "%a/2", *PARAMETERS, *A_FEW_AT_A_TIME]
    job = Job(slurm, tmp_path, ["--array=1"], "batch.sbatch", *arguments)
    job.wait(lambda: lines(output) >= 4)
    slurm("scancel", job.id)
    assert wait_until(job.ended, 60)[0] == "CANCELLED"
    assert slurm.job(job.id)["Restarts"] == "0"
    assert {int(row["id"][1:]) % 2 for row in answers(output)} == {1}
    assert not [row for row in answers(output) if "error" in row]


@pytest.mark.skipif(not WHOLE_PRODUCT, reason="it takes long, and runs with --all")
def test_the_guides_three_jobs_make_a_workbook_of_recordings(slurm, tmp_path):
    (tmp_path / "interviews").mkdir()
    said = {"1.mp3": "I work for Peter Smith in London.", "2.m4a": "My mother and father love their children."}
    for name, text in said.items():
        write(tmp_path / "interviews" / name, *speak(text))
    guide = (ROOT / "docs/guide/cluster.md").read_text().replace("\\\n", "")
    commands = [shlex.split(line) for line in re.findall(r"^sbatch (-J interviews .*)", guide, re.MULTILINE)]
    jobs = []
    for words in commands:
        script = words.index("launch/batch.sbatch")
        jobs.append(Job(slurm, tmp_path, words[:script], "batch.sbatch", *words[script + 1 :], "--threads", 1))
    for job in jobs:
        assert wait_until(job.ended, 240) == ("COMPLETED", "0:0"), job.log
    book = {name: cells for name, *cells in zip(*cells_of(tmp_path / "interviews.xlsx"), strict=True)}
    assert (book["file"], book["start"], "mother" in book["text"][1]) == (list(said), [0, 0], True)
    assert (book["entities_PER"], book["entities_LOC"]) == (["Peter Smith", ""], ["London", ""])
    assert book["label"] == ["work", "family"]
