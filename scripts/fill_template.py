#!/usr/bin/env python3
"""Fills the variables of a config.pbtxt template. docs/options.md lists them."""

import argparse
import sys
from pathlib import Path

from inflight.declare import declared, read_text
from inflight.errors import InflightError
from inflight.triton import template
from inflight.triton.options import UNSUPPORTED, InertOptions


def warnings(original: str, filled: str, values: dict[str, str]) -> list[str]:
    harmless = {*declared(InertOptions), *UNSUPPORTED}
    unused = [name for name in values if name not in template.variables(original) and name not in harmless]
    missing = template.unfilled_required(filled)
    return [f"{name} was not applied: the file has no such variable, or it is filled already" for name in unused] + [
        f"{name} is required, and still has no value" for name in missing
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file_path", type=Path, help="the template")
    parser.add_argument("substitutions", nargs="?", default="", help=r"key:value,key:value (a comma in a value is \,)")
    parser.add_argument("-i", "--in_place", action="store_true", help="rewrite the file instead of printing it")
    arguments = parser.parse_args()
    path = arguments.file_path
    try:
        values = template.parse_substitutions(arguments.substitutions)
        original = read_text(path)
        filled = template.fill(original, values)
        if arguments.in_place:
            path.write_text(filled, "utf-8")
        else:
            sys.stdout.buffer.write(filled.encode())
    except (InflightError, OSError) as error:
        sys.exit(f"error: {error}")
    for warning in warnings(original, filled, values):
        print(f"warning: {path}: {warning}", file=sys.stderr)


if __name__ == "__main__":
    main()
