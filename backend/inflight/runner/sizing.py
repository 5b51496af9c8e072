"""Settles the engine's limits, sizes the KV cache from free memory, and builds the runner."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from tokenizers import Tokenizer

from inflight.errors import OptionError
from inflight.lora.feature import Adapters
from inflight.models import Decoder
from inflight.options import EngineOptions
from inflight.runner.graphs import Graphs
from inflight.runner.runner import Runner
from inflight.scheduler.config import SchedulerConfig, blocks_for
from inflight.scheduler.plan import Plan
from inflight.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

MIB, GIB = 2**20, 2**30
_DEFAULT_LIMITS = {"cuda": (2048, 8192), "cpu": (64, 512)}  # max_batch_size, max_num_tokens
_DEFAULT_QUEUE = 65536
_CPU_CACHE_BYTES = 2 * GIB
_MAX_BLOCKS = 2**20
_HEADROOM = 512 * MIB  # for kernels that load late, and for gaps between allocations
_GRAPH_BYTES_PER_LAYER = 128 * 1024  # the driver's own memory for a graph
_ADAPTED_GRAPH_BYTES_PER_LAYER = 192 * 1024


def choose_device(options: EngineOptions) -> torch.device:
    if options.device == "cpu" or (options.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if options.gpu_device_ids >= (count := torch.cuda.device_count()):
        raise OptionError(f"device is cuda and gpu_device_ids is {options.gpu_device_ids}, but torch sees {count} GPUs")
    torch.cuda.set_device(options.gpu_device_ids)
    return torch.device("cuda", options.gpu_device_ids)


def build_runner(model: Decoder, options: EngineOptions, tokenizer: Tokenizer | None) -> tuple[Runner, SchedulerConfig]:
    config = _limits(model, options)
    block_bytes = model.config.num_layers * model.attention.block_bytes
    adapters = Adapters(model, config, options)

    def new_runner(config: SchedulerConfig) -> Runner:
        return Runner(model, config, options, tokenizer, adapters)

    if model.ops.device.type == "cuda":
        return _build_on_gpu(new_runner, model, options, config, block_bytes)
    if options.max_tokens_in_paged_kv_cache is None:
        wanted = config.max_blocks if options.max_seq_len else 1
        config = _fit(config, options, block_bytes, max(_CPU_CACHE_BYTES // block_bytes, wanted))
    else:
        config = _fit(config, options, block_bytes, _MAX_BLOCKS)
    _report(config, weights=model.weight_bytes, KV=config.num_blocks * block_bytes)
    return new_runner(config), config


def _limits(model: Decoder, options: EngineOptions) -> SchedulerConfig:
    """The configuration before memory has had its say, with a pool of one block."""
    default_rows, default_tokens = _DEFAULT_LIMITS[model.ops.device.type]
    rows = options.max_batch_size or default_rows
    tokens = options.max_num_tokens or max(default_tokens, rows)
    length = options.max_seq_len or model.config.max_positions
    windows = model.config.windows
    return SchedulerConfig(
        block_size=model.attention.block_size,
        num_blocks=1,
        max_seq_len=length,
        max_batch_size=min(rows, tokens),
        max_num_tokens=min(tokens, rows * length),
        max_queue_size=options.max_queue_size or _DEFAULT_QUEUE,
        max_end_ids=max(1, len(model.config.eos_ids)),
        may_evict=options.batch_scheduler_policy == "max_utilization",
        chunked=options.enable_chunked_context,
        reuse=options.enable_kv_cache_reuse,
        static=options.batching_strategy == "v1",
        window=None if None in windows else max(filter(None, windows)),
        sink_tokens=model.config.sink_tokens,
    )


def _fit(config: SchedulerConfig, options: EngineOptions, block_bytes: int, blocks: int) -> SchedulerConfig:
    """The configuration with a pool of at most `blocks`."""
    if options.max_tokens_in_paged_kv_cache is not None:
        blocks = min(blocks, blocks_for(options.max_tokens_in_paged_kv_cache, config.block_size))
    blocks = min(blocks, _MAX_BLOCKS)
    host_blocks = min(options.kv_cache_host_memory_bytes // block_bytes, _MAX_BLOCKS) * config.reuse
    config = replace(config, num_blocks=blocks, host_blocks=host_blocks)
    if config.most_held(config.max_seq_len, 0, config.max_seq_len) <= blocks:
        return config
    capacity = blocks * config.block_size
    if capacity < (options.max_seq_len or 2):
        raise OptionError(
            f"the KV cache holds {max(capacity, 0)} tokens, too few for max_seq_len {config.max_seq_len}: raise "
            "max_tokens_in_paged_kv_cache or kv_cache_free_gpu_mem_fraction, lower max_seq_len or max_num_tokens, "
            "or use quantization fp8"
        )
    return replace(config, max_seq_len=capacity)


def _build_on_gpu(
    new_runner: Callable[[SchedulerConfig], Runner],
    model: Decoder,
    options: EngineOptions,
    config: SchedulerConfig,
    block_bytes: int,
) -> tuple[Runner, SchedulerConfig]:
    logger.info("compiling kernels and measuring the largest step")
    idle = _reserved()
    runner = new_runner(config)
    state = torch.cuda.memory_reserved() - idle
    _run_largest_steps(runner, config)
    activations = torch.cuda.memory_reserved() - idle - state + runner.steering.scratch_bytes
    del runner

    graphs = Graphs(config.max_batch_size, config.max_num_tokens, config.reuse) if options.cuda_graph_mode else None
    for_graphs = for_later_graphs = 0
    if graphs:
        for_later_graphs = graphs.most_adapted * model.config.num_layers * _ADAPTED_GRAPH_BYTES_PER_LAYER
        for_graphs = activations * graphs.sizes[-1] // config.max_num_tokens
        for_graphs += len(graphs.shapes) * model.config.num_layers * _GRAPH_BYTES_PER_LAYER
    spare = _free() - state - activations - for_graphs - for_later_graphs - _HEADROOM
    config = _fit(config, options, block_bytes, int(spare * options.kv_cache_free_gpu_mem_fraction) // block_bytes)

    runner = new_runner(config)
    before = _free()
    if graphs:
        logger.info("capturing %d CUDA graphs", len(graphs.shapes))
        runner.capture(graphs)
    for_graphs = before - _free()
    _run_largest_steps(runner, config)  # the allocator keeps this memory, and cuts every later step's from it
    free, total = torch.cuda.mem_get_info()
    parts = {"weights": model.weight_bytes, "activations": activations, "graphs": for_graphs, "request state": state}
    parts["LoRA"] = runner.adapters.pool.data.nbytes + for_later_graphs
    free -= for_later_graphs
    parts["KV"] = config.num_blocks * block_bytes
    _report(config, **parts, other=total - free - sum(parts.values()), free=free)
    return runner, config


def _reserved() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def _free() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def _run_largest_steps(runner: Runner, config: SchedulerConfig) -> None:
    """Steps with every row in use, all of whose KV lands in block 0: the most tokens, then the most decodes."""
    rows = config.max_batch_size
    tokens = min(config.max_num_tokens, rows * config.max_seq_len)
    spread = np.sort((tokens + np.arange(rows)) // rows)
    for counts in (spread, np.ones(rows, np.int64)):
        zeros, nothing, everyone = np.zeros(rows, np.int32), np.zeros(0, np.int32), np.arange(rows)
        plan = Plan(
            num_decodes=int(np.count_nonzero(counts == 1)),
            num_tokens=int(counts.sum()),
            rows=everyone,
            positions=zeros,
            counts=counts,
            sources=zeros,
            shared_lens=zeros,
            tokens=np.zeros(counts[-1], np.int32),
            groups=nothing,
            table_cells=nothing,
            table_blocks=nothing,
            sampled=everyone,
            tickets=everyone,
            admitted=[],
        )
        step = runner.forward(plan)
        runner.sample(step, Scheduler(config), 0)
        step.readback.wait()
    runner.adapters.rehearse(tokens)


def _report(config: SchedulerConfig, **parts: int) -> None:
    logger.info("memory in GiB: %s", ", ".join(f"{name} {size / GIB:.2f}" for name, size in parts.items()))
    logger.info(
        "the KV cache holds %d tokens; max_seq_len %d, max_batch_size %d, max_num_tokens %d",
        config.num_blocks * config.block_size,
        config.max_seq_len,
        config.max_batch_size,
        config.max_num_tokens,
    )
