"""Downloads, against a stand-in for the hub's client, and the real client on a cache of the test's own."""

import json
import shutil
from fnmatch import fnmatch

import httpx2
import pytest
from huggingface_hub import constants, errors

from tprank.errors import StartupError
from tprank.weights import hub

COMMIT = "c0ffee00" * 5
NEEDED = {
    "config.json": "{}",
    "tokenizer.json": "{}",
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}),
    "one.safetensors": "",
    "two.safetensors": "",
}
UNNEEDED = dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "model.py"], "")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The empty folder of owner/name in a private cache, with the network off."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--owner--name"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    (repository / "snapshots" / COMMIT).mkdir(parents=True)
    return repository / "snapshots" / COMMIT


def offer(monkeypatch, snapshot, files):
    def download(model, *, revision, allow_patterns, local_files_only):
        for name, text in files.items():
            if not local_files_only and any(fnmatch(name, pattern) for pattern in allow_patterns):
                (snapshot / name).write_text(text)
        return str(snapshot)

    monkeypatch.setattr(hub, "snapshot_download", download)
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: list(files))


def test_a_folder_is_used_as_it_is(tmp_path):
    assert hub.fetch(str(tmp_path), "main") == tmp_path
    with pytest.raises(StartupError, match="is not a folder"):
        hub.fetch(str(tmp_path / "absent"), "main")


def test_only_what_is_needed_is_downloaded_and_a_broken_download_is_finished(monkeypatch, snapshot):
    offer(monkeypatch, snapshot, NEEDED | UNNEEDED)
    for _ in range(2):
        assert hub.fetch("owner/name", "main") == snapshot
        assert {path.name for path in snapshot.iterdir()} == set(NEEDED)
        (snapshot / "two.safetensors").unlink()


def test_torchs_file_is_downloaded_only_for_want_of_safetensors(monkeypatch, snapshot):
    offer(monkeypatch, snapshot, {"config.json": "{}"} | UNNEEDED)
    assert {path.name for path in hub.fetch("owner/name", "main").iterdir()} == {"config.json", "pytorch_model.bin"}


@pytest.mark.parametrize(
    ("names", "cause"),
    [(["config.json"], "has no weights"), (["config.json", "model.bin"], "CTranslate2"), (["q4.gguf"], "GGUF")],
)
def test_a_repository_without_weights_of_ours_is_refused(monkeypatch, snapshot, names, cause):
    offer(monkeypatch, snapshot, dict.fromkeys(names, "{}"))
    with pytest.raises(StartupError, match=cause):
        hub.fetch("owner/name", "main")


@pytest.mark.parametrize("revision", ["main", COMMIT])
def test_a_cached_model_needs_no_network(snapshot, revision):
    for name, text in NEEDED.items():
        (snapshot / name).write_text(text)
    assert hub.fetch("owner/name", revision) == snapshot


def test_a_cache_that_nobody_has_checked_gets_a_warning_offline(snapshot, caplog):
    for name, text in NEEDED.items():
        (snapshot / name).write_text(text)
    hub.fetch("owner/name")
    assert "perhaps without files" in caplog.text


def test_what_transformers_cached_is_completed(monkeypatch, tmp_path, caplog):
    """It leaves out sentence-transformers' files, without which the embeddings would be others."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    whole, partial = hub.fetch(name), tmp_path / f"models--{name.replace('/', '--')}"
    shutil.copytree(whole.parents[1] / "refs", partial / "refs")
    shutil.copytree(whole, partial / "snapshots" / whole.name, ignore=shutil.ignore_patterns("modules.json", "1_*"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert (hub.fetch(name) / "1_Pooling/config.json").exists()
    assert "perhaps without files" not in caplog.text


def test_a_missing_model_offline_gets_a_hint(snapshot):
    shutil.rmtree(snapshot)
    with pytest.raises(StartupError, match="tprank download owner/name"):
        hub.fetch("owner/name", "main")
    with pytest.raises(StartupError, match="check the name"):
        hub.fetch("not/a/hub id", "main")


@pytest.mark.parametrize(
    ("kind", "hint"),
    [
        (errors.GatedRepoError, "is gated.*HF_TOKEN"),
        (errors.RevisionNotFoundError, "no revision 'v2'"),
        (errors.RepositoryNotFoundError, "check the name"),
        (errors.HfHubHTTPError, "can't download owner/name"),
    ],
)
def test_the_hubs_refusals_become_one_line(monkeypatch, kind, hint):
    def download(*_, **__):
        raise kind("first\nsecond", response=httpx2.Response(403, request=httpx2.Request("GET", "http://hub.invalid")))

    monkeypatch.setattr(hub, "snapshot_download", download)
    with pytest.raises(StartupError, match=hint) as caught:
        hub.fetch("owner/name", "v2")
    assert "\n" not in str(caught.value)
