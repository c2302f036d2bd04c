"""--task transcribe, and the job from recordings to a workbook with names and topics."""

import json
import os
import subprocess
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import tprank
from tests.batch_job.files import lines, records, write_csv, write_parquet
from tests.batch_job.test_sheet import cells_of
from tests.models.encoders import make_nli, make_tagger
from tests.speech import STORY, speak, write
from tests.support import TPRANK, wait_until
from tprank.batch_job import sheet
from tprank.batch_job.result_columns import passages

MORNING, EVENING = "Good morning, and thank you for coming.", "We went home in the evening."


@pytest.fixture
def transcribe(command, whisper_server):
    return lambda *arguments: command(*arguments, "--connect", whisper_server.endpoint_file)


@pytest.fixture(scope="module")
def whisper(whisper_server):
    with whisper_server.client() as client:
        yield client


def record(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return write(Path(path), *speak(text))


def results(line):
    return {name: line[name] for name in ("text", "language", "segments", "duration")}


def test_a_folder_is_transcribed_and_a_damaged_file_gets_one_line(transcribe, whisper):
    record("in/day 10.mp3", MORNING), record("in/day 2/é.flac", EVENING)
    Path("in/day 3.wav").write_bytes(record("whole.wav", MORNING).read_bytes()[:9000])
    write(Path("in/quiet.wav"), np.zeros(16000, np.float32), 16000)
    Path("in/._day 10.mp3").write_text("macOS's own"), Path("in/notes.txt").write_text("notes")
    os.mkfifo("in/tube.wav")
    run = transcribe("in", "out", "--table", "in/t.xlsx")
    evening, cut, morning, quiet, tube = records("out")
    assert (run.status, "left out; there is 'notes.txt'" in run.log) == (3, True)
    assert [evening["id"], cut["id"], morning["id"]] == ["day 2/é.flac", "day 3.wav", "day 10.mp3"]
    for line in (evening, morning):
        assert results(line) == asdict(whisper.transcribe(Path("in", line["id"])))
    assert (cut["error"]["field"], "cut short" in cut["error"]["message"]) == ("audio", True)
    assert (quiet["text"], quiet["segments"], "not a regular file" in tube["error"]["message"]) == ("", [], True)
    assert cells_of("in/t.xlsx")[:2] == [
        ["file", "text", "language", "error"],
        [evening["id"], evening["text"], "en", ""],
    ]


def test_a_linked_subfolder_and_a_name_in_a_code_page_are_named(transcribe):
    Path("in").mkdir(), Path("elsewhere").mkdir(), Path("in/wave 2").symlink_to("../elsewhere")
    Path(os.fsdecode(b"in/caf\xe9.wav")).touch()
    run = transcribe("in", "out")
    assert (run.status, "are left out; there is 'wave 2'" in run.log) == (3, True)
    assert records("out")[0]["error"]["message"] == r"the file's name isn't in UTF-8; rename 'caf\udce9.wav'"
    write_parquet("in/a.parquet", {"audio": ["absent.wav"]})
    assert "are left out; there is 'wave 2'" in transcribe("in", "parquet", "--audio-column", "audio").log


def test_a_column_of_paths_or_contents_takes_the_options(transcribe, whisper):
    path = record("data/e\u0301.wav", MORNING)
    options = ("--language", "en", "--prompt", "Names.", "--num-beams", 2, "--parallel")
    expected = asdict(whisper.transcribe(path, "en", prompt="Names.", num_beams=2, parallel=True))
    write_csv(
        "data/in.csv",
        [["id", "File Name", "language"], ["x", ' "\xe9.wav"', "data"], ["y", "", ""], ["z", "b.wav", ""]],
    )
    assert transcribe("data/in.csv", "csv", "--audio-column", "file_name", *options).status == 3
    found, empty, absent = records("csv")
    assert (found["id"], results(found)) == ("x", expected)
    assert (empty["error"]["message"], "No such file" in absent["error"]["message"]) == ("the cell is empty", True)
    write_parquet("in.parquet", {"audio": [{"bytes": path.read_bytes(), "path": "gone.wav"}]})
    assert transcribe("in.parquet", "parquet", "--task", "transcribe", *options).status == 0
    assert results(records("parquet")[0]) == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["in", "--language", "xx"], "--language"),
        (["in", "--max-tokens", 5], "doesn't go with the task transcribe"),
        (["in", "--template", "{file}"], "doesn't go with recordings"),
        (["in", "--passage-seconds", 5], "goes with --table"),
        (["in/a.wav"], "is a recording; give the folder"),
        (["in.txt"], "transcribes; give a folder of recordings"),
        (["in.txt", "--prompt", "a"], "goes with --task transcribe"),
    ],
)
def test_bad_usage_writes_nothing(transcribe, arguments, cause):
    record("in/a.wav", MORNING), Path("in.txt").write_text("in/a.wav\n")
    run = transcribe(arguments[0], "out", *arguments[1:])
    assert (run.status, cause in run.log, Path("out").exists()) == (2, True, False), run.log


def test_a_killed_job_goes_on_inside_its_recording(transcribe, whisper, whisper_server):
    samples, rate = speak(STORY)
    Path("in").mkdir(mode=0o700)
    windows = list(whisper.transcribe_windows(write(Path("in/long.wav"), np.tile(samples, 2), rate)))
    with subprocess.Popen([*TPRANK, "batch", "in", "out", "--connect", whisper_server.endpoint_file]) as process:
        (saved,) = wait_until(lambda: [one for one in Path("out.tprank-windows").glob("*") if one.stat().st_size])
        process.kill()
    kept = len(lines(saved))
    assert (lines("out"), saved.stat().st_mode & 0o077) == ([], 0)
    with saved.open("ab") as file:
        file.write(b'{"text": "torn')
    wait_until(lambda: not whisper.stats()["running"])
    before = whisper.stats()["requests_done"]
    assert transcribe("in", "out").status == 0
    assert whisper.stats()["requests_done"] - before == len(windows) - kept
    assert results(records("out")[0]) == asdict(tprank.Transcript.join(windows))
    assert not saved.parent.exists()


def test_changed_added_and_removed_recordings_are_noticed_and_only_they_are_redone(transcribe, whisper):
    record("in/b.wav", MORNING), record("in/c.wav", MORNING), Path("in/a-bad.wav").write_text("no audio")
    assert transcribe("in", "out").status == 3
    record("in/c.wav", EVENING)
    run = transcribe("in", "out")
    assert (run.status, "other recordings (those of row 3 have changed)" in run.log) == (1, True)
    Path("in/a-bad.wav").unlink(), record("in/a1.wav", EVENING), record("in/a2.wav", EVENING)
    assert "pass --retry-errors" in transcribe("in", "out").log
    before = whisper.stats()["requests_done"]
    assert transcribe("in", "out", "--retry-errors", "--table", "out.csv").status == 0
    assert whisper.stats()["requests_done"] - before == 3
    assert transcribe("in", "fresh", "--table", "fresh.csv").status == 0
    assert (lines("out"), lines("out.csv")) == (lines("fresh"), lines("fresh.csv"))
    Path("in/b.wav").unlink()
    assert (transcribe("in", "out", "--retry-errors").status, lines("out")) == (1, lines("fresh"))


def test_a_passage_ends_with_a_sentence_or_at_twice_its_length():
    texts = [" a.", " b", ' c?"', " d", " e", " f", " g", " h"]
    line = {"language": "en", "segments": [{"start": 5 * n, "end": 5 * n + 5, "text": t} for n, t in enumerate(texts)]}
    found = [(one["start"], one["end"], one["text"], one["language"]) for one in passages(line, 10)]
    assert found == [(0, 15, 'a. b c?"', "en"), (15, 35, "d e f g", "en"), (35, 40, "h", "en")]
    assert [one["text"] for one in passages(line, 0)] == [text.strip() for text in texts]
    assert passages({"error": "x"}, 10) == [{"error": "x"}]


def test_from_recordings_to_a_workbook_with_names_and_topics(transcribe, command, monkeypatch, tmp_path):
    record("in/story.wav", STORY), record("in/z.wav", MORNING)
    write(Path("in/zz quiet.wav"), np.zeros(16000, np.float32), 16000), Path("in/zzz.wav").write_text("no audio")
    with monkeypatch.context() as patch:
        patch.setattr(sheet, "CELL_CHARACTERS", 400)
        run = transcribe("in", "heard", "--table", "whole.xlsx")
        assert (run.status, "run the same command with --passage-seconds 60" in run.log) == (1, True)
        assert transcribe("in", "heard", "--table", "passages.xlsx", "--passage-seconds", 5).status == 3
    assert transcribe("in", "heard", "--table", "passages.parquet", "--passage-seconds", 5).status == 3
    table = pq.read_table("passages.parquet").to_pydict()
    *texts, silent, damaged = table["text"]
    assert (silent, damaged) == ("", None)
    assert len(texts) > 4
    assert " ".join(texts) == " ".join(line["text"] for line in records("heard")[:2])
    assert [line[:4] for line in cells_of("passages.xlsx")[1:]] == [
        ["" if cell is None else cell for cell in row[:4]] for row in zip(*table.values(), strict=True)
    ]

    with tprank.serve(make_tagger(tmp_path / "tagger"), ranks=1, quiet=True) as server, server.client() as client:
        job = ("--template", "{text}", "--connect", server.endpoint_file)
        assert command("passages.parquet", "names", *job, "--table", "named.parquet").status == 0
        assert command("heard", "of-lines", *job, "--task", "entities").status == 0
        entities = [list(map(asdict, found)) for found in client.entities([*texts, "", ""])]
    assert [line["entities"] for line in records("names")] == entities
    assert sorted(line["id"] for line in records("of-lines")) == ["story.wav", "z.wav", "zz quiet.wav", "zzz.wav"]

    with tprank.serve(make_nli(tmp_path / "nli", "bart"), ranks=1, quiet=True) as server, server.client() as client:
        job = ("--template", "{text}", "--connect", server.endpoint_file, "--labels", "work,home", "--truncate")
        run = command("named.parquet", "topics", *job, "--hypothesis", "It is about it.")
        assert (run.status, "--hypothesis" in run.log) == (2, True)
        run = command("named.parquet", "topics", *job, "--hypothesis", "On {}.", "--multi-label", "--table", "all.xlsx")
        scores = client.choose(texts, ["work", "home"], hypothesis="On {}.", multi_label=True, truncate=True)
    assert run.status == 0
    book = {name: cells for name, *cells in zip(*cells_of("all.xlsx"), strict=True)}
    assert (book["file"], book["text"]) == (table["file"], [*texts, "", ""])
    assert list(map(json.loads, book["entities"])) == entities
    assert (book["score_home"], book["label"][-2:]) == ([*(one["home"] for one in scores), "", ""], ["", ""])
    errors = {name: cells for name, cells in book.items() if "error" in name}
    assert errors == {"error": [""] * (len(texts) + 1) + [table["error"][-1]]}
    first = entities[0][0]
    assert book[f"entities_{first['label']}"][0].startswith(first["text"])
