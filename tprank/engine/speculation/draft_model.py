"""Speculation by a draft model: a smaller model guesses the next tokens, and one step of the target checks them all.

Every token is still chosen from the target's own logits, so nothing here can change the output.

The draft model has a KV cache of its own, addressed by the target's block tables. It computes a sequence only when it
is about to guess for it, so it costs nothing under load.
"""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tprank.batch import BLOCK_TOKENS, Batch, Capacity
from tprank.engine.batches import batch_of
from tprank.engine.block_pool import block_digest, root_digest
from tprank.engine.kv_cache import KVCacheManager, blocks_for
from tprank.engine.sampler import Results, RowNeed, RowResult
from tprank.engine.scheduler import ScheduledChunk
from tprank.engine.sequence import Sequence
from tprank.engine.speculation.costs import StepCosts
from tprank.engine.speculation.ngram import MAX_DRAFT, break_even

_BINS = 10  # of the draft model's confidence in a token
_LEARNING_RATE = 0.05
_RECOVERY = 0.005  # of trust, in each step without a guess, so that a sequence tries again now and then


class DraftModel(NamedTuple):
    run: Callable[[Batch, list[RowNeed]], Results]  # its logits have the target's width
    capacity: Capacity
    costs: StepCosts
    reads_states: bool = False  # the target's final ones, as a multi-token prediction head does


@dataclass
class _Record:
    """How a sequence's guesses have fared. Those that were too doubtful to check count too."""

    trust: float = 0.7  # the chance that a guess is right, before it is made
    start: int = 0  # the position of the first of the last guesses
    guesses: list[int] = field(default_factory=list)
    bins: list[tuple[bool, int]] = field(default_factory=list)


@dataclass
class _Line:
    """A sequence's draft as it grows."""

    chunk: ScheduledChunk
    record: _Record
    tokens: list[int] = field(default_factory=list)
    chance: float = 1.0  # that all of them are right
    expected: float = 1.0  # the tokens that the step will give

    def pays_to_grow(self, cost: float, *, is_measured: bool) -> bool:
        """Whether one more guess at this cost would raise the tokens expected for the time spent.

        An estimated cost is high enough to allow for the pace that the guesses so far have reached.
        """
        pace = self.expected / (1 + cost * len(self.tokens)) if is_measured else 1.0
        return self.chance * self.record.trust > cost * pace


class DraftProposer:
    def __init__(self, model: DraftModel, target: Capacity, cache: KVCacheManager) -> None:
        self._model, self._target, self._cache = model, target, cache
        self.steps = 0
        self._group = target.cache_groups.index(0)
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()
        self._held: dict[int, tuple[bytes, list[int]]] = {}  # by block: the digest of what precedes it, and its tokens
        # How often a guess is right, by whether it was sampled and by its confidence.
        self._rates = {(sampled, tenth): (tenth + 1) / _BINS for sampled in (False, True) for tenth in range(_BINS)}

    def with_drafts(self, chunks: list[ScheduledChunk]) -> list[ScheduledChunk]:
        """A step's single tokens, with the draft model's guesses wherever n-grams had none."""
        if (least := break_even(len(chunks))) >= 1:
            return chunks
        costs, is_alone = self._model.costs, len(chunks) == 1
        least = costs.row if is_alone else least
        lines = [self._line(chunk) for chunk in chunks if not chunk.draft and self._can_guess(chunk)]
        growing, rows = lines, self._target.max_logit_rows - sum(chunk.logit_rows for chunk in chunks)
        for _ in range(MAX_DRAFT):
            promising = [line for line in growing if line.pays_to_grow(least + costs.draft, is_measured=is_alone)]
            growing = self._step(promising[:rows], least)
            rows -= len(growing)
        drafts = {line.chunk.sequence: tuple(line.tokens) for line in lines}
        return [chunk._replace(draft=drafts.get(chunk.sequence, chunk.draft)) for chunk in chunks]

    def _can_guess(self, chunk: ScheduledChunk) -> bool:
        """The target's states may be missing before its first token, or in a block that it is about to copy."""
        sequence = chunk.sequence
        if self._model.reads_states:
            block = sequence.tables[self._group][sequence.computed // BLOCK_TOKENS]
            is_copied = any(block == copy for _, copy in self._cache.pool.copies)
            if is_copied or len(sequence.tokens) <= chunk.task.prompt_length:
                return False
        return chunk.task.next_guess(sequence, []) is not None

    def _line(self, chunk: ScheduledChunk) -> _Line:
        sequence, record = chunk.sequence, self._records.setdefault(chunk.sequence, _Record())
        for guess, key, actual in zip(record.guesses, record.bins, sequence.tokens[record.start :], strict=False):
            record.trust += _LEARNING_RATE * ((guess == actual) - record.trust)
            self._rates[key] += _LEARNING_RATE * ((guess == actual) - self._rates[key])
            if guess != actual:
                break
        if not record.guesses:
            record.trust += _RECOVERY * (1 - record.trust)
        record.start, record.guesses, record.bins = len(sequence.tokens), [], []
        return _Line(chunk, record)

    def _step(self, lines: list[_Line], least: float) -> list[_Line]:
        """One step of the draft model. Returns the lines that grew; one that is far behind only catches up a part."""
        capacity, chunks, asking = self._model.capacity, [], []
        needs: list[RowNeed] = []
        budget = capacity.max_batch_tokens
        for line in lines:
            task, sequence = line.chunk.task, line.chunk.sequence
            need, end = task.next_guess(sequence, line.tokens), len(sequence.tokens) + len(line.tokens)
            if need and budget and end <= capacity.max_context and self._cache.extend(sequence, len(line.tokens) + 1):
                start = end - 1 if line.tokens else min(end - 1, self._held_length(sequence))
                length = min(budget, end - start)
                chunks.append(ScheduledChunk(task, self._shadow(sequence, need.tokens, start), length))
                self._note_held(sequence, need.tokens, start, start + length)
                budget -= length
                if start + length == end:
                    needs.append(RowNeed(slice(len(needs), len(needs) + 1), need))
                    asking.append((line, need.params.temperature > 0))
        if not chunks:
            return []
        self.steps += 1
        results, grown = self._model.run(batch_of(chunks, []), needs), []
        for (line, sampled), result in zip(asking, results, strict=True):
            if isinstance(result, RowResult):
                token, logprob, _ = result.tokens[0]
                key = sampled, min(_BINS - 1, int(math.exp(logprob or 0) * _BINS))
                line.record.guesses.append(token)
                line.record.bins.append(key)
                line.chance *= self._rates[key]
                if line.chance > least:
                    line.tokens.append(token)
                    line.expected += line.chance
                    grown.append(line)
            else:
                line.record.trust /= 2
        return grown

    def _shadow(self, sequence: Sequence, tokens: list[int], computed: int) -> Sequence:
        """The sequence in the draft model's cache, which has a block for each cache group in place of the target's one.

        Those lie side by side, so that this cache too grows from one end.
        """
        capacity, table = self._model.capacity, sequence.tables[self._group]
        groups = len(capacity.cache_groups)
        tables = [array("i", [block * groups + group for block in table]) for group in range(groups)]
        known = tokens[:computed] + [min(token, capacity.vocab_size - 1) for token in tokens[computed:]]
        return Sequence(known, wanted=len(tokens) - 1, computed=computed, tables=tables)

    def _held_length(self, sequence: Sequence) -> int:
        """How many of a sequence's positions the draft model's cache holds, whoever computed them."""
        length = 0
        for index, block in enumerate(sequence.tables[self._group][: blocks_for(len(sequence.tokens))]):
            before, held = self._held.get(block, (None, []))
            own = sequence.tokens[length : length + BLOCK_TOKENS]
            if before != _digest_before(sequence, index):
                break
            if held != own:
                return length + next((n for n, token in enumerate(own) if held[n : n + 1] != [token]), len(own))
            length += len(own)
        return length

    def _note_held(self, sequence: Sequence, tokens: list[int], start: int, stop: int) -> None:
        if self._model.reads_states:  # a guess's row has read a guessed state, so even a right one is computed again
            tokens = sequence.tokens
        for index in range(start // BLOCK_TOKENS, blocks_for(stop)):
            block, first = sequence.tables[self._group][index], index * BLOCK_TOKENS
            if first <= len(sequence.tokens):
                self._held[block] = _digest_before(sequence, index), tokens[first : min(stop, first + BLOCK_TOKENS)]
            else:  # it follows guesses, which have no digest
                self._held.pop(block, None)


def _digest_before(sequence: Sequence, index: int) -> bytes:
    return block_digest(sequence, index - 1) if index else root_digest(sequence)
