"""Translates a guide for llguidance, and tries it out in a process of its own.

A deeply chained grammar overflows llguidance's stack, and others take minutes or gigabytes. Only one that compiled
there within the limits is compiled inside the engine. This file is that process's script, so it imports little.
"""

import functools
import os
import resource
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

SECONDS = 5  # of CPU time
LIMITS = LLParserLimits(verbose_errors=False)
_MEMORY = 2**30
_STACK = 2**21  # a quarter of what the engine's threads usually have
_REFUSED = 3
# Unbounded white space would let a model pad a JSON value for ever.
_JSON_DEFAULTS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}


class _Trial:
    """Runs once, however many requests wait for it."""

    def __init__(self, kind: str, text: str) -> None:
        self._command, self._text = [sys.executable, __file__, kind], text
        self._lock = threading.Lock()
        self._outcome: subprocess.CompletedProcess[bytes] | None = None

    def grammar(self) -> str:
        with self._lock:
            if self._outcome is None:
                self._outcome = subprocess.run(self._command, input=self._text.encode(), capture_output=True)
        if self._outcome.returncode == _REFUSED:
            raise ValueError(self._outcome.stdout.decode())
        if self._outcome.returncode:
            raise ValueError(f"it nests too deeply, or needs more than {SECONDS} s or {_MEMORY >> 20} MiB to compile")
        return self._outcome.stdout.decode()


_trial = functools.lru_cache(maxsize=256)(_Trial)


def safe_grammar(kind: str, text: str) -> str:
    """The guide in llguidance's own format. Raises a ValueError that says why there is none."""
    return _trial(kind, text).grammar()


def _try(kind: str, text: str) -> None:
    status = 1
    try:
        if kind in ("json", "json_schema"):
            schema = '{"type": "object"}' if kind == "json" else text
            result = LLMatcher.grammar_from_json_schema(schema, _JSON_DEFAULTS)  # type: ignore[arg-type]
        else:
            result = grammar_from("regex" if kind == "regex" else "gbnf", text)
        # What is wrong with it, if anything, the engine finds out with the real vocabulary.
        LLMatcher(LLTokenizer("byte"), result, log_level=0, limits=LIMITS).compute_bitmask()
        status = 0
    except ValueError as error:
        result, status = str(error), _REFUSED
    finally:
        if status != 1:
            sys.stdout.buffer.write(result.encode())
            sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    for limit, most in (resource.RLIMIT_CPU, SECONDS), (resource.RLIMIT_DATA, _MEMORY), (resource.RLIMIT_CORE, 0):
        resource.setrlimit(limit, (most, most))
    threading.stack_size(_STACK)
    threading.Thread(target=_try, args=(sys.argv[1], sys.stdin.buffer.read().decode())).start()
