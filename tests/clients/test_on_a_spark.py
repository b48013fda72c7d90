"""Real clients on a simulated DGX Spark, where they take other paths."""

import re

import pytest
from support import GIB, MIB, spark
from support.clients import llama, pytorch
from support.spark import CONTEXT, SPARK
from support.vllm import PATIENCE, SMALL, cache_tokens, generate

pytestmark = [pytest.mark.clients, pytest.mark.timeout(2 * PATIENCE)]


@pytest.fixture(autouse=True)
def on_a_spark(bench):
    spark.set_up(bench)


def held_at_most(bench):
    judge = bench.start()
    return judge.figure("peak") + judge.figure("host_peak")


def test_pytorchs_pinned_tensors_and_those_on_the_card_share_one_limit(bench):
    torch = pytorch(bench, *SPARK, "--limit", "16GiB")
    assert torch.value("torch.cuda.get_device_properties(0).is_integrated")
    assert torch.value("torch.cuda.mem_get_info()") == [16 * GIB - CONTEXT, 16 * GIB]
    torch.python(f"held['host'] = torch.empty({8 * GIB}, dtype=torch.uint8, pin_memory=True)")
    assert torch.figure("host") == 8 * GIB and not torch.hold("card", 12 * GIB)
    torch.drop("host")
    torch.python("torch._C._host_emptyCache()")
    # This is more than the driver calls free.
    assert torch.figure("host") == 0 and torch.hold("card", 12 * GIB)
    # CUB picks this kernel by the architecture that the runtime names.
    assert torch.value("torch.ones(8, device='cuda').cumsum(0).numel()") == 8
    assert "vramcap-sim" not in torch.stderr()


def test_llama_cpp_sizes_itself_past_the_cap_and_the_verdict_says_why(bench):
    failed = llama(bench, *SPARK, "--limit", "4GiB")
    its_free = int(re.search(r"vs\. (\d+) MiB of free device memory", failed.stderr)[1]) * MIB
    assert failed.returncode == 1 and its_free > 109 * GIB
    assert "llama.cpp sizes itself from /proc/meminfo" in failed.stderr
    assert "`--ctx-size`" in failed.stderr and "spill" not in failed.stderr
    ran = llama(bench, *SPARK, "--limit", "4GiB", arguments=["--ctx-size", 32768])
    assert ran.returncode == 0 and re.search(r" eval time = .* 3 runs", ran.stderr), ran.stderr
    assert GIB < held_at_most(bench) <= 4 * GIB


def test_vllm_sizes_itself_past_the_cap_and_the_verdicts_step_cures_that(bench):
    arguments = {"model": SMALL.save(bench.folder / "small"), "max_num_seqs": 4}
    arguments["enforce_eager"] = True
    flags = *SPARK, "--limit", "7GiB"
    with pytest.raises(AssertionError, match="none started"):
        generate(bench, *flags, attempts=[arguments])
    said = (bench.folder / "vllm.log").read_text().partition("none started")[2]
    assert "vLLM sizes itself from /proc/meminfo" in said and "spill" not in said
    share = float(re.search(r"`--gpu-memory-utilization ([\d.]+)`", said)[1])

    log, outputs = generate(bench, *flags, attempts=[arguments | {"gpu_memory_utilization": share}])
    assert "vramcap: refused" not in log and "vramcap-sim:" not in log, log
    assert [it["text"].split() for it in outputs] == [["w0"] * 8] * 6
    assert 5 * GIB < cache_tokens(log) * SMALL.token_bytes < held_at_most(bench) <= 7 * GIB
