"""A job's side of the pipe: `python -m conformance.child MODULE FUNCTION ARGUMENTS`."""

import importlib
import json
import sys

from .case import Skipped

HOLD, RESULT, SKIPPED = "@hold", "@result ", "@skipped"


def hold() -> None:
    """Waits while the parent reads the card's memory from outside."""
    print(HOLD, flush=True)
    sys.stdin.readline()


if __name__ == "__main__":
    module, function, arguments = sys.argv[1:]
    try:
        result = getattr(importlib.import_module(module), function)(*json.loads(arguments))
    except Skipped as reason:
        result = {SKIPPED: str(reason)}
    print(RESULT + json.dumps(result), flush=True)
