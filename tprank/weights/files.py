"""Which files of a model's folder hold what."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from tprank.errors import StartupError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MODULES = "modules.json"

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
"""The small files of a text decoder. Stored fingerprints cover these, in this order."""

OTHER_FILES = [
    MODULES,
    "sentence_bert_config.json",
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
"""Those of sentence-transformers, of image processors and of less common tokenizers."""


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
    """The names of the files that should hold the tensors. As in transformers, a single file wins over an index."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(name, str) for name in files.values()):
        raise StartupError(f"{folder / INDEX} has no weight_map from tensors to files")
    return sorted(set(files.values()))


def module_files(folder: Path) -> list[str]:
    """What the sentence-transformers modules that have folders of their own (pooling, dense) may keep in them."""
    try:
        paths = [PurePosixPath(module["path"]) for module in json.loads((folder / MODULES).read_bytes())]
    except (OSError, KeyError, TypeError, ValueError):  # whoever needs the modules reports a damaged list
        return []
    inside = [path for path in paths if path.parts and not path.is_absolute() and ".." not in path.parts]
    return [str(path / name) for path in inside for name in (CONFIG, WEIGHTS, "pytorch_model.bin")]
