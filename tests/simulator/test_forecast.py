"""What `fit` says of a real card after tries on a simulated one, and how that is checked."""

import json
import sys

import pytest
from support import EXAMPLES, GIB, MIB, ROOT, VRAMCAP
from support.clients import PYTORCH, PYTORCH_LIBRARIES

TAKE = """
import ctypes, sys
cuda, out = ctypes.CDLL("libcuda.so.1"), ctypes.byref(context := ctypes.c_void_p())
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(out, 0), cuda.cuCtxSetCurrent(context)
sys.exit(cuda.cuMemAlloc_v2(out, ctypes.c_size_t(int(sys.argv[1]) << 20)))
"""
CONVOLVE = """
import sys, torch
layer = torch.nn.Conv2d(64, 64, 1).cuda()
layer(torch.empty(int(sys.argv[1]), 64, 2048, 2048, device="cuda"))
"""
LARGE = ["rtx4090", "rtx3090", "rtx5090", "a100-40", "l40s", "h100", "a100", "h200", "b200"]


def fit(bench, card, *words):
    ran = bench.vramcap(
        "fit", "--json", "--simulate", card, *words, env=bench.environment(sim_dir="")
    )
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout), ran.stderr


def take(mebibytes):
    return "--precision", "2MiB", "--", sys.executable, "-S", "-c", TAKE, mebibytes


@pytest.mark.parametrize(
    ("mebibytes", "fits", "tight"),
    [
        (4000, ["rtx5070-wsl", "rtx3060", "t4", "l4", "a10g", *LARGE], []),
        # The WSL card is the larger of the two, but for its desktop.
        (11_000, ["t4", "l4", "a10g", *LARGE], ["rtx3060"]),
        (22_000, LARGE, ["l4", "a10g"]),
        (140_000, ["b200"], ["h200"]),
    ],
)
def test_the_answer_has_the_context_a_margin_and_the_cards(bench, mebibytes, fits, tight):
    found, said = fit(bench, "h200", *take(mebibytes))
    forecast = found["forecast"]
    assert forecast["need"] == found["limit"] == (mebibytes + 520) * MIB
    assert forecast["overhead"] == 520 * MIB
    parts = [part["bytes"] for part in forecast["margin_parts"]]
    assert parts == [mebibytes * MIB // 20, 520 * MIB] and forecast["margin"] == sum(parts)
    assert (forecast["fits"], forecast["tight"]) == (fits, tight)
    assert all(part["reason"] in said for part in forecast["margin_parts"])
    assert f"with the margin, it fits {', '.join(fits) or 'none'}" in said


def test_a_bare_size_gets_the_largest_named_context(bench):
    found, _ = fit(bench, "24GiB", *take(4096))
    assert (found["limit"], found["forecast"]["need"]) == (4 * GIB, 4 * GIB + (520 + 96) * MIB)


def test_there_is_no_forecast_without_simulate(bench):
    ran = bench.vramcap("fit", "--json", *take(100))
    assert ran.returncode == 0 and "forecast" not in ran.stdout + ran.stderr


def test_one_search_also_gives_the_largest_value_that_keeps_the_margin(bench):
    found, said = fit(bench, "l4", "--vary", "n=1000..30000", *take("{n}")[2:])
    assert found["largest"] == 22_574 - 200 and len(found["tries"]) <= 8
    # A block takes whole pages of 2 MiB.
    safest = (found["largest"] - found["forecast"]["margin"] // MIB) // 2 * 2
    assert found["largest_with_margin"] == safest and f"on this card is {safest}" in said


@pytest.mark.clients
def test_the_largest_batch_of_a_convolution_is_found(bench):
    """Each image takes 1 GiB going in and 1 GiB coming out, and the workspace takes 1 GiB."""
    found, said = fit(bench, "rtx3060", "--vary", "n=4..64", "--", PYTORCH, "-c", CONVOLVE, "{n}")
    assert (found["largest"], found["fails_with"]) == (5, 6)
    assert said.count("stood in for each convolution") == 1
    assert "cuDNN" in found["forecast"]["margin_parts"][-1]["reason"]


def gpu_check(bench, *arguments):
    programs = "--vramcap", VRAMCAP, "--replay", EXAMPLES / "replay"
    environment = bench.base | {"PYTHON": str(PYTORCH_LIBRARIES)}
    ran = bench.execute(ROOT / "scripts/gpu-check", *programs, *arguments, env=environment)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return json.loads((bench.folder / "gpu-check.json").read_text())["results"]


@pytest.mark.clients
def test_the_gpu_check_holds_a_forecast_against_a_fact_and_a_published_figure(bench):
    results = gpu_check(bench, "--dry-run", "l4", "forecast/resnet50", "published/gpt2-fused")
    assert abs(results["published/gpt2-fused"]["figures"]["error in percent"]) < 5
    # Both sides are simulated here, so this shows only that they measure the same thing.
    entry = results["forecast/resnet50"]
    assert entry["status"] == "dry run" and entry["figures"]["fact"]["whole"] > 2 * GIB
    assert all(abs(error) < 1 for error in entry["figures"]["error in percent"].values())
