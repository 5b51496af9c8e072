"""Keeps a server running for a person at a terminal, or for a supervisor."""

import contextlib
import signal
import sys

from inflight.triton.launcher import Server

_READY = """
Ready. HTTP on {host}:{http}, gRPC on {host}:{grpc}, metrics on {host}:{metrics}. Try:

  curl {host}:{http}/v2/models/ensemble/generate -d '{{"text_input": "The capital of France is", "max_tokens": 20}}'
"""


def run_in_foreground(starting: contextlib.AbstractContextManager[Server]) -> None:
    """Starts the server and prints a sample request. SIGINT or SIGTERM drains it; a second one ends it at once."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), starting as server:
        try:
            ports = {"http": server.http_port, "grpc": server.grpc_port, "metrics": server.metrics_port}
            print(_READY.format(host=server.host, **ports), flush=True)
            server.wait()
        except KeyboardInterrupt:
            print("Stopping once open requests end. Interrupt again to stop now.", file=sys.stderr)
