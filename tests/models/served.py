"""Requests answered by a server's own frontend and engine, without its socket. Needs neither ZeroMQ nor MPI."""

from dataclasses import dataclass

import numpy as np

from tprank.client.results import Completion
from tprank.engine.engine import Engine
from tprank.errors import TprankError
from tprank.frontend.input_processor import load_processor
from tprank.frontend.tokenizer_loading import load_tokenizer
from tprank.models.families import types_of
from tprank.protocol import requests, wire
from tprank.settings import Settings
from tprank.weights.source import open_source


@dataclass
class Served:
    replies: list
    info: dict
    stats: dict
    meters: list = None
    guesses: dict = None  # of a draft model, by the choice and the tokens before them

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


def answer(executor, capacity, folder, options, rounds, blueprint=None):
    """The requests of a round share their steps, and a round begins when the one before has ended.

    Without a `blueprint`, an encoder pools and any other model writes.
    """
    trust = options.get("trust_remote_code", False)
    is_encoder = open_source(folder).fields["model_type"] in types_of("encoder")
    writes, pools = (blueprint.has_lm_head, blueprint.pools) if blueprint else (not is_encoder, is_encoder)
    settings = Settings(model=str(folder), max_context=options.get("max_context"))
    processor = load_processor(folder, capacity, load_tokenizer(folder, trust), settings, writes=writes, pools=pools)
    draft = executor.draft_model() if hasattr(executor, "draft_model") else None
    engine = Engine(executor, capacity, prefix_cache=True, speculation=options.get("speculation", True), draft=draft)
    adapters = blueprint.lora.names if blueprint else ()
    answers = [answer for bodies in rounds for answer in answer_round(processor, engine, bodies, adapters)]
    return {"replies": answers, "info": processor.describe(), "stats": engine.stats()}


def answer_round(processor, engine, bodies, adapters=()):
    """A request with `cancel_after` is removed once it has had so many updates, and answered with an error."""
    outcomes, clients, patience = [], {}, {}
    for client, body in enumerate(map(dict, bodies)):
        patience[client] = body.pop("cancel_after", -1)
        try:
            outcomes.append(reply := processor.process(client, requests.parse(body)))
        except TprankError as error:
            outcomes.append(error)
        else:
            if not reply.done:
                clients[reply.task] = client
                reply.task.set_scope(b"", requests.adapter_number(body.get("lora"), adapters))
                engine.add(reply.task)
    while engine.busy:
        for task, update in engine.step().items():
            for choice in outcomes[clients[task]].update(update):
                engine.finish_choice(task, choice)
            outcomes[clients[task]] = update.error or outcomes[clients[task]]
            patience[clients[task]] -= 1
            if not patience[clients[task]]:
                engine.remove(task)
                outcomes[clients[task]] = TprankError("cancelled")
    return [wire.error_body(one) if isinstance(one, TprankError) else one.result([]) for one in outcomes]


def generate(prompt=None, **params):
    return {"op": "generate", "prompt": prompt, "seed": 0, **params}


def score(prompt, continuation=None, **params):
    return {"op": "score", "prompt": prompt, "continuation": continuation, **params}


def embed(texts, **params):
    return {"op": "embed", "texts": texts, **params}


def classify(texts, **params):
    return {"op": "classify", "texts": texts, **params}


def entities(texts, **params):
    return {"op": "entities", "texts": texts, **params}


def rows(reply):
    """Of an encoder's reply."""
    return np.array([np.frombuffer(row, "<f4") if isinstance(row, bytes) else row for row in reply["results"]])
