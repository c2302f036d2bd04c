import json
from pathlib import Path

import pytest

import tprank
from tprank.protocol.endpoint import Endpoint

FORMAT_1 = Path(__file__).with_name("endpoint-format-1.json")


def test_a_file_of_format_1_opens_whole():
    endpoint = Endpoint.read(FORMAT_1)
    assert endpoint.model_dump(exclude_unset=True) == json.loads(FORMAT_1.read_text())
    assert (endpoint.replicas[0].restarts, endpoint.http, endpoint.api_key) == (0, None, None)


def test_secrets_stay_out_of_its_repr():
    endpoint = Endpoint.read(FORMAT_1)
    assert endpoint.keys.client_secret not in repr(endpoint)
    assert endpoint.admin_token not in repr(endpoint)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not a tprank endpoint"),
        ("[]", "not a tprank"),
        ('{"format": 1}', "not a tprank"),
        ('{"format": 2}', "upgrade"),
    ],
)
def test_other_files_are_refused(tmp_path, text, words):
    (tmp_path / "e.json").write_text(text)
    with pytest.raises(tprank.ServerUnavailable, match=words):
        tprank.Client(tmp_path / "e.json").info()
