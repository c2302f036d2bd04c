"""A server without a model, whose troubles a test can choose. It answers a prompt with the prompt in capitals, and
embeds a text as its length."""

import struct
import threading

import msgpack

from tprank.errors import Overloaded, ServerUnavailable
from tprank.protocol import wire
from tprank.protocol.address import Address
from tprank.protocol.listener import Listener

INFO = {
    "model": "mock",
    "revision": None,
    "version": "0",
    "fingerprint": "0123456789abcdef",
    "weights": "float32",
    "kv_dtype": "float32",
    "kernels": "torch",
    "max_context": 64,
    "chat_template": False,
    "images": None,
    "defaults": {},
    "ranks": [],
    "lost_hosts": [],
    "serves": ["generate", "score"],
}


class MockServer:
    """The prompt "crash" drops every connection, "drain" starts a stop, "swap" puts another deployment in its place,
    and "hang" is never answered. Requests are answered in rounds, and a round has room for `room` of them."""

    def __init__(self, room=10_000):
        self.info = dict(INFO)
        self.room = room
        self.draining = False
        self.crashes = self.refusals = self.fullest = 0
        self.seen = []
        self._deployment = "first"
        self._listener = Listener(Address("127.0.0.1"), None)
        self.address = str(self._listener.address)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._serve)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        self._listener.close()

    def _serve(self):
        waiting = []
        while not self._done.is_set():
            self._listener.wait(0.005)
            arrived = list(self._listener.receive(0.05))
            for peer, request_id, data in arrived:
                body = msgpack.unpackb(data)
                texts = body.get("texts", [body.get("prompt")])
                if "crash" in texts or ("swap" in texts and self._deployment == "first"):
                    self._restart("crash" if "crash" in texts else "swap")
                    waiting = []
                    break
                if body["op"] != "cancel" and (reply := self._reply(body, len(waiting))):
                    if "prompt_tokens" in reply:
                        waiting.append((peer, request_id, reply))
                    else:
                        self._listener.send(peer, request_id, reply)
            self.fullest = max(self.fullest, len(waiting))
            while waiting and not arrived:
                self._listener.send(*waiting.pop())
            self._listener.flush()

    def _restart(self, cause):
        self.crashes += 1
        if cause == "swap":
            self._deployment, self.info["fingerprint"] = "second", "fedcba9876543210"
        self._listener.close()
        self._listener = Listener(self._listener.address, None)

    def _reply(self, body, open_requests):
        if "'hang'" in str(body.get("texts")):
            return None
        if body["op"] not in ("generate", "embed"):
            return {"type": "result", "deployment": self._deployment, "draining": self.draining} | self.info
        self.draining |= body.get("prompt") == "drain"
        if self.draining:
            return wire.error_body(ServerUnavailable("the server is stopping, and takes no new requests"))
        if open_requests >= self.room:
            self.refusals += 1
            return wire.error_body(Overloaded("try later"))
        self.seen.append((self._deployment, body.get("texts") or body["prompt"]))
        if body["op"] == "embed":
            vectors = [struct.pack("<f", len(text)) for text in body["texts"]]
            return {"type": "result", "results": vectors, "prompt_tokens": len(vectors), "dimensions": 1}
        if body["prompt"] == "hang":
            return None
        chunk = {"index": 0, "text": body["prompt"].upper(), "token_ids": [5], "finish_reason": "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "cached_tokens": 0, "seed": body["seed"]}
        return {"type": "result", "chunks": [chunk]} | usage
