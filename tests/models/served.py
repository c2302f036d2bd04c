"""Requests answered by a server's own intake and engine, without its socket. Needs neither ZeroMQ nor MPI."""

from dataclasses import dataclass

import numpy as np

from tprank.client.results import Completion
from tprank.engine.engine import Engine
from tprank.errors import TprankError
from tprank.frontend import replies
from tprank.frontend.input_processor import InputProcessor
from tprank.frontend.pooling_input import PoolingInputProcessor
from tprank.models.registry import ENCODERS, read_config
from tprank.protocol import requests, wire


@dataclass
class Served:
    replies: list
    info: dict
    stats: dict

    @property
    def completions(self):
        return [Completion.from_reply(reply) for reply in self._results]

    @property
    def logprobs(self):
        """Of all `score` requests, end to end."""
        return np.concatenate([reply["logprobs"] for reply in self._results])

    @property
    def errors(self):
        return [str(wire.error_from(reply)) if reply["type"] == "error" else None for reply in self.replies]

    @property
    def _results(self):
        assert not any(self.errors), self.errors
        return self.replies


def answer(run, capacity, folder, options, rounds):
    """The requests of a round share their steps, and a round begins when the one before has ended."""
    trust = options.get("trust_remote_code", False)
    if read_config(folder, trust).model_type in ENCODERS:
        processor = PoolingInputProcessor.load(folder, capacity, options.get("max_context"), trust)
    else:
        processor = InputProcessor.load(folder, capacity, None, trust)
    engine = Engine(run, capacity, prefix_cache=True, speculation=True)
    answers = []
    for bodies in rounds:
        tasks, errors = [], {}
        for client, body in enumerate(bodies):
            try:
                tasks.append(processor.task(client, requests.parse(body)))
            except TprankError as error:
                tasks.append(error)
            else:
                if tasks[-1].sequences:
                    engine.add(tasks[-1])
        while engine.busy:
            errors |= engine.step()
        outcomes = [errors.get(task) or task for task in tasks]
        answers += [
            wire.error_body(one) if isinstance(one, TprankError) else replies.result(one, []) for one in outcomes
        ]
    return {"replies": answers, "info": processor.describe(), "stats": engine.stats()}


def generate(prompt=None, **params):
    return {"op": "generate", "prompt": prompt, "seed": 0, **params}


def score(prompt, continuation=None, **params):
    return {"op": "score", "prompt": prompt, "continuation": continuation, **params}


def embed(texts, **params):
    return {"op": "embed", "texts": texts, **params}


def classify(texts, **params):
    return {"op": "classify", "texts": texts, **params}


def rows(reply):
    """Of an encoder's reply."""
    return np.array([np.frombuffer(row, "<f4") if isinstance(row, bytes) else row for row in reply["results"]])
