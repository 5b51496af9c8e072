"""The engine's own process. `inflight.executor.client.EngineProcess` starts it."""

import contextlib
import logging
import os
import selectors
import shutil
import signal
import socket
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent import futures
from pathlib import Path

from inflight import declare
from inflight.errors import InflightError
from inflight.executor.wire import (
    READ_SIZE,
    SOCKET_NAME,
    Failure,
    FrameReader,
    Interrupt,
    Loaded,
    Report,
    Start,
    Stop,
    frame,
)
from inflight.options import EngineOptions
from inflight.request import Cancel, EngineInfo, Request, Stats, StepOutput, Usage

logger = logging.getLogger("inflight")

_IDLE_WAIT = 0.05
_LAST_WRITE_SECONDS = 5


class Peer:
    """One client. What its socket does not take at once goes to a thread, so that the step loop never waits for it."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.reader = FrameReader()
        self.open: set[int] = set()
        self._writer = futures.ThreadPoolExecutor(1, "inflight-writer")
        self._unsent: deque[memoryview] = deque()  # a message stays here until it has been written

    def send(self, message: object) -> None:
        data = memoryview(frame(message))
        if not self._unsent:
            # A closed connection is dealt with where it is read.
            with contextlib.suppress(BlockingIOError, ConnectionError):
                data = data[self.connection.send(data, socket.MSG_DONTWAIT) :]
        if data:
            self._unsent.append(data)
            self._writer.submit(self._write)

    def _write(self) -> None:
        """Sends all that waits in one call, since each call must win the GIL back from the step loop."""
        parts = [self._unsent[i] for i in range(len(self._unsent))]
        if parts:
            with contextlib.suppress(OSError):
                self.connection.sendall(b"".join(parts) if len(parts) > 1 else parts[0])
        for _ in parts:
            self._unsent.popleft()

    def read(self) -> bool:
        """Takes in what has arrived. Returns False if the client is gone."""
        try:
            while data := self.connection.recv(READ_SIZE, socket.MSG_DONTWAIT):
                self.reader.feed(data)
        except BlockingIOError:
            return True
        except ConnectionError:
            pass
        return False

    def close(self) -> None:
        futures.wait([self._writer.submit(self._write)], _LAST_WRITE_SECONDS)
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        self._writer.shutdown()
        self.connection.close()


class Switchboard:
    """Feeds the step loop from every client, and routes each request's output to the client that sent it."""

    def __init__(
        self, peers: list[Peer], folder: Path, info: EngineInfo, stats: Callable[[], Stats], stats_period: float
    ) -> None:
        self._peers = peers
        self._info = info
        self._usages: list[Usage] = []
        self._owner = peers[0]
        self._senders: dict[int, Peer] = {}
        self._stats = stats
        self._stats_period = stats_period
        self._stats_due = 0.0
        self._stopping = False
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(folder / SOCKET_NAME))
        self._listener.listen()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._owner.connection, selectors.EVENT_READ, self._owner)

    def receive(self, wait: bool) -> list[Request | Cancel] | None:
        if (now := time.monotonic()) >= self._stats_due:
            self._stats_due = now + self._stats_period
            self._owner.send(Report(self._stats(), self._usages))
            self._usages.clear()
        messages: list[Request | Cancel] = []
        for key, _ in self._selector.select(_IDLE_WAIT if wait else 0):
            if key.data is None:
                self._accept()
            else:
                self._read(key.data, messages)
        return None if self._stopping and not self._senders else messages

    def send(self, output: StepOutput) -> None:
        busy = [peer for peer in self._peers if peer.open]
        parts = {busy[0]: output} if len(busy) == 1 else self._split(output)
        for peer, part in parts.items():
            peer.send(part)
        for finish in output.finished:
            peer = self._senders.pop(finish.id)
            peer.open.remove(finish.id)
            if not finish.error:
                self._usages.append(finish.usage)
            self._drop_if_done(peer)

    def _split(self, output: StepOutput) -> dict[Peer, StepOutput]:
        parts: dict[Peer, StepOutput] = defaultdict(StepOutput)
        for request_id, token in zip(output.ids, output.token_ids, strict=True):
            part = parts[self._senders[request_id]]
            part.ids.append(request_id)
            part.token_ids.append(token)
        for update in output.updates:
            parts[self._senders[update.id]].updates.append(update)
        for finish in output.finished:
            parts[self._senders[finish.id]].finished.append(finish)
        return parts

    def _accept(self) -> None:
        peer = Peer(self._listener.accept()[0])
        self._peers.append(peer)
        self._selector.register(peer.connection, selectors.EVENT_READ, peer)
        peer.send(Loaded(self._info, self._stats()))

    def _read(self, peer: Peer, messages: list[Request | Cancel]) -> None:
        connected = peer.read()
        for message in peer.reader:
            if isinstance(message, Stop):
                self._stopping = True
                continue
            if isinstance(message, Interrupt):
                for client in self._peers:
                    client.send(message)
                continue
            if isinstance(message, Request):
                self._senders[message.id] = peer
                peer.open.add(message.id)
            messages.append(message)
        if not connected:
            self._selector.unregister(peer.connection)
            messages += map(Cancel, peer.open)
            self._drop_if_done(peer)

    def _drop_if_done(self, peer: Peer) -> None:
        """A client that left is forgotten once its cancelled requests have ended."""
        if not peer.open and peer is not self._owner and peer.connection not in self._selector.get_map():
            self._peers.remove(peer)
            peer.close()


def _exit_with_parent(folder: Path) -> None:
    os.read(sys.stdin.fileno(), 1)  # the parent never writes: this returns when its end of the pipe closes
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _serve(peers: list[Peer], folder: Path) -> None:
    from inflight.executor.engine import Engine
    from inflight.executor.loop import run_loop

    owner = peers[0]
    start: Start | None = None
    while start is None:
        owner.reader.feed(owner.connection.recv(READ_SIZE))
        start = next(iter(owner.reader), None)
    engine = Engine(declare.parse(EngineOptions, start.options))
    switchboard = Switchboard(peers, folder, engine.info, engine.stats, start.stats_period)
    owner.send(Loaded(engine.info, engine.stats()))
    run_loop(engine, switchboard.receive, switchboard.send)
    engine.close()


def main() -> int:
    folder, descriptor = Path(sys.argv[1]), int(sys.argv[2])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the owner stops us after draining
    threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True).start()
    logging.basicConfig(format="%(name)s: %(message)s")
    logger.setLevel(logging.INFO)
    logger.info("Starting the engine")
    peers = [Peer(socket.socket(fileno=descriptor))]
    try:
        _serve(peers, folder)
    except Exception as error:
        message = str(error)
        if not isinstance(error, InflightError):
            logger.exception("The engine failed")
            message = f"{type(error).__name__}: {error}"
        for peer in peers:
            peer.send(Failure(type(error).__name__, message))
        return 1
    finally:
        for peer in peers:
            peer.close()
    return 0


if __name__ == "__main__":
    sys.exit(main())
