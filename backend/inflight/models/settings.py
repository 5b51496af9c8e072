"""Typed reading of a checkpoint's JSON files. A wrong value is an error that names its key."""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from inflight.errors import CheckpointError

Count = Annotated[int, msgspec.Meta(ge=1)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
TokenIds = int | list[int] | None

T = TypeVar("T")


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}") from None
    return parse(values, dict[str, Any], str(path))


def parse(values: Any, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{where}: {error}") from None
