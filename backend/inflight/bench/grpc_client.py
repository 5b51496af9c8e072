"""Triton's gRPC stream, on messages that are serialized before the clock starts."""

import asyncio
from collections.abc import Callable

import grpc
import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import serialize_byte_tensor

from inflight.bench.clients import COUNTER, Inputs, Target
from inflight.bench.trace import BenchError

_METHOD = "/inference.GRPCInferenceService/ModelStreamInfer"
_MAX_STREAMS = 128  # for each process; further requests share them
_TYPES = {bool: ("BOOL", np.bool_), int: ("INT32", np.int32), list: ("INT32", np.int32), float: ("FP32", np.float32)}


class _Stream:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._call = channel.stream_stream(
            _METHOD, response_deserializer=service_pb2.ModelStreamInferResponse.FromString
        )()
        self._writing = asyncio.Lock()
        self.open: dict[str, tuple[Callable[[int], None], asyncio.Future[None]]] = {}
        self._reader = asyncio.create_task(self._read())

    async def call(self, request: int, payload: bytes, on_tokens: Callable[[int], None]) -> None:
        done = asyncio.get_running_loop().create_future()
        self.open[str(request)] = on_tokens, done
        async with self._writing:
            await self._call.write(payload)
        await done

    async def _read(self) -> None:
        try:
            while (message := await self._call.read()) is not grpc.aio.EOF:
                if message.error_message:
                    raise BenchError(message.error_message)
                response = message.infer_response
                on_tokens, done = self.open[response.id]
                for output, raw in zip(response.outputs, response.raw_output_contents, strict=True):
                    if output.name == COUNTER:
                        on_tokens(int.from_bytes(raw, "little"))
                if response.parameters["triton_final_response"].bool_param:
                    del self.open[response.id]
                    done.set_result(None)
            raise BenchError("the server closed the stream")
        except Exception as error:
            for _, done in self.open.values():
                done.set_exception(error)


class GrpcClient:
    def __init__(self, target: Target, places: int) -> None:
        self._model = target.model
        self._channel = grpc.aio.insecure_channel(f"127.0.0.1:{target.port}", [("grpc.enable_http_proxy", 0)])
        self._streams = [_Stream(self._channel) for _ in range(min(places, _MAX_STREAMS))]

    def encode(self, request: int, inputs: Inputs) -> bytes:
        message = service_pb2.ModelInferRequest(model_name=self._model, id=str(request))
        message.parameters["triton_enable_empty_final_response"].bool_param = True
        for name, value in inputs.items():
            if isinstance(value, str):
                kind, raw = "BYTES", serialize_byte_tensor(np.array([value.encode()], object)).item()
            else:
                kind, dtype = _TYPES[type(value)]
                raw = np.array(value, dtype).tobytes()
            message.inputs.add(name=name, datatype=kind, shape=[1, len(value) if isinstance(value, list) else 1])
            message.raw_input_contents.append(raw)
        payload: bytes = message.SerializeToString()
        return payload

    async def call(self, request: int, payload: bytes, on_tokens: Callable[[int], None]) -> None:
        await min(self._streams, key=lambda stream: len(stream.open)).call(request, payload, on_tokens)

    async def close(self) -> None:
        await self._channel.close()
