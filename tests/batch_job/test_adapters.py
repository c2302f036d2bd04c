"""A job depends on the adapters that its rows name, and on no other."""

from pathlib import Path

import pytest

from tests.batch_job.files import lines, write_rows
from tests.batch_job.mock_server import MockServer


@pytest.mark.parametrize(
    ("model", "before", "after", "resumes"),
    [
        ("gpt-4o", {}, {"new": "1"}, True),
        ("own", {"own": "1", "old": "2"}, {"own": "1", "new": "3"}, True),
        ("own", {"own": "1"}, {"own": "2"}, False),
        ("own", {"own": "1"}, {}, False),
        ("new", {}, {"new": "1"}, False),
    ],
)
def test_a_resume_minds_only_the_adapters_that_lines_name(command, model, before, after, resumes):
    write_rows("in.jsonl", [{"url": "/v1/completions", "body": {"model": model, "prompt": text}} for text in "ab"])
    with MockServer() as server:
        server.info |= {"served_model_name": "mock", "adapters": before}
        assert command("in.jsonl", "out", "--connect", server.address).status == 0
        whole = lines("out")
        Path("out").write_bytes(whole[0])
        server.info["adapters"] = after
        run = command("in.jsonl", "out", "--connect", server.address)
    assert (run.status, lines("out")) == ((0, whole) if resumes else (1, whole[:1])), run.log
