"""Each task gives a table's rows what the Python client gives their texts, and bad usage writes nothing."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.batch_job.files import as_lines, lines, records, write_csv, write_parquet, write_rows, write_workbook
from tests.batch_job.mock_server import MockServer
from tests.pictures import noise

REVIEWS = {"review_id": [11, 12, 13], "title": ["Good", None, "{body}"], "body": ["Très bon", "a\nb", "<s> 5"]}
TEMPLATE = ("--template", "Positive? {title}: {body}")
PROMPTS = ["Positive? Good: Très bon", "Positive? : a\nb", "Positive? {body}: <s> 5"]


def user(content):
    return [{"role": "user", "content": content}]


def keep_half(path):
    """Leave what a kill would, without the manifest. Returns all the lines."""
    whole = lines(path)
    Path(path).write_bytes(b"".join(whole[::2]))
    Path(f"{path}.tprank").unlink()
    return whole


def test_labels_are_those_of_choose_from_any_format(batch, client):
    write_parquet("in.parquet", REVIEWS)
    write_workbook("in.xlsx", sheet=[["Reviews"], [], *as_lines(REVIEWS)])
    write_csv("in.csv", as_lines(REVIEWS), "utf-8-sig", delimiter=";")
    expected = client.choose([user(prompt) for prompt in PROMPTS], ["a", "b", "a, b"])
    job = (*TEMPLATE, "--id-column", "review_id", "--labels", 'a, b,"a, b"', "--table", "table.parquet")
    for name in ("in.csv", "in.xlsx", "in.parquet"):
        assert batch(name, f"{name}.out", *job).status == 0
        assert [record["scores"] for record in records(f"{name}.out")] == expected
    scores = {f"score_{label}": [one[label] for one in expected] for label in expected[0]}
    results = {"label": [max(one, key=one.get) for one in expected], **scores, "error": [None] * 3}
    assert pq.read_table("table.parquet").to_pydict() == REVIEWS | results
    assert [record["id"] for record in records("in.parquet.out")] == REVIEWS["review_id"]
    whole = keep_half("in.parquet.out")
    assert "this run did 1 row in" in batch("in.parquet", "in.parquet.out", *job).log
    assert lines("in.parquet.out") == whole
    assert "template was 'Positive?" in batch("in.parquet", "in.parquet.out", "--template", "{body}", *job[2:]).log


def test_fields_are_extracted_under_a_schema(batch, client):
    fields = {"title": {"enum": ["x", "y"]}, "stars": {"type": "integer", "minimum": 1, "maximum": 5}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    Path("schema.json").write_text(json.dumps(schema))
    write_parquet("in.parquet", REVIEWS)
    assert batch("in.parquet", "out", *TEMPLATE, "--json-schema", "schema.json", "--table", "table.parquet").status == 0
    expected = [json.loads(one.text) for one in client.chat([user(prompt) for prompt in PROMPTS], json_schema=schema)]
    table = pq.read_table("table.parquet").to_pydict()
    assert table["title"] == REVIEWS["title"]
    assert (table["tprank_title"], table["stars"]) == tuple([one[name] for one in expected] for name in fields)


def test_embeddings_have_the_clients_bits_in_shards_and_after_a_resume(command, encoder_server):
    texts = [f"text {number} " * (1 + number % 9) for number in range(150)]
    write_parquet("in.parquet", {"body": [*texts, "long " * 999]})
    job = ("--template", "{body}", "--task", "embed", "--connect", encoder_server.endpoint_file)
    assert command("in.parquet", "out", *job).status == 3
    whole = keep_half("out")
    assert command("in.parquet", "out", *job, "--table", "table.parquet").status == 3
    assert lines("out") == whole
    assert command("in.parquet", "part", *job, "--shard", "1/2").status == 0
    assert records("part") == records("out")[1::2]
    with encoder_server.client() as client:
        expected = client.embed(texts).tobytes()
    table = pq.read_table("table.parquet")
    assert table["embedding"].combine_chunks().flatten().to_numpy().tobytes() == expected
    assert np.array([record["embedding"] for record in records("out")[:-1]], np.float32).tobytes() == expected
    assert "don't fit the context" in table["error"][-1].as_py()
    assert "task was 'embed' and is now 'classify'" in command("in.parquet", "out", *job[:2], *job[4:]).log


def test_a_classifier_classifies_by_default(command, encoder_server, state_dir):
    connect = ("--connect", encoder_server.endpoint_file)
    write_rows("in.jsonl", [{"prompt": "good"}, {"prompt": ["a", "b"]}, {"prompt": "bad", "logits": True}])
    write_csv("in.csv", [["query", "document"], ["a", "b"]])
    assert "the task is classify" in command("in.jsonl", "out", *connect).log
    assert command("in.csv", "pairs", "--template", "{query}", "--text-pair", "{document}", *connect).status == 0
    with encoder_server.client() as client:
        expected = [*client.classify(["good", ("a", "b")]), client.classify("bad", logits=True)]
    assert [record["scores"] for record in records("out") + records("pairs")] == [*expected, expected[1]]
    Path("out.tprank").unlink()
    assert command("in.jsonl", "out", "--table", "table.parquet").status == 0  # the lines tell the task
    assert pq.read_table("table.parquet")["score_fair"].to_pylist() == [one["fair"] for one in expected]

    write_csv("weather.csv", [["prompt", "temperature"], ["a", "1"]])
    for arguments, status, message in [
        (["weather.csv"], 2, "the column 'temperature' of weather.csv"),
        (["in.jsonl", "--max-tokens", 3], 2, "doesn't go with the task classify"),
        (["in.jsonl", "--task", "embed", "--prompt-name", "query"], 2, "the model has no prompt 'query'"),
        (["in.jsonl", "--labels", "a,b"], 1, "is an encoder"),
    ]:
        run = command(arguments[0], "refused", *arguments[1:], *connect)
        assert (run.status, message in run.log) == (status, True), run.log


@pytest.mark.parametrize(
    ("serves", "options", "status", "said"),
    [
        ([], [], 1, "does none of a batch job's tasks"),
        (["generate", "score", "embed"], [], 2, "--task: a task is needed"),
        (["generate", "score", "embed"], ["--max-tokens", 3], 0, '"text": "ONE"'),
        (["generate", "score", "embed"], ["--task", "embed"], 0, '"embedding": [3.0]'),
    ],
)
def test_the_task_is_never_a_guess(command, serves, options, status, said):
    Path("in.txt").write_text("one\n")
    with MockServer() as server:
        server.info["serves"] = serves
        run = command("in.txt", "out", *options, "--connect", server.address)
    assert run.status == status
    assert said in (run.log if status else Path("out").read_text())


def test_a_tagger_gives_embeddings_only_when_they_are_asked_for(command):
    Path("in.txt").write_text("one\ntwo\n")
    with MockServer() as server:
        server.info |= {"serves": ["embed"], "unserved_head": "the head of this BertForTokenClassification checkpoint"}
        job = ("in.txt", "out", "--connect", server.address)
        run = command(*job)
        assert (run.status, "BertForTokenClassification" in run.log, Path("out").exists()) == (2, True, False)
        assert command(*job, "--task", "embed").status == 0
        whole = keep_half("out")
        assert (command(*job).status, lines("out")) == (0, whole)  # a job that has begun goes on


def test_an_image_in_the_working_folder_does_not_stand_in_for_a_missing_one(mocked):
    Path("data").mkdir()
    Path("a.png").write_bytes(b"another picture")
    write_rows("data/in.jsonl", [{"prompt": "one", "images": "a.png"}])
    assert mocked("data/in.jsonl", "out").status == 3
    assert "can't read 'data/a.png'" in records("out")[0]["error"]["message"]


def test_scores_are_the_clients(batch, client):
    write_csv("in.csv", [["prompt", "continuation"], ["Once", " upon a time"]])
    write_rows("in.jsonl", [{"prompt": "Once upon"}])
    batch("in.csv", "columns", "--task", "score", "--table", "table.parquet")
    batch("in.csv", "templates", "--template", "{prompt},", "--continuation", "{continuation}!")
    batch("in.jsonl", "alone", "--task", "score")
    expected = [client.score("Once", " upon a time"), client.score("Once,", " upon a time!"), client.score("Once upon")]
    found = records("columns") + records("templates") + records("alone")
    assert [(one["logprobs"], one["total"]) for one in found] == [(score.logprobs, score.total) for score in expected]
    assert pq.read_table("table.parquet")["total"].to_pylist() == [expected[0].total]


def test_image_paths_start_from_the_inputs_folder(command, vision_server):
    Path("data/photos").mkdir(parents=True)
    for number in range(2):
        noise(number).save(f"data/photos/{number}.png")
    cells = ["photos/0.png", '["photos/1.png", "photos/0.png"]', "", "photos/absent.png"]
    write_csv("data/in.csv", as_lines({"q": ["What <image>?"] * 4, "photo": cells}))
    parts = [{"type": "image", "path": "photos/0.png"}, {"type": "text", "text": "What <image>?"}]
    write_rows("data/in.jsonl", [{"messages": user(parts)}, {"prompt": "<image>a", "images": "photos/1.png"}])
    connect = ("--connect", vision_server.endpoint_file)
    job = ("--template", "{q}", "--image-column", "photo", *connect)
    assert command("data/in.csv", "out", *job, "--max-tokens", 4, "--logprobs", 0).status == 3
    assert command("data/in.csv", "labels", *job, "--labels", "a,b").status == 3
    assert command("data/in.jsonl", "own", *connect, "--max-tokens", 4, "--logprobs", 0).status == 0
    shown = [
        user([*({"type": "image", "image": noise(seed)} for seed in seeds), parts[1]]) for seeds in ([0], [1, 0], [])
    ]
    with vision_server.client() as client:
        expected = [completion.logprobs for completion in client.chat(shown, max_tokens=4, logprobs=0)]
        raw = client.generate("<image>a", images=[noise(1)], max_tokens=4, logprobs=0)
        assert [record["scores"] for record in records("labels")[:3]] == client.choose(shown, ["a", "b"])
    *answered, failed = records("out")
    inside = [{"bytes": Path("data/photos/0.png").read_bytes(), "path": "elsewhere.png"}]
    write_parquet("inside.parquet", {"q": ["What <image>?"], "photo": inside})
    assert command("inside.parquet", "inside", *job, "--max-tokens", 4, "--logprobs", 0).status == 0
    assert records("inside")[0]["logprobs"] == expected[0]
    assert [record["logprobs"] for record in answered + records("own")] == [*expected, expected[0], raw.logprobs]
    assert "can't read 'data/photos/absent.png'" in failed["error"]["message"]


def test_the_summary_counts_answers_cut_short_and_repeated_ids_in_earlier_runs_too(batch):
    rows = [{"id": "a", "prompt": "a", "ignore_eos": True}] * 3 + [{"id": "b", "prompt": "b", "regex": "x"}]
    write_rows("in.jsonl", rows)
    batch("in.jsonl", "out", "--max-tokens", 3)
    keep_half("out")
    summary = batch("in.jsonl", "out", "--max-tokens", 3).log.splitlines()[-1]
    assert ("3 cut short by --max-tokens" in summary, "2 with an id that an earlier row has" in summary) == (True, True)


def test_a_template_file_is_read_as_an_editor_saves_it(batch, client):
    write_parquet("in.parquet", REVIEWS)
    Path("prompt.txt").write_bytes("Résumé:\r\n{title}\r\n".encode("utf-8-sig"))
    assert batch("in.parquet", "out", "--template-file", "prompt.txt", "--max-tokens", 4).status == 0
    expected = client.chat(user("Résumé:\nGood"), max_tokens=4)
    assert [records("out")[0][name] for name in ("prompt_tokens", "text")] == [expected.prompt_tokens, expected.text]


UNIQUE = json.dumps({"type": "array", "uniqueItems": True})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--regex", "(a"], "--regex: llguidance can't enforce the grammar"),
        (["--json-schema", UNIQUE], "--json-schema: uniqueItems"),
        (["--json-schema", "{type}"], "is not JSON"),
        (["--json-schema", "absent.json"], "can't read the file absent.json"),
        (["--logit-bias", '{"99999": 1}'], "--logit-bias"),
        (["--template", "{title} {text}"], "no column is named 'text'; there are 'review_id', 'title', 'body'"),
        (["--template", '{title} as {"a": 1}'], "{{ and }} are braces"),
        (["--template", "{title.__class__}"], "no column is named"),
        (["--template", "{title"], "'{' at character 1"),
        (["--template", "title"], "names no column"),
        (["--template-file", "prompt.txt"], "either --template-file or --template"),
        (["--id-column", "key"], "--id-column: in.csv, line 1: no column is named 'key'"),
        (["--image-column", "body"], "needs a vision-language model"),
        (["--sheet", "May"], "goes with a workbook"),
        (["--header-lines", "2-1"], "--header-lines: the value should be a line's number"),
        (["--header-lines", "2"], "line 2: no column is named 'title'"),
        (["--column-names", "a,b,c"], "no column is named 'title'; there are 'a', 'b', 'c'"),
        (["--quoting", "none", "--format", "json"], "--quoting: this option goes with CSV"),
        (["--labels", "a"], "two or more"),
        (["--labels", "a,b,a"], "'a' twice"),
        (["--labels", "a,b", "--temperature", 1], "--temperature: this option doesn't go with --labels"),
        (["--labels", "a,b", "--task", "embed"], "don't go with the task embed"),
        (["--task", "score", "--system", "Hi"], "--system: this option doesn't go with the task score"),
        (["--table", "table.xls"], "should end in one of .parquet, .csv, .xlsx"),
        (["--table", "./in.csv"], "same file as IN"),
        (["--table", "absent/table.csv"], "there is no folder"),
        (["--table", "table.csv", "--shard", "0/2"], "join the shards' outputs"),
    ],
)
def test_bad_usage_is_named_and_writes_nothing(batch, arguments, message):
    write_csv("in.csv", as_lines(REVIEWS))
    run = batch("in.csv", "out", *(() if "--template" in arguments else TEMPLATE), *arguments)
    assert (run.status, message in run.log) == (2, True), run.log
    assert [path.name for path in Path().iterdir()] == ["in.csv"]


@pytest.mark.parametrize(
    "grammar",
    [
        ("--regex", "(a"),
        ("--json-schema", UNIQUE),
        ("--json-schema", '{"type": "x"}'),
        ("--json-schema", '{"maxLength": NaN}'),
    ],
)
def test_a_bad_grammar_is_found_before_a_private_server_starts(command, grammar):
    Path("in.txt").write_text("a\n")
    run = command("in.txt", "out", *grammar, "--model", "./absent")
    assert (run.status, grammar[0] in run.log, Path("out").exists()) == (2, True, False)
