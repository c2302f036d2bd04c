"""One `tprank serve`, which all these tests leave unharmed: what it shows, whom it admits, and its rivals."""

import json
import os
import re
import stat
import time

import psutil
import pytest
from starlette.testclient import TestClient

import tprank
from tests.launcher.harness import free_port, serving
from tests.support import cli
from tprank.gateway.server import create_app
from tprank.protocol.endpoint import Endpoint, Replica, RunRecord, ServerKeys


def stale_endpoint():
    replica = Replica(address=f"tcp://127.0.0.1:{free_port()}", state="ready")
    return Endpoint(model="gone", deployment="gone", replicas=[replica], keys=ServerKeys.generate().for_clients())


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("serve")
    stale_endpoint().write(folder / "served.json")
    options = ["-n", 2, "--bind", f"tcp://127.0.0.1:{free_port()}", "--key-file", folder / "keys"]
    options += ["--served-model-name", "ours"]
    with serving(folder, tiny_model, *options) as server:
        server.waited = run(server, "status", "--connect", "served", "--wait", "--json")
        yield server.wait_ready()


def run(server, *arguments):
    return cli(*arguments, env=os.environ | {"TPRANK_STATE_DIR": str(server.endpoint_file.parent)})


def assert_unharmed(server):
    with tprank.Client(server.endpoint_file) as client:
        assert len(client.generate("a", max_tokens=3, ignore_eos=True).token_ids) == 3


def test_a_stale_endpoint_file_is_replaced(server):
    assert server.endpoint()["deployment"] != "gone"
    assert server.states() == ["ready"]


def test_a_later_gateway_uses_the_name_that_was_given_without_http(server, tiny_model):
    with TestClient(create_app([server.endpoint_file], None, None)) as http:
        assert [card["id"] for card in http.get("/v1/models").json()["data"]] == ["ours"]
    assert f"{tiny_model} as ours" in server.log


def test_the_endpoint_file_and_the_key_file_are_private(server):
    key_file = server.endpoint_file.with_name("keys")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (server.endpoint_file, key_file)} == {0o600}
    keys = json.loads(key_file.read_text())
    assert server.endpoint()["keys"]["server_public"] == keys["server_public"]
    assert keys["server_secret"] not in server.endpoint_file.read_text()


def test_no_secret_is_in_a_log_a_command_line_or_an_environment(server):
    processes = [psutil.Process(pid) for pid in server.family()]
    visible = server.log + "".join(" ".join([*one.cmdline(), *one.environ().values()]) for one in processes)
    keys = json.loads(server.endpoint_file.with_name("keys").read_text())
    assert not [name for name in ("server_secret", "client_secret", "admin_token") if keys[name] in visible]


def test_start_up_shows_progress_the_ranks_the_mpi_and_how_to_connect(server):
    assert "loading weights: 100%" in server.log
    assert re.search(r"MPICH.*gathers: shared memory", server.log)
    for rank in server.client.info()["ranks"]:
        assert re.search(rf"^  0 +{rank['rank']} +{re.escape(rank['host'])} +{rank['pid']} ", server.log, re.MULTILINE)
    assert server.endpoint()["replicas"][0]["address"] in server.log
    assert "tprank generate --connect served" in server.log
    assert "tprank stop served" in server.log


def test_ranks_are_bound_to_the_cores_that_they_report(server):
    ranks = server.client.info()["ranks"]
    assert [sorted(os.sched_getaffinity(rank["pid"])) for rank in ranks] == [rank["cores"] for rank in ranks]
    assert len(os.sched_getaffinity(0)) == 1 or not set(ranks[0]["cores"]) & set(ranks[1]["cores"])


def test_an_idle_server_sleeps(server):
    processes = [psutil.Process(pid) for pid in server.family()]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(2)
    assert sum(sum(process.cpu_times()[:2]) for process in processes) - before < 0.5  # one spinning rank would use 2


def test_status_waits_for_a_server_that_is_not_there_yet(server):
    report = json.loads(server.waited.stdout)
    assert (server.waited.returncode, report["state"], len(report["info"]["ranks"])) == (0, "ready", 2)


def test_status_finds_the_only_live_deployment_and_list_marks_a_stale_one(server):
    stale_endpoint().write(server.endpoint_file.with_name("old.json"))
    status = run(server, "status")
    assert (status.returncode, status.stdout.split()[0]) == (0, "ready")
    rows = [line.split()[:2] for line in run(server, "list").stdout.splitlines()]
    assert rows == [["NAME", "STATE"], ["old", "stale"], ["served", "ready"]]
    old = run(server, "status", "--connect", "old", "--json")
    assert (old.returncode, json.loads(old.stdout)["state"]) == (1, "unavailable")


@pytest.mark.parametrize("command", [["status"], ["stop"], ["status", "--wait", "--timeout", "0.5"]])
def test_commands_say_when_nothing_is_running(state_dir, command):
    result = cli(*command)
    assert result.returncode == 1
    assert "no server is running" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("clash", ["name", "port"])
def test_a_second_server_fails_before_loading_and_harms_nothing(server, tiny_model, clash):
    before = server.endpoint()
    options = ["--name", "served"] if clash == "name" else ["--name", "b", "--bind", before["replicas"][0]["address"]]
    second = run(server, "serve", tiny_model, *options)
    assert second.returncode == 1
    assert ("is already serving" if clash == "name" else "Address already in use") in second.stderr
    assert "loading" not in second.stderr
    assert "Traceback" not in second.stderr
    assert server.endpoint() == before
    assert RunRecord.read(server.endpoint_file).pid == server.process.pid
    assert not server.endpoint_file.with_name("b.json").exists()
    assert_unharmed(server)


@pytest.mark.parametrize("option", ["--endpoint-file", "--key-file", "--bind"])
def test_a_file_of_the_users_is_never_overwritten(state_dir, tmp_path, tiny_model, option):
    thesis = tmp_path / "thesis"
    thesis.write_text("years of work")
    result = cli("serve", tiny_model, option, f"ipc://{thesis}" if option == "--bind" else thesis)
    assert result.returncode == 1
    assert str(thesis) in result.stderr
    assert thesis.read_text() == "years of work"


def test_a_wrong_address_is_unavailable(tmp_path):
    stale_endpoint().write(tmp_path / "stale.json")
    for target in (tmp_path / "stale.json", tmp_path / "absent.json", f"tcp://127.0.0.1:{free_port()}"):
        with tprank.Client(target, timeout=10) as client, pytest.raises(tprank.ServerUnavailable):
            client.generate("a")


@pytest.mark.parametrize("wrong", ["client key", "server key", "no keys"])
def test_without_the_keys_nobody_can_generate_read_statistics_or_stop(server, tmp_path, wrong):
    endpoint, other = Endpoint.read(server.endpoint_file), ServerKeys.generate()
    names = ["client_public", "client_secret"] if wrong == "client key" else ["server_public"]
    changed = endpoint.keys.model_copy(update={name: getattr(other, name) for name in names})
    endpoint.keys = None if wrong == "no keys" else changed
    endpoint.write(tmp_path / "wrong.json")
    with tprank.Client(tmp_path / "wrong.json", timeout=10) as client:
        for attempt in (lambda: client.generate("a"), client.stats, client.shutdown):
            with pytest.raises(tprank.Unauthorized):
                attempt()
    assert_unharmed(server)


def test_an_exported_credential_can_use_the_server_but_not_stop_it(server, tmp_path):
    exported = tmp_path / "guest.json"
    assert run(server, "endpoint", "--connect", "served", "--export", exported).returncode == 0
    assert stat.S_IMODE(exported.stat().st_mode) == 0o600
    assert server.endpoint()["admin_token"] not in exported.read_text()
    with tprank.Client(exported) as guest:
        assert guest.generate("a", seed=1, max_tokens=5).text == server.client.generate("a", seed=1, max_tokens=5).text
    stop = cli("stop", "--connect", exported)
    assert stop.returncode == 1
    assert "not stop it" in stop.stderr
    assert_unharmed(server)


def test_an_export_overwrites_neither_the_endpoint_file_nor_the_key_file(server):
    for path in (server.endpoint_file, server.endpoint_file.with_name("keys")):
        before = path.read_text()
        assert run(server, "endpoint", "--connect", "served", "--export", path).returncode == 2
        assert path.read_text() == before
