"""On whose behalf a request is sent: whose turns it takes at the server, and whose cached prompts it may reuse."""

import contextlib
import hashlib
import hmac
import secrets
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tprank.errors import StartupError
from tprank.protocol.endpoint import state_directory, write_private

_SECRET_DIGITS = 64
_SCOPE_DIGITS = 20  # with a caller's name and a counter, these fit a request's id


class Caller(NamedTuple):
    """One of a program's own users. Both fields are empty for the program itself."""

    turns: bytes = b""
    identity: bytes = b""

    def cache_scope(self, secret: bytes, deployment: object) -> bytes:
        """The caller's cache scope. Nobody can guess it without the secret, or use it at another deployment."""
        message = self.identity + f" {deployment}".encode()
        return hmac.new(secret, message, "sha256").hexdigest()[:_SCOPE_DIGITS].encode()


def digest_of(name: str) -> bytes:
    """A name's digest, which fits a request's id and keeps the name out of the server's log."""
    return hashlib.blake2s(name.encode(errors="surrogatepass"), digest_size=8).hexdigest().encode()


def account_secret() -> bytes:
    """The secret that this account's programs share. Without a state directory to keep it in, it is the process's."""
    try:
        return _secret_in(state_directory() / ".cache-secret")
    except StartupError:  # the account has no home folder
        return _secret_in(None)


@cache
def _secret_in(path: Path | None) -> bytes:
    secret = secrets.token_hex(_SECRET_DIGITS // 2)
    if path is not None:
        with contextlib.suppress(OSError):
            if not path.exists():
                write_private(path, secret)
            stored = path.read_bytes().strip()
            if len(stored) == _SECRET_DIGITS:
                return stored
    return secret.encode()
