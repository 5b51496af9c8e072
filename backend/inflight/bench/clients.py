"""Sends prebuilt requests to Triton from several processes, so that no one Python thread limits the rate."""

import asyncio
import gc
import math
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Protocol

from inflight.bench.trace import BenchError, Trace

Inputs = dict[str, str | bool | int | float | list[int]]

COUNTER = "num_output_tokens"  # the output that holds a response's number of tokens


class Client(Protocol):
    def encode(self, request: int, inputs: Inputs) -> bytes: ...

    async def call(self, request: int, payload: bytes, on_tokens: Callable[[int], None]) -> None:
        """Reports each response's number of tokens, and returns after the last one."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Target:
    protocol: str
    port: int
    model: str
    stream: bool
    timeout: float  # seconds without any response


@dataclass
class Share:
    """The work of one process."""

    target: Target
    warm_up: Inputs
    places: int  # most requests open at once
    requests: list[tuple[int, float, Inputs]]  # number, arrival, inputs


def divide(
    target: Target, warm_ups: Sequence[Inputs], inputs: Sequence[Inputs], arrivals: Sequence[float], places: int
) -> list[Share]:
    """One share for each warm-up request. Every place gets about as many requests."""
    shares = [Share(target, one, len(range(i, places, len(warm_ups))), []) for i, one in enumerate(warm_ups)]
    for request, (arrival, values) in enumerate(zip(arrivals, inputs, strict=True)):
        shares[request % places % len(shares)].requests.append((request, arrival, values))
    return shares


def run(shares: Sequence[Share]) -> tuple[Trace, float]:
    """Returns the trace, and the share of a core that the busiest process used."""
    pipes, processes = [], []
    try:
        for _ in shares:
            ours, theirs = Pipe()
            # Not multiprocessing.Process, which would run the caller's main script again.
            command = [sys.executable, "-c", f"from {__name__} import work; work({theirs.fileno()})"]
            processes.append(subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True))
            theirs.close()
            pipes.append(ours)
        for pipe, share in zip(pipes, shares, strict=True):
            pipe.send(share)
        _collect(pipes)
        start = time.monotonic()
        for pipe in pipes:
            pipe.send(start)
        results = _collect(pipes)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    trace = Trace()
    for part, _ in results:
        trace.merge(part)
    return trace, max(busy for _, busy in results)


def _collect(pipes: Sequence[Connection]) -> list[Any]:
    """One message from each process. The first failure ends the wait."""
    messages: dict[Any, Any] = {}
    while silent := [pipe for pipe in pipes if pipe not in messages]:
        for pipe in wait(silent):
            assert isinstance(pipe, Connection)
            try:
                messages[pipe] = pipe.recv()
            except (EOFError, OSError):
                raise BenchError("a client process died") from None
            if isinstance(messages[pipe], BenchError):
                raise messages[pipe]
    return list(messages.values())


def work(descriptor: int) -> None:
    """A client process's whole life."""
    pipe = Connection(descriptor)
    asyncio.run(_serve(pipe, pipe.recv()))


async def _serve(pipe: Connection, share: Share) -> None:
    try:
        client = _connect(share)
        payloads = [client.encode(request, inputs) for request, _, inputs in share.requests]
        warm_up = client.call(-1, client.encode(-1, share.warm_up), lambda tokens: None)
        await asyncio.wait_for(warm_up, share.target.timeout)
        gc.freeze()
        pipe.send("ready")
        pipe.send(await _send_all(client, share, payloads, pipe.recv()))
        await client.close()
    except ImportError as error:
        pipe.send(BenchError(f"{error}. Install the client libraries: pip install 'inflight-llm[bench]'"))
    except Exception as error:  # each client library has errors of its own
        pipe.send(BenchError(f"a request failed: {str(error) or type(error).__name__}"))


def _connect(share: Share) -> Client:
    if share.target.protocol == "grpc":
        from inflight.bench.grpc_client import GrpcClient

        return GrpcClient(share.target, share.places)
    from inflight.bench.http_client import HttpClient

    return HttpClient(share.target)


async def _send_all(client: Client, share: Share, payloads: list[bytes], start: float) -> tuple[Trace, float]:
    trace, used = Trace(), time.process_time()
    pending = zip(share.requests, payloads, strict=True)
    unanswered: set[int] = set()

    def record(request: int, tokens: int) -> None:
        trace.add(request, time.monotonic() - start, tokens)

    async def place() -> None:
        vacant = 0.0
        for (request, arrival, _), payload in pending:
            if (early := arrival - (time.monotonic() - start)) > 0:
                await asyncio.sleep(early)
            trace.sent[request] = max(arrival, vacant)
            unanswered.add(request)
            await client.call(request, payload, partial(record, request))
            unanswered.remove(request)
            vacant = time.monotonic() - start

    work = asyncio.gather(*(place() for _ in range(share.places)))
    timeout = share.target.timeout
    while not work.done():
        await asyncio.wait([work], timeout=timeout / 10)
        heard = max([*trace.times[-1:], min((trace.sent[request] for request in unanswered), default=math.inf)])
        if time.monotonic() - start - heard > timeout:
            raise BenchError(f"no response for {timeout:g} s (the timeout), with {len(unanswered)} requests open")
    work.result()
    return trace, (time.process_time() - used) / (time.monotonic() - start)
