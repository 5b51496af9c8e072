"""Generates the files of the model repository from the declared tensors and options."""

from collections.abc import Iterable, Mapping

from inflight.triton import fields
from inflight.triton.fields import Tensor
from inflight.triton.options import (
    BLS,
    CORE,
    ENSEMBLE,
    PARAMETER_KEYS,
    PARAMETERS,
    POSTPROCESSING,
    PREPROCESSING,
    options_of,
)

_HEADER = "# A template: scripts/fill_template.py fills it, and docs/options.md explains its variables.\n"
_DECOUPLED = "model_transaction_policy {\n  decoupled: ${decoupled_mode}\n}\n"
_MODULES = {PREPROCESSING: "preprocessing", CORE: "core", POSTPROCESSING: "postprocessing", BLS: "bls"}


def repository_files() -> dict[str, str]:
    """The text of each file, by its path in the repository."""
    text_inputs = fields.tensors(fields.TEXT_FIELDS)
    pre_inputs = [*fields.tensors(fields.PRE_FIELDS), *fields.PRE_EXTRA_INPUTS]
    post_count = "${postprocessing_instance_count}"
    configs = {
        PREPROCESSING: _python_model(PREPROCESSING, pre_inputs, fields.PRE_OUTPUTS, "${preprocessing_instance_count}"),
        CORE: _python_model(CORE, fields.tensors(fields.CORE_FIELDS), fields.CORE_OUTPUTS, "1", _DECOUPLED),
        POSTPROCESSING: _python_model(POSTPROCESSING, fields.POST_INPUTS, fields.POST_OUTPUTS, post_count),
        BLS: _python_model(BLS, text_inputs, fields.TEXT_OUTPUTS, "${bls_instance_count}", _DECOUPLED),
        ENSEMBLE: _model(ENSEMBLE, 'platform: "ensemble"', text_inputs, fields.TEXT_OUTPUTS, _steps()),
    }
    files = {f"{model}/config.pbtxt": text for model, text in configs.items()}
    for model, module in _MODULES.items():
        files[f"{model}/1/model.py"] = f"from inflight.triton.models.{module} import TritonPythonModel  # noqa: F401\n"
    return files | {f"{ENSEMBLE}/1/.keep": ""}


def _model(name: str, kind: str, inputs: Iterable[Tensor], outputs: Iterable[Tensor], *sections: str) -> str:
    head = f'name: "{name}"\n{kind}\nmax_batch_size: ${{triton_max_batch_size}}\n'
    return "\n".join([_HEADER, head, _tensors("input", inputs), _tensors("output", outputs), *sections])


def _python_model(name: str, inputs: Iterable[Tensor], outputs: Iterable[Tensor], count: str, *sections: str) -> str:
    instances = f"instance_group {{\n  kind: KIND_CPU\n  count: {count}\n}}\n"
    warning = (
        "# Do not add dynamic_batching: the engine batches, and Triton's batcher can crash a streaming ensemble.\n"
    )
    parameters = "".join(
        f'parameters {{ key: "{PARAMETER_KEYS.get(option, option)}" value {{ string_value: "${{{option}}}" }} }}\n'
        for option in options_of(*PARAMETERS[name])
    )
    return _model(name, 'backend: "python"', inputs, outputs, *sections, warning + instances, parameters)


def _tensors(section: str, tensors: Iterable[Tensor]) -> str:
    lines = [
        f'  {{ name: "{tensor.name}" data_type: {_data_type(tensor)} dims: {list(tensor.dims)}'
        + (" }" if section == "output" or tensor.required else " optional: true }")
        for tensor in tensors
    ]
    return f"{section} [\n" + ",\n".join(lines) + "\n]\n"


def _data_type(tensor: Tensor) -> str:
    """A variable ends its line, since its default is marked by a comment."""
    return f"{tensor.type}\n   " if tensor.type.startswith("$") else f"TYPE_{tensor.type}"


def _steps() -> str:
    pre_inputs = {name: field.text for name, field in fields.PRE_FIELDS.items()}
    core_inputs = {name: field.text for name, field in fields.CORE_FIELDS.items() if field.text and not field.pre}
    steps = [
        _step(PREPROCESSING, pre_inputs, {output: f"_{name}" for output, name in fields.PRE_TO_CORE.items()}),
        _step(
            CORE,
            {name: f"_{name}" for name in fields.PRE_TO_CORE.values()} | core_inputs,
            {name: f"_{name}" for name in fields.CORE_TO_POST} | _unchanged(fields.DETAIL_OUTPUTS),
        ),
        _step(
            POSTPROCESSING,
            {post_input: f"_{name}" for name, post_input in fields.CORE_TO_POST.items()},
            # Triton skips a step whose outputs the client does not ask for, so the usual ones all come from here.
            {"OUTPUT": fields.TEXT_OUTPUT.name} | _unchanged(fields.SUMMARY_OUTPUTS),
        ),
    ]
    return "ensemble_scheduling {\n" + "".join(steps) + "}\n"


def _unchanged(tensors: Iterable[Tensor]) -> dict[str, str]:
    return {tensor.name: tensor.name for tensor in tensors}


def _step(model: str, inputs: Mapping[str, object], outputs: Mapping[str, object]) -> str:
    maps = [
        f'    {section} {{ key: "{key}" value: "{value}" }}\n'
        for section, pairs in (("input_map", inputs), ("output_map", outputs))
        for key, value in pairs.items()
    ]
    return f'  step {{\n    model_name: "{model}"\n    model_version: -1\n' + "".join(maps) + "  }\n"
