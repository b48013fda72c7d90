"""Unmodified vLLM on the simulated card, with models that are only a config. It sends no usage
statistics, asks no model hub, and listens on the loopback address alone."""

import contextlib
import json
import re
import socket
import subprocess
import urllib.request
from dataclasses import dataclass

from support import BUILD, DEPS, wait_until
from support.clients import FIXTURES, under_run

PROGRAMS = DEPS / "vllm/bin"
# A start takes about a minute of one core, and far longer beside other tests.
PATIENCE = 1500
VARIABLES = {
    "VLLM_NO_USAGE_STATS": 1,
    "HF_HUB_OFFLINE": 1,
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": 1,
    "VLLM_ENGINE_READY_TIMEOUT_S": PATIENCE,
    # The starts share what they compile, and what vLLM finds out about an architecture.
    "VLLM_CACHE_ROOT": BUILD / "vllm-cache",
    "TRITON_CACHE_DIR": BUILD / "vllm-cache/triton",
}


@dataclass(frozen=True)
class Llama:
    """The shape of a model in bfloat16."""

    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    words: int
    context: int

    @property
    def kv_width(self):
        return self.width // self.heads * self.kv_heads

    @property
    def weight_bytes(self):
        layer = self.width * (2 * self.width + 2 * self.kv_width + 3 * self.inner + 2)
        return 2 * (self.layers * layer + (2 * self.words + 1) * self.width)

    @property
    def token_bytes(self):
        """A key and a value in each layer."""
        return 2 * 2 * self.layers * self.kv_width

    def save(self, folder, with_tokenizer=True):
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.words,
            "max_position_embeddings": self.context,
        }
        files = {"config": config}
        if with_tokenizer:
            words = {f"w{number}": number for number in range(self.words)}
            files["tokenizer_config"] = {"tokenizer_class": "PreTrainedTokenizerFast"}
            files["tokenizer"] = {
                "version": "1.0",
                "added_tokens": [],
                "pre_tokenizer": {"type": "Whitespace"},
                "model": {"type": "WordLevel", "vocab": words, "unk_token": "w1"},
            }
        folder.mkdir()
        for name, contents in files.items():
            (folder / f"{name}.json").write_text(json.dumps(contents))
        return folder


SMALL = Llama(layers=2, width=512, inner=1024, heads=4, kv_heads=4, words=32_000, context=2048)
LLAMA_8B = Llama(32, 4096, 14_336, heads=32, kv_heads=8, words=128_256, context=131_072)


def cache_tokens(log):
    """The size of the KV cache, as vLLM last gave it."""
    return int(re.findall(r"KV cache size: ([\d,]+) tokens", log)[-1].replace(",", ""))


class Server:
    """`vllm serve`, from the moment that it is started."""

    def __init__(self, process, port, log):
        self.process, self.log = process, log
        self.address = f"http://127.0.0.1:{port}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, path, body=None):
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(self.address + path, data, headers)
        with self.opener.open(request, timeout=PATIENCE) as reply:
            return reply.read()

    def wait_until_ready(self):
        def has_said_so():
            assert self.process.poll() is None, self.log.read_text()
            return "Application startup complete" in self.log.read_text()

        def answers():
            with contextlib.suppress(OSError):
                return self.ask("/health") is not None

        wait_until(lambda: has_said_so() and answers(), PATIENCE)

    def complete(self, prompt, tokens, **options):
        body = {"prompt": prompt, "max_tokens": tokens} | options
        return json.loads(self.ask("/v1/completions", body))


@contextlib.contextmanager
def serve(bench, *flags, model, arguments=()):
    """Takes the flags of `vramcap run`, which must include --simulate."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*under_run(*flags), PROGRAMS / "vllm", "serve", model, "--load-format=dummy"]
    command += ["--host=127.0.0.1", f"--port={port}", *arguments]
    log, environment = bench.folder / f"vllm-{port}.log", bench.environment(**VARIABLES)
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process,
    ):
        try:
            yield Server(process, port, log)
        finally:
            process.terminate()


def generate(bench, *flags, attempts):
    """Makes an `LLM` from each set of arguments in turn, until one starts. Gives the log, and what
    that one generated."""
    results = bench.folder / "generated.json"
    script = FIXTURES / "vllm_generate.py", json.dumps(attempts, default=str), results
    command = *under_run(*flags), PROGRAMS / "python", *script
    log, environment = bench.folder / "vllm.log", bench.environment(**VARIABLES)
    with log.open("w") as output:
        status = subprocess.call(command, env=environment, stdout=output, stderr=output)
    assert status == 0, log.read_text()
    return log.read_text(), json.loads(results.read_text())
