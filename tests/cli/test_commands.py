import json
import os
import pty
import re
import subprocess

import pytest
from typer.testing import CliRunner

from tests.support import TPRANK, cli
from tprank.cli import app


@pytest.fixture
def connect(tiny_server):
    return ["--connect", tiny_server.endpoint_file]


def user(text):
    return {"role": "user", "content": text}


LETTERS = {"logit_bias": dict.fromkeys(range(258, 301), 30), "max_tokens": 6}
LETTER_FLAGS = ["--logit-bias", json.dumps(LETTERS["logit_bias"]), "--max-tokens", 6]


def test_generate_uses_the_chat_template_and_says_so(connect, client):
    run = cli("generate", "hi", "--system", "Be brief.", "--temperature", 1, "--seed", 3, *LETTER_FLAGS, *connect)
    messages = [{"role": "system", "content": "Be brief."}, user("hi")]
    assert run.stdout == client.chat(messages, temperature=1, seed=3, **LETTERS).text + "\n"
    assert "chat template" in run.stderr


def test_generate_raw_from_stdin_with_beams_as_json(connect, client):
    flags = ["--raw", "--json", "--num-beams", 3, "--choices", 2, "--early-stopping", "never", "--max-tokens", 5]
    printed = json.loads(cli("generate", "-", *flags, *connect, input="hi").stdout)
    expected = client.generate("hi", num_beams=3, n=2, early_stopping="never", max_tokens=5)
    assert [choice["token_ids"] for choice in printed["choices"]] == [choice.token_ids for choice in expected.choices]


def test_a_terminal_gets_no_control_characters_from_the_model(connect, client):
    (escape,) = client.tokenize("\x1b")
    reader, terminal = pty.openpty()
    flags = ["--raw", "--max-tokens", "2", "--logit-bias", json.dumps({escape: 100})]
    subprocess.run([*TPRANK, "generate", "a", *flags, *connect], stdout=terminal, check=True)
    assert os.read(reader, 100) == b"\\x1b\\x1b\r\n"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["generate", "a", "--top-p", 2], 2, "--top-p"),
        (["generate", "a", "--logit-bias", "{"], 2, "--logit-bias"),
        (["generate", "a", "--ranks", 2], 2, "needs --model"),
        (["generate", ""], 1, "prompt: the prompt is empty"),
        (["generate", "a"], 1, "no server is running"),
        (["stop", "one", "--connect", "other"], 2, "either NAME or --connect"),
        (["status", "--job", 7], 2, "needs --wait"),
        (["serve", "--bind", "localhost"], 2, "tcp://HOST:PORT"),
        (["serve", "./no-such-folder"], 1, "not a folder"),
        (["generate", "a", "--model", "./no-such-folder"], 1, "not a folder"),
        (["serve", "--api-key", "key"], 2, "has no use without --http"),
        (["serve", "--device", "cuda", "--kernels", "native"], 2, "only on CPUs"),
    ],
)
def test_mistakes_get_a_line_and_no_traceback(state_dir, arguments, status, words):
    run = cli(*arguments)
    assert (run.returncode, run.stdout) == (status, "")
    assert words in run.stderr
    assert "Traceback" not in run.stderr


def test_cuda_without_a_gpu_is_one_line(state_dir, tiny_model):
    run = cli(
        "serve", tiny_model, "-n", 2, "--device", "cuda", "--quiet", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert run.returncode == 1
    assert len(run.stderr.splitlines()) == 1
    assert "--device cuda" in run.stderr


def test_commands_that_write_text_refuse_an_encoder_at_once(encoder_server, tmp_path):
    (tmp_path / "in.txt").write_text("a\nb\n")
    batch = ["batch", tmp_path / "in.txt", tmp_path / "out", "--task", "generate"]
    for command in (["generate", "a"], ["chat"], batch):
        run = cli(*command, "--connect", encoder_server.endpoint_file, input="")
        assert (run.returncode, run.stderr.count("is an encoder")) == (1, 1)


def test_chat_remembers_until_cleared(connect, client):
    run = cli("chat", *LETTER_FLAGS, *connect, input="one\n\ntwo\n/clear\ntwo\n")
    first = client.chat([user("one")], **LETTERS).text
    second = client.chat([user("one"), {"role": "assistant", "content": first}, user("two")], **LETTERS).text
    assert run.stdout.splitlines() == [first, second, client.chat([user("two")], **LETTERS).text]


def test_chat_lists_its_commands_and_sends_the_model_nothing_for_that(connect, client):
    run = cli("chat", *LETTER_FLAGS, *connect, input="/help\none\n")
    assert run.stdout == client.chat([user("one")], **LETTERS).text + "\n"
    assert re.findall(r"^  (/\w+)", run.stderr, re.MULTILINE) == ["/clear", "/help", "/exit"]


def test_status_takes_its_target_as_an_argument(tiny_server):
    run = CliRunner().invoke(app, ["status", str(tiny_server.endpoint_file), "--wait", "--json"])
    assert (run.exit_code, json.loads(run.stdout)["state"]) == (0, "ready")


def test_a_private_server_shows_its_ranks_but_no_way_to_connect(tiny_model):
    run = cli("generate", "a", "--max-tokens", 1, "--model", tiny_model, check=True)
    assert "replica  rank  host" in run.stderr
    assert not re.findall(r"--connect|endpoint\.json|listening|tprank stop|Ctrl-C", run.stderr)


def test_bench_does_the_work_that_it_reports(connect, client):
    before = client.stats()["tokens_generated"]
    speeds = json.loads(cli("bench", "--json", "--repeats", 1, "--clients", 3, "--new-tokens", 10, *connect).stdout)
    assert [name.removesuffix("_tokens_per_second") for name in speeds] == ["decode", "prefill", "job"]
    assert all(speed > 0 for speed in speeds.values())
    assert client.stats()["tokens_generated"] - before == 5 + 11 + 1 + 3 * 10
