"""The driver's and NVML's calls that vramcap adds to a real client near its ceiling.

A client runs twice on the simulated card, which logs every call: under a limit, and with no preload
on a card of the limit's size. Each of its phases ends with a mark in that log.
"""

import json
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from .measure import Failure, clean_environment

GIB = 1 << 30
LISTS, QUERIES, OTHERS, BY_RUN = "process lists", "memory queries", "other calls", "lists by run"
# The times that crates/sim/card/src/times.rs charges, with their source.
MILLISECONDS = {LISTS: 4.5, QUERIES: 0.012}
# The child that makes all of `run`'s calls.
READER = "card-reader"
CARD = {"VRAMCAP_SIM_CONTEXT": "200MiB", "VRAMCAP_SIM_FIRST_LAUNCH": "48MiB"}
WITHOUT_PRELOAD = ["sh", "-c", 'LD_PRELOAD=${LD_PRELOAD#*:} exec "$@"', "-"]
SCRIPT = """
import os, torch
def end_phase():
    with open(os.environ["VRAMCAP_SIM_CALLS"], "a") as log:
        log.write("mark\\n")
{body}
print(*torch.cuda.mem_get_info())
"""
STEPS = 20
TRAINING = f"""
layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True, device="cuda")
model = torch.nn.TransformerEncoder(layer, 6)
optimizer = torch.optim.AdamW(model.parameters())
free, _ = torch.cuda.mem_get_info()
ballast = torch.empty(free - (1700 << 20), dtype=torch.uint8, device="cuda")
for steps in 3, {STEPS}:
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(16, 256, 512, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
    end_phase()
loss = model(torch.randn(16, 256, 512, device="cuda"))
"""
SERVING = """
from vllm import LLM
llm = LLM(".", load_format="dummy", skip_tokenizer_init=True, enforce_eager=True, max_num_seqs=4)
end_phase()
"""
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 2,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "vocab_size": 32_000,
    "max_position_embeddings": 2048,
}


@dataclass(frozen=True)
class Client:
    body: str
    limit: int
    phases: dict[str, int]
    """Each one's name, and how many times it does what the name says."""
    variables: dict[str, str] = field(default_factory=dict)
    most_free: int = GIB
    """With more than this free at its end, it was not near its limit."""


PYTORCH = [
    Client(TRAINING, 7 * GIB, {"PyTorch's start and 3 steps": 1, "a later PyTorch step": STEPS}),
    Client(
        TRAINING,
        7 * GIB,
        {"PyTorch's start and 3 steps, cudaMallocAsync": 1, "a later step, cudaMallocAsync": STEPS},
        {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"},
    ),
]
VLLM = [
    Client(
        SERVING,
        7 * GIB,
        {"vLLM's start": 1},
        {
            "VLLM_NO_USAGE_STATS": "1",
            "HF_HUB_OFFLINE": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        },
        # vLLM always leaves 1 GiB, and room for its activations.
        most_free=GIB * 3 // 2,
    )
]
Figures = dict[str, dict[str, float]]
"""By phase, and then by kind of call."""


def count(log: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for line in log.splitlines():
        _, function, _, program = line.split(" ", 3)
        is_list = "RunningProcess" in function
        is_query = "GetMemoryInfo" in function or function.startswith("cuMemGetInfo")
        if program == READER:
            counts[BY_RUN] += is_list
        else:
            counts[LISTS if is_list else QUERIES if is_query else OTHERS] += 1
    return counts


def phases_of(client: Client, command: Path, python: Path, is_capped: bool) -> list[Counter[str]]:
    capped = ["l4", "--limit", str(client.limit), "--"]
    flags = capped if is_capped else [str(client.limit), "--", *WITHOUT_PRELOAD]
    words = [str(command.absolute()), "run", "--simulate", *flags, str(python.absolute())]
    with tempfile.TemporaryDirectory(prefix="vramcap-bench-") as folder:
        log = Path(folder, "calls")
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        done = subprocess.run(
            [*words, "-c", SCRIPT.format(body=client.body)],
            env=clean_environment() | CARD | client.variables | {"VRAMCAP_SIM_CALLS": str(log)},
            cwd=folder,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise Failure(f"the client ended with status {done.returncode}\n{done.stderr}")
        free, total = map(int, done.stdout.splitlines()[-1].split())
        if total != client.limit or free > client.most_free:
            raise Failure(f"the client was not near its limit: {free} bytes of {total} were free")
        return [count(part) for part in log.read_text().split("mark\n")[:-1]]


def measure(client: Client, command: Path, python: Path) -> Figures:
    bare, capped = (phases_of(client, command, python, is_capped) for is_capped in (False, True))
    figures = {}
    for (name, times), before, after in zip(client.phases.items(), bare, capped, strict=True):
        added = {kind: after[kind] - before[kind] for kind in (LISTS, QUERIES, OTHERS)}
        figures[name] = {kind: n / times for kind, n in (added | {BY_RUN: after[BY_RUN]}).items()}
    return figures


def markdown(figures: Figures) -> list[str]:
    lines = [
        "\nThe calls that vramcap adds near the ceiling, on a simulated card:\n",
        f"| Added to | {LISTS} | {QUERIES} | {OTHERS} | ms at the published times | {BY_RUN} |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for name, calls in figures.items():
        cost = sum(calls[kind] * each for kind, each in MILLISECONDS.items())
        cells = calls[LISTS], calls[QUERIES], calls[OTHERS], round(cost, 2), calls[BY_RUN]
        lines.append(f"| {name} | {' | '.join(f'{it:,g}' for it in cells)} |")
    return lines
