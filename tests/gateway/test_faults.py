"""HTTP and the client while a deployment loses its endpoint file, then a replica, and then the last one."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.gateway.test_http import fetch, metrics, send
from tests.launcher.harness import kill, rank_pid, serving
from tests.support import ANY_PORT, ENDLESS, wait_until


def test_http_serves_through_faults_and_ends_in_typed_errors(tmp_path, tiny_model):
    options = ["--replicas", 2, "-n", 1, "--restarts", 0, "--stall-timeout", 200, "--http", ANY_PORT]
    with serving(tmp_path, tiny_model, *options) as server:
        client, endpoint = server.wait_ready().client, server.endpoint()
        site = endpoint["http"], endpoint["api_key"]
        stalled, last = (rank_pid(client, 0, replica=index) for index in range(2))
        assert metrics(*site)["replicas_ready",] == 2

        server.endpoint_file.unlink()
        assert fetch(*site, "/health")[0] == 200
        wait_until(server.endpoint_file.exists)
        assert (server.endpoint(), server.endpoint_file.stat().st_mode & 0o777) == (endpoint, 0o600)

        psutil.Process(stalled).suspend()
        echo = {"prompt": ["ab"] * 4, "max_tokens": 1, "echo": True, "logprobs": 2}
        asks = [("/health",), ("/v1/models",), ("/v1/completions", echo)] * 2
        with ThreadPoolExecutor(len(asks)) as pool:
            assert list(pool.map(lambda ask: fetch(*site, *ask)[0], asks)) == [200] * len(asks)
        assert metrics(*site)["replicas_ready",] == 1
        assert client.stats()["silent_replicas"] == [0]

        kill(stalled)
        body = {"prompt": "a", "n": 32, **ENDLESS}
        whole, streamed = (send(*site, "/v1/completions", body | {"stream": stream}) for stream in (False, True))
        wait_until(lambda: client.stats()["running"] == 2)
        events = streamed.getresponse()
        kill(last)
        assert json.loads(events.read().rpartition(b"data: ")[2])["error"]["type"] == "server_error"
        response = whole.getresponse()
        assert (response.status, json.load(response)["error"]["type"]) == (503, "server_error")
        whole.close()
        streamed.close()
        assert server.process.wait(30) == 1
        assert "Traceback" not in server.log
        assert not server.endpoint_file.exists()
