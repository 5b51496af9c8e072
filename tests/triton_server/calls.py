"""Calls to a running server, through tritonclient and plain HTTP."""

import contextlib
import http.client
import json
import queue
import re
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import tritonclient.grpc as grpcclient
from tritonclient.utils import np_to_triton_dtype

from inflight.triton.fields import CORE_FIELDS, LOGITS_TYPE, TABLE_TYPE, TEXT_FIELDS
from inflight_preprocessing import encode

TEXT_MODELS = ("ensemble", "tensorrt_llm_bls")
ENTRY_MODELS = (*TEXT_MODELS, "tensorrt_llm")
ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 60

_DTYPES = {"STRING": object, "INT32": "i4", "INT64": "i8", "UINT8": "u1", "UINT64": "u8", "BOOL": bool}
_DTYPES |= {"FP32": "f4", "FP16": "f2", LOGITS_TYPE: "f4", TABLE_TYPE: "f2"}


@contextlib.contextmanager
def http_call(port, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
        with connection.getresponse() as response:
            yield response


def generate(server, model, **body):
    """The JSON answer, with the HTTP status added."""
    with http_call(server.http_port, f"/v2/models/{model}/generate", body) as response:
        return json.load(response) | {"status": response.status}


def generate_stream(server, model, **body):
    with http_call(server.http_port, f"/v2/models/{model}/generate_stream", {"stream": True} | body) as response:
        return [json.loads(line.removeprefix(b"data: ")) for line in response if line.strip()]


def metrics(server):
    """Each sample by its name and the value of its own label, such as `nv_trt_llm_request_metrics:active`."""
    with http_call(server.metrics_port, "/metrics") as response:
        lines = re.findall(r'^(\w+)\{(.*model="tensorrt_llm".*)\} (.+)$', response.read().decode(), re.MULTILINE)
    own = re.compile(r'\b(?!model=|version=)\w+="(.*?)"')
    return {":".join([name, *own.findall(labels)]): float(value) for name, labels, value in lines}


def gauges(server):
    """The engine's gauges under short names, such as `request_active` and `kv_cache_block_used`."""
    return {name.removeprefix("nv_trt_llm_").replace("_metrics:", "_"): v for name, v in metrics(server).items()}


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def wait_for_gauges(server, seconds=PATIENCE, **expected):
    wait_until(lambda: expected.items() <= gauges(server).items(), seconds)


def wait_until_idle(server):
    """Fails well before an endless request would have ended by itself."""
    wait_for_gauges(server, 10, request_active=0, kv_cache_block_used=0)


def fields_of(model):
    return CORE_FIELDS if model == "tensorrt_llm" else TEXT_FIELDS


def as_array(model, name, value):
    """An array goes as it is. Any other value takes its input's declared type, and a batch dimension."""
    if isinstance(value, np.ndarray):
        return value
    field = fields_of(model)[name]
    return np.array(value, _DTYPES[field.type], ndmin=len(field.dims) + 1)


def batch(model, requests):
    return {name: np.concatenate([as_array(model, name, row[name]) for row in requests]) for name in requests[0]}


def infer_inputs(model, values, client=grpcclient):
    tensors = []
    for name, given in values.items():
        value = as_array(model, name, given)
        tensors.append(client.InferInput(name, value.shape, np_to_triton_dtype(value.dtype)))
        tensors[-1].set_data_from_numpy(value)
    return tensors


def request_for(model, prompt="The", max_tokens=8, **values):
    """The same request for any entry model, from the text models' names. The core gets a prompt of one id."""
    values = {"max_tokens": max_tokens} | values
    if model != "tensorrt_llm":
        return {"text_input": prompt} | values
    return {"input_ids": [5], "input_lengths": 1} | {TEXT_FIELDS[name].core_name: v for name, v in values.items()}


class Stream:
    """A gRPC stream. A response is a dict of its outputs, with `final`; or of `error`."""

    def __init__(self, server):
        self.client = grpcclient.InferenceServerClient(f"127.0.0.1:{server.grpc_port}")
        self.responses = defaultdict(list)
        self.order = []  # of (request id, final)
        self._events = queue.SimpleQueue()
        self._count = 0
        self.client.start_stream(lambda result, error: self._events.put((result, error)))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.cancel()
        self.client.close()

    def cancel(self):
        self.client.stop_stream(cancel_requests=True)

    def send(self, model, values, request_id=None, outputs=()):
        self._count += 1
        request_id = str(self._count) if request_id is None else request_id
        self.client.async_stream_infer(
            model,
            infer_inputs(model, values),
            outputs=[grpcclient.InferRequestedOutput(name) for name in outputs],
            request_id=request_id,
            enable_empty_final_response=True,
        )
        return request_id

    def receive(self):
        result, error = self._events.get(timeout=PATIENCE)
        if error:
            return {"error": error.message()}
        message = result.get_response()
        response = {output.name: result.as_numpy(output.name) for output in message.outputs}
        response["final"] = message.parameters["triton_final_response"].bool_param
        self.responses[message.id].append(response)
        self.order.append((message.id, response["final"]))
        return response

    def finish(self, request_id):
        """All of the request's responses. An error, whichever request it is for, is raised."""
        while not (self.responses[request_id] and self.responses[request_id][-1]["final"]):
            if "error" in (response := self.receive()):
                raise RuntimeError(response["error"])
        return self.responses[request_id]

    def call(self, model, values, **options):
        return self.finish(self.send(model, values, **options))


def text_of(responses):
    return b"".join(response["text_output"].item() for response in responses).decode()


def ids_of(responses):
    return [token for response in responses for token in response["output_ids"][0, 0].tolist()]


def group_processes(leader):
    """The command line of each live process in the process group, by process id."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, group = (folder / "stat").read_text().rpartition(")")[2].split()[:3]
            if int(group) == leader and state != "Z":
                found[int(folder.name)] = (folder / "cmdline").read_text()
    return found


def sequences_of(responses):
    """The texts or the id lists of a request's answers, by (row, sample or beam). Beams replace their earlier form."""
    found = {}
    for response in filter(lambda response: len(response) > 1, responses):
        row, sample = (
            int(response[name].item()) if name in response else 0 for name in ("batch_index", "sequence_index")
        )
        if "text_output" in response:
            beams = [text.decode() for text in response["text_output"]]
        else:
            lengths = response["sequence_length"][0]
            beams = [ids[:length].tolist() for ids, length in zip(response["output_ids"][0], lengths, strict=True)]
        if len(beams) > 1:
            found |= {(row, beam): part for beam, part in enumerate(beams)}
        else:
            found[row, sample] = found.get((row, sample), beams[0][:0]) + beams[0]
    return found


def prompted(model, tokenizer, prompt, max_tokens=8, **values):
    """Like `request_for`, but the core gets the prompt's ids."""
    request = request_for(model, prompt, max_tokens, **values)
    if model == "tensorrt_llm":
        [ids] = encode(tokenizer, [prompt])
        request |= {"input_ids": ids, "input_lengths": len(ids)}
    return request


def as_served(model, result):
    """A result of the Python API, as `sequences_of` would give it."""
    parts = [result, *result.others]
    return {(0, i): part.token_ids if model == "tensorrt_llm" else part.text for i, part in enumerate(parts)}
