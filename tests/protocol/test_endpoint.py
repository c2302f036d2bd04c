import pytest

import tprank
from tests.release.harness import STORED
from tprank.protocol.endpoint import Endpoint


def test_secrets_stay_out_of_its_repr():
    endpoint = Endpoint.read(STORED / "0.1.0/endpoint.json")
    for secret in (endpoint.keys.client_secret, endpoint.admin_token, endpoint.api_key):
        assert secret not in repr(endpoint)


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
