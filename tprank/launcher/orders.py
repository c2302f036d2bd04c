"""What the supervisor tells the ranks. Orders go in their arguments; secrets go to rank 0's stdin."""

from pydantic import BaseModel

from tprank.settings import Settings

DRAIN = b"drain\n"


class Orders(BaseModel, frozen=True):
    settings: Settings
    deployment: str
    bind: str
    replica: int = 0
    slot: tuple[int, int] = (0, 1)
