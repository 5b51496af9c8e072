"""Declares options as dataclass fields, and reads what users give: values as text or from Python, and text files."""

import dataclasses
import difflib
import functools
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from inflight.errors import OptionError

T = TypeVar("T")

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)


def option(default: Any = dataclasses.MISSING, *, help: str, low: float = -math.inf, high: float = math.inf) -> Any:
    """A field of an options dataclass. One without a default is required."""
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high})


@dataclasses.dataclass(frozen=True)
class Option:
    name: str
    type: type  # bool, int, float or str
    choices: tuple[str, ...]
    default: Any  # dataclasses.MISSING if required; None if worked out at load
    help: str
    low: float
    high: float

    def parse(self, value: object) -> Any:
        """Reads a value given as text or as a Python object."""
        text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        if self.type is str and not self.choices:
            return text
        word = text.strip().lower()
        if self.choices:
            if word not in self.choices:
                raise OptionError(f"{self.name} must be one of {', '.join(self.choices)}, not {text!r}")
            return word
        if self.type is bool:
            if word not in _BOOLEANS:
                raise OptionError(f"{self.name} must be true or false, not {text!r}")
            return _BOOLEANS[word]
        try:
            number = self.type(word)
        except ValueError:
            kind = "a whole number" if self.type is int else "a number"
            raise OptionError(f"{self.name} must be {kind}, not {text!r}") from None
        if not self.low <= number <= self.high:
            allowed = f"at least {self.low}" if self.high == math.inf else f"between {self.low} and {self.high}"
            raise OptionError(f"{self.name} must be {allowed}, not {text}")
        return number


@functools.cache
def declared(cls: type) -> dict[str, Option]:
    """The options of a dataclass, by name."""
    hints = get_type_hints(cls)
    options = {}
    for field in dataclasses.fields(cls):
        hint = hints[field.name]
        if type(None) in get_args(hint):
            hint = get_args(hint)[0]
        choices = get_args(hint) if get_origin(hint) is Literal else ()
        options[field.name] = Option(field.name, str if choices else hint, choices, field.default, **field.metadata)
    return options


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise OptionError(f"cannot read {path} as UTF-8 text: {error}") from error


def key_values(items: Iterable[str]) -> dict[str, str]:
    values = {}
    for item in items:
        key, equals, value = item.partition("=")
        if not equals:
            raise OptionError(f"expected KEY=VALUE, not {item!r}")
        values[key.strip()] = value
    return values


def unknown_option(name: str, known: Iterable[str]) -> OptionError:
    close = difflib.get_close_matches(name, list(known), n=1)
    return OptionError(f"unknown option {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))


def parse(cls: type[T], values: Mapping[str, object]) -> T:
    """Builds an options dataclass. A value of None or "" means the default."""
    options = declared(cls)  # type: ignore[arg-type]
    parsed = {}
    for name, value in values.items():
        if name not in options:
            raise unknown_option(name, options)
        if value is not None and value != "":
            parsed[name] = options[name].parse(value)
    for name, declaration in options.items():
        if declaration.default is dataclasses.MISSING and name not in parsed:
            raise OptionError(f"{name} is required. {declaration.help}")
    return cls(**parsed)
