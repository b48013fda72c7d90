"""vLLM under a limit, where it is installed. Its model is made up, so nothing is downloaded."""

import dataclasses
import json
import os
import time

from ..case import Case, Json, expect
from ..child import hold
from ..cuda import GIB, MIB
from ..machine import Machine
from .framework_jobs import load
from .judge import CAPPED, LIMIT, expect_under_limit

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float16",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "max_position_embeddings": 512,
    "vocab_size": 1024,
}
TOKENS = 8
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
TIMEOUTS_PER_START = 10


def generate(folder: str) -> Json:
    vllm = load("vllm")
    model = vllm.LLM(folder, load_format="dummy", skip_tokenizer_init=True, enforce_eager=True)
    options = vllm.SamplingParams(max_tokens=TOKENS, ignore_eos=True, detokenize=False)
    [answer] = model.generate([{"prompt_token_ids": [1, 2, 3]}], options)
    hold()
    return {"tokens": len(answer.outputs[0].token_ids), "version": vllm.__version__}


def serves_within_limit(machine: Machine) -> Json:
    folder = machine.scratch / "llama"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    seconds = machine.timeout * TIMEOUTS_PER_START
    machine = dataclasses.replace(machine, timeout=seconds, deadline=time.monotonic() + seconds)
    # On the simulated card, vLLM needs the Python hook that only this flag brings.
    simulate = f" --simulate {os.environ['VRAMCAP_SIM_CARDS']}" if machine.card["simulated"] else ""
    variables = OFFLINE | {"GLOO_SOCKET_IFNAME": "lo"}
    run = machine.job(generate, str(folder), flags=CAPPED + simulate, variables=variables)
    figures = expect_under_limit(run)
    expect(run.result["tokens"] == TOKENS, f"it generated {run.result['tokens']} tokens")
    # Its KV cache takes what it is shown, less about 1 GiB that it keeps free.
    expect(run.peak >= LIMIT - 3 * GIB // 2, f"NVML saw only {run.peak // MIB} MiB")
    return {"figures": figures | {"nvml when idle": run.held[0]} | run.result}


CASES = [Case("framework/vllm", serves_within_limit)]
