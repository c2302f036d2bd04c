"""Whose cached prompts a request finds: through the client, the bare wire and the gateway."""

import json
import secrets
import subprocess
import sys

import pytest

from tests.gateway.test_http import fetch
from tests.support import Wire
from tprank.client.callers import account_secret
from tprank.frontend.request_table import RequestState
from tprank.protocol import limits, wire

HIT = 32


@pytest.fixture
def prompt():
    """Two whole blocks and a token, which no other test has sent."""
    return [3 + secrets.randbelow(250) for _ in range(HIT + 1)]


def test_callers_share_nothing_but_by_a_salt(client, prompt):
    ann, bob = client.for_caller("ann"), client.for_caller("bob")

    def cached(caller, **params):
        return caller.generate(prompt, max_tokens=1, **params).cached_tokens

    assert [cached(ann), cached(bob), cached(client), cached(client.for_caller("ann"))] == [0, 0, 0, HIT]
    salted = [cached(ann, cache_salt="team"), cached(bob, cache_salt="team"), cached(ann, cache_salt="ann")]
    assert salted == [0, HIT, 0]


@pytest.mark.parametrize(("method", "answer"), [("score", "a"), ("choose", ["a", "b"])])
def test_score_and_choose_take_a_salt(client, prompt, method, answer):
    getattr(client, method)(prompt, answer, cache_salt="team")
    found = [client.generate(prompt, max_tokens=1, cache_salt=salt).cached_tokens for salt in (None, "team")]
    assert found == [0, HIT]


def test_an_accounts_next_script_finds_its_prompt_and_another_account_does_not(tiny_server, client, prompt, state_dir):
    script = f"import tprank; tprank.Client({str(tiny_server.endpoint_file)!r}).generate({prompt}, max_tokens=1)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (state_dir / ".cache-secret").stat().st_mode & 0o777 == 0o600
    assert client.generate(prompt, max_tokens=1).cached_tokens == HIT
    client.close()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TPRANK_STATE_DIR", str(state_dir / "another account"))
        assert client.generate(prompt, max_tokens=1).cached_tokens == 0


def test_without_a_state_directory_a_process_keeps_a_secret_of_its_own(state_dir):
    state_dir.write_text("a file, in which no other can be made")
    assert account_secret() == account_secret()
    assert len(account_secret()) == 64


def test_a_bare_connection_has_a_scope_to_itself_unless_its_ids_name_one(tiny_server, prompt):
    def cached(connection, request_id):
        connection.send({"op": "generate", "prompt": prompt, "max_tokens": 1}, request_id)
        return connection.receive()[1]["cached_tokens"]

    with Wire(tiny_server.endpoint_file) as one, Wire(tiny_server.endpoint_file) as other:
        assert [cached(one, b"1"), cached(other, b"1"), cached(one, b"caller:ann:2"), cached(one, b"3")] == [
            0,
            0,
            0,
            HIT,
        ]
        assert [cached(one, b"scope:s3cret:4"), cached(other, b"caller:bob:scope:s3cret:2")] == [0, HIT]


def test_a_scope_fits_an_id_and_stays_out_of_the_log():
    request_id = wire.request_id(b"c" * 16, b"s" * 20, 10**12)
    assert len(request_id) <= limits.REQUEST_ID_BYTES
    assert RequestState(b"peer", request_id, 0, 0).name == f"{b'peer'.hex()}-caller:{'c' * 16}:{10**12}"


@pytest.fixture
def cached_over_http(tiny_server, prompt):
    def cached(address="192.0.2.1", **fields):
        body = {"prompt": prompt, "max_tokens": 1} | fields
        _, text = fetch(
            tiny_server.base_url, tiny_server.api_key, "/v1/completions", body, **{"X-Forwarded-For": address}
        )
        return json.loads(text)["usage"]["prompt_tokens_details"]["cached_tokens"]

    return cached


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {}, HIT),
        ({}, {"address": "192.0.2.2"}, 0),
        ({"user": "ann"}, {"user": "bob"}, 0),
        ({"user": "ann"}, {}, 0),
        ({"prompt_cache_key": "k"}, {"prompt_cache_key": "k"}, HIT),
        ({"prompt_cache_key": "k"}, {"prompt_cache_key": "other"}, 0),
        ({"user": "ann", "prompt_cache_key": "k"}, {"user": "bob", "prompt_cache_key": "k"}, HIT),
        ({"prompt_cache_key": "k"}, {"prompt_cache_key": "k", "address": "192.0.2.2"}, 0),
        ({"user": "ann"}, {"prompt_cache_key": "ann"}, 0),
        ({"cache_salt": "k"}, {"prompt_cache_key": "k"}, 0),
        ({"user": "ann", "cache_salt": "k"}, {"user": "bob", "cache_salt": "k", "address": "192.0.2.2"}, HIT),
    ],
)
def test_the_gateways_scopes(cached_over_http, first, second, expected):
    assert (cached_over_http(**first), cached_over_http(**second)) == (0, expected)


def test_an_echo_is_scored_in_the_scope_of_its_salt(cached_over_http):
    assert cached_over_http(cache_salt="k", echo=True, logprobs=1) == HIT  # the answer finds what its own echo cached
    assert cached_over_http() == 0


def test_a_users_scope_is_the_same_on_each_of_their_shares(cached_over_http, prompt):
    assert cached_over_http(user="ann") == 0
    assert cached_over_http(user="ann", prompt=[prompt, [5]]) == HIT  # a list has shares of its own
