"""Triton's `generate` and `generate_stream` endpoints."""

from collections.abc import Callable

import aiohttp
import msgspec

from inflight.bench.clients import COUNTER, Inputs, Target
from inflight.bench.trace import BenchError


class HttpClient:
    def __init__(self, target: Target) -> None:
        self._target = target
        endpoint = "generate_stream" if target.stream else "generate"
        self._url = f"http://127.0.0.1:{target.port}/v2/models/{target.model}/{endpoint}"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=None), read_bufsize=2**22
        )

    def encode(self, request: int, inputs: Inputs) -> bytes:
        return msgspec.json.encode(inputs)

    async def call(self, request: int, payload: bytes, on_tokens: Callable[[int], None]) -> None:
        async with self._session.post(self._url, data=payload) as response:
            if response.status != 200:
                raise BenchError(f"HTTP {response.status}: {await response.text()}")
            if not self._target.stream:
                return on_tokens(self._tokens(await response.read()))
            async for line in response.content:
                if line.startswith(b"data:"):
                    on_tokens(self._tokens(line[5:]))

    def _tokens(self, text: bytes) -> int:
        answer = msgspec.json.decode(text)
        if "error" in answer:
            raise BenchError(answer["error"])
        return int(answer.get(COUNTER, 0))

    async def close(self) -> None:
        await self._session.close()
