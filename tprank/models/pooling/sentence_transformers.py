"""What a checkpoint's sentence-transformers files say about its use. Each setting is honoured, or refused by name."""

from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NoReturn, Self, TypeVar

import numpy as np
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt, TypeAdapter, ValidationError

from tprank.errors import StartupError
from tprank.models.pooling import pooler
from tprank.models.pooling.pooler import Dense, LayerNorm, Pooler, Stage
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.files import CONFIG, MODULES, SENTENCE_CONFIGS, read_json
from tprank.weights.source import open_source

MODEL_FILE = "config_sentence_transformers.json"

_ACTIVATIONS: dict[str, Stage] = {
    "Identity": pooler.identity,
    "Tanh": np.tanh,
    "ReLU": pooler.relu,
    "GELU": pooler.gelu,
    "Sigmoid": pooler.sigmoid,
}
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""The older layout of a pooling's config, in the order in which the results are joined."""


class _File(BaseModel):
    """A field that isn't declared may change the result, so it is refused."""

    model_config = ConfigDict(strict=True, extra="forbid", protected_namespaces=())


class _Module(BaseModel):
    path: str
    type: str


class _Model(_File):
    version: Any = Field(None, alias="__version__")
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None
    similarity_fn_name: Any = None
    keep_in_fp32_modules: Any = None


class _TokenizerArguments(_File):
    model_max_length: PositiveInt | None = None


class _TextOutput(_File):
    method: Literal["forward"]
    method_output_name: Literal["last_hidden_state", "logits"]


class _MessageOutput(_TextOutput):
    format: Literal["flat", "structured", "auto"] = "auto"


class _Modalities(_File):
    text: _TextOutput | None = None
    message: _MessageOutput | None = None


class _TemplateArguments(_File):
    add_generation_prompt: bool = False


class _Processing(_File):
    chat_template: _TemplateArguments = _TemplateArguments()


class _Input(_File):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    tokenizer_args: _TokenizerArguments = _TokenizerArguments()
    model_args: _File = _File()
    config_args: _File = _File()
    transformer_task: Literal["feature-extraction", "sequence-classification"] = "feature-extraction"
    modality_config: _Modalities = _Modalities()
    processing_kwargs: _Processing = _Processing()
    module_output_name: Literal["token_embeddings", "scores"] = "token_embeddings"
    unpad_inputs: Any = None


class _Pooling(_File):
    embedding_dimension: int = Field(validation_alias=AliasChoices("embedding_dimension", "word_embedding_dimension"))
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _OnEmbedding(_File):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _Dense(_OnEmbedding):
    in_features: int
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


Parsed = TypeVar("Parsed", bound=_File)


@dataclass(frozen=True)
class MessageFormat:
    """How a model's inputs become the messages of its chat template."""

    content: Literal["flat", "structured", "auto"] = "auto"  # a string, a list of parts, or what the template reads
    add_generation_prompt: bool = False


@dataclass(frozen=True)
class SentenceTransformersConfig:
    """A checkpoint without the files is used as sentence-transformers would use it: the mean of its states."""

    embedding: Pooler
    max_length: int | None  # in tokens
    lower_case: bool
    prompts: dict[str, str]
    default_prompt: str
    prompted: str  # the operation that the prompts are for
    score_activation: str | None  # a cross-encoder's, as the path of a torch class
    messages: MessageFormat | None  # if the files put inputs through the chat template

    @classmethod
    def read(cls, folder: Path, width: int) -> Self:
        modules = _modules(folder)
        model = _parse(_Model, folder / MODEL_FILE) if modules else _Model()
        paths = [folder / name for name in SENTENCE_CONFIGS if modules and (folder / name).exists()]
        inputs = _parse(_Input, paths[0]) if paths else _Input()
        reranks = model.model_type == "CrossEncoder"
        if reranks and len(modules) > 1:
            _refuse(folder / MODULES, f"a {modules[1][0]} module", "a cross-encoder's head must be the model's own")
        embedding = _embedding(folder, modules[1:], width) if modules and not reranks else Pooler(("mean",), (), width)
        prompts = {name: prompt or "" for name, prompt in model.prompts.items()}
        if model.default_prompt_name is not None and model.default_prompt_name not in prompts:
            _refuse(
                folder / MODEL_FILE, f"default_prompt_name = {model.default_prompt_name!r}", "no prompt has that name"
            )
        messages = None
        if message := inputs.modality_config.message:
            messages = MessageFormat(message.format, inputs.processing_kwargs.chat_template.add_generation_prompt)
        return cls(
            replace(embedding, width=min(embedding.width, model.truncate_dim or embedding.width)),
            inputs.tokenizer_args.model_max_length or inputs.max_seq_length,
            inputs.do_lower_case,
            prompts,
            "" if model.default_prompt_name is None else prompts[model.default_prompt_name],
            "classify" if reranks else "embed",
            model.activation_fn,
            messages,
        )


def torch_class(path: str) -> str:
    """The name of a class of torch's; any other path, whole."""
    return path.rpartition(".")[2] if path.startswith("torch.") else path


def _refuse(path: Path, what: str, reason: str) -> NoReturn:
    raise StartupError(f"{path} has {what}, which tprank can't serve: {reason}")


def _parse(kind: type[Parsed], path: Path, fields: dict[str, Any] | None = None) -> Parsed:
    if fields is None:
        fields = read_json(path) if path.exists() else {}
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(map(str, fault["loc"]))
        if fault["type"] == "missing":
            raise StartupError(f"{path} is missing, or lacks {name}") from None
        unknown = fault["type"] == "extra_forbidden"
        reason = "it has no such setting" if unknown else fault["msg"].replace("Input", "it", 1)
        _refuse(path, f"{name} = {fault['input']!r}", reason)


def _modules(folder: Path) -> list[tuple[str, Path]]:
    """The kind and the folder of each module, of which the first is the model itself."""
    path = folder / MODULES
    if not path.exists():
        return []
    try:
        listed = TypeAdapter(list[_Module]).validate_json(path.read_bytes())
    except (OSError, ValidationError):
        raise StartupError(f"{path} must be a JSON list of modules, each with a path and a type") from None
    modules = []
    for module in listed:
        inner = PurePosixPath(module.path)
        if not module.type.startswith("sentence_transformers."):
            _refuse(path, f"a module of type {module.type!r}", "it runs no code of the checkpoint's")
        if inner.is_absolute() or ".." in inner.parts:
            _refuse(path, f"a module at {module.path!r}", "a module lies inside the model's folder")
        modules.append((module.type.rpartition(".")[2], folder / inner))
    if modules[:1] != [("Transformer", folder)]:
        first = f"{listed[0].type} at {listed[0].path!r}" if listed else "nothing"
        _refuse(path, f"{first} as its first module", "that must be a Transformer in the model's own folder")
    return modules


def _embedding(folder: Path, modules: list[tuple[str, Path]], width: int) -> Pooler:
    if not modules or modules[0][0] != "Pooling":
        _refuse(
            folder / MODULES, f"{modules[0][0] if modules else 'nothing'} after the Transformer", "it needs Pooling"
        )
    pooling = _pooling(modules[0][1] / CONFIG, width)
    stages: list[Stage] = []
    width = pooling.width
    for kind, inner in modules[1:]:
        if kind == "Dense":
            stages.append(dense := _dense(inner, width))
            width = len(dense.weight)
        elif kind == "Normalize":
            if inner != folder:  # whose config.json is the model's
                _parse(_OnEmbedding, inner / CONFIG)
            stages.append(pooler.normalise)
        elif kind == "LayerNorm":
            tensors = Checkpoint(open_source(inner))
            weight, bias = (pooler.read_floats(tensors, f"norm.{name}", width) for name in ("weight", "bias"))
            stages.append(LayerNorm(weight, bias))
        elif kind != "Dropout":
            _refuse(
                folder / MODULES, f"a {kind} module", "after Pooling it has Dense, LayerNorm, Normalize and Dropout"
            )
    return replace(pooling, stages=tuple(stages), width=width)


def _pooling(path: Path, width: int) -> Pooler:
    fields = read_json(path)
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if fields.pop(flag, False)]
    pooling = _parse(_Pooling, path, fields)
    named = [pooling.pooling_mode] if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
    modes = named or flagged or ["mean"]
    for mode in modes:
        if mode not in pooler.POOLINGS:
            _refuse(path, f"pooling_mode = {mode!r}", f"it supports {', '.join(pooler.POOLINGS)}")
    return Pooler(tuple(modes), (), len(modes) * width, pooling.include_prompt)


def _dense(folder: Path, width: int) -> Dense:
    config = _parse(_Dense, folder / CONFIG)
    if config.in_features != width:
        _refuse(folder / CONFIG, f"in_features = {config.in_features}", f"the module before it gives {width} values")
    activation = _ACTIVATIONS.get(torch_class(config.activation_function))
    if activation is None:
        reason = f"it supports torch's {', '.join(_ACTIVATIONS)}"
        _refuse(folder / CONFIG, f"activation_function = {config.activation_function!r}", reason)
    checkpoint, shape = Checkpoint(open_source(folder)), (config.out_features, width)
    dense = Dense.read(checkpoint, "linear", shape, activation, config.bias)
    if not config.use_residual:
        return dense
    same = config.out_features == width
    return replace(dense, shortcut=pooler.identity if same else Dense.read(checkpoint, "residual", shape, bias=False))
