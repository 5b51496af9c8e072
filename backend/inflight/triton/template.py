"""Fills the variables of a config.pbtxt, and reads its parameters back."""

import codecs
import re
from collections.abc import Mapping

from inflight.declare import declared
from inflight.errors import OptionError
from inflight.triton.options import PARAMETER_KEYS, StructureOptions, check_value

_STRING = r'"((?:[^"\\\n]|\\.)*)"'
_COMMENT = re.compile(rf"({_STRING})|#.*")
_PARAMETER = re.compile(rf"key\s*:\s*{_STRING}[\s,]*value\s*:?\s*\{{\s*string_value\s*:\s*{_STRING}")
_PLACEHOLDER = re.compile(r"\$\{(\w+)\}")
# A variable outside quotes needs a value for the file to parse. Its default keeps a mark, so a later fill finds it.
_VARIABLE = re.compile(rf"(?:\w+  # default of )?{_PLACEHOLDER.pattern}")
_OPTION_NAMES = {key: name for name, key in PARAMETER_KEYS.items()}


def parse_substitutions(argument: str) -> dict[str, str]:
    r"""Reads `key:value,key:value`. In a value, `\,` is a comma; a colon may stand as it is or be escaped."""
    values = {}
    for pair in re.split(r"(?<!\\),", argument):
        key, colon, value = pair.partition(":")
        if colon:
            values[key.strip()] = re.sub(r"\\{1,2}(:)|\\(,)", r"\1\2", value.strip())
        elif pair.strip():
            raise OptionError(rf"expected key:value, not {pair!r}; write a comma inside a value as \,")
    return values


def variables(template: str) -> set[str]:
    """The variables that can still be filled."""
    return set(_PLACEHOLDER.findall(template))


def unfilled_structure(config: str) -> list[str]:
    """The variables that keep Triton from parsing the file."""
    return _PLACEHOLDER.findall(_COMMENT.sub("", config))


def unfilled_required(config: str) -> list[str]:
    """The variables without which the model does not load. Only the text models need a tokenizer of their own."""
    left = variables(config)
    if "engine_dir" in left:
        return ["engine_dir"]
    keys = {key for key, _ in _PARAMETER.findall(config)}
    inherits = keys & {PARAMETER_KEYS["engine_dir"], "tensorrt_llm_model_name"}
    return ["tokenizer_dir"] if "tokenizer_dir" in left and not inherits else []


def fill(template: str, values: Mapping[str, object]) -> str:
    """Checks the values and puts them in. A parameter without one keeps its placeholder, which means its default."""
    checked = {name: check_value(name, value) for name, value in values.items()}
    structure = declared(StructureOptions)

    def substitute(match: re.Match[str]) -> str:
        name = match[1]
        value = checked.get(name)
        if name not in structure:
            return match[0] if value is None else _literal(value)
        text = _literal(structure[name].default if value is None else value)
        text = text.upper() if structure[name].choices else text  # protobuf's enums
        return f"{text}  # default of ${{{name}}}" if value is None else text

    return _VARIABLE.sub(substitute, template)


def _literal(value: object) -> str:
    """The value as protobuf text, with nothing in it that could end a string or start a variable."""
    if isinstance(value, bool):
        return str(value).lower()
    if re.search("[\x00\ud800-\udfff]", text := str(value)):
        raise OptionError(f"{text!r} cannot be a value: it is not UTF-8 text")
    return re.sub(r'[\x01-\x1f\x7f"\\$]', lambda match: f"\\{ord(match[0]):03o}", text)


def filled_values(parameters: Mapping[str, str]) -> dict[str, str]:
    """The parameters that were given a value, under their options' names."""
    return {
        _OPTION_NAMES.get(key, key): value
        for key, value in parameters.items()
        if value and not _PLACEHOLDER.fullmatch(value)
    }


def read_values(config: str) -> dict[str, str]:
    """The filled parameters in the text of a config.pbtxt."""
    pairs = _PARAMETER.findall(_COMMENT.sub(r"\1", config))
    return filled_values({key: codecs.escape_decode(value.encode())[0].decode() for key, value in pairs})
