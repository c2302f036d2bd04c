"""However a run ends, running it again gives the output of an undisturbed one. Nobody else's file is touched."""

import json
import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.batch_job.files import count_lines, lines, prompts, records, write_csv, write_rows
from tests.batch_job.mock_server import MockServer
from tests.support import TPRANK, background, is_idle, wait_until
from tests.tiny import make_checkpoint

SAMPLED = ("--max-tokens", 6, "--temperature", 1)


@pytest.fixture
def process(tiny_server):
    return lambda *arguments: [*TPRANK, "batch", *map(str, arguments), "--connect", str(tiny_server.endpoint_file)]


def test_a_job_that_is_killed_and_signalled_ends_as_an_undisturbed_one(batch, process, client):
    shared = "a start that fills whole blocks of the prefix cache. " * 2
    rows = [{"prompt": f"{shared}{number}", "max_tokens": 2 + number % 23} for number in range(1600)]
    write_rows("in.jsonl", [row if number % 50 else b"bad" for number, row in enumerate(rows)])
    arguments = ("in.jsonl", "out", "--temperature", 1, "--ignore-eos")
    for number, status, flags in [
        (signal.SIGKILL, -signal.SIGKILL, []),
        (signal.SIGTERM, 75, []),
        (signal.SIGKILL, -signal.SIGKILL, ["--retry-errors"]),
        (signal.SIGUSR1, 75, []),
    ]:
        enough = count_lines("out") + 20
        with background(process(*arguments, *flags), "log") as running:
            wait_until(lambda: count_lines("out") > enough)  # noqa: B023
            running.send_signal(number)
            assert running.wait() == status, Path("log").read_text()
    assert "left, which the same command will answer" in Path("log").read_text()
    assert batch(*arguments).status == 3
    assert batch("in.jsonl", "undisturbed", *arguments[2:]).status == 3
    assert [record["row"] for record in records("out")] == list(range(1, 1601))
    assert lines("out") == lines("undisturbed")
    wait_until(lambda: is_idle(client))


def test_a_second_run_is_refused_and_a_second_ctrl_c_stops_at_once(command):
    Path("in.txt").write_text("quick\nhang\n")
    with MockServer() as server:
        arguments = ("in.txt", "out", "--connect", server.address)
        with background([*TPRANK, "batch", *arguments], "log") as running:
            wait_until(lambda: count_lines("out"))
            second = command(*arguments)
            running.send_signal(signal.SIGINT)
            wait_until(lambda: "stopping" in Path("log").read_text())
            running.send_signal(signal.SIGINT)
            assert running.wait() == 75
    assert (second.status, "another run is writing out" in second.log) == (1, True)
    assert [record["text"] for record in records("out")] == ["QUICK"]
    assert "Traceback" not in Path("log").read_text()


def test_an_output_cut_at_any_point_is_completed(batch):
    write_rows("in.jsonl", [{"id": "é", "prompt": "a"}, b"bad", {"prompt": "c"}])
    batch("in.jsonl", "out", *SAMPLED)
    whole = Path("out").read_bytes()
    first = whole.index(b"\n")
    torn = [whole[:cut] for cut in (0, 1, 7, first - 1, first, first + 1, first + 4, whole.index("é".encode()) + 1, -1)]
    for content in [*torn, whole[: first + 9] + b"\0" * 99]:
        Path("out").write_bytes(content)
        assert batch("in.jsonl", "out", *SAMPLED).status == 3
        assert lines("out") == sorted(whole.splitlines(keepends=True))


def test_a_full_disk_is_an_error_and_loses_nothing(batch, process):
    write_rows("in.jsonl", prompts(20))
    limited = ["sh", "-c", 'ulimit -f 6 && PYTHONDONTWRITEBYTECODE=1 exec "$@"', "sh"]
    run = subprocess.run([*limited, *process("in.jsonl", "out", *SAMPLED)], capture_output=True, text=True)
    assert (run.returncode, run.stderr.splitlines()[-1]) == (1, "tprank: error: can't write out: File too large")
    assert batch("in.jsonl", "out", *SAMPLED).status == 0
    batch("in.jsonl", "undisturbed", *SAMPLED)
    assert lines("out") == lines("undisturbed")


def test_failed_rows_are_redone_only_on_request_and_may_be_corrected(batch, client):
    good = prompts(4)
    write_rows("in.jsonl", [good[0], good[1] | {"top_p": 7}, b"{", good[3]])
    assert batch("in.jsonl", "out", *SAMPLED).status == 3
    before = lines("out")
    Path("out").chmod(0o600)
    Path(".out.tprank-draft").write_text("left by a killed run")
    assert "this run did" not in batch("in.jsonl", "out", *SAMPLED).log
    assert "this run did 2 rows" in batch("in.jsonl", "out", *SAMPLED, "--retry-errors").log
    assert lines("out") == before

    write_rows("in.jsonl", good)
    assert "pass --retry-errors" in batch("in.jsonl", "out", *SAMPLED).log
    run = batch("in.jsonl", "out", *SAMPLED, "--retry-errors")
    assert (run.status, "this run did 2 rows" in run.log) == (0, True)
    assert Path("out").stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out", "out.tprank"]
    batch("in.jsonl", "undisturbed", *SAMPLED)
    assert lines("out") == lines("undisturbed")


def test_a_job_whose_rows_all_failed_can_start_over_with_other_parameters(batch):
    write_rows("in.jsonl", prompts(2))
    assert batch("in.jsonl", "out", "--max-tokens", 99999).status == 3
    assert "pass --retry-errors to start over" in batch("in.jsonl", "out", *SAMPLED).log
    assert batch("in.jsonl", "out", *SAMPLED, "--retry-errors").status == 0
    batch("in.jsonl", "undisturbed", *SAMPLED)
    assert lines("out") == lines("undisturbed")


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (prompts(3, stop="x"), (), "other input"),
        (prompts(3, stop="x"), ("--retry-errors",), "other input"),
        (prompts(2), ("--retry-errors",), "other input"),
        (prompts(3)[::-1], ("--retry-errors",), "other input"),
        (prompts(4), (), "other input"),
        (prompts(3), ("--max-tokens", 7), "other parameters (max_tokens was 6 and is now 7)"),
        (prompts(3), ("--seed", 1, "--retry-errors"), "other parameters (seed was 0 and is now 1)"),
    ],
)
def test_the_output_of_another_job_is_refused(batch, rows, flags, message):
    write_rows("in.jsonl", prompts(3))
    batch("in.jsonl", "out", *SAMPLED)
    before = Path("out").read_bytes(), Path("out.tprank").read_bytes()
    write_rows("in.jsonl", rows)
    run = batch("in.jsonl", "out", *SAMPLED, *flags)
    assert (run.status, message in run.log) == (1, True), run.log
    assert (Path("out").read_bytes(), Path("out.tprank").read_bytes()) == before
    Path("out.tprank").unlink()
    assert message.partition(" (")[0] in batch("in.jsonl", "out", *SAMPLED, *flags).log


@pytest.mark.parametrize("change", [{"fingerprint": "f" * 16}, {"kv_dtype": "float16"}, {"defaults": {"top_k": 5}}])
def test_other_weights_are_refused_and_other_kernels_warned_of(command, change):
    Path("in.txt").write_text("one\ntwo\n")
    with MockServer() as server:
        arguments = ("in.txt", "out", "--connect", server.address)
        command(*arguments)
        Path("out").write_bytes(lines("out")[0])
        server.info["kernels"] = "native-avx2"
        run = command(*arguments, "--timeout", 100)
        assert (run.status, "warning: kernels was 'torch' and is now 'native-avx2'" in run.log) == (0, True)
        server.info |= change
        run = command(*arguments)
    assert (run.status, f"other weights ({next(iter(change))} was" in run.log) == (1, True)


def test_a_job_that_began_with_a_float16_cache_goes_on_with_bfloat16_and_warns_once(command):
    Path("in.txt").write_text("one\ntwo\nthree\n")
    with MockServer() as server:
        arguments = ("in.txt", "out", "--connect", server.address)
        server.info["kv_dtype"] = "float16"
        command(*arguments)
        whole, server.info["kv_dtype"] = lines("out"), "bfloat16"
        for warns in (True, False):
            Path("out").write_bytes(whole[0])
            run = command(*arguments)
            assert (run.status, "kv_dtype was 'float16' and is now 'bfloat16'" in run.log) == (0, warns)
            assert len(lines("out")) == 3


@pytest.mark.parametrize(("activations", "warns"), [("bfloat16", True), ("float32", False), ("int8", False)])
def test_a_job_from_before_activations_were_rounded_warns_if_they_now_are(command, activations, warns):
    Path("in.txt").write_text("one\ntwo\n")
    with MockServer() as server:
        command("in.txt", "out", "--connect", server.address)
        Path("out").write_bytes(lines("out")[0])
        manifest = json.loads(Path("out.tprank").read_text())
        del manifest["server"]["activations"]
        Path("out.tprank").write_text(json.dumps(manifest))
        server.info["activations"] = activations
        run = command("in.txt", "out", "--connect", server.address)
    assert (run.status, "activations was 'float32' and is now 'bfloat16'" in run.log) == (0, warns)


@pytest.mark.parametrize("change", [{"path": "native"}, {"version": "9"}, {"version": "9", "activations": "int8"}])
def test_another_release_or_backend_is_warned_of_once(command, change):
    Path("in.txt").write_text("one\ntwo\n")
    with MockServer() as server:
        command("in.txt", "out", "--connect", server.address)
        server.info |= change
        for warnings in (1, 0):
            Path("out").write_bytes(lines("out")[0])
            run = command("in.txt", "out", "--connect", server.address)
            assert (run.status, run.log.count("so answers may differ")) == (0, warnings)


def test_without_a_manifest_the_release_is_unknown_and_that_is_warned_of(mocked):
    Path("in.txt").write_text("one\ntwo\n")
    mocked("in.txt", "out")
    Path("out").write_bytes(lines("out")[0])
    Path("out.tprank").unlink()
    run = mocked("in.txt", "out")
    assert (run.status, "has no manifest" in run.log, "so answers may differ" in run.log) == (0, True, True)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_job_resumes_under_a_release_that_ends_a_turn_at_more_tokens(command, has_manifest):
    Path("in.txt").write_text("one\ntwo\n")
    with MockServer() as server:
        server.info["defaults"] = {"eos_token_ids": [7]}
        command("in.txt", "out", "--connect", server.address)
        whole = lines("out")
        if not has_manifest:
            Path("out.tprank").unlink()
        server.info |= {"version": "9", "defaults": {"eos_token_ids": [3, 7]}}
        for warnings in (1, 0):
            Path("out").write_bytes(whole[0])
            run = command("in.txt", "out", "--connect", server.address)
            assert (run.status, run.log.count("so answers may differ"), lines("out")) == (0, warnings, whole)


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_a_row_whose_image_has_changed_is_refused_and_redone_on_request(mocked, name):
    write_csv("in.csv", [["prompt", "images"], ["one", "a.png"], ["two", "b.png"], ["three", ""]])
    line = {"custom_id": "c", "url": "/v1/completions", "body": {"prompt": "one", "images": ["a.png"]}}
    write_rows("in.jsonl", [line, {"prompt": "two", "images": "b.png"}, {"prompt": "three"}])
    for path in ("a.png", "b.png"):
        Path(path).write_bytes(b"red")
    assert mocked(name, "out").status == 0
    before = lines("out")
    Path("a.png").write_bytes(b"tan")
    run = mocked(name, "out")
    assert (run.status, "those of row 1 have changed" in run.log, lines("out")) == (1, True, before)
    assert "this run did 1 row in" in mocked(name, "out", "--retry-errors").log
    mocked(name, "fresh")
    assert lines("out") == lines("fresh") != before
    Path("b.png").unlink()
    assert mocked(name, "out").status == 0


@pytest.mark.parametrize(
    "content", [b"my thesis\n", b"my thesis", b'{"id": 1, "row": 1, "text": "mine"}\n', b'{"id": 1, "prompt": "a"}']
)
def test_a_file_that_is_not_an_output_is_left_alone(batch, content):
    write_rows("in.jsonl", prompts(1))
    batch("in.jsonl", "out", *SAMPLED)  # even beside a manifest
    Path("out").write_bytes(content)
    run = batch("in.jsonl", "out", *SAMPLED, "--retry-errors")
    assert (run.status, "is not the output of tprank batch" in run.log) == (1, True)
    assert Path("out").read_bytes() == content


def test_an_edited_output_is_refused_with_the_line(batch):
    write_rows("in.jsonl", prompts(2))
    batch("in.jsonl", "other", "--max-tokens", 1)
    batch("in.jsonl", "out", *SAMPLED)
    first = lines("out")[0]
    for added, message in [
        (b"a note\n", "line 2: tprank batch didn't write this"),
        (b"a note", "line 2: tprank batch didn't write this"),
        (first, "line 2: row 1 is answered a second time"),
        (lines("other")[1], "line 2: this line is another job's"),
        (first.replace(b'"tprank": "1.', b'"tprank": "2.'), "upgrade tprank"),
    ]:
        Path("out").write_bytes(first + added)
        run = batch("in.jsonl", "out", *SAMPLED)
        assert (run.status, message in run.log) == (1, True), run.log
        assert Path("out").read_bytes() == first + added


def test_a_file_in_the_manifests_place_is_left_alone(batch):
    write_rows("out.tprank", prompts(1))
    run = batch("out.tprank", "out", *SAMPLED)
    assert (run.status, "not a manifest" in run.log) == (1, True)
    assert json.loads(Path("out.tprank").read_text()) == prompts(1)[0]


def test_a_private_server_is_not_started_for_a_finished_job(command, batch, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    write_rows("in.jsonl", prompts(40))
    arguments = ("in.jsonl", "out", *SAMPLED, "--model", model, "-n", 1)
    assert command(*arguments, "--max-requests", 8).status == 0
    batch("in.jsonl", "shared", *SAMPLED)
    assert lines("out") == lines("shared")
    unstartable = ("--hostfile", "missing")
    assert command(*arguments, *unstartable).status == 0
    assert command(*arguments, *unstartable, "--kv-dtype", "float16").status == 1
    make_checkpoint(model, "llama", seed=1, max_position_embeddings=8192)
    assert command(*arguments, *unstartable).status == 1


@pytest.mark.parametrize(
    ("text", "encoding", "warns"),
    [
        ("body,by\nTrès bon,Ann\nÉté,Bob\n", "cp1252", True),
        ("body,by\none,René\ntwo,Bob\n", "cp1252", False),  # the job uses no cell that could read otherwise
        ("body\n£5\n£6\n", "utf-16-le", False),
        ("body\na\nb\udcff\n", "UTF-8", False),
    ],
)
def test_a_job_resumes_in_its_encoding_and_warns_if_another_gives_other_rows(batch, text, encoding, warns):
    Path("in.csv").write_bytes(text.encode(encoding, "surrogateescape"))
    job = ("in.csv", "out", *SAMPLED, "--template", "{body}")
    begun = batch(*job, "--encoding", encoding)
    whole = lines("out")
    Path("out").write_bytes(whole[0])
    resumed = batch(*job)
    assert (resumed.status, lines("out"), "if cp1252 is wrong" in resumed.log) == (begun.status, whole, warns)


def test_a_job_that_was_plainly_misread_is_refused(batch):
    Path("in.txt").write_text("\n".join(["Очень хороший товар", "Спасибо за доставку"]), "cp1251")
    batch("in.txt", "out", *SAMPLED, "--encoding", "cp1252")
    Path("out").write_bytes(first := lines("out")[0])
    resumed = batch("in.txt", "out", *SAMPLED)
    assert (resumed.status, "in cp1251" in resumed.log, lines("out")) == (1, True, [first])


def test_deleting_the_output_forgets_its_encoding(batch):
    Path("in.txt").write_text("Écris un résumé de cette histoire.\n", "cp1252")
    assert batch("in.txt", "out", *SAMPLED, "--encoding", "utf-8").status
    Path("out").unlink()
    assert "could read 'Écris résumé' in cp1252" in batch("in.txt", "out", *SAMPLED).log


def test_a_terminal_gets_a_bar_and_a_log_does_not(batch, process):
    write_rows("in.jsonl", prompts(3))
    assert "\x1b" not in batch("in.jsonl", "logged", *SAMPLED).log
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    assert subprocess.run(process("in.jsonl", "out", *SAMPLED), stderr=theirs, env=environment).returncode == 0
    shown = b""
    while b"3 of 3 rows answered" not in shown:
        shown += os.read(ours, 2**16)
    os.close(ours)
    os.close(theirs)
    assert b"0/3 rows" in shown
