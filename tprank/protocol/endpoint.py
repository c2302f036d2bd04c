"""The endpoint file: a deployment's addresses and its credential."""

import json
import os
import re
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from tprank.errors import ServerUnavailable, Unauthorized
from tprank.protocol.keys import ClientKeys, write_private

FORMAT = 1
NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}$"

STARTING, READY, RESTARTING, STOPPED = "starting", "ready", "restarting", "stopped"


class Replica(BaseModel):
    address: str | None = None  # unknown until the replica has bound its port
    state: str = STARTING
    restarts: int = 0  # since `serve` began


class Endpoint(BaseModel):
    format: int = FORMAT
    name: str | None = None
    model: str = ""
    deployment: str = ""  # new with each `serve`
    supervisor: str | None = None
    replicas: list[Replica] = Field(min_length=1)
    keys: ClientKeys | None = None
    admin_token: str | None = Field(None, repr=False)
    http: str | None = None  # the base URL of `serve --http`
    api_key: str | None = Field(None, repr=False)  # the gateway's, unless the user brings one

    @property
    def restarts(self) -> int:
        return sum(replica.restarts for replica in self.replicas)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] > FORMAT:
                raise ServerUnavailable(f"{path} has format {fields['format']}; upgrade tprank to read it")
            return cls.model_validate(fields)
        except FileNotFoundError:
            raise ServerUnavailable(f"no server is running there: {path} does not exist") from None
        except PermissionError:
            raise Unauthorized(f"can't read {path}; ask its owner for `tprank endpoint --export`") from None
        except OSError as error:
            raise ServerUnavailable(f"can't read {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ServerUnavailable(f"{path} is not a tprank endpoint file") from None

    def write(self, path: Path) -> None:
        write_private(path, self.model_dump_json(indent=2))


def state_directory() -> Path:
    return Path(os.environ.get("TPRANK_STATE_DIR") or "~/.local/state/tprank").expanduser()


def is_name(text: str) -> bool:
    return re.fullmatch(NAME_PATTERN, text) is not None and not text.endswith(".json")


def path_of(name: str) -> Path:
    return state_directory() / f"{name}.json"
