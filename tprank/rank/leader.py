"""Rank 0's extra parts, wired together: intake, engine and service."""

from collections.abc import Callable
from pathlib import Path

from tprank.batch import BLOCK_TOKENS
from tprank.engine.encoders import EncoderEngine
from tprank.engine.engine import Engine
from tprank.frontend.intake import Intake
from tprank.frontend.service import Host, Service
from tprank.frontend.texts import TextIntake
from tprank.protocol.listener import Listener
from tprank.protocol.wire import Body
from tprank.rank.owners import Owner
from tprank.settings import Settings
from tprank.version import __version__
from tprank.weights.identity import fingerprint
from tprank.worker.worker import Worker


def assemble(
    settings: Settings,
    owner: Owner,
    listener: Listener,
    worker: Worker,
    folder: Path,
    mpi: str,
    should_stop: Callable[[], bool],
) -> tuple[Service, Body]:
    """The service, and what it answers to `info`."""
    capacity = worker.capacity
    intake: Intake | TextIntake
    engine: Engine | EncoderEngine
    if worker.description["kind"] == "encoder":
        intake = TextIntake.load(folder, capacity, settings.max_context, settings.trust_remote_code)
        engine = EncoderEngine(worker.run, capacity)
    else:
        intake = Intake.load(folder, capacity, settings.chat_template, settings.trust_remote_code)
        engine = Engine(worker.run, capacity, settings.prefix_cache, settings.speculation)
    info = worker.description | {
        "version": __version__,
        "model": settings.model,
        "revision": None if Path(settings.model).is_dir() else folder.name,
        "fingerprint": fingerprint(folder, settings.chat_template),
        "mpi": mpi,
        "vocab_size": capacity.vocab_size,
        "max_context": capacity.max_context,
        "max_batch_tokens": capacity.max_batch_tokens,
        "kv_cache_tokens": capacity.kv_blocks * BLOCK_TOKENS,
        **intake.describe(),
        "ranks": [rank | {"replica": owner.replica} for rank in worker.description["ranks"]],
    }
    hello = {"version": __version__, "deployment": owner.deployment, "replica": owner.replica}
    host = Host(hello, info, owner.keys, worker.tick, worker.meters, should_stop, on_drain=owner.stopping)
    return Service(listener, intake, engine, settings, host), info
