"""What the two example clients share: their common flags, the gRPC stream, and printing."""

import argparse
import contextlib
import queue
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

Response = dict[str, np.ndarray]

# Flags that set the input of the same name, in every model.
_INPUTS: dict[str, Any] = {
    "temperature": float,
    "seed": int,
    "repetition_penalty": float,
    "presence_penalty": float,
    "frequency_penalty": float,
    "min_tokens": int,
    "end_id": int,
    "pad_id": int,
    "lora_task_id": int,
    "lora_name": str,
    "guided_decoding_guide_type": str,
    "guided_decoding_guide": str,
    "num_top_log_probs": int,
    "beam_width": int,
    "num_return_sequences": int,
    "exclude_input_in_output": bool,
    "return_log_probs": bool,
    "return_context_logits": bool,
    "return_generation_logits": bool,
    "return_perf_metrics": bool,
}
_SHORT = {"beam_width": ["-b"], "num_return_sequences": ["-n"]}
_NOT_DETAILS = {
    "text_output",
    "output_ids",
    "sequence_length",
    "batch_index",
    "sequence_index",
    "finish_reason",
    "num_input_tokens",
    "num_output_tokens",
}


def common_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("-u", "--url", default="localhost:8001", help="the server's gRPC address")
    parser.add_argument("-v", "--verbose", action="store_true", help="print the gRPC messages")
    parser.add_argument("-S", "--streaming", action="store_true", help="receive tokens as they come")
    parser.add_argument("-t", "--stream-timeout", type=float, help="give up after this many seconds")
    parser.add_argument("--request-id", default=secrets.token_hex(8), help="default: a random one")
    parser.add_argument("--top-k", type=int, default=1, help="default: 1, which is greedy; 0 keeps all tokens")
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--lora-path", type=Path, help="a folder with model.lora_weights.npy and model.lora_config.npy")
    inputs = parser.add_argument_group("inputs", "Each is sent as the input of that name; see docs/requests.md.")
    for name, kind in _INPUTS.items():
        how = {"action": "store_true", "default": None} if kind is bool else {"type": kind}
        inputs.add_argument(*_SHORT.get(name, ()), f"--{name.replace('_', '-')}", **how)
    return parser


def common_inputs(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(arguments, name) for name in _INPUTS}
    if arguments.lora_path:
        values |= {name: np.load(arguments.lora_path / f"model.{name}.npy") for name in ("lora_weights", "lora_config")}
    return values


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (InferenceServerException, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


class Call:
    """One request on a gRPC stream, which works with and without `decoupled_mode`. Iterate for its responses.

    `values` are the inputs by name; None leaves one out. A value without a batch dimension holds for all `rows`.
    """

    def __init__(
        self, arguments: argparse.Namespace, values: Mapping[str, Any], rows: int = 1, outputs: Sequence[str] = ()
    ) -> None:
        self._client = triton.InferenceServerClient(arguments.url, arguments.verbose)
        self._declared = {
            tensor.name: tensor for tensor in self._client.get_model_metadata(arguments.model_name).inputs
        }
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._client.start_stream(lambda result, error: self._events.put(error or result), arguments.stream_timeout)
        self._client.async_stream_infer(
            arguments.model_name,
            [self._tensor(name, value, rows) for name, value in values.items() if value is not None],
            outputs=[triton.InferRequestedOutput(name) for name in outputs],
            request_id=arguments.request_id,
            enable_empty_final_response=True,
        )

    def _tensor(self, name: str, value: Any, rows: int) -> triton.InferInput:
        if name not in self._declared:
            raise ValueError(f"the model has no input {name!r}")
        declared = self._declared[name]
        array = np.array(value, triton_to_np_dtype(declared.datatype), ndmin=len(declared.shape))
        array = np.broadcast_to(array, (rows, *array.shape[1:])).copy()
        return triton.InferInput(name, array.shape, declared.datatype).set_data_from_numpy(array)

    def cancel(self) -> None:
        self._events.put(None)

    def __iter__(self) -> Iterator[Response]:
        try:
            while (result := self._events.get()) is not None:
                if isinstance(result, Exception):
                    raise result
                message = result.get_response()
                if message.outputs:
                    yield {output.name: result.as_numpy(output.name) for output in message.outputs}
                if message.parameters["triton_final_response"].bool_param:
                    return
        finally:
            self._client.stop_stream(cancel_requests=True)
            self._client.close()


def index(response: Response, name: str) -> int:
    """`batch_index` and `sequence_index` are sent only if there are several prompts or samples."""
    return int(response[name].item()) if name in response else 0


def print_details(response: Response) -> None:
    for name in sorted(response.keys() - _NOT_DETAILS):
        array = response[name]
        print(f"{name}: shape {list(array.shape)}" if name.endswith("logits") else f"{name}: {array[0].tolist()}")
