"""The files that trainers save beside a LoRA adapter, where tprank reads the base model's."""

from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from tprank.errors import StartupError
from tprank.models.config import parse
from tprank.models.options import Config
from tprank.models.pooling.pooler import normalise
from tprank.models.pooling.sentence_transformers import SentenceTransformersConfig
from tprank.terminal import one_line
from tprank.weights.files import CONFIG, MODULES, read_json
from tprank.weights.source import ModelSource


def require_same_settings(lora: Path, base: ModelSource, trust_remote_code: bool) -> None:
    """Refuses an adapter that was trained with another rope or pooling than the base model has."""
    if not ((lora / CONFIG).exists() or (lora / MODULES).exists()):
        return
    config = parse(base, trust_remote_code)
    if (lora / CONFIG).exists() and _trained_rope(lora, config) != _rope(config):
        _refuse(lora, f"its {CONFIG} has other rope parameters than the base model's")
    if (lora / MODULES).exists() and not _pool_alike(lora, base.path, config.get_text_config().hidden_size):
        _refuse(lora, f"its {MODULES} and the files beside it make embeddings in another way than the base model's")


def _rope(config: Config) -> object:
    return getattr(config.get_text_config(), "rope_parameters", None)


def _trained_rope(lora: Path, config: Config) -> object:
    fields = read_json(lora / CONFIG)
    text = config.get_text_config()  # a trainer may have loaded the language model alone
    kind = type(text if fields.get("model_type") == text.model_type else config)
    try:
        return _rope(kind.from_dict(fields))
    except Exception as error:  # its validators raise types of their own
        raise StartupError(f"transformers rejects {lora / CONFIG}: {one_line(str(error))}") from error


def _pool_alike(lora: Path, base: Path, width: int) -> bool:
    """Modules with weights never count as alike, since they were trained with the adapter."""
    tuned, original = (SentenceTransformersConfig.read(folder, width) for folder in (lora, base))
    if any(stage is not normalise for stage in (*tuned.embedding.stages, *original.embedding.stages)):
        return False

    def essence(usage: SentenceTransformersConfig) -> SentenceTransformersConfig:
        """Newer releases save empty prompts, and keep the length in the tokenizer's config."""
        return replace(usage, max_length=None, prompts={name: text for name, text in usage.prompts.items() if text})

    return essence(tuned) == essence(original)


def _refuse(lora: Path, reason: str) -> NoReturn:
    raise StartupError(
        f"tprank can't apply the adapter {lora}: {reason}. Merge it with PEFT's merge_and_unload(), and serve the "
        "result with those files"
    )
