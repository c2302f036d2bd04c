"""A gateway with --users and TLS: whom it admits, what it counts, and what it keeps apart."""

import contextlib
import json
import os
import re
import secrets
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import anthropic
import openai
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from fastapi.testclient import TestClient

from tests.gateway.test_http import fetch, metrics, send
from tests.gateway.test_sharing import open_requests
from tests.support import ANY_PORT, ENDLESS, TPRANK, background, is_idle, wait_until
from tprank.errors import StartupError
from tprank.gateway import users
from tprank.gateway.server import create_app
from tprank.gateway.user_store import Counts, UserStore
from tprank.launcher.gateway import HttpOptions
from tprank.openai_api.routes import POSTS
from tprank.settings import Settings

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True}


@contextlib.contextmanager
def gateway(server, folder, *options):
    """Gives the base URL of a gateway whose state directory is `folder`."""
    command = [*TPRANK, "gateway", "--connect", server.endpoint_file, "--http", ANY_PORT, "--users", *options]
    log = folder / f"{secrets.token_hex(4)}.log"
    with background(command, log, env=os.environ | {"TPRANK_STATE_DIR": str(folder)}) as process:
        yield wait_until(lambda: re.search(r"https?://\S+/v1", log.read_text()))[0]
        process.terminate()
        process.wait(30)
    assert "Traceback" not in log.read_text()


class Lab:
    def __init__(self, url, folder, server):
        self.url, self.store, self.own_key = url, UserStore(folder / "users"), server.api_key

    def join(self):
        name = f"user-{secrets.token_hex(4)}"
        return name, self.store.add(name)

    def ask(self, key, body, **headers):
        status, text = fetch(self.url, key, COMPLETIONS, body, **headers)
        assert status == 200, text
        return json.loads(text)


@pytest.fixture(scope="module")
def lab(tmp_path_factory, tiny_server):
    with gateway(tiny_server, folder := tmp_path_factory.mktemp("lab")) as url:
        yield Lab(url, folder, tiny_server)


def test_a_new_key_gets_in_at_once_and_no_other_does(lab):
    name, key = lab.join()
    assert fetch(lab.url, key, "/v1/models")[0] == fetch(lab.url, None, "/v1/models", **{"x-api-key": key})[0] == 200
    assert fetch(lab.url, lab.own_key, "/v1/models")[0] == 200
    for wrong in (None, key[:-1], name, lab.store.users()[name].digest):
        assert fetch(lab.url, wrong, "/v1/models")[0] == 401


def test_a_revoked_key_loses_its_streams_within_a_second_and_opens_no_route(lab, client):
    (name, key), (_, other) = lab.join(), lab.join()
    body = {"prompt": "a", "stream": True, "n": 8, **ENDLESS}
    with contextlib.ExitStack() as cleanup:
        ours, theirs, whole = (
            cleanup.enter_context(contextlib.closing(send(lab.url, own, COMPLETIONS, body | change)))
            for own, change in [(key, {}), (other, {}), (key, {"stream": False})]
        )
        ours, theirs = ours.getresponse(), theirs.getresponse()
        wait_until(lambda: open_requests(client) == 3)
        lab.store.revoke(name)
        revoked_at, last = time.monotonic(), ours.read().strip().rpartition(b"data: ")[2]
        assert time.monotonic() - revoked_at < 1
        assert (json.loads(last)["error"]["type"], whole.getresponse().status) == ("authentication_error", 401)
        wait_until(lambda: open_requests(client) == 1)
        assert b"error" not in theirs.read(50_000)
    routes = [*((path, SHORT) for path in POSTS), *((path, None) for path in ("/v1/models", "/metrics"))]
    with ThreadPoolExecutor(len(routes)) as pool:
        assert set(pool.map(lambda route: fetch(lab.url, key, *route)[0], routes)) == {401}
    wait_until(lambda: is_idle(client))
    (counts,) = wait_until(lambda: lab.store.usage().get(name)).values()
    assert (counts.requests, counts.generated_tokens > 0) == (2, True)


@pytest.mark.parametrize("claim", [{}, {"user": "x"}, {"prompt_cache_key": "x"}, {"cache_salt": "x"}], ids=str)
def test_no_claim_opens_the_cache_of_another_key(lab, client, claim):
    (_, ann), (_, eve) = lab.join(), lab.join()
    body = {"prompt": [secrets.randbelow(290) + 2 for _ in range(40)], "max_tokens": 1} | claim

    def hits(key, **change):
        return lab.ask(key, body | change)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [hits(ann), hits(eve), hits(lab.own_key), hits(ann, user="y", prompt_cache_key="y")] == [0, 0, 0, 32]
    assert hits(ann, cache_salt="another") == 0


def test_a_key_has_one_share_whoever_it_claims_to_be(lab, client):
    (_, greedy), (_, modest), done = lab.join(), lab.join(), client.stats()["requests_done"]
    with contextlib.ExitStack() as cleanup:
        for number in range(60):
            body = {"prompt": "a", "n": 32, "user": str(number), **ENDLESS}
            cleanup.callback(send(lab.url, greedy, COMPLETIONS, body, **{"X-Forwarded-For": f"10.0.0.{number}"}).close)
        wait_until(lambda: open_requests(client) == 60)
        lab.ask(modest, SHORT)
        stats = client.stats()
        assert (stats["requests_done"], stats["waiting"] > 0) == (done + 1, True)
    wait_until(lambda: is_idle(client))


def test_usage_is_counted_by_user_and_model_and_holds_no_text(lab, client, tmp_path):
    (ann, key), (bob, other), model = lab.join(), lab.join(), client.info()["model"]
    text = {"prompt": "confidential", "max_tokens": 2, "ignore_eos": True}
    usages = [lab.ask(key, body)["usage"] for body in (SHORT, text, SHORT | {"prompt": [[5], [6, 7]], "n": 2})]
    assert fetch(lab.url, key, COMPLETIONS, SHORT | {"stream": True})[0] == 200
    assert fetch(lab.url, key, COMPLETIONS, SHORT | {"prompt": [10**6]})[0] == 400
    assert fetch(lab.url, key, "/tokenize", {"prompt": "a"})[0] == 200
    lab.ask(other, SHORT)
    prompt, written = (sum(each[name] for each in usages) for name in ("prompt_tokens", "completion_tokens"))
    expected = Counts(requests=4, prompt_tokens=prompt + 3, generated_tokens=written + 4)
    own, everyones = metrics(lab.url, key), metrics(lab.url, lab.own_key)
    assert Counts(**{name: own[f"user_{name}_total", model, ann] for name in vars(expected)}) == expected
    assert (lab.store.usage()[ann], everyones["user_requests_total", model, bob]) == ({model: expected}, 1)
    assert bob not in fetch(lab.url, key, "/metrics")[1]
    assert "confidential" not in str(lab.store.usage()) + fetch(lab.url, lab.own_key, "/metrics")[1]


def test_a_request_that_times_out_before_its_first_token_is_counted(lab, client):
    name, key = lab.join()
    body = {"prompt": "a", "num_beams": 2, "timeout": 1.8, **ENDLESS}  # beams report no token until they end
    assert fetch(lab.url, key, COMPLETIONS, body)[0] == 408
    counts, model = metrics(lab.url, key), client.info()["model"]
    assert counts["user_requests_total", model, name] == 1
    assert counts["user_prompt_tokens_total", model, name] == len(client.tokenize("a"))


def test_nobody_gets_in_while_the_keys_can_not_be_read(tiny_server, tmp_path, monkeypatch):
    monkeypatch.setattr(users, "_TRUSTED_SECONDS", 0.6)
    headers = {"x-api-key": UserStore(tmp_path).add("ann")}
    with TestClient(create_app([tiny_server.endpoint_file], None, None, store=tmp_path)) as http:
        assert [http.get("/metrics", headers=own).status_code for own in (headers, {})] == [200, 401]
        content = (path := tmp_path / "keys.json").read_bytes()
        path.write_bytes(content[:20])
        wait_until(lambda: http.get("/metrics", headers=headers).status_code == 503)
        path.write_bytes(content)
        wait_until(lambda: http.get("/metrics", headers=headers).status_code == 200)


def make_certificate(folder, passphrase=None):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=tprank")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    folder.mkdir(exist_ok=True)
    (folder / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
    sealing = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
    encoded = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, sealing)
    (folder / "key.pem").write_bytes(encoded)
    return folder / "cert.pem", folder / "key.pem"


def test_both_packages_speak_https_and_the_counts_outlive_the_gateway(tiny_server, client, tmp_path):
    (certificate, key), store, model = make_certificate(tmp_path), UserStore(tmp_path / "users"), client.info()["model"]
    own, trust = store.add("ann"), ssl.create_default_context(cafile=certificate)
    store.record({"ann": {model: Counts(requests=5)}})
    request = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
    with gateway(tiny_server, tmp_path, "--tls-cert", certificate, "--tls-key", key) as url:
        assert url.startswith("https://")
        with openai.OpenAI(base_url=url, api_key=own, http_client=openai.DefaultHttpxClient(verify=trust)) as api:
            text = api.chat.completions.create(**request).choices[0].message.content
        http = anthropic.DefaultHttpxClient(verify=trust)
        with anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key=own, http_client=http) as api:
            assert api.messages.create(**request).content[0].text == text
        with pytest.raises(ConnectionError):
            fetch(url, own, "/v1/models")
    assert store.usage()["ann"][model].requests == 7


def test_a_certificate_that_can_not_be_used_is_refused_before_the_start(tmp_path):
    (certificate, key), (_, other) = make_certificate(tmp_path), make_certificate(tmp_path / "other")
    cases = {
        "mismatch": (certificate, other),
        "no passphrase": make_certificate(tmp_path / "sealed", b"secret"),
        "should be PEM": (key, certificate),
        "can't read": (certificate, tmp_path / "absent"),
        "give both": (certificate, None),
    }
    for cause, (first, second) in cases.items():
        with pytest.raises(StartupError, match=cause):
            HttpOptions.of(Settings.from_options("m", http=ANY_PORT, tls_cert=first, tls_key=second), None)
