"""One rank of test_lockstep.py's jobs. It runs each model of FOLDER/plan.json in every way, and saves the logits."""

import json
import random
import sys
import time
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from tprank.backends.device import Device
from tprank.batch import Batch
from tprank.engine.sampler import RowNeed
from tprank.engine.speculation.costs import StepCosts
from tprank.errors import StartupError
from tprank.kernels import dispatch
from tprank.parallel.group import Group
from tprank.parallel.placement import Placement
from tprank.settings import Settings
from tprank.verify import audit
from tprank.worker import build
from tprank.worker.messages import Command
from tprank.worker.meter import Meter

AUDIT_TOLERANCE = 1e-4


def make_batch(pieces, wanted=None, copies=(), groups=1):
    """A piece is (tokens, first position, block table). By default every row wants logits.

    Each of the cache's `groups` gets its own block for each of those named.
    """
    tokens = [token for piece, _, _ in pieces for token in piece]
    arrays = (
        tokens,
        [start + offset for piece, start, _ in pieces for offset in range(len(piece))],
        np.cumsum([0] + [len(piece) for piece, _, _ in pieces]),
        [np.multiply(table, groups) + group for group in range(groups) for _, _, table in pieces],
        np.reshape([np.multiply(copy, groups) + group for copy in copies for group in range(groups)], (-1, 2)),
        range(len(tokens)) if wanted is None else wanted,
    )
    return Batch(*(np.array(array, np.int32) for array in arrays))


def run(worker, pieces, **options):
    batch = make_batch(pieces, groups=len(worker.capacity.cache_groups), **options)
    if worker.capacity.state_slots:  # a sequence's state has the number of its first block
        slots = np.array([table[0] for tokens, _, table in pieces for _ in tokens], np.int32)
        batch = replace(batch, state_slots=slots, state_saves=np.full_like(slots, -1))
    worker.submit(batch, [RowNeed(slice(None), None)])
    return worker.collect()[0].values


def alone(worker, prompts):
    return np.concatenate([run(worker, [(prompt, 0, range(5))]).copy() for prompt in prompts])


def chunked(worker, prompts, share_wanted):
    """All prompts together, in random chunks and scattered blocks. Rows that wanted no logits are NaN."""
    rng = random.Random(0)
    tables = np.reshape(rng.sample(range(20), 15), (3, 5))
    firsts = np.cumsum([0, *map(len, prompts)])
    logits, done = np.full((firsts[-1], worker.capacity.vocab_size), np.nan, np.float32), [0] * 3
    while pending := [index for index in rng.sample(range(3), 3) if done[index] < len(prompts[index])]:
        pieces, rows = [], []
        for index in pending:
            piece = prompts[index][done[index] :][: rng.choice([1, 1, 2, 7, 19])]
            pieces.append((piece, done[index], tables[index]))
            rows += [firsts[index] + done[index] + offset for offset in range(len(piece))]
            done[index] += len(piece)
        wanted = [row for row in range(len(rows)) if rng.random() < share_wanted]
        logits[[rows[row] for row in wanted]] = run(worker, pieces, wanted=wanted)
    return logits


def forked(worker, prompt):
    """Rows 21 onwards of a prompt that shares one block with another sequence, and copies its second."""
    run(worker, [(prompt[:21], 0, [7, 8])], wanted=[])
    worker.tick()
    pieces = [([5] * 9, 21, [7, 8, 0, 0, 0]), (prompt[21:], 21, [7, 19, 18, 17, 16])]
    return run(worker, pieces, copies=[(8, 9), (9, 19)])[9:].copy()


class Stumbling:
    """Kernels that sometimes stall first, so that any rank may be the last at any gather."""

    def __init__(self, kernels):
        self._kernels = kernels

    def __getattr__(self, name):
        def call(*arguments):
            if random.random() < 0.1:
                time.sleep(0.003)
            return getattr(self._kernels, name)(*arguments)

        return call


class Started:
    """A rank's worker, which on rank 0 also answers for its executor."""

    def __init__(self, loaded, rank):
        self.loaded, self.capacity, self.description = loaded, loaded.worker.capacity, loaded.description
        self.guesses = {}
        self._executor = None if rank else build.executor_of(loaded.worker)

    def __getattr__(self, name):
        return getattr(self._executor, name)

    def follow(self):
        build.follow(self.loaded.worker)

    def draft_model(self):
        """It notes its `guesses`. Its costs are fixed, so that no count depends on the load."""
        model = build.draft_model_of(self.loaded, self._executor)

        def run(batch, needs):
            results = model.run(batch, needs)
            for (_, need), result in zip(needs, results, strict=True):
                self.guesses[repr((need.choice, need.tokens))] = repr(result)
            return results

        return model and model._replace(run=run, costs=StepCosts(0.1))


def start(folder, threads=1, wrapper=None, hosts=None, memory=None, earlier_cache_tokens=0, **options):
    """The native kernels run inside one of WRAPPERS. `hosts` are names for the ranks' hosts, with so much `memory`."""
    settings, real_start = Settings(model=str(folder), **{"kv_cache_tokens": 310, **options}), dispatch.start
    draft, lora = (name and Path(name) for name in (settings.draft, settings.plain_lora))
    lora = lora or {name: Path(path) for name, path in settings.adapters.items()}
    with ExitStack() as patches:
        patches.enter_context(patch.object(dispatch, "start", lambda *given: WRAPPERS[wrapper](real_start(*given))))
        if hosts:
            host = hosts[Group().rank]
            patches.enter_context(patch("socket.gethostname", return_value=host))
        if memory:
            patches.enter_context(patch.object(Device, "free_memory", return_value=memory[host]))
        group, placement = Group(settings.collectives), Placement((0,), threads)
        options = lambda *_: None, draft, earlier_cache_tokens, lora
        return Started(build.load_worker(group, Path(folder), settings, placement, *options), group.rank)


def audited(kernels):
    """Kernels that raise unless each result is their reference's. All ranks end if one raises."""
    record = audit.Audit(kernels)

    def call(name, *arguments):
        result = getattr(record.kernels, name)(*arguments)
        assert record.errors[name] <= AUDIT_TOLERANCE, f"{name} is {record.errors[name]:.2g} from its reference"
        return result

    return audit.replaced(kernels, **{name: partial(call, name) for name in audit.FORWARD_KERNELS})


def unrounded(kernels):
    """Matmuls that round are audited, and the model goes on with what they would give if they didn't round."""
    rounding, exact = audited(kernels), audit.unrounded(kernels)

    def both(name, out, *arguments):
        getattr(rounding, name)(out.copy(), *arguments)
        getattr(exact, name)(out, *arguments)

    return audit.replaced(kernels, **{name: partial(both, name) for name in audit.MATMULS if name != "matmul"})


WRAPPERS = {None: lambda kernels: kernels, "stumbling": Stumbling, "audited": audited, "unrounded": unrounded}


def serve(rank, folder, prompts, **options):
    worker = start(folder, **options)
    if rank:
        worker.follow()
        return {}, None
    logits = {
        "alone": alone(worker, prompts),
        "chunked": chunked(worker, prompts, 1),
        "sparse": chunked(worker, prompts, 0.1),
        "forked": forked(worker, prompts[0]),
    }
    worker.stop()
    return logits, worker.description | vars(worker.capacity)


def start_ups(rank, last, folders):
    """The error, or else the kernels, of start-ups in which something is amiss."""

    def outcome(fault=None, folder=folders["llama"], **options):
        try:
            with fault or nullcontext():
                return start(folder, **options).description["kernels"]
        except StartupError as error:
            return str(error)

    portable = {"native-portable": dispatch.native_sets()["native-portable"]}
    sound = portable["native-portable"]
    newer = {"native-newer": sound} | portable
    suspect = SimpleNamespace(**vars(sound) | ({"norm": lambda *_: None} if last else {}))
    return {
        "context": outcome(max_context=513),
        "cache": outcome(kv_cache_tokens=10**9),
        "memory": outcome(patch.object(Device, "free_memory", return_value=1000)),
        "unbuilt": outcome(patch.object(dispatch, "native_sets", dict), kernels="native"),
        "one unbuilt": outcome(patch.object(dispatch, "native_sets", dict) if last else None),
        "one older processor": outcome(patch.object(dispatch, "native_sets", portable.copy) if last else None),
        "one newer processor": outcome(patch.object(dispatch, "native_sets", (newer if last else portable).copy)),
        "one faulty set": outcome(patch.object(dispatch, "native_sets", ({"native-faulty": suspect} | portable).copy)),
        "no sound set": outcome(
            patch.object(dispatch, "native_sets", {"native-portable": suspect}.copy), kernels="native"
        ),
        "version": outcome(patch.object(build, "__version__", "0.0.0") if last else None),
        "checkpoint": outcome(folder=folders["fine-tune" if last else "llama"]),
        "options": outcome(max_batch_tokens=8 + rank),
    }


def bytes_read(folder):
    """What this rank's meter is told of one step in which two sequences reach the positions 4 and 22."""
    worker = start(folder)
    with patch.object(Meter, "record") as record:
        worker.loaded.worker.run(Command.STEP, make_batch([([5] * 5, 0, [0, 0]), ([5] * 23, 0, [1, 2])]))
    return record.call_args.args[2]


def default_blocks(folder):
    with patch.object(Device, "free_memory", return_value=40 << 20):
        return start(folder, kv_cache_tokens=None).capacity.kv_blocks


if __name__ == "__main__":
    root, group = Path(sys.argv[1]), Group("auto")
    plan = json.loads((root / "plan.json").read_text())
    arrays, seen = {}, {}
    for name, (model, options) in plan["runs"].items():
        logits, seen[name] = serve(group.rank, plan["folders"][model], plan["prompts"], **options)
        arrays |= {f"{name}/{way}": array for way, array in logits.items()}
    seen["start-ups"] = group.exchange(start_ups(group.rank, group.rank == group.size - 1, plan["folders"]))
    seen["bytes read"] = group.exchange(bytes_read(plan["folders"]["tied"]))
    seen["default blocks"] = group.exchange(default_blocks(plan["folders"]["llama"]))
    if group.rank == 0:
        np.savez(root / f"{group.size}.npz", **arrays)
        (root / f"{group.size}.json").write_text(json.dumps(seen))
