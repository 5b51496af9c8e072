"""Starts the engine's process and talks to it. Nothing here imports torch."""

import contextlib
import dataclasses
import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from inflight import errors
from inflight.errors import EngineError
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
from inflight.request import Cancel, Finish, Request, StepOutput, Usage

PYTHON_VARIABLE = "INFLIGHT_ENGINE_PYTHON"
# JSON: the variables that a launcher changed for Triton's sake, as the engine should see them. null unsets one.
ENVIRONMENT_VARIABLE = "INFLIGHT_ENGINE_ENVIRONMENT"

_SEND_BUFFER = 4 << 20  # the engine reads once a step, so this bounds what one step can take in
_DRAIN_SECONDS = 30


def _messages(connection: socket.socket) -> Iterator[Any]:
    reader = FrameReader()
    with contextlib.suppress(ConnectionError):
        while data := connection.recv(READ_SIZE):
            reader.feed(data)
            yield from reader


@dataclasses.dataclass(frozen=True)
class Listener:
    """What a client does with the engine's messages. These run on the client's own thread."""

    on_output: Callable[[StepOutput], None]
    on_interrupt: Callable[[Interrupt], None] = lambda interrupt: None
    on_usages: Callable[[list[Usage]], None] = lambda usages: None  # for an EngineProcess only


class EngineClient:
    """A connection to an engine. Any thread may submit and cancel.

    Each submitted request gets one Finish, also if the engine dies.
    """

    def __init__(self, connection: socket.socket, listener: Listener, loaded: Loaded, messages: Iterator[Any]) -> None:
        self.info = loaded.info
        self.stats = loaded.stats  # kept up to date for an EngineProcess only
        self.failure: str | None = None  # why the connection ended
        self._connection = connection
        self._listener = listener
        self._open: set[int] = set()
        self._open_lock = threading.Lock()
        self._write_lock = threading.Lock()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self._thread = threading.Thread(target=self._read, args=(messages,), daemon=True)
        self._thread.start()

    @staticmethod
    def connect(folder: Path, listener: Listener) -> "EngineClient":
        """Joins the engine that an EngineProcess runs in `folder`. Raises OSError if none is ready there."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(str(folder / SOCKET_NAME))
            messages = _messages(connection)
            if not isinstance(loaded := next(messages, None), Loaded):
                raise ConnectionResetError("the engine is stopping")
        except OSError:
            connection.close()
            raise
        return EngineClient(connection, listener, loaded, messages)

    def submit(self, requests: Sequence[Request]) -> None:
        """Submits all of them, or raises and submits none."""
        with self._open_lock:
            if self.failure:
                raise EngineError(self.failure)
            self._open.update([request.id for request in requests])
        self._write(*requests)

    def cancel(self, request_ids: Iterable[int]) -> None:
        self._write(*map(Cancel, request_ids))

    def interrupt(self, name: str) -> None:
        """Tells every client of the engine, this one included, to cancel its open requests of that name."""
        self._write(Interrupt(name, time.monotonic()))

    def close(self) -> None:
        """Disconnects. Open requests end with an error."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._connection.close()

    def _on_end(self, failure: str) -> None:
        """Called once, when the connection has ended."""

    def _write(self, *messages: object) -> None:
        data = b"".join(map(frame, messages))
        with self._write_lock, contextlib.suppress(OSError):  # the reading thread reports a lost connection
            self._connection.sendall(data)

    def _read(self, messages: Iterator[Any]) -> None:
        failure = "the engine's process has exited"
        try:
            for message in messages:
                if isinstance(message, StepOutput):
                    self._open.difference_update([finish.id for finish in message.finished])
                    self._listener.on_output(message)
                elif isinstance(message, Report):
                    self.stats = message.stats
                    self._listener.on_usages(message.usages)
                elif isinstance(message, Interrupt):
                    self._listener.on_interrupt(message)
                else:
                    failure = f"the engine failed: {message.message}"
        finally:
            with self._open_lock:
                self.failure = failure
            self._on_end(failure)
            self._listener.on_output(
                StepOutput(finished=[Finish(id, "error", [], error=failure, error_kind="engine") for id in self._open])
            )


class EngineProcess(EngineClient):
    """Runs an engine in a child process, which logs to our stderr and exits when we do.

    Returns once the model is loaded, or raises the error that loading raised. `folder` must be private: other
    clients reach the engine through a socket in it, and the child removes it if we are killed.
    """

    def __init__(self, options: EngineOptions, folder: Path, listener: Listener, stats_period: float = 0.1) -> None:
        connection, theirs = socket.socketpair()
        with theirs:
            self._process = _spawn(folder, theirs.fileno())
        with contextlib.suppress(ConnectionError):
            connection.sendall(frame(Start(dataclasses.asdict(options), stats_period)))
        messages = _messages(connection)
        answer = next(messages, None)
        if not isinstance(answer, Loaded):
            connection.close()
            raise _load_error(answer, self._reap())
        self._stopping = False
        super().__init__(connection, listener, answer, messages)

    def close(self) -> None:
        """Lets the open requests of every client finish, for a while, and stops the engine."""
        self._stopping = True
        self._write(Stop())
        self._reap()
        self._thread.join()
        super().close()

    def _on_end(self, failure: str) -> None:
        if not self._stopping:
            logging.getLogger("inflight").error("Requests fail from now on, because %s", failure)

    def _reap(self) -> int:
        with self._process:
            try:
                self._process.wait(_DRAIN_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()
        return self._process.returncode


def _spawn(folder: Path, descriptor: int) -> subprocess.Popen[bytes]:
    python = os.environ.get(PYTHON_VARIABLE) or sys.executable
    environment = os.environ | json.loads(os.environ.get(ENVIRONMENT_VARIABLE, "{}"))
    environment["PYTHONSAFEPATH"] = "1"  # files in the server's working folder are not modules
    try:
        return subprocess.Popen(
            [python, "-m", "inflight.executor.process", str(folder), str(descriptor)],
            stdin=subprocess.PIPE,
            pass_fds=[descriptor],
            env={name: value for name, value in environment.items() if value is not None},
        )
    except OSError as error:
        raise EngineError(f"cannot start the engine with {python!r} (see {PYTHON_VARIABLE}): {error}") from error


def _load_error(failure: Failure | None, status: int) -> Exception:
    if failure is not None:
        return getattr(errors, failure.error_class, EngineError)(failure.message)
    ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    hint = ", which often means that the host ran out of memory" if status == -9 else "; its log may say why"
    return EngineError(f"the engine's process {ending} while loading{hint}")
