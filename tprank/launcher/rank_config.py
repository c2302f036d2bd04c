"""What the supervisor tells the ranks. The config goes in their arguments; secrets go to rank 0's stdin."""

from typing import Any, Self

from pydantic import BaseModel

from tprank.settings import Settings

DRAIN, QUIT = b"drain\n", b"quit\n"


class RankConfig(BaseModel, frozen=True):
    settings: Settings
    deployment: str
    bind: str
    identity: dict[str, Any] = {}  # of the replica that was ready first
    replica: int = 0
    slot: tuple[int, int] = (0, 1)
    cpus: int | None = None  # a rank's share of a Slurm job

    def fitted(self, processors: int, neighbours: int) -> Self:
        """For a rank that may run on `processors`, as one of its step's `neighbours` on this node.

        Where Slurm confines a step, its CPUs are the replica's alone. Elsewhere ranks keep to their share by choice.
        """
        if self.cpus is None:
            return self
        if processors <= self.cpus * neighbours:
            return self.model_copy(update={"slot": (0, 1)})
        settings = self.settings.model_copy(update={"threads": self.settings.threads or self.cpus})
        return self.model_copy(update={"settings": settings})
