"""Rank 0's extra parts, wired together: input processor, engine and service."""

from collections.abc import Callable
from pathlib import Path

from tprank.batch import BLOCK_TOKENS
from tprank.engine.engine import Engine
from tprank.frontend.input_processor import InputProcessor
from tprank.frontend.pooling_input import PoolingInputProcessor
from tprank.frontend.service import RankHooks, Service
from tprank.protocol.listener import Listener
from tprank.protocol.wire import Body
from tprank.rank.control_channel import ControlChannel
from tprank.settings import Settings
from tprank.version import __version__
from tprank.weights.checkpoint import fingerprint
from tprank.worker.worker import Worker


def assemble(
    settings: Settings,
    control: ControlChannel,
    listener: Listener,
    worker: Worker,
    folder: Path,
    mpi: str,
    should_stop: Callable[[], bool],
) -> tuple[Service, Body]:
    """The service, and what it answers to `info`."""
    capacity = worker.capacity
    processor: InputProcessor | PoolingInputProcessor
    if worker.description["kind"] == "encoder":
        processor = PoolingInputProcessor.load(folder, capacity, settings.max_context, settings.trust_remote_code)
    else:
        processor = InputProcessor.load(folder, capacity, settings.chat_template, settings.trust_remote_code)
    engine = Engine(worker, capacity, settings.prefix_cache, settings.speculation, worker.draft_model())
    info = worker.description | {
        "version": __version__,
        "model": settings.model,
        "revision": None if Path(settings.model).is_dir() else folder.name,
        "fingerprint": fingerprint(folder, settings.chat_template),
        "draft": settings.draft,
        "mpi": mpi,
        "vocab_size": capacity.vocab_size,
        "max_context": capacity.max_context,
        "max_batch_tokens": capacity.max_batch_tokens,
        "kv_cache_tokens": capacity.kv_blocks * BLOCK_TOKENS,
        **processor.describe(),
        "ranks": [rank | {"replica": control.replica} for rank in worker.description["ranks"]],
    }
    hello = {"version": __version__, "deployment": control.deployment, "replica": control.replica}
    host = RankHooks(hello, info, control.keys, worker.tick, worker.meters, should_stop, on_drain=control.stopping)
    return Service(listener, processor, engine, settings, host), info
