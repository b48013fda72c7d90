"""The parent's end of a puppet: a CUDA program that a test drives call by call."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from conformance import cuda
from conformance.cuda import access

PUPPET = [sys.executable, "-S", str(Path(__file__).with_name("puppet.py"))]
OUT = bytes(8)
"""An argument that the driver writes a number or a handle to."""

DEVICE, HOST, HOST_NUMA = cuda.DEVICE, cuda.HOST, cuda.HOST_NUMA


def allocation_properties(device=0, **others):
    return cuda.properties(device=device, **others)


def pool_properties(device=0, **others):
    return cuda.pool_properties(device=device, **others)


def array_shape(width, height, flags=0):
    return cuda.float_array(width, height, channels=4, flags=flags)


class Program:
    def __init__(self, command, environment):
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the program
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, env=environment, stdin=pipe, stdout=pipe, stderr=self.errors, text=True
        )

    def send(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, f"the program ended with {self.process.wait()}: {self.stderr()}"
        return json.loads(answer)

    def python(self, source):
        """Runs `source` in the child, and returns what it left in `result`."""
        return self.send("python", source)

    def call(self, name, *arguments):
        """Returns the code, then each `bytes` argument as the call left it (numbers for OUT)."""
        sent = [{"buffer": a.hex()} if isinstance(a, bytes) else a for a in arguments]
        code, *buffers = self.send(name, *sent)
        given = [argument for argument in arguments if isinstance(argument, bytes)]
        outputs = [
            int.from_bytes(bytes.fromhex(after), "little")
            if before is OUT
            else bytes.fromhex(after)
            for before, after in zip(given, buffers, strict=True)
        ]
        return code, *outputs

    def code(self, name, *arguments):
        return self.call(name, *arguments)[0]

    def ok(self, name, *arguments):
        """A call that must succeed. Returns its first buffer, if it has one."""
        code, *outputs = self.call(name, *arguments)
        assert code == 0, f"{name} gave {code}: {self.stderr()}"
        return outputs[0] if outputs else None

    def use(self, device=0):
        """Starts CUDA, and makes the device's primary context current."""
        self.ok("cuInit", 0)
        self.ok("cuCtxSetCurrent", self.ok("cuDevicePrimaryCtxRetain", OUT, device))
        return self

    def alloc(self, size):
        return self.ok("cuMemAlloc_v2", OUT, size)

    def try_alloc(self, size):
        return self.code("cuMemAlloc_v2", OUT, size)

    def free(self, pointer):
        self.ok("cuMemFree_v2", pointer)

    def info(self):
        """(free, total), as the program is shown them."""
        code, free, total = self.call("cuMemGetInfo_v2", OUT, OUT)
        assert code == 0
        return free, total

    def used(self):
        """What the program can tell that it is charged."""
        free, total = self.info()
        return total - free

    def stream(self):
        return self.ok("cuStreamCreate", OUT, 1)

    def create(self, size, **properties):
        return self.ok("cuMemCreate", OUT, size, allocation_properties(**properties), 0)

    def reserve(self, size):
        return self.ok("cuMemAddressReserve", OUT, size, 0, 0, 0)

    def map(self, address, size, handle):
        self.ok("cuMemMap", address, size, 0, handle, 0)
        self.ok("cuMemSetAccess", address, size, access(), 1)

    def alloc_async(self, size, stream):
        return self.ok("cuMemAllocAsync", OUT, size, stream)

    def figure(self, name, card=0):
        """The simulated driver's own count."""
        return self.code("vramcapSimRead", card, name)

    def pid(self):
        return self.python("result = os.getpid()")

    def stderr(self):
        # The program shares this file's offset. After a seek, it would write over its first lines.
        file = self.errors.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode()

    def finish(self):
        self.process.stdin.close()
        return self.process.wait(30)

    def close(self):
        self.process.kill()
        self.process.wait()
        self.errors.close()
