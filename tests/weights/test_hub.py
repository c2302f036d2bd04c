"""Downloads, against a stand-in for the hub's client, and the real client on a cache of the test's own."""

import json
import re
import shutil
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
import transformers
from huggingface_hub import constants, errors

from tests.tiny import make_checkpoint
from tprank.cli.serve import download
from tprank.errors import StartupError
from tprank.launcher.preflight import require_servable
from tprank.weights import hub
from tprank.weights.files import weight_files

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
                (snapshot / name).parent.mkdir(exist_ok=True)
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


def test_a_whole_file_goes_before_an_index_as_in_a_folder(monkeypatch, snapshot):
    offer(monkeypatch, snapshot, NEEDED | {"model.safetensors": ""})
    assert weight_files(hub.fetch("owner/name")) == ["model.safetensors"]


def test_every_file_that_a_tokenizer_reads_from_a_folder_is_downloaded(monkeypatch, snapshot):
    sources = "".join(
        path.read_text() for path in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    )
    tables = "".join(re.findall(r"^VOCAB_FILES_NAMES = (\{.*?\})", sources, re.MULTILINE | re.DOTALL))
    names = {*re.findall(r': "(.+?)"', tables), "additional_chat_templates/tool_use.jinja", "tokenizer.4.0.json"}
    assert "spiece.model" in names
    offer(monkeypatch, snapshot, dict.fromkeys([*names, "qwen.tiktoken"], "") | NEEDED)
    hub.fetch("owner/name")
    assert [name for name in [*names, "qwen.tiktoken"] if not (snapshot / name).exists()] == ["qwen.tiktoken"]
    assert (hub.fetch("owner/name", code=True) / "qwen.tiktoken").exists()


def test_an_adapter_is_refused_before_any_weights_come(monkeypatch, snapshot):
    offer(monkeypatch, snapshot, NEEDED | {"adapter_config.json": "{}", "adapter_model.safetensors": ""})
    with pytest.raises(StartupError, match="owner/name has a PEFT adapter"):
        hub.fetch("owner/name")
    assert not list(snapshot.glob("*.safetensors"))


def test_an_older_tpranks_cache_is_judged_offline_by_its_list_of_files(monkeypatch, snapshot, caplog):
    listed = [*NEEDED, "additional_chat_templates/tool_use.jinja"]
    for name, text in NEEDED.items():
        (snapshot / name).write_text(text)

    def offline(model, *, revision, allow_patterns, local_files_only):
        if any(fnmatch(name, pattern) for name in listed if name not in NEEDED for pattern in allow_patterns):
            raise errors.LocalEntryNotFoundError("offline")
        return str(snapshot)

    monkeypatch.setattr(hub, "snapshot_download", offline)
    monkeypatch.setattr(hub, "get_cached_repo_tree", lambda *_, **__: [SimpleNamespace(path=name) for name in listed])
    assert hub.fetch("owner/name") == snapshot
    assert "lacks additional_chat_templates/tool_use.jinja" in caplog.text
    listed += ["adapter_config.json", "adapter_model.bin"]
    with pytest.raises(StartupError, match="has a PEFT adapter"):
        hub.fetch("owner/name")


def test_what_its_config_rules_out_is_refused_before_its_weights_come(monkeypatch, snapshot):
    offer(monkeypatch, snapshot, NEEDED | {"config.json": '{"model_type": "whisper"}'})
    with pytest.raises(StartupError, match=r"'whisper'.*its encoder-decoders are"):
        download("owner/name")
    assert not list(snapshot.glob("*.safetensors"))


def test_a_servable_model_is_checked_only_while_its_weights_are_to_come(monkeypatch, snapshot, tmp_path, capfd):
    folder = make_checkpoint(tmp_path / "model", "llama")
    small = {path.name: path.read_text() for path in folder.glob("*.json")}
    offer(monkeypatch, snapshot, small | {"model.safetensors": ""})
    assert hub.fetch_preview("owner/name") == snapshot
    require_servable("owner/name", "main", trust_remote_code=False)
    assert "Traceback" not in capfd.readouterr().err
    hub.fetch("owner/name")
    assert hub.fetch_preview("owner/name") is None
    assert hub.fetch_preview(str(folder)) is None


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
