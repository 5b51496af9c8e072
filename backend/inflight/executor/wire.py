"""What travels between the engine's process and its clients: msgpack messages in length-prefixed frames."""

import struct
from collections.abc import Iterator
from typing import Any

import msgspec

from inflight.request import Cancel, EngineInfo, Request, Stats, StepOutput, Usage

SOCKET_NAME = "engine"
READ_SIZE = 1 << 16


class Start(msgspec.Struct):
    """The owner's first message. The answer is Loaded or Failure."""

    options: dict[str, Any]
    stats_period: float


class Loaded(msgspec.Struct):
    """The first message to every client."""

    info: EngineInfo
    stats: Stats


class Report(msgspec.Struct):
    """Goes to the owner once a period."""

    stats: Stats
    usages: list[Usage]  # of every client's requests that have ended without an error since the last report


class Interrupt(msgspec.Struct):
    """Is passed on to every client, which cancels the requests that it knows by this name."""

    name: str
    time: float  # on the monotonic clock. Later requests are not meant.


class Stop(msgspec.Struct):
    """Exit once the open requests of every client have ended."""


class Failure(msgspec.Struct):
    """Why the engine's process is about to exit."""

    error_class: str
    message: str


_TYPES: tuple[type, ...] = (Request, Cancel, StepOutput, Report, Interrupt, Start, Loaded, Stop, Failure)
_KINDS = {message_type: kind for kind, message_type in enumerate(_TYPES)}
_DECODERS: list[msgspec.msgpack.Decoder[Any]] = [msgspec.msgpack.Decoder(message_type) for message_type in _TYPES]
_ENCODER = msgspec.msgpack.Encoder()
_HEADER = struct.Struct("=BQ")


def frame(message: object) -> bytearray:
    data = bytearray()
    _ENCODER.encode_into(message, data, _HEADER.size)
    _HEADER.pack_into(data, 0, _KINDS[type(message)], len(data) - _HEADER.size)
    return data


class FrameReader:
    """Collects a socket's bytes and gives back whole messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def __iter__(self) -> Iterator[Any]:
        while len(self._buffer) >= _HEADER.size:
            kind, length = _HEADER.unpack_from(self._buffer)
            end = _HEADER.size + length
            if len(self._buffer) < end:
                return
            with memoryview(self._buffer)[_HEADER.size : end] as body:
                message = _DECODERS[kind].decode(body)
            del self._buffer[:end]
            yield message
