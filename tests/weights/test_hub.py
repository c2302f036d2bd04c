"""Downloads, against a stand-in for the hub's client, and the real client on a cache of the test's own."""

import errno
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
from tprank.weights import snapshot as client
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


def offer(monkeypatch, snapshot, files, online=True):
    def download(model, *, revision, allow_patterns, local_files_only=False):
        for name, text in files.items():
            if any(fnmatch(name, pattern) for pattern in allow_patterns) and not (snapshot / name).exists():
                if local_files_only or not online:
                    raise errors.LocalEntryNotFoundError("offline")
                (snapshot / name).parent.mkdir(exist_ok=True)
                (snapshot / name).write_text(text)
        return str(snapshot)

    monkeypatch.setattr(client, "snapshot_download", download)
    monkeypatch.setattr(client, "get_cached_repo_tree", lambda *_, **__: [SimpleNamespace(path=name) for name in files])


def cache(snapshot, files):
    for name, text in files.items():
        (snapshot / name).write_text(text)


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


def test_cached_weights_are_found_without_the_client_only_if_they_are_whole(monkeypatch, snapshot):
    cache(snapshot, NEEDED)
    assert [hub.cached_weights("owner/name", revision) for revision in ("main", COMMIT)] == [snapshot] * 2
    assert hub.cached_weights("owner/name", "other") is hub.cached_weights("owner/other", "main") is None
    (snapshot / "two.safetensors").unlink()
    assert hub.cached_weights("owner/name", "main") is None


def test_torchs_file_is_downloaded_only_for_want_of_safetensors(monkeypatch, snapshot):
    offer(monkeypatch, snapshot, {"config.json": "{}"} | UNNEEDED)
    assert {path.name for path in hub.fetch("owner/name", "main").iterdir()} == {"config.json", "pytorch_model.bin"}


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["config.json"], "has no weights"),
        (["config.json", "model.bin"], "CTranslate2"),
        (["q4.gguf"], "name:TYPE.*q4"),
    ],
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


def test_an_adapter_comes_with_its_pooling_whatever_else_its_trainer_saved(monkeypatch, snapshot):
    needed = dict.fromkeys(
        ["config.json", "adapter_config.json", "adapter_model.safetensors", "1_Pooling/config.json"], "{}"
    )
    needed["modules.json"] = '[{"path": "1_Pooling"}]'
    offer(monkeypatch, snapshot, needed | dict.fromkeys(["q4.gguf", "checkpoint-5/adapter_model.safetensors"], ""))
    assert hub.holds_adapter(hub.fetch("owner/name"))
    assert {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()} == set(needed)


def test_a_merged_model_with_its_adapters_config_is_a_model_before_its_weights_come(monkeypatch, snapshot):
    offer(monkeypatch, snapshot, NEEDED | {"adapter_config.json": "{}"})
    assert not hub.holds_adapter(hub.fetch_preview("owner/name"))


def test_a_cache_that_lacks_a_listed_file_is_refused_offline(monkeypatch, snapshot):
    cache(snapshot, NEEDED)
    offer(monkeypatch, snapshot, NEEDED | UNNEEDED, online=False)
    assert hub.fetch("owner/name") == snapshot
    offer(monkeypatch, snapshot, NEEDED | {"additional_chat_templates/tool_use.jinja": ""}, online=False)
    with pytest.raises(StartupError, match=r"lacks additional_chat_templates/tool_use\.jinja.*tprank download"):
        hub.fetch("owner/name")


def test_what_its_config_rules_out_is_refused_before_its_weights_come(monkeypatch, snapshot):
    offer(monkeypatch, snapshot, NEEDED | {"config.json": '{"model_type": "pegasus"}'})
    with pytest.raises(StartupError, match=r"'pegasus'.*its encoder-decoders are"):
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
@pytest.mark.parametrize(
    ("architecture", "name"), [("BertModel", "modules.json"), ("LlamaForCausalLM", "generation_config.json")]
)
def test_another_programs_cache_serves_offline_once_the_deciding_file_is_known(snapshot, revision, architecture, name):
    cache(snapshot, NEEDED | {"config.json": json.dumps({"architectures": [architecture]})})
    with pytest.raises(StartupError, match=f"perhaps without its {name}.*tprank download.*{COMMIT}$"):
        hub.fetch("owner/name", revision)
    cache(snapshot, {name: "{}"})
    assert hub.fetch("owner/name", revision) == snapshot
    (absent := snapshot.parents[1] / ".no_exist" / COMMIT).mkdir(parents=True)
    (snapshot / name).rename(absent / name)  # how the hub's client records a 404
    assert hub.fetch("owner/name", revision) == snapshot


def test_what_transformers_cached_is_completed(monkeypatch, tmp_path):
    """It leaves out sentence-transformers' files, without which the embeddings would be others."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    whole, partial = hub.fetch(name), tmp_path / f"models--{name.replace('/', '--')}"
    shutil.copytree(whole.parents[1] / "refs", partial / "refs")
    shutil.copytree(whole, partial / "snapshots" / whole.name, ignore=shutil.ignore_patterns("modules.json", "1_*"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert (hub.fetch(name) / "1_Pooling/config.json").exists()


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

    monkeypatch.setattr(client, "snapshot_download", download)
    with pytest.raises(StartupError, match=hint) as caught:
        hub.fetch("owner/name", "v2")
    assert "\n" not in str(caught.value)


def test_a_cache_that_can_not_be_written_gets_its_cure(monkeypatch):
    def download(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(client, "snapshot_download", download)
    with pytest.raises(StartupError, match="Read-only file system; set HF_HOME"):
        hub.fetch("owner/name")
