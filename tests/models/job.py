"""One rank of ranks.py's jobs. Each line on rank 0's stdin names an order: a model to load, and requests for it.

Rank 0 has a server's intake and engine, but no socket. A job loads any number of models, and so saves a start each.
"""

import gc
import sys
from pathlib import Path

import msgpack

from tests.worker.job import start
from tprank.engine.encoders import EncoderEngine
from tprank.engine.engine import Engine
from tprank.errors import StartupError, TprankError
from tprank.frontend import replies
from tprank.frontend.intake import Intake
from tprank.frontend.texts import TextIntake
from tprank.parallel.group import Group
from tprank.protocol import requests, wire


def answer(worker, folder, options, rounds):
    """The requests of a round share their steps, and a round begins when the one before has ended."""
    trust = options.get("trust_remote_code", False)
    if worker.description["kind"] == "encoder":
        intake = TextIntake.load(folder, worker.capacity, options.get("max_context"), trust)
        engine = EncoderEngine(worker.run, worker.capacity)
    else:
        intake = Intake.load(folder, worker.capacity, None, trust)
        engine = Engine(worker.run, worker.capacity, prefix_cache=True, speculation=True)
    answers = []
    for bodies in rounds:
        tasks, errors = [], {}
        for client, body in enumerate(bodies):
            try:
                tasks.append(intake.task(client, requests.parse(body)))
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
    return {"replies": answers, "info": worker.description | intake.describe(), "stats": engine.stats()}


def serve(rank, folder, options, rounds):
    worker = start(folder, **options)
    if rank:
        return worker.follow()
    try:
        return answer(worker, Path(folder), options, rounds)
    finally:
        worker.stop()


if __name__ == "__main__":
    group = Group()
    while path := group.exchange(None if group.rank else sys.stdin.readline().strip())[0]:
        try:
            result = serve(group.rank, **msgpack.unpackb(Path(path).read_bytes()))
        except StartupError as error:
            result = {"refusal": str(error)}
        if not group.rank:
            Path(path).with_suffix(".result").write_bytes(msgpack.packb(result))
            print("done", flush=True)
        gc.collect()
        gc.freeze()
