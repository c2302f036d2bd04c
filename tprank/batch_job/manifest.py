"""The small file beside the output, which spells out what the lines' digests stand for. A job resumes without it."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from tprank.batch_job.output import replacement, writing
from tprank.errors import TprankError

_LONGEST = 2**26


class Manifest(BaseModel):
    tprank_batch: Literal[1]
    input: str
    parameters: dict[str, Any]
    weights: dict[str, Any]
    """What the server's answers depend on. It must not change."""
    server: dict[str, Any]
    """What else is worth knowing of the server. It may change."""
    launch: dict[str, Any] | None = None
    """A private server's options that chose the formats of its weights and cache."""
    losses: dict[int, int] = {}
    """For each unanswered row that was open when a server was lost, how often."""

    @staticmethod
    def path_of(output: Path) -> Path:
        return output.with_name(output.name + ".tprank")

    @classmethod
    def read(cls, output: Path) -> Self | None:
        path = cls.path_of(output)
        try:
            with path.open("rb") as file:
                return cls.model_validate_json(file.read(_LONGEST))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise TprankError(f"can't read {path}: {error.strerror}") from None
        except ValidationError:
            raise TprankError(
                f"{path} is not a manifest that this tprank can read; move it away, or choose another output"
            ) from None

    def write(self, output: Path) -> None:
        path = self.path_of(output)
        with writing(path):
            with replacement(path) as file:
                file.write(self.model_dump_json(indent=2).encode() + b"\n")
            file.close()


def changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    def show(value: Any) -> str:
        return "unset" if value is None else repr(value)[:80]

    names = [name for name in old | new if old.get(name) != new.get(name)]
    return "; ".join(f"{name} was {show(old.get(name))} and is now {show(new.get(name))}" for name in names)
