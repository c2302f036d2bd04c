"""What someone who listens on the cable between the two test hosts can read.

As a program, on one of those hosts, it copies the cable's frames to a file until its stdin is closed.
"""

import contextlib
import re
import select
import socket
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

VARIABLES = {
    "HF_TOKEN": "hf_planted_token",
    "AWS_SECRET_ACCESS_KEY": "planted-cloud-key",
    "NOBODYS_BUSINESS": "planted-under-a-plain-name",
}
PROMPT = [71, 13, 200, 5, 99, 42, 17, 250]
EVERYTHING = {*VARIABLES, "admin token", "client's key", "server's key", "prompt", "activations"}

_ALL_PROTOCOLS = 3
_SO_RCVBUFFORCE = 33
_SOL_PACKET, _PACKET_STATISTICS = 263, 6


class Tap:
    def __init__(self, process, frames, key_file):
        self._process, self._frames = process, frames
        self.key_file = key_file  # for `serve`, so that the server's own key is known too

    def readable(self, client, model):
        """Send a prompt, stop listening, and name the secrets that were seen."""
        from safetensors.numpy import load_file

        from tprank.protocol.endpoint import ServerKeys

        client.generate(PROMPT, max_tokens=2)
        self._process.stdin.close()
        assert self._process.wait(30) == 0, "frames were dropped"
        seen, keys = _with_inflated(self._frames.read_bytes()), ServerKeys.from_file(self.key_file)
        assert b"tprank.rank" in seen  # the launch itself was heard
        embeddings = load_file(model / "model.safetensors")["model.embed_tokens.weight"]
        texts = VARIABLES | {
            "admin token": keys.admin_token,
            "client's key": keys.client_secret,
            "server's key": keys.server_secret,
        }
        forms = {name: [text.encode(), text.encode().hex().encode()] for name, text in texts.items()}
        forms["prompt"] = [struct.pack(f"{len(PROMPT)}i", *PROMPT)]
        forms["activations"] = [embeddings[token, :8].tobytes() for token in PROMPT]  # the first gather of a step
        return {name for name in forms if any(form in seen for form in forms[name])}


def _with_inflated(data):
    """Open MPI compresses its launch message, which hides nothing from a listener."""
    pieces = [data]
    for header in re.finditer(rb"\x78[\x01\x5e\x9c\xda]", data):
        inflater = zlib.decompressobj()
        with contextlib.suppress(zlib.error):
            for start in range(header.start(), len(data), 64):  # the next frame's header ends it with an error
                pieces.append(inflater.decompress(data[start : start + 64]))
                if inflater.eof:
                    break
    return b"".join(pieces)


@contextlib.contextmanager
def tapped(hosts, interface):
    with tempfile.TemporaryDirectory() as folder:
        command = [*hosts.shell(0), sys.executable, __file__, interface, f"{folder}/frames"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            assert process.stdout.readline() == b"listening\n"
            yield Tap(process, Path(folder, "frames"), Path(folder, "keys"))


def _record(interface, path):
    """Returns how many frames the kernel dropped."""
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as cable, path.open("wb") as frames:
        cable.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 27)
        cable.bind((interface, _ALL_PROTOCOLS))
        print("listening", flush=True)
        while cable in select.select([cable, sys.stdin], [], [])[0]:
            frames.write(cable.recv(1 << 17))
        _, dropped = struct.unpack("II", cable.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
    return dropped


if __name__ == "__main__":
    sys.exit(_record(sys.argv[1], Path(sys.argv[2])) > 0)
