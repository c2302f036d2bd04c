"""ZeroMQ addresses: tcp://HOST:PORT and ipc://PATH."""

import re
from dataclasses import dataclass
from typing import Self

ANY_INTERFACE = ("*", "0.0.0.0", "[::]")


@dataclass(frozen=True)
class Address:
    host: str = ""
    port: int = 0  # 0 asks for a free one
    path: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        if match := re.fullmatch(r"ipc://([^\0]+)", text):
            return cls(path=match[1])
        if match := re.fullmatch(r"tcp://([\w.*-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5}|\*)", text, re.ASCII):
            port = 0 if match[2] == "*" else int(match[2])
            if port < 2**16:
                return cls(match[1], port)
        raise ValueError(f"{text!r} is not an address; write tcp://HOST:PORT or ipc://PATH")

    @property
    def is_ipv6(self) -> bool:
        return self.host.startswith("[")

    def __str__(self) -> str:
        return f"ipc://{self.path}" if self.path else f"tcp://{self.host}:{self.port}"
