"""Clients that are slow, many, dead or not welcome."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys

import pytest
import zmq

import tprank
from tests.support import ENDLESS, ROOT, Wire, bits, is_idle, wait_until
from tprank.protocol import limits

VICTIM = """
import os, sys, time, tprank
client = tprank.Client(sys.argv[1])
streams = [client.stream("a", n=32, max_tokens=8000, ignore_eos=True) for _ in range(20)]
next(streams[0])
child = os.fork() if sys.argv[2] == "fork" else 1
if child:
    print(child, flush=True)
time.sleep(100)
"""


@pytest.mark.parametrize("mode", ["alone", "fork"])
def test_a_dead_clients_requests_are_cancelled_even_if_its_child_holds_the_connection(tiny_server, client, mode):
    before = client.stats()["requests_cancelled"]
    command = [sys.executable, "-c", VICTIM, tiny_server.endpoint_file, mode]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as victim:
        child = int(victim.stdout.readline())
        try:
            wait_until(lambda: (stats := client.stats())["running"] + stats["waiting"] == 20)
            assert client.stats()["waiting"] > 0
            victim.kill()
            wait_until(lambda: is_idle(client), 40)
        finally:
            victim.kill()
            if mode == "fork":
                os.kill(child, signal.SIGKILL)
    assert client.stats()["requests_cancelled"] == before + 20


def test_two_thousand_requests_at_once_from_one_client(tiny_server, client):
    async def main():
        async with tprank.AsyncClient(tiny_server.endpoint_file) as shared:
            return await asyncio.gather(*(shared.generate([2 + index % 200], max_tokens=3) for index in range(2000)))

    expected = [bits(answer) for answer in client.generate([[2 + index] for index in range(200)], max_tokens=3)]
    assert [bits(answer) for answer in asyncio.run(main())] == expected * 10


def test_a_list_of_ten_thousand_paces_itself(client):
    answers = client.generate([[2 + index % 250, 7] for index in range(10_000)], max_tokens=1, logprobs=0)
    assert [bits(answer) for answer in answers] == [bits(answer) for answer in answers[:250]] * 40
    assert bits(answers[-1]) == bits(client.generate([251, 7], max_tokens=1, logprobs=0))


def test_a_client_over_its_limit_is_told_so(tiny_server, client):
    with Wire(tiny_server.endpoint_file) as wire:
        for index in range(limits.OPEN_REQUESTS_A_CLIENT + 1):
            wire.send({"op": "generate", "prompt": "a"} | ENDLESS, b"%d" % index)
        request_id, reply = wire.receive()
        assert (int(request_id), reply["error"]) == (limits.OPEN_REQUESTS_A_CLIENT, "Overloaded")
        assert client.generate("b", max_tokens=4, ignore_eos=True).completion_tokens == 4
        assert client.stats()["waiting"] > 800  # so the single request has passed that whole queue
    wait_until(lambda: is_idle(client))


def test_a_full_queue_answers_overloaded_and_a_list_adapts(tiny_model, client):
    with tprank.serve(tiny_model, max_requests=8, no_auth=True, quiet=True) as server:
        address = json.loads(server.endpoint_file.read_text())["replicas"][0]["address"]
        first, second, third = (tprank.Client(address) for _ in range(3))
        prompts = [[2 + index] for index in range(200)]
        assert list(map(bits, first.generate(prompts, max_tokens=4))) == list(
            map(bits, client.generate(prompts, max_tokens=4))
        )

        streams = [first.stream("a", n=8, **ENDLESS) for _ in range(7)]
        with pytest.raises(tprank.Overloaded, match="max-requests"):
            first.generate("a")
        streams.append(second.stream("a", **ENDLESS))  # the last place is kept for a newcomer
        next(streams[-1])
        with pytest.raises(tprank.Overloaded):
            third.generate(["a", "b"])
        assert third.stats()["running"] == 8
        streams.clear()
        wait_until(lambda: is_idle(third))


@pytest.mark.parametrize("stranger", ["client", "server", "none"])
def test_without_the_keys_nothing_is_served(tiny_server, client, tmp_path, stranger):
    endpoint = json.loads(tiny_server.endpoint_file.read_text())
    public, secret = (key.decode() for key in zmq.curve_keypair())
    wrong = {"client": {"client_public": public, "client_secret": secret}, "server": {"server_public": public}}
    endpoint["keys"] = endpoint["keys"] | wrong[stranger] if stranger in wrong else None
    (tmp_path / "e.json").write_text(json.dumps(endpoint))
    with tprank.Client(tmp_path / "e.json", timeout=10) as intruder:
        for call in (lambda: intruder.generate("a"), intruder.stats, intruder.shutdown):
            with pytest.raises(tprank.Unauthorized):
                call()
    assert not client.stats()["draining"]


def test_the_client_in_the_protocol_docs_generates_text(tiny_server, client):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/protocol.md").read_text(), re.DOTALL)
    assert "tprank" not in re.findall(r"^(?:import|from) (\w+)", program, re.MULTILINE)
    run = subprocess.run([sys.executable, "-c", program, tiny_server.endpoint_file], capture_output=True, timeout=60)
    assert run.stdout.decode() == client.generate("Once upon a time", max_tokens=32).text + "\n", run.stderr
