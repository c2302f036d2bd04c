"""Files that releases wrote open, and their half-finished batch jobs resume. `record.py` says what each file is."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import tprank

from .checkpoints import ANSWER, DECODER, GREEDY, PROMPT
from .harness import STORED, assert_matches, cli, dead_address, read_json
from .record import model_of

FIRST = STORED / "0.1.0"
SOME_FAILED = 3


def relocated(stored, live, folder, supervisor):
    """A copy of a stored endpoint file, with today's ports in place of those that its server had."""
    endpoint = read_json(stored) | {"supervisor": supervisor, "http": read_json(live)["http"]}
    endpoint["replicas"][0]["address"] = read_json(live)["replicas"][0]["address"]
    (folder / "endpoint.json").write_text(json.dumps(endpoint))
    return folder / "endpoint.json"


@pytest.fixture
def old_endpoint(decoder, tmp_path):
    """The copy that a user kept of an earlier server's endpoint file. That server's supervisor is gone."""
    with dead_address() as address:
        yield relocated(FIRST / "endpoint.json", decoder, tmp_path, address)


@pytest.mark.parametrize("release", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_an_endpoint_file_can_use_and_stop_a_server_that_has_its_key_file(release, tmp_path):
    keys = shutil.copyfile(release / "keys.json", tmp_path / "keys.json")
    keys.chmod(0o600)
    with tprank.serve(DECODER, ranks=1, key_file=keys, quiet=True) as server:
        live = server.endpoint_file
        old = relocated(release / "endpoint.json", live, tmp_path, read_json(live)["supervisor"])
        with tprank.Client(old) as client:
            assert client.generate(PROMPT, **GREEDY).text == ANSWER
        cli("stop", "--connect", old)
        with pytest.raises(tprank.ServerUnavailable), tprank.Client(old) as client:
            client.info()
    assert keys.read_bytes() == (release / "keys.json").read_bytes()


def test_an_export_of_an_endpoint_file_has_all_of_it_but_the_right_to_stop(old_endpoint, tmp_path):
    cli("endpoint", "--connect", old_endpoint, "--export", tmp_path / "guest.json")
    assert_matches(read_json(tmp_path / "guest.json"), read_json(old_endpoint) | {"admin_token": None})
    with pytest.raises(tprank.Unauthorized), tprank.Client(tmp_path / "guest.json") as guest:
        guest.shutdown()


def test_an_endpoint_file_may_lack_its_optional_fields(old_endpoint):
    endpoint = read_json(old_endpoint)
    del endpoint["http"], endpoint["api_key"], endpoint["replicas"][0]["restarts"]
    old_endpoint.write_text(json.dumps(endpoint))
    report = json.loads(cli("status", "--json", "--connect", old_endpoint).stdout)
    assert_matches(report, {"state": "ready", "restarts": 0, "http": None})


def test_a_new_endpoint_file_has_what_old_clients_read(decoder):
    old = read_json(FIRST / "endpoint.json")
    varying = dict.fromkeys(["deployment", "supervisor", "http", "api_key"], str)
    replica = {"address": str, "state": "ready", "restarts": 0}
    assert_matches(read_json(decoder), old | varying | {"name": "pinned", "replicas": [replica]})
    assert decoder.stat().st_mode & 0o777 == 0o600


def batch(job, *arguments, output="half.jsonl", status):
    (source,) = job.glob("input.*")
    return cli("batch", source, job / output, *read_json(job / "arguments.json"), *arguments, status=status)


def records(output):
    """The lines by row, without the wording of their errors."""
    found = sorted(map(json.loads, output.read_bytes().splitlines()), key=lambda record: record["row"])
    for record in found:
        if record.get("error"):
            assert record["error"].pop("message")
    return found


def requests_done(endpoint_file):
    with tprank.Client(endpoint_file) as client:
        return client.stats()["requests_done"]


@pytest.fixture
def job(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / "job")


@pytest.fixture
def server(request, job):
    """The endpoint file of a server of the job's model."""
    served = request.getfixturevalue(model_of(job))
    return getattr(served, "endpoint_file", served)


def on_jobs(pattern):
    names = sorted(str(path.relative_to(STORED)) for path in STORED.glob(pattern))
    assert names
    return pytest.mark.parametrize("job", names, indirect=True)


@on_jobs("*/batch/*")
def test_a_half_finished_job_resumes_with_the_rows_that_are_left(job, server):
    output, expected = job / "half.jsonl", records(job / "whole.jsonl")
    kept = output.read_bytes().rpartition(b"\n")[0] + b"\n"
    left, before = len(expected) - kept.count(b"\n"), requests_done(server)
    is_older = read_json(job / "half.jsonl.tprank")["server"]["version"] != tprank.__version__
    table = ["--table", job / "half.parquet"] if (job / "whole.parquet").exists() else []
    status = SOME_FAILED if any(record.get("error") for record in expected) else 0
    run = batch(job, "--connect", server, *table, status=status)
    requests = 1 if model_of(job) == "encoder" else left  # an encoder's texts go out as one list
    assert requests_done(server) - before == requests > 0
    assert run.stderr.count("answers may differ") == is_older
    assert output.read_bytes().startswith(kept)
    assert_matches(records(output), expected)
    if table:
        found, stored = pq.read_table(job / "half.parquet"), pq.read_table(job / "whole.parquet")
        assert found.schema == stored.schema
        assert_matches(found.to_pylist(), stored.to_pylist())


@on_jobs("*/misread/*")
def test_a_job_whose_rows_were_misread_is_refused_and_left_as_it_is(job, server):
    before = {path: path.read_bytes() for path in job.iterdir()}
    refusal = read_json(job / "refusal.json")
    run = batch(job, "--connect", server, *refusal["arguments"], status=refusal["status"])
    assert refusal["says"] in run.stderr
    assert {path: path.read_bytes() for path in job.iterdir()} == before


@on_jobs("*/misread/turkish")
def test_a_job_in_a_doubtful_code_page_shows_the_readings(job, decoder):
    message = batch(job, "--connect", decoder, status=0).stderr
    for words in ("'teþekkürler' in cp1252", "'teşekkürler' in cp1254", "if cp1252 is wrong, delete the output"):
        assert words in message


@on_jobs("*/misread/weather")
def test_a_job_that_samples_hotter_than_usual_resumes_once_its_column_is_named(job, decoder):
    batch(job, "--connect", decoder, "--parameter-columns", "temperature", status=0)
    assert_matches(records(job / "half.jsonl"), records(job / "whole.jsonl"))


@on_jobs("0.1.0/batch/every-parameter")
def test_a_job_resumes_without_its_manifest_and_writes_the_same_one(job, decoder):
    manifest = job / "half.jsonl.tprank"
    stored = read_json(manifest)
    manifest.unlink()
    batch(job, "--connect", decoder, status=0)
    assert_matches(records(job / "half.jsonl"), records(job / "whole.jsonl"))
    stored["server"] |= {"version": str, "kernels": str}
    assert_matches(read_json(manifest), stored | {"launch": None})


@on_jobs("0.1.0/batch/every-parameter")
def test_other_parameters_are_still_refused(job, decoder):
    before = (job / "half.jsonl").read_bytes()
    batch(job, "--connect", decoder, "--seed", 8, status=1)
    assert (job / "half.jsonl").read_bytes() == before


@on_jobs("0.1.0/batch/every-parameter")
def test_a_finished_job_starts_no_server(job):
    (job / "half.jsonl.tprank").rename(job / "whole.jsonl.tprank")
    batch(job, "--model", DECODER, "--hostfile", job / "absent", output="whole.jsonl", status=0)


@on_jobs("0.1.0/batch/csv")
def test_a_failed_row_can_be_corrected_and_retried(job, decoder):
    source = job / "input.csv"
    source.write_bytes(source.read_bytes().replace(b"ragged", b"mended;1;"))
    batch(job, "--connect", decoder, "--retry-errors", status=0)
    expected = [record | {"tprank": str} for record in records(job / "whole.jsonl")]
    expected[1] = {"id": "8", "row": 2, "completion_tokens": 1}
    assert_matches(records(job / "half.jsonl"), expected)


@on_jobs("0.1.0/batch/shard")
def test_a_shard_resumes_as_the_whole_job(job, decoder):
    batch(job, "--connect", decoder, "--shard", "0/1", status=0)
    found = records(job / "half.jsonl")
    assert [record["row"] for record in found] == list(range(1, 10))
    assert_matches(found[1::2], records(job / "whole.jsonl"))
