"""A deployment's secrets, and the private files that hold them."""

import os
import secrets
import tempfile
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, Field, ValidationError

from tprank.errors import StartupError, Unauthorized

Z85Key = Annotated[str, Field(pattern=r"^[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}$", repr=False)]


class ClientKeys(BaseModel, frozen=True):
    """What a client needs for the CURVE handshake."""

    server_public: Z85Key
    client_public: Z85Key
    client_secret: Z85Key


class ServerKeys(ClientKeys, frozen=True):
    """All of a deployment's secrets. The admin token is the right to stop it."""

    server_secret: Z85Key
    admin_token: str = Field(min_length=16, repr=False)

    @classmethod
    def generate(cls) -> Self:
        import zmq  # not for a process that only reads settings

        server_public, server_secret = zmq.curve_keypair()
        client_public, client_secret = zmq.curve_keypair()
        return cls(
            server_public=server_public.decode(),
            server_secret=server_secret.decode(),
            client_public=client_public.decode(),
            client_secret=client_secret.decode(),
            admin_token=secrets.token_hex(16),
        )

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """The keys in `path`, which is made on first use."""
        try:
            if not path.exists():
                write_private(path, cls.generate().model_dump_json(indent=2))
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            raise StartupError(f"can't use the key file {path}: {error.strerror}") from None
        except ValidationError:
            raise StartupError(f"{path} is not a tprank key file; name a new path to have one made") from None

    def for_clients(self) -> ClientKeys:
        return ClientKeys(**self.model_dump(include=set(ClientKeys.model_fields)))


def check_admin(keys: ServerKeys | None, token: str) -> None:
    if keys and not secrets.compare_digest(token.encode(), keys.admin_token.encode()):
        raise Unauthorized("this credential can use the server, but not stop it")


def write_private(path: Path, text: str) -> None:
    """Replace `path` atomically with a file that only its owner can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text + "\n")
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
