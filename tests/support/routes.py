"""Builds and runs the fixtures that reach the driver in different ways."""

import json
import os

from support import GIB, OUT_OF_MEMORY
from support.compile import FIXTURES, compile_library, compile_program, cuda_headers

ROUTES = FIXTURES / "routes"
LOCAL = os.RTLD_LAZY | os.RTLD_LOCAL
GLOBAL = os.RTLD_LAZY | os.RTLD_GLOBAL
DEEPBIND = os.RTLD_LAZY | os.RTLD_DEEPBIND
BY_NAME = {"DRIVER": "libcuda.so.1", "NVML": "libnvidia-ml.so.1"}


def client_program(*flags):
    return compile_program(ROUTES / "client.c", "-DENTRY=main", *cuda_headers(), *flags)


def client_plugin(*flags):
    return compile_library("libclient.so", ROUTES / "client.c", *cuda_headers(), *flags)


def bundle(library, *others):
    """A plugin with no code, which only brings these libraries in."""
    needs = ["-Wl,--no-as-needed", library, f"-Wl,-rpath,{library.parent}", *others]
    return compile_library("libbundle.so", "-xc", "/dev/null", "-xnone", *needs)


def hosting(flags, *plugins):
    """The command that opens the plugins with these flags, and runs them."""
    return [compile_program(ROUTES / "host.c"), flags, *plugins]


def output_of(bench, command, environment):
    result = bench.execute(*command, env=environment, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def json_lines(bench, command, environment):
    return [json.loads(line) for line in output_of(bench, command, environment).splitlines()]


def assert_client_is_capped(bench, command, **variables):
    """A second charge would refuse the first 3 GiB, and a missed one would grant the next 2."""
    environment = bench.environment(preload=True, limit="4GiB", **BY_NAME | variables)
    rows = json_lines(bench, command, environment)
    assert len(rows) == 8
    capped = {"free": [GIB] * 3, "total": [4 * GIB] * 4, "second": OUT_OF_MEMORY}
    for row in rows:
        assert row == {"name": row["name"], "calls": 1, "peak": 3 * GIB} | capped, row
