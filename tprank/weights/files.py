"""Which files of a model's folder hold what."""

import json
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from tprank.errors import StartupError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TORCH_WEIGHTS = "pytorch_model.bin"
MODULES = "modules.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

COMMON_FILES = [
    CONFIG,
    INDEX,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
]
"""The small files of a text decoder. Stored fingerprints cover these and the next, in this order."""

SENTENCE_CONFIGS = [
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
]

OTHER_FILES = [
    MODULES,
    *SENTENCE_CONFIGS,
    "config_sentence_transformers.json",
    "preprocessor_config.json",
    "processor_config.json",
    "vocab.txt",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "source.spm",
    "target.spm",
    "target_vocab.json",
    "bpe.codes",
    "dict.txt",
    "tekken.json",
    "tiktoken.model",
]
"""The files of sentence-transformers, of image processors and of less common tokenizers."""

RARE_FILES = [
    ADAPTER_CONFIG,
    *ADAPTER_WEIGHTS,
    "additional_chat_templates/*.jinja",
    "config.*.json",
    "tokenizer.*.json",
    "byte_maps.json",
    "emoji.json",
    "entity_vocab.json",
    "normalizer.json",
    "prophetnet.tokenizer",
    "spm_char.model",
    "vocab-*.json",
    "word_pronunciation.json",
    "word_shape.json",
]
"""Patterns of all else that transformers or tprank heeds in a folder. Stored fingerprints don't cover these."""

VOCABULARY_FILES = ["*.model", "*.tiktoken", "*.vocab", "*vocab*.json", "*vocab*.txt"]
"""Patterns of vocabularies under any name, which a tokenizer with code of its own may read."""

_LFS_POINTER = b"version https://git-lfs"
_FOREIGN = {
    ".gguf": "a GGUF model",
    "/model.bin": "a CTranslate2 model",
    f"/{ADAPTER_CONFIG}": "a PEFT adapter",
    ".onnx": "an ONNX model",
    "/tf_model.h5": "a TensorFlow model",
    "/flax_model.msgpack": "a Flax model",
}
_ORIGINAL = "serve the transformers checkpoint that it was made from, with --weights int8 or int4 for a smaller size"
_CURES = {f"/{ADAPTER_CONFIG}": "it needs its base model, so it can only be the served model or --lora"}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror}") from error
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the tensors, if any. The order of preference is transformers'."""
    for name in (WEIGHTS, TORCH_WEIGHTS):
        if (folder / name).exists():
            return [name]
        if (index := folder / index_of(name)).exists():
            files = read_json(index).get("weight_map")
            if not isinstance(files, dict) or not files or not all(isinstance(file, str) for file in files.values()):
                raise StartupError(f"{index} has no weight_map from tensors to files")
            return sorted(set(files.values()))
    return []


def vocabulary_files(folder: Path) -> list[Path]:
    """The files from which some tokenizer could take its tokens."""
    patterns = ["tokenizer.json", "tokenizer.*.json", "tekken.json", "*.spm", "*.tokenizer", *VOCABULARY_FILES]
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER


def index_of(name: str) -> str:
    return f"{name}.index.json"


def foreign_format(model: str, names: Collection[str]) -> StartupError | None:
    """If these are the files of another program's format, the error that says so."""
    for ending, kind in _FOREIGN.items():
        if any(f"/{name}".endswith(ending) for name in names):
            return StartupError(f"{model} is {kind}, which tprank doesn't read: {_CURES.get(ending, _ORIGINAL)}")
    return None


def no_weights(model: str, names: Collection[str]) -> StartupError:
    missing = f"{model} has no weights: {WEIGHTS} is missing, and so are {TORCH_WEIGHTS} and an index of shards"
    return foreign_format(model, names) or StartupError(missing)


def unmerged_adapter(model: str, evidence: str) -> StartupError:
    return StartupError(
        f"{model} has a PEFT adapter ({evidence}) mixed with its own files, so tprank would serve the untuned "
        "base model: give --lora a folder of the adapter alone, or merge it with merge_and_unload()"
    )


def require_model(model: str, folder: Path, names: Collection[str]) -> None:
    """Refuses a folder that has no config, or that has an adapter. `names` include files not yet downloaded."""
    if not (folder / CONFIG).exists():
        missing = f"{model} has no {CONFIG}: tprank serves models in transformers' format"
        raise foreign_format(model, names) or StartupError(missing)
    if ADAPTER_CONFIG in names and any(name in names for name in ADAPTER_WEIGHTS):
        raise unmerged_adapter(model, ADAPTER_CONFIG)


def is_adapter(names: Collection[str]) -> bool:
    """Whether these are the files of a PEFT adapter, without its base model's."""
    return ADAPTER_CONFIG in names and CONFIG not in names


def module_files(folder: Path) -> list[str]:
    """What the sentence-transformers modules that have folders of their own (pooling, dense) may keep in them."""
    try:
        paths = [PurePosixPath(module["path"]) for module in json.loads((folder / MODULES).read_bytes())]
    except (OSError, KeyError, TypeError, ValueError):  # whoever needs the modules reports a damaged list
        return []
    inside = [path for path in paths if path.parts and not path.is_absolute() and ".." not in path.parts]
    return [str(path / name) for path in inside for name in (CONFIG, WEIGHTS, TORCH_WEIGHTS)]
