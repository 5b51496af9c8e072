"""Every engine option. The templates, the command line, `LLM` and the options reference all read this."""

from dataclasses import dataclass
from typing import Literal

from inflight.declare import option


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    engine_dir: str = option(help="The Hugging Face checkpoint: a folder or a hub name.")
    tokenizer_dir: str | None = option(None, help="The tokenizer: a folder or a hub name. Default: the checkpoint's.")
    load_format: Literal["safetensors", "random"] = option(
        "safetensors", help="`random` makes up the weights from `config.json`, for benchmarks."
    )
    device: Literal["auto", "cuda", "cpu"] = option("auto", help="`auto` takes the GPU if there is one.")
    gpu_device_ids: int = option(0, low=0, help="The GPU to use, counted among the visible ones.")
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = option(
        "auto",
        help="Type of weights and activations. `auto` is float32 on a CPU; on a GPU it is the checkpoint's, "
        "with bfloat16 in place of float32.",
    )
    quantization: Literal["auto", "fp8"] = option(
        "auto", help="`fp8` quantizes weights at load and activations as they flow. `auto` follows the checkpoint."
    )
    kv_cache_dtype: Literal["auto", "fp8", "int8"] = option(
        "auto", help="Type of the KV cache. `auto` is the type of the activations."
    )

    max_seq_len: int | None = option(
        None,
        low=2,
        high=2**24,
        help="Longest prompt plus output. Default: the model's limit, or what the KV cache holds if less.",
    )
    max_batch_size: int | None = option(
        None, low=1, high=8192, help="Most requests that run at once. Default: 2048 on a GPU, 64 on a CPU."
    )
    max_num_tokens: int | None = option(
        None, low=1, high=2**20, help="Most tokens in one step. Default: 8192 on a GPU, 512 on a CPU."
    )
    max_queue_size: int = option(
        0, low=0, help="Most requests that wait for their turn; one more gets an overload error. 0 means 65536."
    )
    batch_scheduler_policy: Literal["max_utilization", "guaranteed_no_evict"] = option(
        "max_utilization",
        help="`guaranteed_no_evict` starts a request only if it fits with all of its `max_tokens`. "
        "`max_utilization` expects requests to end as early as recent ones did, and pauses the newest if they do not.",
    )
    batching_strategy: Literal["inflight_fused_batching", "inflight_batching", "v1"] = option(
        "inflight_fused_batching",
        help="`v1` is static batching: a batch runs to its end before the next starts. The other two are the same.",
    )
    enable_chunked_context: bool = option(
        True, help="Spread a prompt over several steps. If false, prompts are limited to `max_num_tokens`."
    )
    enable_kv_cache_reuse: bool = option(True, help="Reuse the KV blocks of prompts that start alike.")
    kv_cache_free_gpu_mem_fraction: float = option(
        0.99,
        low=0.001,
        high=1,
        help="The KV cache's share of the GPU memory that weights, activations and graphs leave.",
    )
    max_tokens_in_paged_kv_cache: int | None = option(
        None, low=1, help="Most tokens in the KV cache. Default: no cap on a GPU; 2 GiB of them on a CPU."
    )
    max_attention_window_size: int | None = option(
        None,
        low=1,
        help="A token attends to at most this many tokens, itself included, and blocks behind that are freed. "
        "Default: the model's window.",
    )
    sink_token_length: int = option(
        0,
        low=0,
        high=1024,
        help="StreamingLLM: this many of the window's tokens are always the sequence's first. With RoPE, "
        "`max_seq_len` may then pass the model's limit.",
    )
    kv_cache_host_memory_bytes: int = option(
        0, low=0, help="Host memory that keeps cached prefixes once the KV cache needs their blocks."
    )

    max_beam_width: int = option(16, low=1, high=128, help="The largest `beam_width` that a request may ask for.")
    normalize_log_probs: bool = option(
        False, help="Report a token's log-probability among the `top_k` tokens alone; a greedy token's is then 0."
    )
    max_returned_logits_bytes: int = option(
        2**28, low=0, help="Most logits that one request may ask for, counted as float32 and with all of `max_tokens`."
    )
    logits_post_processors: str | None = option(
        None,
        help="`NAME=MODULE.FUNCTION`, several joined by `;`. A request that names one has it called as "
        "`function(logits, token_ids)` before each token, to change the logits in place.",
    )

    lora_adapters: str | None = option(
        None,
        help="PEFT adapters that requests choose by `lora_name`: `NAME=FOLDER_OR_HUB_NAME`, several joined by `;`.",
    )
    lora_prefetch_dir: str | None = option(
        None, help="Adapters in tensorrtllm_backend's `.npy` files, each in a subfolder named by its task id."
    )
    lora_cache_max_adapter_size: int = option(
        64, low=1, high=1024, help="The largest rank of an adapter that comes with a request."
    )
    lora_cache_optimal_adapter_size: int = option(
        8,
        low=1,
        high=1024,
        help="The smallest rank to plan for. The GPU holds at most as many adapters as would fit with this rank on q, "
        "k and v.",
    )
    lora_cache_gpu_memory_fraction: float | None = option(
        None,
        low=0,
        high=0.9,
        help="The adapters' share of the GPU memory that the weights leave. Default: 224 MiB, or what the server's "
        "own adapters need, up to a tenth.",
    )
    lora_cache_host_memory_bytes: int = option(
        2**30, low=0, help="Host memory that keeps the adapters that came with requests, for use by `lora_task_id`."
    )

    cuda_graph_mode: bool = option(True, help="Replay small steps from CUDA graphs.")
    profile_steps: str | None = option(
        None, help="`FIRST-LAST`: profile these steps. The trace goes to the temporary folder, and the log names it."
    )
