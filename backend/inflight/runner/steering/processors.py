"""Logits post-processors: functions that the server's configuration names, and requests then pick."""

import pkgutil
from collections.abc import Callable

from torch import Tensor

from inflight.errors import OptionError

Processor = Callable[[Tensor, list[int]], object]


def load_processors(listing: str | None) -> dict[str, Processor]:
    processors = {}
    for entry in filter(str.strip, (listing or "").split(";")):
        name, equals, path = (part.strip() for part in entry.partition("="))
        if not (name and equals):
            raise OptionError(f"logits_post_processors takes NAME=MODULE.FUNCTION, not {entry!r}")
        try:
            processors[name] = pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise OptionError(f"logits_post_processors: cannot load {path!r}: {error}") from error
        if not callable(processors[name]):
            raise OptionError(f"logits_post_processors: {path!r} is not a function")
    return processors
