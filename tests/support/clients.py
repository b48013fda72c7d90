"""Real, unmodified CUDA programs on the simulated card. A test that uses one is marked `clients`.

Each helper takes the flags of `vramcap run`, which must include --simulate. `bench.judge` reads the
same card, since the bench names its folder.
"""

import contextlib
import json
import subprocess
import sys
import sysconfig
import urllib.error
import urllib.request

from support import DEPS, ROOT, VRAMCAP, wait_until
from support.groups import reserved_port
from support.program import PUPPET, Program

FIXTURES = ROOT / "tests/fixtures/clients"
PYTORCH = DEPS / "pytorch/bin/python"
PYTORCH_LIBRARIES = DEPS / "pytorch-libraries/bin/python"
PYTHON_CLIENTS = DEPS / "python-clients/bin"
LLAMA = DEPS / "llama.cpp/bin/llama-completion"
PYTHON_VERSION = "{}.{}".format(*sys.version_info)
TRITON_PACKAGES = DEPS / f"triton/lib/python{PYTHON_VERSION}/site-packages"
TRITON = TRITON_PACKAGES / "pytriton/tritonserver"

ALLOCATORS = {
    "native": "",
    "expandable": "expandable_segments:True",
    "async": "backend:cudaMallocAsync",
}


def under_run(*flags):
    return [str(word) for word in (VRAMCAP, "run", *flags, "--")]


class Torch(Program):
    """A puppet that has imported `torch`, and holds tensors by name. Starting one takes seconds."""

    def __init__(self, bench, launcher, environment):
        super().__init__([*launcher, PYTORCH, PUPPET[-1]], environment)
        bench.programs.append(self)
        self.python("import torch; held = {}")

    def value(self, expression):
        return self.python(f"result = {expression}")

    def hold(self, name, size):
        """Makes a tensor of `size` bytes. False if PyTorch raised OutOfMemoryError."""
        return self.python(f"""
try:
    held[{name!r}] = torch.empty({size}, dtype=torch.uint8, device="cuda")
    result = True
except torch.OutOfMemoryError:
    result = False
""")

    def drop(self, name):
        """Gives the tensor back to PyTorch's allocator, which may keep its memory."""
        self.python(f"del held[{name!r}]")

    def empty_cache(self):
        self.python("torch.cuda.synchronize(); torch.cuda.empty_cache()")


def pytorch(bench, *flags, allocator="native", **variables):
    """PyTorch under `vramcap run`. Keyword arguments are variables, as in `Bench.configure`."""
    environment = bench.environment(PYTORCH_ALLOC_CONF=ALLOCATORS[allocator], **variables)
    return Torch(bench, under_run(*flags), environment)


def bare_pytorch(bench, allocator="native", **variables):
    """PyTorch on the simulated card with no vramcap in the process."""
    variables |= {"LD_PRELOAD": bench.runtime_libraries}
    return Torch(
        bench, [], bench.environment(PYTORCH_ALLOC_CONF=ALLOCATORS[allocator], **variables)
    )


class Triton:
    """The HTTP side of a running tritonserver."""

    def __init__(self, port):
        self.address = f"http://127.0.0.1:{port}/v2"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, path, body=None):
        """The status and the text of the answer."""
        try:
            with self.opener.open(self.address + path, body and json.dumps(body).encode()) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def is_ready(self):
        try:
            return all(self.ask(path)[0] == 200 for path in ("/health/ready", "/models/leak/ready"))
        except OSError:
            return False

    def leak(self, size):
        """One inference, for which the model takes `size` bytes and keeps them."""
        tensor = {"name": "BYTES", "datatype": "UINT64", "shape": [1], "data": [size]}
        return self.ask("/models/leak/infer", {"inputs": [tensor]})


@contextlib.contextmanager
def triton(bench, *flags, pool):
    """A ready tritonserver with a CUDA pool of `pool` bytes. Its output is in triton.log."""
    model = bench.folder / "models/leak"
    (model / "1").mkdir(parents=True)
    (model / "1/model.py").symlink_to(FIXTURES / "leak/model.py")
    (model / "config.pbtxt").symlink_to(FIXTURES / "leak/config.pbtxt")
    backend = bench.folder / "backends/python"
    backend.mkdir(parents=True)
    stub = TRITON / f"python_backend_stubs/{PYTHON_VERSION}/triton_python_backend_stub"
    for file in (stub, *(TRITON / "backends/python").iterdir()):
        (backend / file.name).symlink_to(file)
    command = [
        *under_run(*flags),
        TRITON / "bin/tritonserver",
        f"--model-repository={model.parent}",
        f"--backend-directory={backend.parent}",
        f"--cuda-memory-pool-byte-size=0:{pool}",
        "--http-address=127.0.0.1",
        *("--allow-grpc=false", "--allow-metrics=false", "--exit-timeout-secs=5"),
    ]
    # The stub embeds Python, and must find this one.
    environment = bench.environment(
        LD_LIBRARY_PATH=sysconfig.get_config_var("LIBDIR"),
        PYTHONHOME=sys.base_prefix,
        MODEL_PACKAGES=TRITON_PACKAGES,
        PYTHONDONTWRITEBYTECODE=1,
    )
    log = bench.folder / "triton.log"
    with (
        reserved_port() as port,
        log.open("w") as output,
        subprocess.Popen(
            [*command, f"--http-port={port}"], env=environment, stdout=output, stderr=output
        ) as process,
    ):
        server = Triton(port)
        try:
            wait_until(lambda: process.poll() is not None or server.is_ready(), 120)
            assert process.poll() is None, log.read_text()
            yield server
        finally:
            process.terminate()


def llama(bench, *flags, arguments=()):
    """Runs llama.cpp for a few tokens, on a small model whose full context needs 32 GiB."""
    model = bench.folder / "model.gguf"
    if not model.exists():
        bench.execute(PYTHON_CLIENTS / "python", FIXTURES / "make_gguf.py", model, check=True)
    options = ["--model", model, "--prompt", "a", "--predict", 4, "--no-conversation"]
    command = *under_run(*flags), LLAMA, *options, "--ignore-eos", "--threads", 1, *arguments
    return bench.execute(*command, errors="replace", stdin=subprocess.DEVNULL)
