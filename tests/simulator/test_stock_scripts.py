"""Unedited PyTorch scripts are sized on a named card, by the card's own count."""

import json

import pytest
from conformance.forecasts import STOCK
from support import MIB
from support.clients import PYTORCH_LIBRARIES, under_run
from support.program import PUPPET, Program

pytestmark = pytest.mark.clients

H100_OVERHEAD = (520 + 96) * MIB
# A weight, its gradient and Adam's two moments.
TRAINED = 16
RESNET18, VIT_B_32 = 11_689_512, 88_224_232
# Its embedding and its head, which are nearly all of it.
SMALL_LLAMA = 2 * 32_000 * 128
LLAMA = "--layers 1 --width 128 --length 16"

RUNNER = """
import contextlib, gc, io, runpy, sys, torch
def run(script, arguments):
    sys.argv = [script, *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(script, run_name="__main__")
    gc.collect()
    torch.cuda.empty_cache()
    return output.getvalue().splitlines()[-1]
"""


class Scripts(Program):
    """Runs scripts in turn in one Python, since the imports take most of the time."""

    def __init__(self, bench):
        bench.configure(sim_cards="h100", HF_HUB_OFFLINE=1, TORCHINDUCTOR_CACHE_DIR=bench.folder)
        launcher = under_run("--simulate", "h100", "--report", bench.folder / "report.json")
        super().__init__([*launcher, PYTORCH_LIBRARIES, PUPPET[-1]], bench.environment())
        bench.programs.append(self)
        self.python(RUNNER)

    def size(self, job):
        """The script's last line, and the peak that it added to the card."""
        name, *arguments = job.split()
        self.code("vramcapSimResetPeak")
        held = max(self.figure("used"), H100_OVERHEAD)
        said = self.python(f"result = run({str(STOCK / name)!r} + '.py', {arguments!r})")
        return said, self.figure("peak") - held


def notes_said_once(bench, stderr):
    assert "vramcap-sim:" not in stderr and "Traceback" not in stderr, stderr
    notes = json.loads((bench.folder / "report.json").read_text())["notes"]
    of_the_hook = [note for note in notes if "stood in" in note or "no kernel computed" in note]
    assert [stderr.count(note) for note in of_the_hook] == [1] * len(of_the_hook), stderr
    return " ".join(of_the_hook)


def test_vision_recurrent_and_hugging_face_scripts_are_sized(bench):
    scripts = Scripts(bench)
    # With autocast, a loss scaler that read stale bytes would skip the steps and so Adam's state.
    for job, tensors, weights in [
        ("vision resnet18 --batch 2 --precision autocast", 62, RESNET18),
        ("vision vit_b_32 --batch 2", 152, VIT_B_32),
    ]:
        said, peak = scripts.size(job)
        assert said == f"trained {tensors} of {tensors} tensors"
        assert TRAINED * weights < peak < 2 * TRAINED * weights, job
    for layer in ("LSTM", "GRU", "RNN"):
        said, peak = scripts.size(f"recurrent {layer} --length 8 --width 256")
        assert said == "trained 11 of 11 tensors" and peak > TRAINED * 2 * 10_000 * 256

    (whole, whole_peak), (lora, lora_peak) = (
        scripts.size(f"language {task} {LLAMA}") for task in ("train", "lora")
    )
    assert whole == lora == "trained 3 steps"
    assert 4 * SMALL_LLAMA < lora_peak < TRAINED * SMALL_LLAMA < whole_peak
    for search in ("greedy", "sample", "beams"):
        said, peak = scripts.size(f"language {search} {LLAMA}")
        assert said == "generated 20 tokens" and peak >= 2 * SMALL_LLAMA, search

    assert scripts.finish() == 0
    notes = notes_said_once(bench, scripts.stderr())
    for part in ("each convolution", "own recurrent", "own fused attention", "first at vision.py:"):
        assert part in notes
    assert "NCCL" not in notes


def test_a_compiled_script_is_sized_and_leaves_a_gpus_cache_alone(bench):
    scripts = Scripts(bench)
    said, peak = scripts.size("layers --compile --width 1024 --batch 64")
    assert said == "trained 4 of 4 tensors" and peak > TRAINED * 4 * 1024**2
    assert scripts.code("vramcapSimCalls", "cuFuncGetAttribute") > 0
    assert scripts.finish() == 0 and notes_said_once(bench, scripts.stderr()) == ""
    kernels = list(bench.folder.rglob("*.cubin"))
    assert kernels and all("vramcap-simulated" in path.parts for path in kernels)


def test_torchrun_with_ddp_is_sized_on_two_cards(bench):
    bench.configure(sim_cards="l4,l4", GLOO_SOCKET_IFNAME="lo")
    local = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    torchrun = PYTORCH_LIBRARIES, "-m", "torch.distributed.run", *local, "--nproc-per-node=2"
    script = STOCK / "layers.py", "--width", 1024, "--batch", 64
    launcher = under_run("--simulate", "l4,l4", "--report", "report.json")
    ran = bench.execute(*launcher, *torchrun, *script)
    assert ran.stdout.count("trained 4 of 4 tensors") == 2 and ran.returncode == 0, ran.stderr
    first, second = (bench.judge.figure("peak", card) - (200 + 48) * MIB for card in (0, 1))
    # DDP's buckets are one more copy of the gradients. No rank has a context on the other's card.
    assert min(first, second) > (TRAINED + 4) * 4 * 1024**2 and abs(first - second) < 32 * MIB
    notes = notes_said_once(bench, ran.stderr)
    assert "Gloo stood in" in notes and "no kernel computed" not in notes


def test_trainer_spreads_over_two_cards_without_torchrun(bench):
    bench.configure(sim_cards="l4,l4", HF_HUB_OFFLINE=1)
    launcher = under_run("--simulate", "l4,l4", "--report", "report.json")
    ran = bench.execute(
        *launcher, PYTORCH_LIBRARIES, STOCK / "language.py", "train", *LLAMA.split()
    )
    assert ran.returncode == 0 and "trained 2 steps" in ran.stdout, ran.stderr
    first, second = (bench.judge.figure("peak", card) - (200 + 48) * MIB for card in (0, 1))
    # The second card has a copy of the weights and their gradients, and none of Adam's state.
    assert 8 * SMALL_LLAMA < second < first - 8 * SMALL_LLAMA
    assert "plain copies between the cards" in notes_said_once(bench, ran.stderr)
