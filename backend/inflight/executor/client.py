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
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from inflight import errors
from inflight.errors import EngineError
from inflight.executor.wire import READ_SIZE, SOCKET_NAME, Failure, FrameReader, Loaded, Start, Stop, frame
from inflight.options import EngineOptions
from inflight.request import Cancel, Finish, Request, Stats, StepOutput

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


class EngineClient:
    """A connection to an engine. Any thread may submit and cancel.

    `on_output` runs on the client's own thread. Each submitted request gets one Finish, also if the engine dies.
    """

    stats: Stats  # the latest that the engine sent, which it does for an EngineProcess only

    def __init__(
        self, connection: socket.socket, on_output: Callable[[StepOutput], None], messages: Iterator[Any] | None = None
    ) -> None:
        self.failure: str | None = None  # why the connection ended
        self._connection = connection
        self._on_output = on_output
        self._open: set[int] = set()
        self._open_lock = threading.Lock()
        self._write_lock = threading.Lock()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self._thread = threading.Thread(target=self._read, args=(messages or _messages(connection),), daemon=True)
        self._thread.start()

    @staticmethod
    def connect(folder: Path, on_output: Callable[[StepOutput], None]) -> "EngineClient":
        """Joins the engine that an EngineProcess runs in `folder`. Raises OSError if none is ready there."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(str(folder / SOCKET_NAME))
        except OSError:
            connection.close()
            raise
        return EngineClient(connection, on_output)

    def submit(self, request: Request) -> None:
        with self._open_lock:
            if self.failure:
                raise EngineError(self.failure)
            self._open.add(request.id)
        self._write(request)

    def cancel(self, request_id: int) -> None:
        self._write(Cancel(request_id))

    def close(self) -> None:
        """Disconnects. Open requests end with an error."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._connection.close()

    def _on_end(self, failure: str) -> None:
        """Called once, when the connection has ended."""

    def _write(self, message: object) -> None:
        data = frame(message)
        with self._write_lock, contextlib.suppress(OSError):  # the reading thread reports a lost connection
            self._connection.sendall(data)

    def _read(self, messages: Iterator[Any]) -> None:
        failure = "the engine's process has exited"
        try:
            for message in messages:
                if isinstance(message, StepOutput):
                    self._open.difference_update([finish.id for finish in message.finished])
                    self._on_output(message)
                elif isinstance(message, Stats):
                    self.stats = message
                else:
                    failure = f"the engine failed: {message.message}"
        finally:
            with self._open_lock:
                self.failure = failure
            self._on_end(failure)
            self._on_output(
                StepOutput(finished=[Finish(id, "error", [], error=failure, error_kind="engine") for id in self._open])
            )


class EngineProcess(EngineClient):
    """Runs an engine in a child process, which logs to our stderr and exits when we do.

    Returns once the model is loaded, or raises the error that loading raised. `folder` must be private: other
    clients reach the engine through a socket in it, and the child removes it if we are killed.
    """

    def __init__(
        self, options: EngineOptions, folder: Path, on_output: Callable[[StepOutput], None], stats_period: float = 0.1
    ) -> None:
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
        self.info, self.stats = answer.info, answer.stats
        self._stopping = False
        super().__init__(connection, on_output, messages)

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
