"""Tiny checkpoints whose every byte is decided here, so that no library or processor can change their fingerprints.

A token is a byte, and its id is the byte's value. The language models write only lowercase letters and spaces.
"""

import base64
import hashlib
import json
import math
import struct
from pathlib import Path

import numpy as np

BOS, EOS, IMAGE = 256, 257, 258
VOCAB_SIZE, WIDTH, CONTEXT = 259, 32, 512
LABELS = ["bad", "fair", "good"]

DECODER, COMMIT = "tprank-tests/decoder", "0123456789abcdef0123456789abcdef01234567"
"""The decoder is served from a hub cache, because stored files repeat a model's name, and a folder's is its path."""

# The models' answers, as transformers gives them in float64. Greedy tokens, stored ones too, win by 0.004 or more.
GREEDY = {"temperature": 0, "max_tokens": 6}
PROMPT, PROMPT_IDS = "Once", [BOS, *b"Once"]
ANSWER, ANSWER_LOGPROBS = "wlpddd", [-0.1760, -0.6156, -0.4274, -0.0844, -0.1348, -0.3082]
MESSAGES, CHAT_ANSWER = [{"role": "user", "content": "Hi"}], "ydgfjm"
EMBEDDING_START, SCORES = [-0.2897, 0.7086, -1.0521, -0.9171], {"bad": 0.4203, "fair": 0.4355, "good": 0.1442}
IMAGE_PROMPT, IMAGE_ANSWER = "What?", "zwyfyv"
RED_URL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)
RED_PNG = base64.b64decode(RED_URL.partition(",")[2])

_SPECIALS = {"<s>": BOS, "</s>": EOS, "<image>": IMAGE}
_TEMPLATE = (
    "{{ bos_token }}{{ preface }}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content or [] %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_STACK = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = {**_STACK, "vocab_size": VOCAB_SIZE, "max_position_embeddings": CONTEXT}
_LLAMA = {**_TEXT, "model_type": "llama", "bos_token_id": BOS, "eos_token_id": EOS, "tie_word_embeddings": False}


def write_decoder(hub_cache: Path) -> Path:
    """A Llama that samples by default, in the hub's cache as a download of `DECODER` leaves it."""
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}
    files = {
        "config.json": {"architectures": ["LlamaForCausalLM"], **_LLAMA},
        "generation_config.json": {"bos_token_id": BOS, "eos_token_id": EOS, **sampling},
        "chat_template.jinja": _TEMPLATE,
        "model.safetensors": _safetensors(_llama_shapes("")),
    }
    return as_download(hub_cache, DECODER, lambda folder: _write(folder, files | _tokenizer()))


def as_download(hub_cache: Path, name: str, write) -> Path:
    """Has `write` fill the folder in which the hub's cache keeps the model `name`."""
    repository = hub_cache / f"models--{name.replace('/', '--')}"
    folder = write(repository / "snapshots" / COMMIT)
    paths = [path for path in folder.rglob("*") if path.is_file()]
    listing = {str(path.relative_to(folder)): {"size": path.stat().st_size, "blob_id": COMMIT} for path in paths}
    _write(repository / "trees", {f"{COMMIT}.json": {"format_version": 1, "files": listing}})
    _write(repository / "refs", {"main": COMMIT})
    return folder


def write_encoder(folder: Path) -> Path:
    """A BERT with a classifier's head, and sentence-transformers' files with a prompt named `query`."""
    shapes = {
        "bert.embeddings.word_embeddings.weight": (VOCAB_SIZE, WIDTH),
        "bert.embeddings.position_embeddings.weight": (CONTEXT, WIDTH),
        "bert.embeddings.token_type_embeddings.weight": (2, WIDTH),
        "classifier.weight": (len(LABELS), WIDTH),
        "classifier.bias": (len(LABELS),),
    } | _with_biases("bert.", linears=["pooler.dense"], norms=["embeddings.LayerNorm"])
    linears = [f"attention.self.{name}" for name in ("query", "key", "value")]
    linears += ["attention.output.dense", "intermediate.dense", "output.dense"]
    for layer in range(2):
        shapes |= _with_biases(
            f"bert.encoder.layer.{layer}.", linears, ["attention.output.LayerNorm", "output.LayerNorm"]
        )
    config = {"architectures": ["BertForSequenceClassification"], "model_type": "bert", **_TEXT}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
    ]
    files = {
        "config.json": config | {"id2label": dict(enumerate(LABELS))},
        "modules.json": modules,
        "config_sentence_transformers.json": {"prompts": {"query": "query: "}},
        "model.safetensors": _safetensors(shapes),
    }
    _write(folder / "1_Pooling", {"config.json": {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True}})
    return _write(folder, files | _tokenizer())


def write_vision_model(folder: Path) -> Path:
    """A LLaVA that makes 4 tokens of an image."""
    shapes = _llama_shapes("language_model.") | {
        "vision_tower.embeddings.class_embedding": (WIDTH,),
        "vision_tower.embeddings.patch_embedding.weight": (WIDTH, 3, 4, 4),
        "vision_tower.embeddings.position_embedding.weight": (5, WIDTH),
    }
    shapes |= _with_biases("vision_tower.", linears=[], norms=["pre_layrnorm", "post_layernorm"])
    shapes |= _with_biases("multi_modal_projector.", linears=["linear_1", "linear_2"], norms=[])
    linears = [*(f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")), "mlp.fc1", "mlp.fc2"]
    for layer in range(2):
        shapes |= _with_biases(f"vision_tower.encoder.layers.{layer}.", linears, ["layer_norm1", "layer_norm2"])
    files = {
        "config.json": {
            "architectures": ["LlavaForConditionalGeneration"],
            "model_type": "llava",
            "image_token_index": IMAGE,
            "tie_word_embeddings": False,
            "text_config": _LLAMA,
            "vision_config": {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **_STACK},
        },
        "processor_config.json": {
            "processor_class": "LlavaProcessor",
            "image_token": "<image>",
            "patch_size": 4,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
            "image_processor": {
                "image_processor_type": "CLIPImageProcessor",
                "size": {"shortest_edge": 8},
                "crop_size": {"height": 8, "width": 8},
            },
        },
        "chat_template.jinja": _TEMPLATE,
        "model.safetensors": _safetensors(shapes),
    }
    return _write(folder, files | _tokenizer())


def _llama_shapes(prefix):
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCAB_SIZE, WIDTH)) | {"model.norm": (WIDTH,)}
    linears = [*(f"self_attn.{name}" for name in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    for layer in range(2):
        shapes |= {f"model.layers.{layer}.{name}_proj": (WIDTH, WIDTH) for name in linears}
        shapes |= {f"model.layers.{layer}.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    return {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}


def _with_biases(prefix, linears, norms):
    weights = dict.fromkeys(linears, (WIDTH, WIDTH)) | dict.fromkeys(norms, (WIDTH,))
    biases = {f"{prefix}{name}.bias": (WIDTH,) for name in weights}
    return {f"{prefix}{name}.weight": shape for name, shape in weights.items()} | biases


def _tensor(name, shape):
    """The values are bytes of the name's hash, over a power of two, so nothing is rounded."""
    values = np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), np.int8).reshape(shape) / 256
    if name.endswith("lm_head.weight"):
        is_letter = np.isin(np.arange(VOCAB_SIZE), list(b" abcdefghijklmnopqrstuvwxyz"))
        return np.where(is_letter[:, None], values * 4, 0)
    return values + 1 if len(shape) == 1 and name.endswith("weight") else values


def _safetensors(shapes):
    header, data = {}, b""
    for name, shape in sorted(shapes.items()):
        values = _tensor(name, shape).astype("<f4").tobytes()
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(values)]}
        data += values
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + data


def _tokenizer():
    """Byte-level BPE without merges. It puts BOS before a text, and EOS between the halves of a pair."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    invisible = sorted(set(range(256)) - set(visible))
    vocab = {chr(byte): byte for byte in visible} | {chr(256 + place): byte for place, byte in enumerate(invisible)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bos, eos = ({"SpecialToken": {"id": name, "type_id": 0}} for name in ("<s>", "</s>"))
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": id_, "content": name, "special": True, **plain} for name, id_ in _SPECIALS.items()],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [bos, first],
                "pair": [bos, first, eos, second],
                "special_tokens": {
                    name: {"id": name, "ids": [id_], "tokens": [name]} for name, id_ in _SPECIALS.items()
                },
            },
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "</s>",
        },
    }


def _write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        text = json.dumps(content) if isinstance(content, dict | list) else content
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder
