"""What the four Python models share: their settings, tensors and errors."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer

from inflight import declare
from inflight.declare import read_text
from inflight.errors import InflightError, OverloadError, RequestError
from inflight.triton import template
from inflight.triton.options import PARAMETERS, TextOptions, TokenizerOptions, check_value
from inflight_postprocessing import decode
from inflight_preprocessing import TokenizerError, load_tokenizer

T = TypeVar("T")

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

logger = logging.getLogger("inflight")
logging.basicConfig(format="%(name)s: %(message)s")

_MOST_SCALARS = 1024
_TRITONS_OWN = {"EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS"}


class Settings:
    """A model's configuration, from the arguments of `initialize`."""

    def __init__(self, args: Mapping[str, str]) -> None:
        config = json.loads(args["model_config"])
        self.name = args["model_name"]
        self.version = args["model_version"]
        self.decoupled: bool = config.get("model_transaction_policy", {}).get("decoupled", False)
        self.instances: int = sum(group["count"] for group in config["instance_group"])
        self.output_types: dict[str, str] = {output["name"]: output["data_type"] for output in config["output"]}
        parameters = {key: value["string_value"] for key, value in config.get("parameters", {}).items()}
        self.values = template.filled_values({k: v for k, v in parameters.items() if k not in _TRITONS_OWN})
        for name, value in self.values.items():
            check_value(name, value)
        self._repository = Path(args["model_repository"]).parent

    def inherit(self, model: str, *groups: type) -> None:
        """Takes the options that this model's configuration leaves unset from a model beside it, if that exists."""
        path = self._repository / model / "config.pbtxt"
        if path.is_file():
            theirs = template.read_values(read_text(path))
            for group in groups:
                self.values = _subset(theirs, group) | self.values

    def options(self, group: type[T]) -> T:
        return declare.parse(group, _subset(self.values, group))

    def report_unused(self, role: str, *inert: type) -> None:
        used = {name for group in PARAMETERS[role] if group not in inert for name in declare.declared(group)}
        if unused := sorted(self.values.keys() - used):
            logger.warning("These keys of %s have no effect: %s", self.name, ", ".join(unused))


def _subset(values: Mapping[str, str], group: type) -> dict[str, str]:
    return {name: value for name, value in values.items() if name in declare.declared(group)}


@contextlib.contextmanager
def load_errors() -> Iterator[None]:
    """Hands Triton the message of an error that the user can mend."""
    try:
        yield
    except (InflightError, TokenizerError) as error:
        raise pb_utils.TritonModelException(str(error)) from None


def load_decoder(settings: Settings) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether it skips special tokens. Its tables are set up now, not in the first request."""
    tokenizer = load_tokenizer(settings.options(TokenizerOptions).tokenizer_dir)
    skip = settings.options(TextOptions).skip_special_tokens
    decode(tokenizer, [], skip)
    return tokenizer, skip


def input_arrays(request: Any) -> dict[str, np.ndarray]:
    """Views of Triton's shared memory, which must not outlive `execute`."""
    return {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}


def text_tensor(name: str, texts: list[str]) -> Any:
    return pb_utils.Tensor(name, np.array([text.encode() for text in texts], dtype=object))


class Scalars:
    """Makes outputs of one value each. A tensor that is sent again needs no second copy into shared memory."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[str, int | str], Any] = {}

    def tensor(self, name: str, value: int | str) -> Any:
        if (name, value) not in self._tensors:
            if len(self._tensors) >= _MOST_SCALARS:
                self.clear()
            dtype = object if isinstance(value, str) else np.int32
            self._tensors[name, value] = pb_utils.Tensor(name, np.array([[value]], dtype))
        return self._tensors[name, value]

    def clear(self) -> None:
        self._tensors.clear()


def error_response(error: Exception) -> Any:
    code = pb_utils.TritonError.INTERNAL
    if isinstance(error, RequestError):
        code = pb_utils.TritonError.INVALID_ARG
    elif isinstance(error, OverloadError):
        code = pb_utils.TritonError.UNAVAILABLE
    elif not isinstance(error, InflightError):
        logger.error("A request failed", exc_info=error)
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error), code))
