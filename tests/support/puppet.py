"""A child process that makes whichever driver and NVML calls its parent sends it."""

import ctypes
import json
import os
import sys
from functools import cache

sys.path.append(os.path.dirname(os.path.dirname(__file__)))
from conformance import cuda, nvml


@cache
def library(name):
    return ctypes.CDLL(nvml.LIBRARY if name.startswith("nvml") else cuda.LIBRARY)


def convert(argument):
    if argument is None or isinstance(argument, int):
        return argument or 0
    if isinstance(argument, str):
        return argument.encode()
    contents = bytes.fromhex(argument["buffer"])
    return ctypes.create_string_buffer(contents, len(contents))


def call(name, arguments):
    function = getattr(library(name[:4] if name.startswith("nvml") else ""), name)
    function.restype = ctypes.c_uint64 if name.startswith("vramcapSim") else ctypes.c_int
    converted = cuda.as_arguments(tuple(map(convert, arguments)))
    result = function(*converted)
    return [result, *(value.raw.hex() for value in converted if isinstance(value, ctypes.Array))]


def main():
    scope = {"ctypes": ctypes, "os": os, "cuda": library}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        if name == "python":
            exec(arguments[0], scope)  # noqa: S102 - the test's own code
            answer = scope.pop("result", None)
        else:
            answer = call(name, arguments)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
