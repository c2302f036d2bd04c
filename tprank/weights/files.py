"""Which files of a model's folder hold what."""

import json
from pathlib import Path
from typing import Any

from tprank.errors import StartupError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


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
