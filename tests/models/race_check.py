"""A backend that computes nothing, and notes what each rank reads and writes of the gathered buffers.

`check` then proves whole steps right under every timing of the ranks, for both kinds of transport. Only sampling
differs between the two: ranks that share memory also share the rows to sample.
"""

from collections import defaultdict
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np

from tprank.kernels.interface import PANEL
from tprank.layers.context import ParallelContext
from tprank.models.runtime.model_runner import ModelRunner, capacity_of, gathered_buffers


@dataclass(frozen=True)
class Region:
    """Part of a gathered buffer; without a key, of one that is a rank's own."""

    key: tuple | None
    rows: range
    columns: range

    @property
    def shape(self):
        return len(self.rows), len(self.columns)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        return replace(self, rows=self.rows[rows], columns=self.columns[columns])

    def reshape(self, rows, columns):
        assert not self.key
        return Region(None, range(rows), range(columns))

    def cells(self, rows=slice(None)):
        return np.ix_(np.array(self.rows, int)[rows], np.array(self.columns, int))


class Recorder:
    """One rank's backend and collectives."""

    panel = PANEL
    interleaves_gates = False

    def __init__(self, shares_memory):
        self.log, self.shares_memory = [], shares_memory

    def _access(self, out, *inputs, written=slice(None)):
        self.log += [("read", x.key, x.cells()) for x in inputs if isinstance(x, Region) and x.key]
        if out and out.key:
            self.log.append(("write", out.key, out.cells(written)))

    copy = add = multiply = divide = take_rows = weighted_sum = _access

    def gate(self, out, x, gates, activation=None):
        self._access(out, x, gates)

    def put_rows(self, out, x, rows):
        self._access(out, x, written=rows)

    def empty(self, rows, columns, precise=False):
        return Region(None, range(rows), range(columns))

    def upload(self, values, precise=False):
        return self.empty(*values.shape)

    def download(self, x):
        self._access(None, x)
        return np.random.default_rng(0).random(x.shape, np.float32) * 9  # as logits, or as tokens

    def sample(self, out, logits, draws):
        self._access(out, *(logits[int(row) : int(row) + 1] for row in draws[:, 0]))

    def run_texts(self, starts, forward):
        return forward()

    def synchronise(self):
        pass

    def lora(self, *_):
        return lambda out, x, chosen: self._access(out, out, x)

    def linear(self, matrices, *_, **__):
        def linear(out, x):
            self._access(out, x)

        linear.rounding = None
        linear.look_up = lambda out, ids, own: self._access(out, written=(ids >= own.start) & (ids < own.stop))
        return linear

    def grouped_linear(self, experts, *_):
        def linear(out, x, routing):
            self._access(None, x)
            for row, expert in enumerate(routing.chosen):
                (matrix, *_), first = experts[expert]
                self._access(out[row : row + 1, first : first + matrix.outputs])

        linear.rounding = None
        return linear

    def linear_by_head(self, heads):
        return self._access

    def router(self, router, k):
        def route(logits):
            self._access(None, logits)
            return SimpleNamespace(weights=None, chosen=np.arange(len(logits) * k) % logits.shape[1])

        return route

    def norm(self, *_):
        return self._access

    def rotation(self, positions, *_):
        return self.empty(len(positions), 1)

    def run_step(self, key, batch, step):
        return step(batch)

    def stage(self, make):
        return make()

    def graph_rows(self, rows):
        return None

    def cache(self, *_):
        view = SimpleNamespace(
            store=lambda _, qkv, rotation: self._access(qkv, qkv),
            rotate=lambda queries, rotation: self._access(queries, queries),
            attend=lambda _, out, queries, params: self._access(out, queries),
            select=lambda _, *buffers: self._access(*buffers),
            attend_selected=lambda _, out, queries, params, selection: self._access(out, queries, selection),
        )
        return SimpleNamespace(view=lambda _: view, copy_blocks=lambda _: None, in_use=nullcontext)

    def states(self, *_):
        def step(_, *arguments):
            self._access(*arguments)

        return SimpleNamespace(view=lambda _: SimpleNamespace(convolve=step, scan=step), copy_slots=lambda _: None)

    def gather(self, buffer, columns, rounding=None, readers=slice(None)):
        parts = [buffer[:, columns.of(rank)].cells() for rank in range(len(columns.sizes))]
        self.log.append(("meet", buffer.key, (parts, readers)))

    def gather_to_first(self, buffer, columns):
        self.gather(buffer, columns, readers=slice(None if self.shares_memory else 1))

    def gather_rows(self, buffer, ids, entries):
        owners = entries.owners(ids).reshape(len(ids), -1)
        owners = owners.repeat(buffer.shape[1] // owners.shape[1], axis=1)
        parts = [np.nonzero(owners == rank) for rank in range(owners.max() + 1)]
        self.log.append(("meet", buffer.key, (parts, slice(None))))

    def barrier(self):
        self.log.append(("meet", None, ([], slice(0))))


class RecordedRanks:
    """A model on so many ranks, which run each batch one after another."""

    def __init__(self, blueprint, ranks, shares_memory):
        capacity = capacity_of(blueprint, blueprint.max_context, 64)
        self.shapes = {key: (rows, key[1]) for key, rows in gathered_buffers(blueprint, capacity).items()}
        gathered = {key: Region(key, range(rows), range(width)) for key, (rows, width) in self.shapes.items()}
        self._recorders, self._runners = [Recorder(shares_memory) for _ in range(ranks)], []
        for rank, recorder in enumerate(self._recorders):
            runner = ModelRunner(
                blueprint, ParallelContext(rank, (1.0,) * ranks, recorder, recorder, gathered, "auto", capacity)
            )
            runner.allocate_cache(256, None)
            self._runners.append(runner)
        self.capacity = runner.capacity

    def run(self, batch):
        first, *_ = [runner.step(batch) for runner in self._runners]
        first[:]  # rank 0 may read any of the logits until the next step
        return first

    def of_mtp_head(self):
        """The same ranks, which now run the model's head."""
        heads = copy(self)
        heads._runners = [runner.of_mtp_head() for runner in self._runners]
        for runner in heads._runners:
            runner.allocate_cache(256, None)
        return heads

    @property
    def meetings(self):
        """The buffer of each gather so far, or None for a barrier."""
        return [key for kind, key, _ in self._recorders[0].log if kind == "meet"]

    def check(self, without=None):
        """Raises AssertionError at a race. `without` is the number of a gather or barrier to take out."""
        ranks = len(self._recorders)
        current = {key: np.zeros((ranks, *shape), bool) for key, shape in self.shapes.items()}
        for phases in zip(*(_phases(recorder.log, without) for recorder in self._recorders), strict=True):
            self._check_phase([accesses for accesses, _ in phases], current)
            (key,) = {key for _, (key, _) in phases}
            parts, readers = phases[0][1][1]
            for owner, cells in enumerate(parts):  # where ranks have buffers of their own, only this travels
                assert current[key][owner][cells].all(), f"rank {owner} sends what it didn't write of {key}"
                for own in current[key][readers]:
                    own[cells] = True

    def _check_phase(self, accesses_by_rank, current):
        """Between two meetings, ranks run in any order."""
        touched = defaultdict(dict)
        for rank, accesses in enumerate(accesses_by_rank):
            for kind, key, cells in accesses:
                if kind == "write":
                    current[key][rank][cells] = True
                assert current[key][rank][cells].all(), f"rank {rank} reads {key} before a gather"
                touched[key].setdefault(kind, np.zeros_like(current[key]))[rank][cells] = True
        for key, masks in touched.items():
            if (writes := masks.get("write")) is not None:
                users = (writes | masks.get("read", False)).sum(0)
                assert not (writes.any(0) & (users > 1)).any(), f"a rank writes {key} while another uses it"
                current[key] &= writes | ~writes.any(0)


def _phases(log, without):
    accesses, meetings = [], 0
    for kind, key, detail in log:
        if kind != "meet":
            accesses.append((kind, key, detail))
            continue
        if meetings != without:
            yield accesses, (key, detail)
            accesses = []
        meetings += 1
    yield accesses, (None, ([], slice(0)))
