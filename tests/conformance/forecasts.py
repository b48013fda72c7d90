"""How far the simulated card's figure for a stock PyTorch script is from a GPU's. No verdict.

`forecast/` runs each script on a simulated twin of this card, and then on the card. `published/`
needs no GPU: it runs a script of the same shape as one whose memory somebody has published.
"""

import dataclasses
import json
import os
import runpy
import sys
import time
from pathlib import Path

from .case import Case, Json, Skipped, expect
from .checks.framework_jobs import load
from .checks.frameworks import labelled, require_gpu
from .cuda import GIB, MIB
from .machine import Machine, Run

STOCK = Path(__file__).with_name("stock")
TORCHRUN = "torchrun"
JOBS = {
    "resnet50": "vision resnet50 --batch 32",
    "vit-autocast": "vision vit_b_16 --batch 32 --precision autocast",
    "lstm": "recurrent LSTM",
    "trainer": "language train",
    "trainer-lora": "language lora",
    "generate": "language greedy --batch 32",
    "compile": "layers --compile",
    "ddp": f"{TORCHRUN} layers",
}

RESERVED, ALLOCATED = "reserved", "allocated"
VIT = "vision vit_l_16 --classes 10 --steps 5"
# The script, the figure in bytes, and which of PyTorch's peaks that is. docs/simulator.md has the
# card and the versions behind each.
PUBLISHED = {
    # github.com/rasbt/LLMs-from-scratch, ch05/10_llm-training-speed/README.md, steps 6, 7, 8 and 10
    "gpt2-explicit": ("gpt --attention explicit", 11.5645 * GIB, RESERVED),
    "gpt2-fused": ("gpt", 5.9004 * GIB, RESERVED),
    "gpt2-compiled": ("gpt --compile", 6.1875 * GIB, RESERVED),
    "gpt2-compiled-32": ("gpt --compile --batch 32 --words 50304", 22.5078 * GIB, RESERVED),
    # github.com/rasbt/pytorch-memory-optim, logs.md, scripts 01 to 04
    "vit-fp32": (VIT, 26.79e9, RESERVED),
    "vit-autocast": (f"{VIT} --precision autocast", 18.21e9, RESERVED),
    "vit-bf16": (f"{VIT} --precision bf16", 13.82e9, RESERVED),
    "vit-bf16-16": (f"{VIT} --precision bf16 --batch 16", 5.69e9, RESERVED),
    # github.com/pytorch/tutorials, intermediate_source/custom_function_conv_bn_tutorial.py, unfused
    "convolutions": ("digits", 2.68 * GIB, ALLOCATED),
    # github.com/huggingface/transformers, "Model training anatomy" in the docs of version 4: NVML's
    # figure after training, less the one with only a context
    "bert": ("bert", (14_949 - 1_343) * MIB, RESERVED),
}

NEEDS = {"vision": ["torchvision"], "language": ["transformers", "accelerate", "peft"]}
NEEDS["bert"] = ["transformers", "accelerate"]
# The named cards, each under a word of its real name or under its compute capability.
BY_NAME = {it.upper(): it for it in ("b200", "h200", "l4", "l40s", "a10g", "t4")}
BY_NAME |= {"A100-SXM4-40GB": "a100-40", "3090": "rtx3090", "5090": "rtx5090"}
BY_CAPABILITY = {(8, 0): "a100", (8, 6): "rtx3060", (8, 9): "rtx4090", (9, 0): "h100"}
BY_CAPABILITY[12, 0] = "rtx5070-wsl"
# torch.compile is slow. These cases come on top of the suite's own time.
TIMEOUTS_PER_RUN = 10


def run_script(job: str) -> Json:
    words = job.split()
    cards = 2 if words[0] == TORCHRUN else 1
    name, *arguments = words[cards - 1 :]
    torch = load("torch")
    for package in NEEDS.get(name, []):
        load(package)
    if torch.cuda.device_count() < cards:
        raise Skipped(f"it needs {cards} cards")
    sys.argv = [str(STOCK / f"{name}.py"), *arguments]
    if cards > 1:
        local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        load("torch.distributed.run").main([*local, f"--nproc-per-node={cards}", *sys.argv])
        return {"torch": torch.__version__}
    runpy.run_path(sys.argv[0], run_name="__main__")
    return {
        "torch": torch.__version__,
        RESERVED: torch.cuda.max_memory_reserved(),
        ALLOCATED: torch.cuda.max_memory_allocated(),
    }


def run_job(machine: Machine, job: str, flags: list[str], variables: dict[str, str]) -> Run:
    """With no `flags`, without vramcap."""
    seconds = machine.timeout * TIMEOUTS_PER_RUN
    machine = dataclasses.replace(machine, timeout=seconds, deadline=time.monotonic() + seconds)
    launcher = [str(machine.vramcap), "run", *flags, "--"] if flags else []
    variables = variables | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    run = machine.execute([*launcher, *machine.call(run_script, job)], variables=variables)
    if "CUDA out of memory" in run.output:
        raise Skipped("it does not fit this card")
    expect(run.status == 0, run.describe())
    run.raise_if_skipped()
    return run


def simulated(machine: Machine, job: str, card: str) -> Json:
    report = machine.scratch / "forecast.json"
    flags = ["--simulate", f"{card},{card}", "--report", str(report)]
    # Trainer would use every card that it sees.
    visible = "0,1" if job.startswith(TORCHRUN) else "0"
    run = run_job(machine, job, flags, {"CUDA_VISIBLE_DEVICES": visible, "VRAMCAP_SIM_DIR": ""})
    written = json.loads(report.read_text())
    peak = max(device["peak"] for device in written["devices"])
    return run.result | {"whole": peak, "notes": written["notes"]}


def real(machine: Machine, job: str) -> Json:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    first = visible[: 2 if job.startswith(TORCHRUN) else 1]
    flags = ["--simulate", os.environ["VRAMCAP_SIM_CARDS"]] if machine.dry_run else []
    run = run_job(machine, job, flags, {"CUDA_VISIBLE_DEVICES": ",".join(first)})
    return run.result | {"whole": run.peak}


def twin(card: Json) -> str:
    by_name = (key for word, key in BY_NAME.items() if word in card["name"].split())
    major, minor = card["compute_capability"]
    return next(by_name, None) or BY_CAPABILITY.get((major, minor), "a100")


def percent(forecast: float, fact: float) -> float:
    return round(100 * (forecast - fact) / fact, 1)


def against_fact(machine: Machine, job: str) -> Json:
    require_gpu(machine, "the comparison")
    card = twin(machine.card)
    forecast, fact = simulated(machine, job, card), real(machine, job)
    both = [key for key in ("whole", RESERVED, ALLOCATED) if key in fact]
    errors = {key: percent(forecast[key], fact[key]) for key in both}
    note = f"{errors['whole']:+}% on a simulated {card}"
    figures = {"job": job, "forecast": forecast, "fact": fact, "error in percent": errors}
    return labelled(machine, {"status": "measured", "note": note}) | {"figures": figures}


def against_published(machine: Machine, job: str, published: float, peak: str) -> Json:
    if not machine.card["simulated"]:
        raise Skipped("it does not use the GPU; try --simulate")
    forecast = simulated(machine, job, "a100")[peak]
    error = percent(forecast, published)
    note = f"{forecast / MIB:,.0f} MiB against {published / MIB:,.0f}: {error:+}%"
    figures = {"forecast": forecast, "published": round(published), "error in percent": error}
    return {"status": "measured", "note": note, "figures": figures}


CASES = [
    *(Case(f"forecast/{name}", against_fact, (job,)) for name, job in JOBS.items()),
    *(Case(f"published/{name}", against_published, row) for name, row in PUBLISHED.items()),
]
