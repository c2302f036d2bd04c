import asyncio
from functools import reduce

import openai
import pytest


class Api:
    """Calls a method of the official package, and gives a stream's events as a list."""

    def __init__(self, server, asynchronous):
        self._options = {"base_url": server.base_url, "api_key": server.api_key, "max_retries": 0}
        self._asynchronous = asynchronous
        with server.client() as client:
            self.model = client.info()["model"]

    def __call__(self, method, **arguments):
        if method.endswith("create"):
            arguments = {"model": self.model} | arguments
        if self._asynchronous:
            return asyncio.run(self._awaited(method, arguments))
        with openai.OpenAI(**self._options) as client:
            result = reduce(getattr, method.split("."), client)(**arguments)
            return list(result) if arguments.get("stream") else result

    async def _awaited(self, method, arguments):
        async with openai.AsyncOpenAI(**self._options) as client:
            result = await reduce(getattr, method.split("."), client)(**arguments)
            return [event async for event in result] if arguments.get("stream") else result


@pytest.fixture(params=["sync", "async"])
def api_of(request):
    return lambda server: Api(server, request.param == "async")


@pytest.fixture
def site(tiny_server):
    return tiny_server.base_url, tiny_server.api_key


@pytest.fixture
def api(api_of, tiny_server):
    return api_of(tiny_server)
