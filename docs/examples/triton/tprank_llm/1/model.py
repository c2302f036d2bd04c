"""A decoupled Triton model that forwards to a tprank deployment: a response a chunk, until it ends or is cancelled.

`execute` returns at once, and every request is a task of one event loop, so a single instance fills tprank's batch.
"""

import asyncio
import json
import secrets
import threading

import numpy as np
import triton_python_backend_utils as pb_utils

import tprank

# A request sets only these: another parameter, such as `images`, could name this host's files.
SAMPLING = {"temperature", "top_k", "top_p", "seed"}
PARAMETERS = {"max_tokens", "min_tokens", *SAMPLING, "stop", "regex", "cache_salt", "timeout"}
CODES = {
    tprank.InvalidRequest: "INVALID_ARG",
    tprank.Overloaded: "UNAVAILABLE",
    tprank.ServerUnavailable: "UNAVAILABLE",
}
POLL_SECONDS = 0.1  # Triton doesn't announce a cancellation


class TritonPythonModel:
    def initialize(self, args):
        target = json.loads(args["model_config"])["parameters"]["target"]["string_value"]
        self.client = tprank.AsyncClient(target or None)
        self.open = set()
        self.stopping = False
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        self.submit(self.client.wait_ready(600)).result()

    def execute(self, requests):
        for request in requests:
            self.submit(self.answer(request, request.get_response_sender()))

    def finalize(self):
        self.stopping = True
        for future in list(self.open):
            future.result()
        self.submit(self.client.close()).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()

    def submit(self, coroutine):
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        self.open.add(future)
        future.add_done_callback(self.open.discard)
        return future

    async def answer(self, request, sender):
        """However the request ends, Triton gets the final flag once."""
        relay = asyncio.create_task(self.relay(request, sender))
        while not relay.done():
            if self.stopping or sender.is_cancelled():
                relay.cancel()
            await asyncio.wait([relay], timeout=POLL_SECONDS)
        last = None
        if relay.cancelled():
            last = failure("the request was cancelled", "CANCELLED")
        elif error := relay.exception():
            last = failure(str(error), CODES.get(type(error), "INTERNAL"))
        sender.send(last, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    async def relay(self, request, sender):
        params = json.loads(request.parameters())
        for name in params.keys() - PARAMETERS:
            raise tprank.InvalidRequest(f"is not one of {', '.join(sorted(PARAMETERS))}", name)
        params.setdefault(
            "cache_salt", secrets.token_hex()
        )  # Triton doesn't say who asks, so nothing is shared unasked
        try:
            prompt = pb_utils.get_input_tensor_by_name(request, "text_input").as_numpy().item().decode()
        except UnicodeError:
            raise tprank.InvalidRequest("is not UTF-8", "text_input") from None
        async with self.client.stream(prompt, **params) as stream:
            async for chunk in stream:
                outputs = [text("text_output", chunk.text), text("finish_reason", chunk.finish_reason or "")]
                sender.send(pb_utils.InferenceResponse(outputs))


def text(name, value):
    return pb_utils.Tensor(name, np.array([value.encode()], dtype=object))


def failure(message, code):
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, getattr(pb_utils.TritonError, code)))
