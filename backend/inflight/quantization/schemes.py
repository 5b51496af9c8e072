"""Recognises the quantized checkpoints that other tools write.

All the FP8 formats store a layer as `weight` (E4M3) and `weight_scale`, whose product is the matrix. So a layer's
stored type says whether it is quantized, and the settings only need checking for what is not supported.
"""

from typing import Any

from inflight.errors import CheckpointError

_SUPPORTED = "Supported: FP8 weights and activations from compressed-tensors, ModelOpt or quant_method fp8."


def kv_scale_names(part: str) -> tuple[str, ...]:
    """Where, within an attention module, the scale of "k" or "v" may be stored."""
    return f"{part}_scale", f"{part}_proj.{part}_scale", f"{part}_proj.output_scale", "kv_scale"


# Activations get a scale for each token as they flow, which is finer than any stored one. KV scales matter only to
# an FP8 cache.
UNUSED_TENSORS = (".input_scale", ".q_scale", ".prob_scale", *kv_scale_names("k"), *kv_scale_names("v"))


def has_fp8_weights(config: dict[str, Any], modelopt_config: dict[str, Any]) -> bool:
    """Given config.json and hf_quant_config.json. Any scheme other than FP8 is an error that names it."""
    if modelopt_config:
        return _modelopt(_section(modelopt_config, "quantization"), "hf_quant_config.json")
    settings = _section(config, "quantization_config") or _section(config, "compression_config")
    if not settings:
        return False
    where = "config.json, quantization_config"
    method = _require(settings, "quant_method", ("compressed-tensors", "modelopt", "fp8"), where)
    if method == "compressed-tensors":
        return _compressed_tensors(settings, where)
    if method == "modelopt":
        return _modelopt(_section(settings, "quantization") or settings, where)
    _require(settings, "weight_block_size", (None,), where)
    _require(settings, "activation_scheme", ("static", "dynamic", None), where)
    return True


def _modelopt(settings: dict[str, Any], where: str) -> bool:
    _require(settings, "kv_cache_quant_algo", ("FP8", None), where)
    return _require(settings, "quant_algo", ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", None), where) is not None


def _compressed_tensors(settings: dict[str, Any], where: str) -> bool:
    if _section(settings, "transform_config"):
        raise CheckpointError(f"{where}: transform_config (rotated weights) is not supported. {_SUPPORTED}")
    _require(_section(settings, "sparsity_config"), "format", ("dense", None), f"{where}.sparsity_config")
    if cache := _section(settings, "kv_cache_scheme"):
        _check_fp8(cache, ("tensor", "attn_head"), f"{where}.kv_cache_scheme")
    groups = _section(settings, "config_groups")
    found = False
    for name in groups:
        group, inside = _section(groups, name), f"{where}.config_groups.{name}"
        if weights := _section(group, "weights"):
            _check_fp8(weights, ("tensor", "channel"), f"{inside}.weights")
            if not group.get("input_activations"):
                raise CheckpointError(f"{inside}: weights without input_activations are not supported. {_SUPPORTED}")
            found = True
        if inputs := _section(group, "input_activations"):
            _check_fp8(inputs, ("tensor", "token", "attn_head"), f"{inside}.input_activations")
    if found:
        _require(settings, "format", ("float-quantized", "naive-quantized", "mixed-precision"), where)
    return found


def _check_fp8(arguments: dict[str, Any], strategies: tuple[str, ...], where: str) -> None:
    _require(arguments, "type", ("float",), where)
    _require(arguments, "num_bits", (8,), where)
    _require(arguments, "strategy", (*strategies, None), where)
    _require(arguments, "symmetric", (True, None), where)


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise CheckpointError(f"The checkpoint's {key} must be an object, not {section!r}")
    return section


def _require(settings: dict[str, Any], key: str, allowed: tuple[object, ...], where: str) -> Any:
    if (value := settings.get(key)) not in allowed:
        raise CheckpointError(f"{where}: {key} {value!r} is not supported. {_SUPPORTED}")
    return value
