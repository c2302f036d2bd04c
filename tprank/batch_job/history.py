"""What earlier runs have left in the output."""

from dataclasses import dataclass
from typing import Self

from tprank.batch_job.lines import Identity, digest
from tprank.batch_job.output import Output
from tprank.batch_job.rows import RowSet, Shard
from tprank.batch_job.source import Source
from tprank.errors import TprankError


@dataclass
class History:
    answered: RowSet
    failed: RowSet
    identity: Identity | None = None
    _answered_sum: int = 0  # of the rows' digests: a sum can be compared in any order, with no list of them
    _overshoots: bool = False

    @classmethod
    def read(cls, output: Output, rows: int, shard: Shard, begun: bool) -> Self:
        history = cls(RowSet(rows), RowSet(rows))
        for number, line in output.read(begun):
            history.identity = history.identity or line.identity
            place = f"{output.path}, line {number}"
            if line.identity != history.identity:
                raise TprankError(f"{place}: this is another job's line than those above; give each job its own file")
            if line.row not in shard:
                raise TprankError(f"{place}: row {line.row} isn't in shard {shard}; give each shard its own output")
            if line.row in history:
                raise TprankError(f"{place}: row {line.row} is answered a second time; delete one of its lines")
            if line.row > rows:
                history._overshoots |= not line.failed
            elif line.failed:
                history.failed.add(line.row)
            else:
                history.answered.add(line.row)
                history._answered_sum += int(line.row_digest, 16)
        return history

    def __contains__(self, number: int) -> bool:
        return number in self.answered or number in self.failed

    def answers_fit(self, source: Source) -> bool:
        """Whether every row that has an answer is, in this input, as it was when it got it."""
        found = sum(int(digest(row.canonical()), 16) for row in source if row.number in self.answered)
        return found == self._answered_sum and not self._overshoots
