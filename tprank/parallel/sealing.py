"""Encryption of what leaves a host: an ephemeral X25519 exchange, keys derived by HKDF, and AES-GCM.

Only deployments on several hosts import this. It needs no MPI, since the supervisor uses it too.
"""

import contextlib
import os
from pathlib import Path
from typing import Self

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from tprank.errors import StartupError

Bytes = NDArray[np.uint8]

KEY_BYTES, NONCE_BYTES, TAG_BYTES = 32, 12, 16

RECORD_BYTES = 1 << 30
"""A longer message is sealed in pieces, since the library takes less than 2 GiB in a call."""

REKEY_BYTES = 1 << 36
"""AES-GCM's guarantees weaken as one key seals more, and a server may run for months."""

SUPERVISOR = "supervisor"


def party(rank: int) -> str:
    """A rank's name in a handshake, as SUPERVISOR is the supervisor's."""
    return f"rank-{rank}"


def _derive(secret: bytes, purpose: str) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=f"tprank {purpose}".encode()).derive(secret)


def sealed_size(size: int) -> int:
    return size + TAG_BYTES * (size // RECORD_BYTES + 1)


class Stream:
    """One sender's messages, in order. The sender seals each, and every receiver opens each.

    The nonce is the record's number, which both ends count. So a message that is altered, repeated, dropped or out of
    turn doesn't open.
    """

    def __init__(self, key: bytes) -> None:
        self._key, self._cipher = key, AESGCM(key)
        self._records = self._bytes_under_key = 0

    def seal(self, message: Bytes) -> Bytes:
        sealed = np.empty(sealed_size(len(message)), np.uint8)
        for plain, record in _records(message, sealed):
            self._cipher.encrypt_into(self._nonce(), plain.data, None, record.data)
            self._advance(len(record))
        return sealed

    def open(self, sealed: Bytes, message: Bytes | None = None) -> Bytes:
        """The message, which is written into `message` if that is given."""
        if message is None:
            tags = len(sealed) // (RECORD_BYTES + TAG_BYTES) + 1
            message = np.empty(max(0, len(sealed) - TAG_BYTES * tags), np.uint8)
        for plain, record in _records(message, sealed):
            try:
                self._cipher.decrypt_into(self._nonce(), record.data, None, plain.data)
            except InvalidTag:
                raise ConnectionError("a message from another host was altered on its way") from None
            self._advance(len(record))
        return message

    def _nonce(self) -> bytes:
        return self._records.to_bytes(NONCE_BYTES)

    def _advance(self, size: int) -> None:
        self._records += 1
        self._bytes_under_key += size
        if self._bytes_under_key >= REKEY_BYTES:
            self._key = _derive(self._key, "next key")
            self._cipher, self._bytes_under_key = AESGCM(self._key), 0


def _records(message: Bytes, sealed: Bytes) -> list[tuple[Bytes, Bytes]]:
    """Each piece of a message, beside its place in the sealed message."""
    if len(message) < RECORD_BYTES:
        return [(message, sealed)]
    cut = RECORD_BYTES + TAG_BYTES
    return [(message[:RECORD_BYTES], sealed[:cut]), *_records(message[RECORD_BYTES:], sealed[cut:])]


class GroupKey:
    """A secret of some ranks. Each of their streams and subgroups has a key of its own, so no nonce is used twice."""

    sealed_size = staticmethod(sealed_size)

    def __init__(self, secret: bytes | None = None) -> None:
        self.secret = secret or os.urandom(KEY_BYTES)
        self._streams: dict[tuple[str, int], Stream] = {}
        self._parts = 0

    def stream(self, audience: str, sender: int) -> Stream:
        if (audience, sender) not in self._streams:
            self._streams[audience, sender] = Stream(_derive(self.secret, f"stream from {sender} to {audience}"))
        return self._streams[audience, sender]

    def part(self, first_rank: int) -> "GroupKey":
        """The key of one subgroup, in the group's next split."""
        self._parts += 1
        return GroupKey(_derive(self.secret, f"split {self._parts}, part of {first_rank}"))


class Handshake:
    """One party's ephemeral key pair, with which it gives or takes one secret from each peer.

    Public keys cross the network, where someone could swap them. So each party first posts its own in the job's
    `folder`, and a key that differs from its owner's posted one is refused. Where hosts share no folder, nothing is
    found there, and the exchange stops only those who listen.
    """

    def __init__(self, name: str, folder: Path | None = None) -> None:
        self._name, self._folder = name, folder
        self._private = X25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw()
        if folder:
            with contextlib.suppress(OSError):  # a host may have no home folder, or a read-only one
                folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                folder.mkdir(mode=0o700, exist_ok=True)
                (folder / name).write_bytes(self.public)

    def seal_for(self, peer: str, public: bytes, secret: bytes) -> bytes:
        stream = self._stream(peer, public, f"from {self.public.hex()} to {public.hex()}")
        return stream.seal(np.frombuffer(secret, np.uint8)).tobytes()

    def open_from(self, peer: str, public: bytes, sealed: bytes) -> bytes:
        stream = self._stream(peer, public, f"from {public.hex()} to {self.public.hex()}")
        return stream.open(np.frombuffer(sealed, np.uint8)).tobytes()

    def _stream(self, peer: str, public: bytes, direction: str) -> Stream:
        if self._folder:
            with contextlib.suppress(OSError):
                if (self._folder / peer).read_bytes() != public:
                    raise StartupError(
                        f"the public key that came from {peer} is not the one in {self._folder / peer}: someone may be "
                        "altering the traffic between hosts; if a failed start left that file, delete it"
                    )
        return Stream(_derive(self._private.exchange(X25519PublicKey.from_public_bytes(public)), direction))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Withdraw the posted key, which every peer has now checked. The last party removes the folder.

        After a failure the key stays, or whoever caused that could pass for this party with peers that still run.
        """
        if self._folder and error_type is None:
            with contextlib.suppress(OSError):
                (self._folder / self._name).unlink()
                self._folder.rmdir()
