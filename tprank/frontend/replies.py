"""What a task has produced, as reply bodies."""

from tprank.engine.tasks.beam_search import BeamSearchTask
from tprank.engine.tasks.generate import Choice, GenerateTask
from tprank.engine.tasks.pooling import PoolingTask, Result
from tprank.engine.tasks.score import ScoreTask
from tprank.errors import TprankError
from tprank.protocol.wire import Body, error_body

Work = GenerateTask | BeamSearchTask | ScoreTask | PoolingTask


def progress(task: Work) -> list[Body]:
    """Chunks of the tokens not yet taken, if the task has any that are final."""
    return _chunks(task) if isinstance(task, GenerateTask) else []


def result(task: Work, earlier: list[Body]) -> Body:
    cached = task.cached_tokens or 0
    if isinstance(task, ScoreTask):
        tops = {} if task.alternatives is None else {"top_logprobs": [token.alternatives for token in task.scored]}
        return {"type": "result", "token_ids": task.targets, "logprobs": task.logprobs, "cached_tokens": cached, **tops}
    if isinstance(task, PoolingTask):
        results = [_encoded(result, "labels" in task.about) for result in task.results]
        return {"type": "result", "results": results, "prompt_tokens": task.prompt_tokens, **task.about}
    return {
        "type": "result",
        "chunks": earlier + _chunks(task),
        "prompt_tokens": task.prompt_tokens,
        "completion_tokens": sum(choice.length for choice in task.choices),
        "cached_tokens": cached,
        "seed": task.params.seed,
    }


def _encoded(result: Result, as_numbers: bool) -> object:
    if isinstance(result, TprankError):
        return error_body(result)
    return result.tolist() if as_numbers else result.astype("<f4").tobytes()


def _chunks(task: GenerateTask | BeamSearchTask) -> list[Body]:
    return [_chunk(choice, task.params.logprobs is not None) for choice in task.choices if choice.unsent]


def _chunk(choice: Choice, with_logprobs: bool) -> Body:
    tokens, choice.unsent = choice.unsent, []
    chunk: Body = {
        "index": choice.index,
        "text": choice.text.take(),
        "token_ids": [token.id for token in tokens],
        "finish_reason": choice.finish_reason,
    }
    if with_logprobs:
        chunk["logprobs"] = [token.logprob for token in tokens]
        chunk["top_logprobs"] = [token.alternatives for token in tokens]
    return chunk
