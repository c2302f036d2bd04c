"""Every command, with every flag."""

import json
import re

import pytest

import tprank

from .checkpoints import ANSWER, CHAT_ANSWER, COMMIT, DECODER, IMAGE_ANSWER, IMAGE_PROMPT, PROMPT, RED_PNG
from .harness import STORED, Each, assert_matches, cli, read_json, run
from .messages import INFO, PARAMETERS_ANSWER, STATS, USAGE

GREEDY = ["--temperature", 0, "--max-tokens", 6]
EVERY_PARAMETER = read_json(STORED / "0.1.0/batch/every-parameter/arguments.json")

# Flags in two groups, since some of the first exclude some of the second.
MODEL_FLAGS = [
    f"--revision {COMMIT} --trust-remote-code --chat-template template.jinja -n 2 --threads 1 --launcher mpirun "
    "--launcher-args=-v --weights int8 --kv-dtype float16 --max-context 64 --max-batch-tokens 64 --kv-cache-tokens 64 "
    "--prefix-cache --speculation --device cpu --kernels native --collectives mpi --advertise 127.0.0.1 --auth "
    "--key-file keys.json --max-requests 64 --restarts 0 --stall-timeout 5 --drain-timeout 1 --log-requests",
    "--ranks 2 --tensor-parallel-size 2 --no-prefix-cache --no-speculation --no-auth",
]
DEPLOYMENT_FLAGS = "--replicas 2 --name other --endpoint-file endpoint.json --bind tcp://127.0.0.1:0 --quiet"
HTTP_FLAGS = ["--http 127.0.0.1:0 --api-key key --served-model-name served", "--http 127.0.0.1:0 --http-no-auth"]
CHAT_FLAGS = [
    "--max-tokens 6 --min-tokens 2 --temperature 1 --top-k 5 --top-p 0.5 --min-p 0.1 --do-sample --seed 7 --stop a "
    "--stop-token-ids 10 --ignore-eos --repetition-penalty 1.2 --presence-penalty 0.5 --frequency-penalty 0.25 "
    '--no-repeat-ngram-size 3 --logit-bias {"119":-100} --regex a --truncate --timeout 200 --system Hello',
    "--max-tokens 6 --no-do-sample --json-schema {}",
]
BEAM_FLAGS = [
    "--choices 1 --logprobs 1 --early-stopping false",
    "--num-beams 2 --length-penalty 2 --early-stopping true",
]
PRIVATE = f"--model {DECODER} {DEPLOYMENT_FLAGS}"


def command_lines(group):
    model, request = MODEL_FLAGS[group], f"{CHAT_FLAGS[group]} {BEAM_FLAGS[group]}"
    return [
        f"serve {DECODER} {model} {DEPLOYMENT_FLAGS} {HTTP_FLAGS[group]}",
        f"generate Once {PRIVATE} {model} {request} --image red.png --json",
        f"chat {PRIVATE} {model} {CHAT_FLAGS[group]} --image red.png",
        f"batch in.txt out {PRIVATE} {model} {request} --encoding utf-8 --format {['text', 'csv'][group]}",
        f"bench {PRIVATE} {model}",
        f"verify {DECODER} {model} --prompt a --prompt b --tokens 2 --tolerance 0.1 --{['', 'no-'][group]}reference",
    ]


OTHER_LINES = [
    f"serve {DECODER} --weights auto --kv-dtype auto --device auto --kernels auto --collectives auto --launcher auto",
    f"serve {DECODER} --weights float32 --kv-dtype float32 --kernels torch --collectives torch",
    f"serve {DECODER} --weights bfloat16 --kv-dtype bfloat16 --device cuda",
    f"serve {DECODER} --weights float16 --bind ipc://socket",
    f"serve {DECODER} --weights int4",
    f"batch in.jsonl out --format json --model {DECODER}",
]


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "template.jinja").write_text("{{ messages }}")
    (tmp_path / "red.png").write_bytes(RED_PNG)
    (tmp_path / "in.txt").write_text("prompt\nOnce\n")
    (tmp_path / "in.jsonl").write_text('{"prompt": "Once"}\n')


@pytest.mark.parametrize("line", [*command_lines(0), *command_lines(1), *OTHER_LINES], ids=lambda line: line.split()[0])
def test_flags_are_taken(line):
    """An unknown flag or a bad value exits 2. These lines get as far as starting ranks, for which they lack hosts."""
    assert "absent-hosts" in cli(*line.split(), "--hostfile", "absent-hosts", status=1).stderr


def test_an_unknown_choice_exits_2_and_a_launcher_that_cannot_start_exits_1():
    cli("serve", DECODER, "--launcher", "srun", "--hostfile", "absent-hosts", status=1)
    cli("serve", "--weights", "no such format", status=2)


def test_version():
    assert run("tprank", "--version").stdout == f"tprank {tprank.__version__}\n"


def test_generate(decoder):
    assert cli("generate", "-", "--raw", *GREEDY, stdin=PROMPT).stdout == f"{ANSWER}\n"
    assert cli("generate", "Hi", *GREEDY, TPRANK_CONNECT=decoder).stdout == f"{CHAT_ANSWER}\n"
    completion = json.loads(cli("generate", PROMPT, "--connect", "pinned", "--json", *EVERY_PARAMETER).stdout)
    choice = {"text": PARAMETERS_ANSWER, "token_ids": Each(int), "finish_reason": "length"}
    choice |= {"logprobs": Each(float), "top_logprobs": Each([[int, float]])}
    assert_matches(completion, choice | USAGE | {"seed": 7, "choices": [choice | {"index": 0}]})


def test_chat(decoder):
    printed = cli("chat", "--connect", decoder, *GREEDY, stdin="Hi\n/clear\nHi\n/exit\nHi\n").stdout
    assert printed.split() == [CHAT_ANSWER] * 2


def test_chat_with_an_image(vision_model):
    printed = cli("chat", "--connect", vision_model, *GREEDY, stdin=f"/image red.png\n{IMAGE_PROMPT}\n").stdout
    assert printed.split() == [IMAGE_ANSWER]


def test_list(decoder):
    assert re.search(rf"^pinned +ready +{DECODER} +tcp://", cli("list").stdout, re.MULTILINE)


def test_status(decoder):
    report = json.loads(cli("status", "--connect", "pinned", "--wait", "--timeout", 200, "--json").stdout)
    state = {"state": "ready", "replicas": ["ready"], "restarts": 0, "stats": STATS}
    assert_matches(report, state | {"http": read_json(decoder)["http"], "info": INFO})
    absent = json.loads(cli("status", "--connect", "absent", "--json", status=1).stdout)
    assert_matches(absent, {"state": "unavailable", "error": str})

    lines = cli("status", "--watch", "--interval", 200, "--timeout", 0, "--json").stdout.splitlines()
    assert_matches(json.loads(lines[-1]), state)


def test_endpoint(decoder):
    assert cli("endpoint").stdout == f"{decoder}\n"
    assert cli("endpoint", "--api-key").stdout == f"{read_json(decoder)['api_key']}\n"


@pytest.mark.parametrize("flags", [["--api-key", "key"], ["--http-no-auth"]], ids=["key", "no key"])
def test_gateway(flags, tmp_path):
    """It gets as far as looking for a deployment."""
    cli("gateway", "--http", "127.0.0.1:0", *flags, status=1, TPRANK_STATE_DIR=tmp_path)


def test_bench(decoder):
    sizes = ["--clients", 2, "--prompt-tokens", 2, "--new-tokens", 4, "--prefill-tokens", 2, "--repeats", 1]
    speeds = json.loads(cli("bench", "--connect", decoder, *sizes, "--json").stdout)
    assert_matches(speeds, {f"{name}_tokens_per_second": float for name in ("decode", "prefill", "job")})


def test_download(folder):
    (snapshot,) = folder.glob(f"hub/*/snapshots/{COMMIT}")
    assert cli("download", DECODER, "--revision", COMMIT, "--trust-remote-code").stdout == f"{snapshot}\n"


def test_plan():
    """Measuring takes seconds, so this only has the flags parsed: an unknown one is refused before --help is obeyed."""
    flags = "--revision main --hostfile hosts --launcher mpirun --launcher-args=-v --weights int8 --kernels native"
    cli("plan", DECODER, *flags.split(), "--streams", 2, "--json", "--help")
    cli("plan", DECODER, "--no-such-flag", "--help", status=2)
