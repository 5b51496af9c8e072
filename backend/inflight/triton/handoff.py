"""What `tensorrt_llm` and `postprocessing` tell each other inside the ensemble.

Each response of `tensorrt_llm` carries a Handoff. Once `postprocessing` has decoded a request's chunk, it answers with
a Receipt over a private socket, and only then does the request's next chunk leave. That one exchange merges tokens when
`postprocessing` is the bottleneck, lets it keep no state, keeps a stream in order among several instances, and carries
cancellation back, which Triton does not pass to a running step.
"""

import contextlib
import socket
import threading
from collections.abc import Callable

import msgspec

from inflight.triton import rendezvous
from inflight_postprocessing import StreamState

_SOCKET_NAME = "receipts"
_LARGEST_RECEIPT = 4096


class Handoff(msgspec.Struct, array_like=True):
    key: int  # of the rendezvous folder
    id: int  # the engine's id of the request, which is random
    summary: dict[str, int | str]  # outputs to pass on
    last: bool  # no receipt is awaited
    check_cancelled: bool
    stop: tuple[str, ...]
    sequences: list[list[int]]  # in place of `output_ids`, since each tensor costs time in three processes
    echoed: list[int]  # the prompt, if the answer repeats it
    context: list[int]  # the end of the prompt, unless there is a state
    state: StreamState | None  # from the sequence's last receipt. Beams have none, since each chunk holds all of them.


class Receipt(msgspec.Struct, array_like=True):
    id: int
    cancelled: bool
    state: StreamState


class ReceiptListener:
    """Calls `on_receipt` on its own thread."""

    def __init__(self, key: int, on_receipt: Callable[[Receipt], None]) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(rendezvous.folder_of(key) / _SOCKET_NAME))
        self._thread = threading.Thread(target=self._listen, args=(on_receipt,), daemon=True)
        self._thread.start()

    def _listen(self, on_receipt: Callable[[Receipt], None]) -> None:
        decode = msgspec.msgpack.Decoder(Receipt).decode
        while data := self._socket.recv(_LARGEST_RECEIPT):
            with contextlib.suppress(msgspec.DecodeError):
                on_receipt(decode(data))

    def close(self) -> None:
        with self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)
            self._thread.join(timeout=1)


class ReceiptSender:
    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._addresses: dict[int, str] = {}

    def send(self, key: int, receipt: Receipt) -> None:
        """Does nothing if the key names no loaded model of this server."""
        if key not in self._addresses:
            folder = rendezvous.folder_of(key)
            if not rendezvous.is_private(folder):
                return
            self._addresses[key] = str(folder / _SOCKET_NAME)
        try:
            self._socket.sendto(msgspec.msgpack.encode(receipt), self._addresses[key])
        except OSError:
            del self._addresses[key]
