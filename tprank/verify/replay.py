"""`verify`'s requests again, on one rank in this process, with kernels of the caller's choice."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tprank.backends.native.backend import NativeBackend
from tprank.batch import BLOCK_TOKENS
from tprank.engine.engine import Engine
from tprank.engine.executor import Executor
from tprank.engine.sampler import Reducer
from tprank.engine.sequence import Output, Sequence, Source, Task
from tprank.engine.tasks.pooling import PoolingSequence, PoolingTask
from tprank.engine.tasks.score import ScoreTask
from tprank.frontend.framing import for_classifier
from tprank.frontend.generation_config import GenerationConfig
from tprank.kernels import dispatch
from tprank.kernels.interface import Kernels
from tprank.models.pooling.classifier import read_classifier
from tprank.models.pooling.pooler import Pooler
from tprank.models.pooling.sentence_transformers import SentenceTransformersConfig
from tprank.models.registry import declare, native_config
from tprank.models.runtime.model_runner import ModelRunner
from tprank.settings import Settings
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.hub import fetch_model
from tprank.weights.source import open_source

Tokens = list[list[int]]


def replayed_values(
    settings: Settings, kernels: Kernels, kv_dtype: str, rows: int, prompts: Tokens, answers: Tokens
) -> list[float]:
    """What `reference_values` gives, from tprank's own model in steps of `rows` tokens."""
    _, folder, lora = fetch_model(settings)
    _, _, blueprint = declare(folder, settings.trust_remote_code, lora)
    blueprint = replace(blueprint, max_context=settings.max_context or blueprint.max_context)
    longest = max(len(prompt) + len(answer) for prompt, answer in zip(prompts, answers, strict=True))
    longest *= 2 if blueprint.pools else 1  # a BART classifier's text is its source too
    blocks = longest // BLOCK_TOKENS + 2  # a source and its answer may each end inside a block
    backend = NativeBackend(kernels, settings.weights, settings.activations, kv_dtype)
    model = ModelRunner.alone(blueprint, backend, settings.weights, blocks, rows, kv_dtype)
    return _encoded(model, folder, prompts) if blueprint.pools else _scored(model, folder, prompts, answers)


def _outputs(model: ModelRunner, task: Task) -> Iterator[Output]:
    engine = Engine(
        Executor(model.step, Reducer(dispatch.rounder())), model.capacity, prefix_cache=False, speculation=False
    )
    engine.add(task)
    while engine.busy:
        for update in engine.step().values():
            if update.error:
                raise update.error
            yield from update.outputs


def _scored(model: ModelRunner, folder: Path, prompts: Tokens, answers: Tokens) -> list[float]:
    start = GenerationConfig.load(folder, model.capacity, None).start_id
    values: list[float] = []
    for prompt, answer in zip(prompts, answers, strict=True):
        if start is None:
            task = ScoreTask(0, prompt[:1], prompt[1:] + answer)
        else:
            task = ScoreTask(0, [start], answer).given(source=Source(tuple(prompt)))
        tokens = (token for output in _outputs(model, task) for token in output.tokens)
        values += [token.logprob for token in tokens if token.logprob is not None]
    return values


def _encoded(model: ModelRunner, folder: Path, prompts: Tokens) -> list[float]:
    config = native_config(folder)
    usage = SentenceTransformersConfig.read(folder, config.hidden_size)
    classifier = read_classifier(config, Checkpoint(open_source(folder)), usage.score_activation)
    values: list[float] = []

    def pooled(pool: Pooler, sequence: Sequence) -> list[float]:
        (output,) = _outputs(model, PoolingTask(0, {0: sequence}, config.hidden_size))
        assert output.states is not None
        return list(pool(output.states, 0).tolist())

    for prompt in prompts:
        if not model.capacity.max_source_tokens:
            values += pooled(usage.embedding, PoolingSequence(prompt))
        if classifier:
            text = for_classifier(PoolingSequence(prompt), classifier, is_causal=bool(model.capacity.cache_groups))
            values += pooled(classifier.logits, text)
    return values
