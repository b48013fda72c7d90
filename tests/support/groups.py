"""What the tests of groups and of monitoring share."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import pytest

from support import DEPS, MIB, OUT_OF_MEMORY, VRAMCAP
from support.compile import FIXTURES, compile_program, cuda_headers, link_driver

SERVERS = DEPS / "servers/bin"


def fixture(bench, name):
    return compile_program(FIXTURES / f"groups/{name}.c", *cuda_headers(), *link_driver(bench))


def groups(bench):
    shown = bench.vramcap("status", "--json")
    assert shown.returncode == 0, shown.stderr
    return json.loads(shown.stdout)["groups"]


def only_group(bench):
    (group,) = groups(bench)
    return group


def used(bench):
    """The only group's use of its only device, which must be what the card itself counts."""
    (device,) = only_group(bench)["devices"]
    assert device["used"] == bench.judge.figure("used"), device["used_by_kind"]
    return device["used"]


def assert_room(program, size):
    """`program` can have `size` more, and not a page beyond it."""
    assert program.try_alloc(size + 2 * MIB) == OUT_OF_MEMORY
    program.free(program.alloc(size))


def unshared(bench, *arguments):
    """A launcher that puts a command in namespaces of its own."""
    launcher = ["unshare", "--user", "--map-root-user", *arguments]
    if (tried := bench.execute(*launcher, "true")).returncode:
        pytest.skip(f"namespaces are not allowed here: {tried.stderr}")
    return launcher


def kill(program):
    program.process.kill()
    program.process.wait()


@contextmanager
def background(bench, *command, env=None, **options):
    """A process on pipes. It is killed at the end, with all that it started."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} | options
    with subprocess.Popen(
        [*map(str, command)],
        env=env or bench.environment(),
        cwd=bench.folder,
        text=True,
        start_new_session=True,
        **pipes,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def serving(bench, *flags, launcher=()):
    """`vramcap serve` on a loopback port of its own, which is `.port`."""
    command = [*launcher, VRAMCAP, "serve", "--listen", "127.0.0.1:0", *flags]
    with background(bench, *command, stderr=subprocess.PIPE) as server:
        greeting = server.stderr.readline()
        assert greeting.startswith("vramcap: listening on http://127.0.0.1:"), greeting
        server.port = int(greeting.rpartition(":")[2])
        yield server


@contextmanager
def reserved_port():
    """A loopback port for a server that sets SO_REUSEADDR. It stays bound here, without listening,
    so that the kernel gives it to no other test meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def get(port, path, method="GET"):
    """The status and the text of an answer from loopback."""
    # Shorter than the server's deadline, so an answer cannot come from waiting a client out.
    with closing(HTTPConnection("127.0.0.1", port, timeout=8)) as connection:
        connection.request(method, path)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()


def over_seconds(count, action):
    """Does `action` in `count` different seconds, and waits until the last is past recovery."""
    for _ in range(count):
        action()
        time.sleep(1.05)
