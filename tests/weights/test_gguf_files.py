"""Finding a GGUF model, on disk or on the hub, and refusing one that is damaged or that tprank can't serve."""

import struct
import sys
import time

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import tprank
from tests.cluster import private_hub
from tests.gguf_files import contents, make_original, write
from tests.support import background, wait_until
from tests.weights.test_hub import COMMIT, offer, snapshot  # noqa: F401
from tprank.errors import StartupError
from tprank.frontend.tokenizer_loading import load_tokenizer
from tprank.models.registry import declare
from tprank.weights import hub
from tprank.weights.checkpoint import fingerprint
from tprank.weights.gguf.header import Strings, read_header


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    sizes = {"hidden_size": 96, "num_attention_heads": 6, "attention_bias": False, "mlp_bias": False}
    return contents(make_original(tmp_path_factory.mktemp("llama"), "llama", **sizes))


@pytest.fixture
def path(tmp_path, original):
    return write(tmp_path / "sha256-0123abcd", *original, lambda _: Type.Q4_0)


def refusal(path):
    began = time.process_time()
    with pytest.raises(StartupError) as caught:
        declare(hub.fetch(str(path))), load_tokenizer(path)
    assert "\n" not in caught.value.message
    assert "config.json" not in caught.value.message
    assert time.process_time() - began < 5
    return caught.value.message


def test_the_header_is_read_as_the_package_reads_it(path):
    header, reader = read_header(path), gguf.GGUFReader(path)
    assert header.entries == [
        (each.name, each.tensor_type, tuple(each.shape[::-1]), each.data_offset, each.n_bytes)
        for each in reader.tensors
    ]
    assert list(header.metadata) == [key for key in reader.fields if not key.startswith("GGUF.")]
    for key, value in header.metadata.items():
        plain = value.decode() if isinstance(value, Strings) else np.float32(value) if type(value) is float else value
        assert np.array_equal(plain, reader.fields[key].contents()), key
    assert header.metadata["llama.attention.layer_norm_rms_epsilon"] == 1e-6


def test_a_file_under_any_name_is_a_model(path):
    assert hub.fetch(str(path)) == path
    assert declare(path).family == "llama"
    assert hub.commit_of(str(path), path) is None


def test_a_file_that_is_cut_short_anywhere_is_refused(path):
    whole, first = path.read_bytes(), read_header(path).entries[0].offset
    for size in [4, 7, 20, *range(24, first, 211), first, len(whole) // 2, len(whole) - 32]:
        path.write_bytes(whole[:size])
        assert "cut short" in refusal(path)


@pytest.mark.parametrize(
    ("after", "skip", "layout", "value", "cause"),
    [
        (b"GGUF", 0, "<I", 1, "version 1"),
        (b"GGUF", 0, ">I", 3, "big-endian"),
        (b"GGUF", 4, "<Q", 2**60, "damaged"),
        (b"GGUF", 12, "<Q", 2**60, "damaged"),
        (b"tokenizer.ggml.tokens", 8, "<Q", 2**60, "damaged"),
        (b"tokenizer.ggml.tokens", 8, "<Q", 9000, "damaged"),
        (b"tokenizer.ggml.token_type", 8, "<Q", 2**60, "damaged"),
        (b"tokenizer.chat_template", 4, "<Q", 2**63, "damaged"),
        (b"llama.block_count", 0, "<I", 77, "damaged"),
        (b"blk.0.attn_q.weight", 0, "<I", 2**31, "damaged"),
        (b"blk.0.attn_q.weight", 4, "<Q", 97, "not rows of Q4_0 blocks"),
        (b"blk.0.attn_q.weight", 12, "<Q", 64, "doesn't begin where"),
        (b"blk.0.attn_q.weight", 12, "<Q", 2**62, "doesn't begin where"),
        (b"blk.0.attn_q.weight", 20, "<I", 140, "type 140"),
        (b"blk.0.attn_q.weight", 24, "<Q", 0, "doesn't begin where"),
    ],
)
def test_a_header_that_lies_is_refused(path, after, skip, layout, value, cause):
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, data.index(after) + len(after) + skip, value)
    path.write_bytes(data)
    assert cause in refusal(path)


def test_a_changed_byte_of_the_header_is_served_or_refused_and_never_a_fault(path):
    whole, random = path.read_bytes(), np.random.default_rng(0)
    vocabulary, table = whole.index(b"tokenizer.ggml.model"), whole.index(b"token_embd.weight")
    refused, messages = 0, ""
    for place in random.choice([*range(vocabulary), *range(table, read_header(path).entries[0].offset)], 120):
        path.write_bytes(whole[:place] + bytes([random.choice([0, 1, 65, 127, 255])]) + whole[place + 1 :])
        try:
            declare(hub.fetch(str(path)))
        except StartupError as error:
            refused += 1
            messages += error.message
    assert refused > 70
    assert "config.json" not in messages


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "rwkv7"}, "general.architecture = 'rwkv7', which tprank can't serve: it reads"),
        ({"general.architecture": "clip"}, "an image or audio projector"),
        ({"general.type": "adapter"}, "is a GGUF 'adapter'"),
        ({"llama.block_count": 2**31 - 1}, "the tensors of 2 layers"),
        ({"llama.context_length": 0}, "context_length = 0, which tprank can't serve: it must be positive"),
        ({"llama.attention.layer_norm_rms_epsilon": -1.0}, "it must be positive"),
        ({"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": -2.0}, "it must be positive"),
        ({"llama.block_count": 1}, "the tensors of 2 layers"),
        ({"llama.attention.key_length": 2**31 - 2}, "no tensor has such a size"),
        ({"llama.attention.head_count": 0}, "one positive size"),
        ({"llama.attention.head_count": "six"}, "it must be 2 numbers"),
        ({"llama.attention.key_length": 10}, "don't fit its metadata"),
        ({"llama.feed_forward_length": 64}, "but its metadata calls for [64, 96]"),
        ({"llama.context_length": None}, "lacks the key llama.context_length"),
        ({"llama.pooling_type": 3}, "llama.pooling_type = 3"),
        ({"llama.attention.causal": False}, "models that write text"),
        ({"llama.attention.clamp_kqv": 8.0}, "doesn't compute what that asks for"),
        ({"prism.hadamard.version": 1}, "doesn't rotate activations"),
        ({"tokenizer.ggml.pre": "viking"}, "tokenizer.ggml.pre = 'viking'"),
        ({"tokenizer.ggml.pre": None}, "lacks the key tokenizer.ggml.pre"),
        ({"tokenizer.ggml.model": "rwkv"}, "it reads the tokenizers"),
        ({"tokenizer.ggml.merges": ["no such"]}, "can't load the tokenizer"),
    ],
)
def test_metadata_that_tprank_cannot_honour_is_refused(tmp_path, original, changes, cause):
    metadata = {key: value for key, value in (original[0] | changes).items() if value is not None}
    assert cause in refusal(write(tmp_path / "model.gguf", metadata, original[1]))


def test_tensors_too_many_or_too_few_are_refused(tmp_path, original):
    metadata, tensors = original
    more = tensors | {"blk.1.ffn_up.scale": np.ones(1, np.float32)}
    assert "no place for the tensors model.layers.1.mlp.up_proj.scale" in refusal(write(tmp_path / "a", metadata, more))
    fewer = {name: values for name, values in tensors.items() if name != "blk.1.attn_v.weight"}
    assert "lacks the tensor model.layers.1.self_attn.v_proj.weight" in refusal(write(tmp_path / "b", metadata, fewer))
    assert "has no weights" in refusal(write(tmp_path / "c", metadata, {}))


def test_the_parts_of_a_split_model_must_be_its_own(tmp_path, original):
    first = write(tmp_path / "m.gguf", *original, split_max_tensors=8)
    second, third = (tmp_path / f"m-0000{number}-of-00003.gguf" for number in (2, 3))
    assert "give m-00001-of-00003.gguf" in refusal(second)
    (tmp_path / "renamed.gguf").write_bytes(first.read_bytes())
    assert "first of 3 parts" in refusal(tmp_path / "renamed.gguf")
    third.write_bytes(second.read_bytes())
    assert "is not part 3" in refusal(first)
    third.unlink()
    assert "m-00003-of-00003.gguf is missing" in refusal(first)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("model.gguf", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("model.gguf", "<!DOCTYPE html>", "doesn't begin as a GGUF file"),
        ("model.gguf", "", "doesn't begin as a GGUF file"),
        ("model.safetensors", "", "is not a folder or a GGUF file"),
    ],
)
def test_a_file_of_another_kind_is_refused(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    assert cause in refusal(tmp_path / name)


def test_the_fingerprint_covers_the_weights_and_the_template(tmp_path, original):
    metadata, tensors = original
    nudged = tensors | {"output_norm.weight": tensors["output_norm.weight"] + np.eye(96, dtype=np.float32)[0]}
    models = [
        original,
        original,
        (metadata | {"tokenizer.chat_template": "{{ messages }}"}, tensors),
        (metadata, nudged),
    ]
    first, same, *others = (fingerprint(write(tmp_path / str(at), *model), None) for at, model in enumerate(models))
    assert first == same
    assert first not in others


PARTS = [f"Q8_0/M-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
PUBLISHED = [
    *(f"M-{kind}.gguf" for kind in ("Q4_K_M", "UD-Q4_K_M", "Q4_K_S", "UD-Q4_K_XL", "F16", "BF16", "Q4_0_4_4")),
    *("m.q5_0.gguf", "mmproj-F16.gguf", "M-imatrix.gguf", "M-1B-Q6_K.gguf", "M-7B-Q6_K.gguf", "README.md", *PARTS),
]


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("Q4_K_M", ["M-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["M-UD-Q4_K_M.gguf"]),
        ("q4_k_xl", ["M-UD-Q4_K_XL.gguf"]),
        ("F16", ["M-F16.gguf"]),
        ("Q5_0", ["m.q5_0.gguf"]),
        ("M-7B-Q6_K.gguf", ["M-7B-Q6_K.gguf"]),
        ("Q8_0", PARTS),
    ],
)
def test_a_tag_fetches_one_model_and_nothing_else(monkeypatch, snapshot, tag, files):  # noqa: F811
    offer(monkeypatch, snapshot, dict.fromkeys(PUBLISHED, ""))
    assert hub.fetch_preview(f"owner/name:{tag}") is None
    path = hub.fetch(f"owner/name:{tag}")
    assert (path, hub.commit_of(f"owner/name:{tag}", path)) == (snapshot / files[0], COMMIT)
    assert sorted(str(each.relative_to(snapshot)) for each in snapshot.rglob("*.*")) == files


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("owner/name:Q4_0", "has no 'Q4_0' file: its GGUF files are M-1B-Q6_K.gguf, "),
        ("owner/name:", "has no '' file"),
        ("owner/name:Q6_K", "several Q6_K files.*M-1B-Q6_K.gguf, M-7B-Q6_K.gguf"),
        ("owner/name", "give owner/name:TYPE, where TYPE is one of BF16, F16, "),
        ("owner/name:Q4_K_S", "lacks M-Q4_K_S.gguf.*tprank download owner/name:Q4_K_S"),
        ("absent.gguf", "is not a folder or a file"),
    ],
)
def test_a_tag_that_names_no_one_file_is_refused(monkeypatch, snapshot, model, cause):  # noqa: F811
    offer(monkeypatch, snapshot, dict.fromkeys(PUBLISHED, ""), online=False)
    with pytest.raises(StartupError, match=cause):
        hub.fetch(model)


def test_a_cached_file_is_served_offline_by_the_real_client(snapshot):  # noqa: F811
    (snapshot / "M-Q4_K_M.gguf").write_text("")
    assert hub.fetch("owner/name:Q4_K_M") == snapshot / "M-Q4_K_M.gguf"
    with pytest.raises(StartupError, match="has no Q8_0 file, and the hub is out of reach"):
        hub.fetch("owner/name:Q8_0")


def test_a_tag_is_downloaded_alone_and_served(tmp_path, monkeypatch, original):
    (published := tmp_path / "published").mkdir()
    for name in ("M-Q4_K_M.gguf", "M-Q8_0.gguf"):
        write(published / name, *original, lambda _, name=name: Type.Q8_0 if "Q8" in name else Type.Q4_0)
    log = tmp_path / "hub.log"
    with background([sys.executable, private_hub.__file__, published, "token", "0"], log):
        wait_until(lambda: log.read_text().endswith("\n"))
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{log.read_text().split()[-1]}", "HF_TOKEN": "token"}
        for name, value in (variables | {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}).items():
            monkeypatch.setenv(name, value)
        with tprank.serve(f"{private_hub.MODEL}:Q4_K_M", ranks=2, quiet=True) as server, server.client() as client:
            info, answer = client.info(), client.generate("Hello", max_tokens=3, ignore_eos=True)
    assert (info["revision"], info["weights"], len(answer.token_ids)) == (private_hub.COMMIT, "Q4_0", 3)
    assert [file.name for file in (tmp_path / "cache").glob("*/snapshots/*/*")] == ["M-Q4_K_M.gguf"]
    assert "Q8_0" not in log.read_text()
