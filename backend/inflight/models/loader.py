"""From the engine's options to a loaded decoder."""

import logging
import time
from dataclasses import replace
from typing import Any

import msgspec
import torch

from inflight.errors import CheckpointError, OptionError
from inflight.models.builder import DecoderBuilder
from inflight.models.checkpoint import CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG, Checkpoint
from inflight.models.config import DecoderConfig
from inflight.models.decoder import Decoder
from inflight.models.families import family_of
from inflight.models.settings import TokenIds, parse
from inflight.models.tensors import RandomTensors, StoredTensors, Tensors
from inflight.models.weights import WeightReader
from inflight.ops import ops_for
from inflight.ops.interface import Ops
from inflight.options import EngineOptions
from inflight.quantization import schemes

logger = logging.getLogger(__name__)


class _Generation(msgspec.Struct):
    eos_token_id: TokenIds = None


def load_model(options: EngineOptions, device: torch.device, ops: Ops | None = None) -> Decoder:
    """Loads `options.engine_dir`. Given `ops`, the model runs on those and takes their type."""
    started = time.monotonic()
    checkpoint = Checkpoint(options.engine_dir)
    family = family_of(checkpoint.config["model_type"])
    if checkpoint.config.get("is_causal") is False:
        raise CheckpointError(f"{CONFIG}: is_causal false is not supported")
    settings = parse(checkpoint.config, family.settings, CONFIG)
    trained = settings.config()
    windows = [_narrower(window, options.max_attention_window_size) for window in trained.windows]
    config = replace(
        trained,
        max_positions=_max_positions(trained, options, windows),
        windows=tuple(window and window - options.sink_token_length for window in windows),
        sink_tokens=options.sink_token_length,
        eos_ids=_eos_ids(checkpoint, settings.eos_token_id, trained.vocab_size),
    )
    stored_fp8 = schemes.has_fp8_weights(checkpoint.config, checkpoint.read(MODELOPT_CONFIG))
    is_fp8 = stored_fp8 or options.quantization == "fp8"
    ops = ops or ops_for(device, choose_dtype(options, checkpoint.config, device))

    tensors: Tensors
    if options.load_format == "random":
        tensors, quantize = RandomTensors(config, device, ops.dtype), is_fp8
    else:
        tensors, quantize = StoredTensors(checkpoint.weight_files(), family.weights), is_fp8 and not stored_fp8
    precision = str(ops.dtype).removeprefix("torch.") + (" with FP8 layers" if is_fp8 else "")
    logger.info("Loading %s (%s, %s) onto %s", checkpoint.name, checkpoint.config["model_type"], precision, device)
    reader = WeightReader(tensors, ops, transposed=family.weights.transposed, quantize=quantize)
    model = DecoderBuilder(config, family.weights, ops, reader, options.kv_cache_dtype).build(trained.max_positions)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    logger.info("Loaded %.2f GiB of weights in %.1f s", model.weight_bytes / 2**30, time.monotonic() - started)
    return model


def choose_dtype(options: EngineOptions, config: dict[str, Any], device: torch.device) -> torch.dtype:
    if options.dtype != "auto":
        dtype: torch.dtype = getattr(torch, options.dtype)
        return dtype
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if (config.get("dtype") or config.get("torch_dtype")) == "float16" else torch.bfloat16


def _max_positions(config: DecoderConfig, options: EngineOptions, windows: list[int | None]) -> int:
    rope, max_seq_len, sinks = config.rope, options.max_seq_len, options.sink_token_length
    if sinks and any((window or 0) <= sinks for window in windows):
        raise OptionError(f"sink_token_length is {sinks}, and needs a max_attention_window_size above that")
    default, longest = (config.max_positions,) * 2 if rope is None else (rope.default_length, rope.longest)
    if max_seq_len is None:
        if longest > default:
            logger.info("Sequences are limited to %d tokens. This model allows max_seq_len up to %d", default, longest)
        return default
    streams = sinks and rope is not None and max(filter(None, windows)) <= longest
    if max_seq_len > longest and not streams:
        raise OptionError(f"max_seq_len is {max_seq_len}, but the model's limit is {longest}")
    return max_seq_len


def _narrower(first: int | None, second: int | None) -> int | None:
    return min(first, second) if first and second else first or second


def _eos_ids(checkpoint: Checkpoint, from_config: TokenIds, vocab_size: int) -> tuple[int, ...]:
    ids = parse(checkpoint.read(GENERATION_CONFIG), _Generation, GENERATION_CONFIG).eos_token_id
    ids = from_config if ids is None else ids
    return tuple(dict.fromkeys(i for i in ([ids] if isinstance(ids, int) else ids or []) if 0 <= i < vocab_size))
