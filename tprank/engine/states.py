"""The books of recurrent states. A state can't be wound back, so one that may be wanted again is saved on the way."""

from itertools import chain

from tprank.batch import BLOCK_TOKENS
from tprank.engine.block_pool import BlockPool, block_digest
from tprank.engine.sequence import Sequence, States

NOT_SAVED = -1


class StateManager:
    """A sequence owns a slot. Snapshots lie idle in the same pool, under their last block's digest."""

    def __init__(self, slots: int) -> None:
        self.pool = BlockPool(slots)

    def match_prefix(self, sequence: Sequence, most: int) -> int:
        """The largest count of blocks, up to `most`, after which there is a snapshot."""
        return next((count for count in range(most, 0, -1) if block_digest(sequence, count - 1) in self.pool.by_key), 0)

    def attach(self, sequence: Sequence, count: int, snapshots: list[int]) -> None:
        """Start after `count` blocks, and have snapshots taken after each of these counts."""
        found = self.pool.hold([self.pool.by_key[block_digest(sequence, count - 1)]])[0] if count else None
        sequence.states = States(found, snapshots=tuple({own * BLOCK_TOKENS for own in snapshots if own > count}))

    def can_fork(self, parent: Sequence, tokens: int) -> bool:
        return tokens in (0, parent.computed) or (tokens == parent.fork_point and parent.states.fork is not None)

    def fork(self, parent: Sequence, sequence: Sequence, tokens: int) -> None:
        if tokens:
            current = parent.states.current if tokens == parent.computed else parent.states.fork
            sequence.states = States(current, parent.states.fork)
            self.pool.hold(_held(sequence.states))

    def missing(self, sequence: Sequence) -> int:
        """How many slots `allocate` needs."""
        current, needs_fork = sequence.states.current, self._needs_fork(sequence)
        if needs_fork and sequence.computed == sequence.fork_point:
            return 1
        return needs_fork + (current is None or self.pool.holders[current] > 1)

    def allocate(self, sequence: Sequence) -> None:
        pool, states = self.pool, sequence.states
        if self._needs_fork(sequence):
            is_there = sequence.computed == sequence.fork_point and states.current is not None
            states.fork = pool.hold(_held(states))[0] if is_there else pool.take()
        if states.current is None:
            states.current = pool.take()
        elif pool.is_published(states.current) and pool.available:  # the snapshot stays, if there is room for both
            states.current = pool.copy(states.current)
        else:
            states.current = pool.own(states.current)

    def _needs_fork(self, sequence: Sequence) -> bool:
        point = sequence.fork_point
        return bool(point and sequence.computed <= point and sequence.states.fork is None)

    def extend(self, sequence: Sequence, guesses: int) -> bool:
        """Take a slot for the state after each draft token, if there are so many."""
        missing = guesses - len(sequence.states.guessed)
        if missing <= self.pool.available:
            sequence.states.guessed += [self.pool.take() for _ in range(missing)]
        return guesses <= len(sequence.states.guessed)

    def plan(self, chunks: list[tuple[Sequence, int, int]]) -> tuple[list[int], list[int]]:
        """Every row's slot, and where it saves it, for a step's sequences with their lengths and their drafts'."""
        slots: list[int] = []
        saves: list[int] = []
        snapshots: list[int] = []
        for sequence, length, guesses in chunks:
            states, first = sequence.states, sequence.computed
            assert states.current is not None
            slots += [states.current] * (length + guesses)
            saved = {} if states.fork is None else {sequence.fork_point: states.fork}
            if guesses:  # its slot runs on to the last guess, so the state before them takes another
                states.guessed.insert(guesses, states.current)
                states.current = states.guessed.pop(0)
                saved |= dict(enumerate([states.current, *states.guessed[: guesses - 1]], first + length))
            for position in states.snapshots:
                if (
                    first < position <= first + length
                    and (slot := self._snapshot(sequence, position, saved.get(position))) is not None
                ):
                    snapshots += [] if position in saved else [slot]
                    saved[position] = slot
            saves += [saved.get(position + 1, NOT_SAVED) for position in range(first, first + length + guesses)]
            self.pool.drop(states.guessed[guesses:])
            del states.guessed[guesses:]
        self.pool.drop(snapshots)  # only now, or two rows of this step could save to one
        return slots, saves

    def _snapshot(self, sequence: Sequence, position: int, slot: int | None) -> int | None:
        """Publish the slot that gets the state at this position: the one given, or a new one if there is room."""
        key = block_digest(sequence, position // BLOCK_TOKENS - 1)
        if key in self.pool.by_key or (slot is None and not self.pool.available):
            return None
        self.pool.publish(key, slot := self.pool.take() if slot is None else slot)
        return slot

    def accept(self, sequence: Sequence, accepted: int) -> None:
        """Go on from the state after so many draft tokens."""
        states = sequence.states
        assert states.current is not None
        candidates, states.guessed = [states.current, *states.guessed], []
        states.current = candidates.pop(accepted)
        self.pool.drop(candidates)

    def release(self, sequence: Sequence) -> None:
        self.pool.drop(_held(sequence.states))
        sequence.states = States()


def _held(states: States) -> list[int]:
    return [slot for slot in chain((states.current, states.fork), states.guessed) if slot is not None]
