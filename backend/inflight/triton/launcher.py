"""Starts tritonserver on a model repository, waits until it is ready, and stops it."""

import contextlib
import http.client
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from inflight.executor import client
from inflight.triton import rendezvous
from inflight.triton.installation import Installation, LaunchError, find_installation
from inflight.triton.repository import check_repository, write_repository
from inflight.triton.server_log import ServerLog

LOOPBACK = "127.0.0.1"

_DRAIN_SECONDS = 30
_EXIT_SECONDS = 5
_ACTIVE = re.compile(rb'^nv_trt_llm_request_metrics.*request_type="active".* [1-9]', re.MULTILINE)
# Becomes the command in its arguments, which the kernel then stops if its parent dies. 1 is PR_SET_PDEATHSIG.
_TETHER = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 15); os.execv(sys.argv[1], sys.argv[1:])"


@dataclass(frozen=True)
class Address:
    """Where a server listens. A port of 0 stands for any free one."""

    host: str = LOOPBACK
    http_port: int = 0
    grpc_port: int = 0
    metrics_port: int = 0

    def reserve(self) -> "Address":
        """Picks the free ports, and checks that the others are free."""
        ports = []
        with contextlib.ExitStack() as stack:
            for kind, port in (("HTTP", self.http_port), ("gRPC", self.grpc_port), ("metrics", self.metrics_port)):
                try:
                    ports.append(stack.enter_context(socket.create_server((self.host, port))).getsockname()[1])
                except (OSError, OverflowError) as error:
                    raise LaunchError(f"cannot listen for {kind} on {self.host}:{port}: {error}") from None
        return Address(self.host, *ports)


class Server:
    """A tritonserver process. Use it as a context manager, in the thread that should keep it alive.

    `flags` go to tritonserver. With `needs_gpu` false, the wheel's server leaves the whole GPU to the engine.
    """

    def __init__(
        self,
        repository: Path,
        address: Address,
        tritonserver: str | None = None,
        flags: Sequence[str] = (),
        needs_gpu: bool = True,
    ) -> None:
        check_repository(repository)
        address = address.reserve()
        self.host = LOOPBACK if address.host == "0.0.0.0" else address.host
        self.http_port, self.grpc_port, self.metrics_port = address.http_port, address.grpc_port, address.metrics_port
        self._scratch = Path(tempfile.mkdtemp(prefix="inflight_"))
        try:
            installation = find_installation(self._scratch, tritonserver)
        except BaseException:
            shutil.rmtree(self._scratch)
            raise
        # Triton passes a model's path to a shell unquoted, so it gets a path without spaces or quotes.
        (self._scratch / "models").symlink_to(repository.absolute())
        self._command = [*installation.command, *self._flags(address), *flags]
        self._environment = _environment(installation, hide_gpus=installation.from_wheel and not needs_gpu)

    def _flags(self, address: Address) -> list[str]:
        # A secret that nobody learns closes the calls through which a client could reach memory and files.
        closed = f"shared-memory,logging,trace:inflight={secrets.token_hex(16)}"
        return [
            f"--model-repository={self._scratch / 'models'}",
            "--disable-auto-complete-config",
            *(f"--{kind}-address={address.host}" for kind in ("http", "grpc", "metrics")),
            f"--http-port={address.http_port}",
            f"--grpc-port={address.grpc_port}",
            f"--metrics-port={address.metrics_port}",
            f"--http-restricted-api={closed}",
            f"--grpc-restricted-protocol={closed}",
            f"--backend-config=python,shm-region-prefix-name={self._scratch.name}_",
            f"--exit-timeout-secs={_EXIT_SECONDS}",
            "--log-info=false",
        ]

    def __enter__(self) -> "Server":
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _TETHER, *self._command],
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        assert self.process.stdout
        self._log = ServerLog(self.process.stdout)
        try:
            while not self._is_ready():
                if self.process.poll() is not None:
                    raise LaunchError(f"the server did not start: {self._log.cause()}")
                time.sleep(0.05)
        except BaseException:
            self._kill()
            raise
        return self

    def _get(self, port: int, path: str) -> bytes | None:
        with contextlib.closing(http.client.HTTPConnection(self.host, port, timeout=5)) as connection:
            try:
                connection.request("GET", path)
                response = connection.getresponse()
                return response.read() if response.status == 200 else None
            except (OSError, http.client.HTTPException):
                return None

    def _is_ready(self) -> bool:
        probes = ((self.http_port, "/v2/health/ready"), (self.metrics_port, "/metrics"))
        return all(self._get(port, path) is not None for port, path in probes)

    def _drain(self) -> None:
        """Once Triton has its signal it starts no step of an ensemble, so open requests must end before that."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        quiet = 0
        while quiet < 3 and time.monotonic() < deadline:  # the gauge lags, so one reading proves nothing
            quiet = 0 if _ACTIVE.search(self._get(self.metrics_port, "/metrics") or b"") else quiet + 1
            time.sleep(0.1)

    def wait(self) -> None:
        """Returns when something else has stopped the server, and raises if it crashed."""
        if status := self.process.wait():
            raise LaunchError(f"the server ended with status {status}: {self._log.cause()}")

    def __exit__(self, *exception: object) -> None:
        """Gives open requests some time to finish. An interrupt during that time ends them at once."""
        try:
            self._drain()
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_EXIT_SECONDS + 5)
        finally:
            self._kill()

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._log.wait()
        for region in Path("/dev/shm").glob(f"{self._scratch.name}_*"):
            region.unlink(missing_ok=True)
        for folder in (*rendezvous.server_folders(self.process.pid), self._scratch):
            shutil.rmtree(folder, ignore_errors=True)


def _environment(installation: Installation, hide_gpus: bool) -> dict[str, str]:
    changes = {
        name: os.pathsep.join(filter(None, [*folders, os.environ.get(name)]))
        for name, folders in installation.search_paths.items()
    }
    if hide_gpus:
        changes["CUDA_VISIBLE_DEVICES"] = ""
    for_engine = {
        client.PYTHON_VARIABLE: os.environ.get(client.PYTHON_VARIABLE) or sys.executable,
        client.ENVIRONMENT_VARIABLE: json.dumps({name: os.environ.get(name) for name in changes}),
    }
    return {**os.environ, **changes, **for_engine}


@contextlib.contextmanager
def running_server(
    model: str, values: Mapping[str, object] | None = None, address: Address | None = None
) -> Iterator[Server]:
    """Serves a checkpoint for the length of a `with` block, by default on free loopback ports.

    `values` are options by name. Raises an InflightError that names the cause if the server does not get ready.
    """
    with tempfile.TemporaryDirectory(prefix="inflight_") as folder:
        write_repository(Path(folder), model, values or {})
        with Server(Path(folder), address or Address(), needs_gpu=False) as server:
            yield server
