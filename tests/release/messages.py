"""The wire protocol as 0.1.0 speaks it: its fields, and a client of it."""

import msgpack
import zmq

from .harness import PATIENCE, Each, read_json

VERSION = b"tprank/1"
Number = int | float

PARAMETERS = {
    "max_tokens": 6,
    "min_tokens": 2,
    "temperature": 0.0,
    "top_k": 5,
    "top_p": 0.5,
    "min_p": 0.1,
    "do_sample": False,
    "seed": 7,
    "n": 1,
    "stop": ["é", "never"],
    "stop_token_ids": [10, 13],
    "ignore_eos": True,
    "repetition_penalty": 1.2,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.25,
    "no_repeat_ngram_size": 3,
    "logit_bias": {"119": -100},
    "logprobs": 1,
    "num_beams": 1,
    "length_penalty": 1.5,
    "early_stopping": "never",
    "regex": "[a-z]+",
    "truncate": True,
    "timeout": 200,
}
"""One request with every parameter but `json_schema`, which excludes `regex`."""

PARAMETERS_ANSWER = "tpjhyu"
"""The decoder's answer to `PROMPT` under these."""

_RANK = {
    **dict.fromkeys(["rank", "replica", "pid", "threads", "weight_bytes", "kv_bytes_per_token"], int),
    **dict.fromkeys(["host", "device"], str),
    **dict.fromkeys(["cores", "heads", "kv_heads"], Each(int)),
}
INFO = {
    **dict.fromkeys(["model", "family", "fingerprint", "version", "kind", "path"], str),
    **dict.fromkeys(["weights", "kv_dtype", "device", "kernels", "collectives", "mpi"], str),
    **dict.fromkeys(["max_context", "vocab_size", "kv_cache_tokens", "max_batch_tokens"], int),
    **dict.fromkeys(["chat_template", "tools"], bool),
    "revision": str | None,
    "sharded_share": Number,
    "serves": Each(str),
    "images": dict | None,
    "defaults": dict,
    "ranks": Each(_RANK),
}
ENCODER_INFO = INFO | {"embedding_dimensions": int, "pooling": Each(str), "prompts": dict, "labels": Each(str)}

ERROR_NAMES = ["InvalidRequest", "Overloaded", "RequestTimeout", "ServerUnavailable", "Unauthorized", "TprankError"]
_HISTOGRAM = {"bounds": Each(Number), "counts": Each(int), "sum": Number}
_RANK_TIMES = dict.fromkeys(["compute_seconds", "wait_seconds", "gb_per_second"], Number)
REPLICA_STATS = {
    **dict.fromkeys(["running", "waiting", "steps", "sequence_steps", "preemptions", "tiles_encoded"], int),
    **{f"kv_tokens_{name}": int for name in ("used", "cached", "total")},
    **{f"tokens_{name}": int for name in ("computed", "generated", "prompt", "from_cache", "drafted", "accepted")},
    **{f"requests_{name}": int for name in ("done", "failed", "cancelled")},
    **dict.fromkeys(["first_token_seconds", "token_seconds", "request_seconds"], _HISTOGRAM),
    **dict.fromkeys(["mean_batch_size", "gb_per_second", "uptime"], Number),
    **dict.fromkeys(["bottleneck", "explanation"], str),
    "errors": dict.fromkeys(ERROR_NAMES, int),
    "draining": bool,
    "ranks": Each({"rank": int, "replica": int, "host": str, **_RANK_TIMES}),
}
STATS = REPLICA_STATS | {"replicas": Each(REPLICA_STATS | {"replica": int})}

HELLO = {"version": str, "deployment": str, "replica": int, "others": int}
USAGE = dict.fromkeys(["prompt_tokens", "completion_tokens", "cached_tokens", "seed"], int)


class Wire:
    """A DEALER socket to the first replica of an endpoint file, or to `address` with that file's keys."""

    def __init__(self, endpoint_file, address=None):
        endpoint = read_json(endpoint_file)
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo = 0, PATIENCE * 1000
        if keys := endpoint["keys"]:
            self.socket.curve_serverkey = keys["server_public"].encode()
            self.socket.curve_publickey = keys["client_public"].encode()
            self.socket.curve_secretkey = keys["client_secret"].encode()
        self.socket.connect(address or endpoint["replicas"][0]["address"])

    def send(self, request_id, **body):
        self.socket.send_multipart([VERSION, request_id, msgpack.packb(body)])

    def receive(self):
        """The next reply of a type that 0.1.0 knows, with its request's id."""
        while True:
            version, request_id, data = self.socket.recv_multipart()
            assert version == VERSION
            if (body := msgpack.unpackb(data))["type"] in ("progress", "result", "error"):
                return request_id, body

    def ask(self, **body):
        """A request's last reply, with the chunks of its `progress` replies before its own."""
        self.send(b"my-id", **body)
        chunks = []
        while True:
            request_id, reply = self.receive()
            assert request_id == b"my-id"
            chunks += reply.get("chunks", [])
            if reply["type"] != "progress":
                return reply | {"chunks": chunks} if chunks else reply

    def close(self):
        self.socket.close()
